//! Where a spiller's storages go, and how getting there can fail.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;

#[derive(Default)]
pub(super) struct Refuge {
    pub(super) folder: Option<PathBuf>,
    /// The bytes that it has pinned.
    pub(super) pinned: AtomicUsize,
}

#[derive(Debug, PartialEq)]
pub(super) enum Failed {
    Copy(String),
    /// The host has no room, in memory or on its disk.
    Host(String),
}

impl fmt::Display for Failed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Copy(cause) | Self::Host(cause)) = self;
        formatter.write_str(cause)
    }
}
