//! What the pager offers to memory that is not its own: room in the process, and in its files.

use std::path::Path;

use super::auto;
use super::disk::Extent;
use super::room::Scope;
use super::state::lock;
use crate::os::resident;

/// How much more memory that cannot move the process could take, under its memory limit and the
/// figure for `auto`.
pub fn room_for_unmovable() -> usize {
    let under_auto = auto::figure().saturating_sub(resident::total().unwrap_or(0));
    let mut pager = lock();
    pager.measure();
    pager.room(&Scope::Job).capacity.min(under_auto)
}

/// Has blocks make way for such memory. Says whether they could.
pub fn make_room_for_unmovable(bytes: usize) -> bool {
    lock().make_room(bytes, |_| 0).is_ok()
}

/// Without a `folder`, it is in that of the job, or else in the default one.
pub fn take_extent(folder: Option<&Path>, len: usize) -> Result<Extent, String> {
    let mut pager = lock();
    let folder = folder.map(Path::to_path_buf).or_else(|| pager.job?.0.folder());
    let extent = pager.files.take(folder.as_deref(), len);
    // It closes the file once that is empty.
    pager.start_watcher();
    extent
}
