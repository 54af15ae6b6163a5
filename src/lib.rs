//! Scoped, single-owner lifetimes and pooled memory for libtorch tensors.
//!
//! A [`scope`] owns the [`Tensor`]s, [`Model`]s and [`Resource`]s made in it. The compiler rejects
//! a handle that outlives its scope, is used after a move, or reaches another thread. While a
//! scope is open, its thread's CPU tensors come from a pool and count towards its limit.
//!
//! ```
//! let norm = torcharena::scope(|s| {
//!     let x = s.randn(&[256, 256])?;
//!     let y = s.nested(|inner| {
//!         let h = inner.randn(&[256, 256])?.matmul(&x)?;
//!         Ok(inner.escape(h.relu()?))
//!     })?;
//!     y.norm()?.item::<f64>()
//! })?;
//! assert!(norm > 0.0);
//! # Ok::<(), torcharena::Error>(())
//! ```
//!
//! With the `interop` feature, an [`Operator`] can be called from Python on ordinary tensors.

#![warn(missing_docs)]

mod handles;

pub use handles::*;
pub use tch::{self, Device, Kind};
pub use torcharena_core::pager::Paging;
pub use torcharena_core::scope::Stats;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
