//! Owner tokens for a language without lifetimes: the thread is checked at run time.
//!
//! A value that has gone in comes out only inside an [`Owner`], which cannot leave its thread, or
//! inside an [`Abandoned`], which cannot release it. So no caller can release on the wrong thread.
//! A value has no thread while it is offered to others, nor once its own has ended. Any may take it
//! then.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::owner::{Owner, Release};

/// What other threads have found for one thread to release.
pub struct ReleaseQueue<T> {
    thread: ThreadId,
    /// `None` once the thread has ended.
    values: Mutex<Option<Vec<T>>>,
    has_values: AtomicBool,
}

impl<T: Release> ReleaseQueue<T> {
    pub fn for_this_thread() -> Arc<Self> {
        let (values, has_values) = (Mutex::new(Some(Vec::new())), AtomicBool::new(false));
        Arc::new(Self { thread: thread::current().id(), values, has_values })
    }

    #[inline]
    pub fn has_values(&self) -> bool {
        self.has_values.load(Relaxed)
    }

    /// The queued tokens, or none on another thread.
    pub fn drain(&self) -> Vec<Owner<T>> {
        self.take_with(|values| values.as_mut().map(mem::take))
    }

    /// As [`Self::drain`], and nothing can be queued afterwards.
    pub fn close(&self) -> Vec<Owner<T>> {
        self.take_with(Option::take)
    }

    fn take_with(&self, take: fn(&mut Option<Vec<T>>) -> Option<Vec<T>>) -> Vec<Owner<T>> {
        if !self.is_this_threads() {
            return Vec::new();
        }
        let mut values = lock(&self.values);
        self.has_values.store(false, Relaxed);
        take(&mut values).into_iter().flatten().map(|value| Owner::new(value, None)).collect()
    }

    fn is_closed(&self) -> bool {
        lock(&self.values).is_none()
    }

    fn is_this_threads(&self) -> bool {
        self.thread == thread::current().id()
    }
}

#[derive(Debug, PartialEq)]
pub enum Unavailable {
    /// The value has been taken out already.
    Spent,
    WrongThread,
}

/// A value that will never be released. Dropping this drops it.
pub struct Abandoned<T>(T);

/// Can be held and dropped anywhere, but gives out its owner token only on its own thread.
pub struct ThreadBound<T: Release> {
    queue: Arc<ReleaseQueue<T>>,
    value: Mutex<Option<T>>,
    /// Its thread has agreed to let any other claim it.
    is_offered: bool,
}

impl<T: Release> ThreadBound<T> {
    pub fn new(value: T, queue: Arc<ReleaseQueue<T>>) -> Self {
        Self { queue, value: Mutex::new(Some(value)), is_offered: false }
    }

    /// Whether [`Self::take`] would succeed.
    pub fn check(&self) -> Result<(), Unavailable> {
        match lock(&self.value).is_some() {
            false => Err(Unavailable::Spent),
            true if self.is_offered || self.queue.is_this_threads() => Ok(()),
            true if self.queue.is_closed() => Ok(()),
            true => Err(Unavailable::WrongThread),
        }
    }

    pub fn take(&self) -> Result<Owner<T>, Unavailable> {
        self.check()?;
        Ok(Owner::new(self.take_anywhere()?, None))
    }

