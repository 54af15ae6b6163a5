//! The `torcharena._native` extension module.

mod bindings;
mod block;
mod census;
mod cpython;
mod host;
mod owned;
mod reach;
mod release;
mod tracking;
