//! Holds the locks of the pool and the accounts across `fork`, so that a child inherits neither a
//! taken lock nor a half-made change.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::heap::{self, Heap};
use crate::budget::{AccountsLocked, lock_accounts};
use crate::os::process::at_every_fork;

/// Held while any [`ForkSafeOnce`] runs its work.
static SETTING_UP: Mutex<()> = Mutex::new(());

/// A `Once` that `fork` waits for. With the standard one, the child of a `fork` in the middle of
/// the work would wait for ever.
pub struct ForkSafeOnce<T = ()>(OnceLock<T>);

impl<T: Clone> ForkSafeOnce<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Returns the first call's result. `work` must not fork, nor run the work of another
    /// `ForkSafeOnce`.
    #[inline]
    pub fn call_once(&self, work: impl FnOnce() -> T) -> T {
        self.0.get().unwrap_or_else(|| self.run(work)).clone()
    }

    #[cold]
    fn run(&self, work: impl FnOnce() -> T) -> &T {
        let _setting_up = lock_set_up();
        self.0.get_or_init(work)
    }
}

fn lock_set_up() -> MutexGuard<'static, ()> {
    SETTING_UP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// In the order in which any thread may take them.
type Locks = (MutexGuard<'static, ()>, MutexGuard<'static, Heap>, AccountsLocked);

thread_local! {
    /// It has no destructor, so it works on a thread that is ending too.
    static HELD: Cell<Option<ManuallyDrop<Locks>>> = const { Cell::new(None) };
}

at_every_fork!(Some(lock_all), Some(unlock_all), Some(start_child));

extern "C" fn lock_all() {
    // The slot comes first, because a thread's first use of one can take the loader's lock.
    HELD.with(|held| {
        held.set(Some(ManuallyDrop::new((lock_set_up(), heap::lock(), lock_accounts()))));
    });
}

extern "C" fn unlock_all() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn start_child() {
    heap::forget_sweeper();
    unlock_all();
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::sync::mpsc::channel;
    use std::{thread, time::Duration};

    use super::*;
    use crate::budget::Budget;
    use crate::pool;

    /// Forks while another thread is inside `interrupted`, and runs `work` in the child.
    fn child_finishes(interrupted: fn(&dyn Fn()), work: impl Fn() + Send + Sync + 'static) -> bool {
        let (sender, has_begun) = channel();
        let pause = move || {
            sender.send(()).unwrap();
            thread::sleep(Duration::from_millis(100));
        };
        let other = thread::spawn(move || interrupted(&pause));
        has_begun.recv().unwrap();
        let mut child = Command::new("true");
        // SAFETY: the child uses only the pool, whose safety there is under test, and `malloc`.
        unsafe {
            child.pre_exec(move || {
                libc::alarm(20);
                work();
                Ok(())
            })
        };
        let status = child.status().unwrap();
        other.join().unwrap();
        status.success()
    }

    #[test]
    fn a_child_inherits_no_unfinished_set_up() {
        static ONCE: ForkSafeOnce = ForkSafeOnce::new();
        assert!(child_finishes(|pause| ONCE.call_once(pause), || ONCE.call_once(|| panic!())));
    }

    #[test]
    fn a_child_inherits_no_locked_heap() {
        let interrupted = |pause: &dyn Fn()| drop((heap::lock(), pause()));
        assert!(child_finishes(interrupted, || drop(heap::lock())));
    }

    #[test]
    fn a_child_frees_an_inherited_block_though_an_account_was_being_changed() {
        pool::configure(false);
        let block = pool::allocate((&Budget::open(None, None, None)).into(), 100).unwrap();
        // SAFETY: each process frees its own copy once.
        let free = move || assert!(unsafe { pool::free(block) });
        assert!(child_finishes(|pause| drop((lock_accounts(), pause())), free));
        free();
    }
}