    /// Looks at the value from any thread. `look` must not use this `ThreadBound`.
    pub fn peek<R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        lock(&self.value).as_ref().map(look)
    }

    /// Whether its thread is that of `queue`.
    pub fn belongs_to(&self, queue: &Arc<ReleaseQueue<T>>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    /// Moves the value to where any thread can [`claim`](Self::claim) it. That is for its own
    /// thread to do, or for one that works for it, and shows its queue as `employer`.
    pub fn offer(&self, employer: Option<&Arc<ReleaseQueue<T>>>) -> Result<Self, Unavailable> {
        if !employer.is_some_and(|queue| self.belongs_to(queue)) {
            self.check()?;
        }
        let value = Mutex::new(Some(self.take_anywhere()?));
        Ok(Self { queue: self.queue.clone(), value, is_offered: true })
    }

    /// Moves an offered value to the thread of `queue`.
    pub fn claim(&self, queue: Arc<ReleaseQueue<T>>) -> Result<Self, Unavailable> {
        self.check()?;
        Ok(Self::new(self.take_anywhere()?, queue))
    }

    pub fn abandon(&self) -> Option<Abandoned<T>> {
        self.take_anywhere().ok().map(Abandoned)
    }

    /// Queues the value for its thread to release. If it has none, the token comes back.
    pub fn send_to_its_thread(&self) -> Option<Owner<T>> {
        let value = self.take_anywhere().ok()?;
        let mut values = lock(&self.queue.values);
        let Some(values) = values.as_mut().filter(|_| !self.is_offered) else {
            return Some(Owner::new(value, None));
        };
        values.push(value);
        self.queue.has_values.store(true, Relaxed);
        None
    }

    fn take_anywhere(&self) -> Result<T, Unavailable> {
        lock(&self.value).take().ok_or(Unavailable::Spent)
    }
}

impl<T: Release> Drop for ThreadBound<T> {
    fn drop(&mut self) {
        drop(self.send_to_its_thread());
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
    fn a_value_is_taken_once_and_only_on_its_thread() {
        let (sender, releases) = channel();
        let bound = ThreadBound::new(Reporter(sender), ReleaseQueue::for_this_thread());
        let elsewhere = thread::scope(|s| s.spawn(|| bound.take().err()).join().unwrap());
        assert_eq!(elsewhere, Some(Unavailable::WrongThread));
        assert_eq!(bound.peek(|_| true), Some(true));
        bound.take().unwrap().release();
        assert_eq!(bound.take().err(), Some(Unavailable::Spent));
        drop(bound);
        assert_eq!(releases.iter().count(), 1);
    }

    #[test]
    fn a_value_dropped_elsewhere_is_released_on_its_thread() {
        let (sender, releases) = channel();
        let queue = ReleaseQueue::for_this_thread();
        let bound = ThreadBound::new(Reporter(sender), queue.clone());
        thread::spawn(|| drop(bound)).join().unwrap();
        assert!(queue.has_values() && releases.try_recv().is_err());
        drop(queue.drain());
        assert_eq!(releases.iter().collect::<Vec<_>>(), [thread::current().id()]);
    }

    #[test]
    fn another_thread_can_claim_only_what_was_offered() {
        let (sender, releases) = channel();
        let claim = |bound: &ThreadBound<Reporter>| {
            let work = || bound.claim(ReleaseQueue::for_this_thread())?.take().map(Owner::release);
            thread::scope(|s| s.spawn(work).join().unwrap())
        };
        let bound = ThreadBound::new(Reporter(sender), ReleaseQueue::for_this_thread());
        assert_eq!(claim(&bound), Err(Unavailable::WrongThread));
        assert_eq!(claim(&bound.offer(None).unwrap()), Ok(()));
        assert_ne!(releases.recv().unwrap(), thread::current().id());
    }

    #[test]
    fn a_value_that_has_no_thread_is_released_where_it_is_dropped() {
        let (sender, releases) = channel();
        let queue = ReleaseQueue::for_this_thread();
        let new = || ThreadBound::new(Reporter(sender.clone()), queue.clone());
        let drop_elsewhere = |bound| {
            let dropper = thread::spawn(|| (drop(bound), thread::current().id()).1);
            assert_eq!(Ok(dropper.join().unwrap()), releases.try_recv());
        };
        drop_elsewhere(new().offer(None).unwrap());
        let orphan = new();
        assert!(queue.close().is_empty());
        drop_elsewhere(orphan);
        assert!(releases.try_recv().is_err());
    }
}
