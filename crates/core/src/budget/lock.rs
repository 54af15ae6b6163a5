//! A lock for the few instructions that a charge takes.
//!
//! The standard mutex needs a second atomic operation to unlock, so that it can wake a sleeper.
//! Here waiters poll, and unlocking is a plain store.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{hint, thread};

/// Each has its cache lines to itself.
#[repr(align(128))]
pub(super) struct SpinLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only a guard reaches the value, and there is one at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

// The marker keeps a guard from being shared between threads, which would share the value.
pub(super) struct Guard<'lock, T>(&'lock SpinLock<T>, PhantomData<*mut T>);

impl<T> SpinLock<T> {
    pub(super) const fn new(value: T) -> Self {
        Self { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        if self.is_locked.swap(true, Acquire) {
            self.wait_and_lock();
        }
        Guard(self, PhantomData)
    }

    #[cold]
    fn wait_and_lock(&self) {
        let mut attempts = 0u32;
        while self.is_locked.load(Relaxed) || self.is_locked.swap(true, Acquire) {
            attempts = attempts.saturating_add(1);
            match attempts {
                ..100 => hint::spin_loop(),
                100..110 => thread::yield_now(),
                // The holder may have a lower priority, and run only if this thread sleeps.
                _ => thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_locked.store(false, Release);
    }
}
