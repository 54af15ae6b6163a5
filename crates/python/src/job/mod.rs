//! What a process of `torcharena run` measures beside its tensors: NumPy's arrays, its imports, and
//! how much of all that is resident.
//!
//! It may use `arenas` and all below that.

pub mod arrays;
pub mod imports;
pub mod levels;
