//! Loads the shim from an adapter: a shared library compiled for one minor version of torch.

use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::{autograd_state, graph, object, observer, operands, passes, spill, weak_storage};
use crate::{allocator, card, cuda, loan, paging, tensor};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Library(#[from] libloading::Error),
    /// A neighbouring version's adapter would load, and then give wrong results.
    #[error("it was compiled for torch {0}.{1}")]
    OtherTorch(u32, u32),
    #[error("an adapter is loaded already")]
    Twice,
    #[error("the extension was built together with the Rust API, so build it with maturin")]
    Linked,
}

/// `torch` is the running major and minor version.
pub fn load(path: &Path, torch: [u32; 2]) -> Result<(), LoadError> {
    let mut built_for = [0; 2];
    // SAFETY: the package passes one of its own adapters, all of which define this function. It is
    // never unloaded. Its symbols are resolved now, so that a missing one is no crash later.
    let adapter = unsafe {
        let adapter = ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?);
        adapter.get::<unsafe extern "C" fn(&mut [u32; 2])>(b"ta_torch_version")?(&mut built_for);
        adapter
    };
    if built_for != torch {
        return Err(LoadError::OtherTorch(built_for[0], built_for[1]));
    }
    let shared = [allocator::bind, card::bind, cuda::bind, loan::bind, paging::bind, tensor::bind];
    let graphs =
        [autograd_state::bind, graph::bind, passes::bind, spill::bind, spill::storage::bind];
    let tensors = [object::bind, observer::bind, operands::bind, weak_storage::bind];
    shared.iter().chain(&graphs).chain(&tensors).try_for_each(|bind| bind(&adapter))
}
