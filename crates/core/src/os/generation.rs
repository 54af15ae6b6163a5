//! Tells what this process made from what it inherited through `fork`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::process::at_every_fork;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub struct Generation(u64);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a forked child.
    pub fn has_forked() -> bool {
        Self(0).is_inherited()
    }

    /// What a parent process opened is not this one's to close.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

at_every_fork!(None, None, Some(advance));

extern "C" fn advance() {
    FORKS.fetch_add(1, Relaxed);
}
