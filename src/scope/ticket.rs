//! Owner tokens for a language without lifetimes: the thread is checked at run time.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::{Owner, Release};

/// A thread, and the queue of what other threads have found for it to release.
pub(crate) struct Home<T> {
    thread: ThreadId,
    /// `None` once the thread has ended.
    queue: Mutex<Option<Vec<T>>>,
    has_mail: AtomicBool,
}

impl<T: Release> Home<T> {
    pub(crate) fn here() -> Arc<Self> {
        let queue = Mutex::new(Some(Vec::new()));
        Arc::new(Self { thread: thread::current().id(), queue, has_mail: AtomicBool::new(false) })
    }

    pub(crate) fn is_here(&self) -> bool {
        self.thread == thread::current().id()
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// The queued tokens, or none on another thread. After the `last` time, nothing is queued.
    pub(crate) fn collect(&self, last: bool) -> Vec<Owner<T>> {
        if !self.is_here() {
            return Vec::new();
        }
        let mut queue = lock(&self.queue);
        self.has_mail.store(false, Relaxed);
        let values = if last { queue.take() } else { queue.as_mut().map(mem::take) };
        values.into_iter().flatten().map(|value| Owner::new(value, None)).collect()
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Refused {
    Spent,
    WrongThread,
}

/// Can be held and dropped anywhere, but yields its token only on its home thread.
pub(crate) struct Ticket<T: Release> {
    home: Arc<Home<T>>,
    token: Mutex<Option<Owner<T>>>,
}

// SAFETY: the token is in no region, so it shares nothing with its thread, and its value is `Send`.
unsafe impl<T: Release + Send> Send for Ticket<T> {}
// SAFETY: as above, and the mutex guards it.
unsafe impl<T: Release + Send> Sync for Ticket<T> {}

impl<T: Release> Ticket<T> {
    pub(crate) fn new(value: T, home: Arc<Home<T>>) -> Self {
        Self { home, token: Mutex::new(Some(Owner::new(value, None))) }
    }

    pub(crate) fn check(&self) -> Result<(), Refused> {
        match lock(&self.token).is_some() {
            false => Err(Refused::Spent),
            true if self.home.is_here() => Ok(()),
            true => Err(Refused::WrongThread),
        }
    }

    pub(crate) fn redeem(&self) -> Result<Owner<T>, Refused> {
        self.check()?;
        lock(&self.token).take().ok_or(Refused::Spent)
    }

    /// Looks at the value from any thread. `look` must not use this ticket.
    pub(crate) fn peek<R>(&self, look: impl FnOnce(&mut T) -> R) -> Option<R> {
        lock(&self.token).as_deref_mut().map(look)
    }

    /// Spends the ticket on any thread, and releases nothing.
    pub(crate) fn forfeit(&self) -> Option<T> {
        lock(&self.token).take().map(Owner::into_inner)
    }

    /// Spends the ticket and queues the value for its thread, or returns it if that has ended.
    pub(crate) fn send_home(&self) -> Result<(), T> {
        let Some(value) = self.forfeit() else { return Ok(()) };
        let mut queue = lock(&self.home.queue);
        let Some(queue) = queue.as_mut() else { return Err(value) };
        queue.push(value);
        self.home.has_mail.store(true, Relaxed);
        Ok(())
    }
}

impl<T: Release> Drop for Ticket<T> {
    fn drop(&mut self) {
        // A leak is better than a release on the wrong thread.
        drop(self.send_home());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    struct Reporter(Sender<ThreadId>);

    impl Release for Reporter {
        type Outcome = ();
        fn release(self) {
            self.0.send(thread::current().id()).unwrap();
        }
    }

    #[test]
    fn a_ticket_is_redeemed_once_and_only_at_home() {
        let (sender, releases) = channel();
        let ticket = Ticket::new(Reporter(sender), Home::here());
        let abroad = thread::scope(|s| s.spawn(|| ticket.redeem().err()).join().unwrap());
        assert_eq!(abroad, Some(Refused::WrongThread));
        assert_eq!(ticket.peek(|_| true), Some(true));
        ticket.redeem().unwrap().release();
        assert_eq!(ticket.redeem().err(), Some(Refused::Spent));
        drop(ticket);
        assert_eq!(releases.iter().count(), 1);
    }

    #[test]
    fn a_ticket_dropped_abroad_is_released_at_home() {
        let (sender, releases) = channel();
        let home = Home::here();
        let ticket = Ticket::new(Reporter(sender), home.clone());
        thread::spawn(|| drop(ticket)).join().unwrap();
        assert!(home.has_mail() && releases.try_recv().is_err());
        drop(home.collect(false));
        assert_eq!(releases.iter().collect::<Vec<_>>(), [thread::current().id()]);
    }

    #[test]
    fn an_orphan_is_never_released() {
        let (sender, releases) = channel();
        let home = Home::here();
        let ticket = Ticket::new(Reporter(sender), home.clone());
        assert!(home.collect(true).is_empty());
        assert!(ticket.send_home().is_err());
        assert_eq!(releases.iter().count(), 0);
    }
}
