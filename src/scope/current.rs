//! The budget that pays for this thread's allocations.

use std::cell::Cell;
use std::ptr;

use crate::budget::Budget;

thread_local! {
    static CURRENT: Cell<*const Budget> = const { Cell::new(ptr::null()) };
}

/// Runs `work` with `budget` as the current one, and puts the old one back even after a panic.
pub(crate) fn paying_with<R>(budget: &Budget, work: impl FnOnce() -> R) -> R {
    struct Restore(*const Budget);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }
    let _restore = Restore(CURRENT.replace(budget));
    work()
}

#[inline]
pub(crate) fn with_current<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R {
    // SAFETY: the pointer is set only while `paying_with`, further up this stack, borrows it.
    work(unsafe { CURRENT.get().as_ref() })
}
