//! Loads the shim from an adapter: a shared library compiled for one minor version of torch.

use std::path::Path;

use super::{
    allocator, autograd_state, cuda, graph, loan, object, observer, operands, spill, tensor,
    weak_storage,
};
use crate::os::library::Library;

/// Fails unless the adapter was compiled for `torch`, a major and a minor version. A neighbouring
/// version's adapter would load, and then give wrong results.
pub(crate) fn load(path: &Path, torch: [u32; 2]) -> Result<(), String> {
    // SAFETY: the package passes one of its own adapters, all of which define this function.
    let (adapter, [major, minor]) = unsafe {
        let adapter = Library::open(path)?;
        let mut built_for = [0; 2];
        adapter.function::<unsafe extern "C" fn(*mut [u32; 2])>("ta_torch_version")?(
            &mut built_for,
        );
        (adapter, built_for)
    };
    if [major, minor] != torch {
        return Err(format!("it was compiled for torch {major}.{minor}"));
    }
    [
        allocator::bind,
        autograd_state::bind,
        cuda::bind,
        loan::bind,
        graph::bind,
        object::bind,
        observer::bind,
        operands::bind,
        spill::bind,
        tensor::bind,
        weak_storage::bind,
    ]
    .iter()
    .try_for_each(|bind| bind(&adapter))
}
