//! Tells what this process made from what it inherited through `fork`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Generation(u64);

impl Generation {
    #[inline]
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    /// What a parent process opened is not this one's to close.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

pub(super) fn advance() {
    FORKS.fetch_add(1, Relaxed);
}
