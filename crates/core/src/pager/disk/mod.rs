//! Where blocks go: extents of files that are private and unlinked.

mod extents;
mod file;
mod folder;

pub use file::{Extent, Files};
pub use folder::{folder_on_disk, usable_folder};
