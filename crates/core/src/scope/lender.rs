//! A value that any thread may borrow. Whoever lets go of it last gets its owner token.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::owner::{Owner, Release};

/// Lends its current value, until that is replaced or taken. It never waits for a borrower.
pub struct Lender<T>(Mutex<Option<Loan<T>>>);

/// Keeps a value from being released. Dropping the last one drops the value unreleased.
pub struct Loan<T>(Arc<T>);

// The value is used and released on any thread, hence the bounds.
impl<T: Release + Send + Sync> Lender<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Some(Loan(Arc::new(value)))))
    }

    /// `None` once the value has been taken.
    pub fn lend(&self) -> Option<Loan<T>> {
        self.lock().as_ref().map(|own| Loan(own.0.clone()))
    }

    /// Lends the value of `other` from now on, and returns its own loan of the old one.
    pub fn replace(&self, other: Self) -> Option<Loan<T>> {
        let new = other.take();
        std::mem::replace(&mut self.lock(), new)
    }

    /// Stops lending, and returns its own loan.
    pub fn take(&self) -> Option<Loan<T>> {
        self.lock().take()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Loan<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Release + Send + Sync> Loan<T> {
    /// Of all the loans of one value, exactly one gives the token: the last to end.
    pub fn end(self) -> Option<Owner<T>> {
        Arc::into_inner(self.0).map(|value| Owner::new(value, None))
    }
}

impl<T> Deref for Loan<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::thread;

    use super::*;

    /// Set when it is released.
    struct Flag(Arc<AtomicBool>);

    impl Release for Flag {
        type Outcome = ();
        fn release(self) {
            assert!(!self.0.swap(true, SeqCst));
        }
    }

    #[test]
    fn each_value_is_released_once_and_never_during_a_loan() {
        let flags: Vec<Arc<AtomicBool>> = (0..2000).map(|_| Arc::default()).collect();
        let lender = Lender::new(Flag(flags[0].clone()));
        thread::scope(|threads| {
            for _ in 0..3 {
                threads.spawn(|| {
                    while let Some(loan) = lender.lend() {
                        thread::yield_now();
                        assert!(!(*loan).0.load(SeqCst));
                        loan.end().map(Owner::release);
                    }
                });
            }
            for flag in &flags[1..] {
                lender.replace(Lender::new(Flag(flag.clone()))).unwrap().end().map(Owner::release);
            }
            lender.take().unwrap().end().map(Owner::release);
        });
        assert!(flags.iter().all(|flag| flag.load(SeqCst)));
    }
}
