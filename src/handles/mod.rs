//! The Rust API: owner tokens with lifetimes, over tch.

mod data;
mod error;
mod escape;
#[cfg(feature = "interop")]
mod interop;
mod layer;
mod memory;
mod model;
mod operations;
mod operator;
mod resource;
mod scope;
mod shared_model;
mod tensor;

pub use data::Element;
pub use error::{Error, Result};
pub use escape::Handles;
#[cfg(feature = "interop")]
pub use interop::call_from_python;
pub use layer::Layer;
pub use memory::{memory_size, paging, set_memory_limit};
pub use model::{Model, Optimizer};
pub use operator::Operator;
pub use resource::Resource;
pub use scope::{Scope, scope, scope_with_limit, scope_with_limits, trim};
pub use shared_model::{BorrowedModel, SharedModel, Unshareable};
pub use tensor::{Sendable, Shared, Tensor, manual_seed, no_grad};
