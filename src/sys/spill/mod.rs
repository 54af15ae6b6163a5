//! Connects autograd's saved tensors to the spiller that their storage is charged to.

mod saved;
mod storage;

pub(crate) use saved::{Open, Peeking, Spiller, install};

use crate::os::library::Library;

pub(super) fn bind(adapter: &Library) -> Result<(), String> {
    saved::bind(adapter).and_then(|()| storage::bind(adapter))
}
