//! The limit on the whole process.

use std::path::Path;

use torcharena_core::pager::{self, Paging};
use torcharena_torch::{allocator, paging};

use super::scope::{CurrentScope, install};
use super::{Error, Result};

/// Keeps the process and its children under `bytes` of resident memory, by moving the CPU tensors
/// that are needed last to a file. It covers plain tch code too, in scopes or not. `None` lifts the
/// limit.
///
/// The file goes in `folder`, or else in a temporary folder that is on a disk. A tensor that is
/// older than the limit can move once an operator has used it. Make the first call before other
/// threads load libraries.
///
/// It fails, and the former limit stays, if what cannot move takes more than that already.
pub fn set_memory_limit(bytes: Option<usize>, folder: Option<&Path>) -> Result<()> {
    if bytes == Some(0) {
        return Err(Error::Invalid(
            "a memory limit of zero allows nothing; for no limit, pass None".into(),
        ));
    }
    let usable = |folder: &Path| {
        let reason = |error| format!("it is not a folder that takes a file: {error}");
        pager::folder_on_disk(folder)
            .map_err(|error| Error::File { path: folder.into(), reason: reason(error) })
    };
    let folder = folder.map(usable).transpose()?;
    install()?;
    allocator::install_recovery::<CurrentScope>()
        .map_err(|error| Error::Torch(error.to_string()))?;
    paging::install_for_job().map_err(Error::Torch)?;
    pager::join(None).map_err(Error::other)?;
    let before = pager::set_limit(bytes, folder.as_deref());
    pager::enforce().map_err(|reason| {
        pager::set_limit(before.0, before.1.as_deref());
        Error::Invalid(reason)
    })
}

/// The bytes that `text` stands for: a size such as `2GiB`, a share such as `80%` of what the
/// container or the machine allows, or `auto` for 90%.
pub fn memory_size(text: &str) -> Result<usize> {
    pager::parse_memory(text)
        .map_err(|reason| Error::Invalid(format!("{text:?} is not a size: {reason}")))
}

/// What the memory limit has cost so far.
pub fn paging() -> Paging {
    pager::paging()
}
