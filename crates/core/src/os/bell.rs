//! Lets threads wait for a change. It has no lock, so it serves signal handlers and survives
//! `fork`.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags};

pub struct Bell {
    rings: AtomicU32,
    waiters: AtomicU32,
}

impl Bell {
    pub const fn new() -> Self {
        Self { rings: AtomicU32::new(0), waiters: AtomicU32::new(0) }
    }

    /// Read this before looking at what you would wait for.
    pub fn rings(&self) -> u32 {
        self.rings.load(SeqCst)
    }

    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.waiters.load(SeqCst) > 0 {
            _ = futex::wake(&self.rings, Flags::PRIVATE, i32::MAX as u32);
        }
    }

    /// Returns at once if it has rung since `rings` was read. It may return early.
    pub fn wait(&self, rings: u32, longest: Duration) {
        self.waiters.fetch_add(1, SeqCst);
        _ = futex::wait(&self.rings, Flags::PRIVATE, rings, longest.try_into().ok().as_ref());
        self.waiters.fetch_sub(1, SeqCst);
    }
}
