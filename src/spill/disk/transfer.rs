//! A replica in a file, and the thread that runs transfers while the program computes.
//!
//! Whoever needs a transfer that has not started runs it. So nothing depends on that thread, which
//! touches only raw memory and files, and ends when it has been idle for a second.

use std::collections::VecDeque;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{mem, ptr};

use super::store::{Extent, Store};
use crate::os::process::spawn_background;
use crate::spill::fork::{self, Busy};
use crate::spill::replica::{Replica, Urgency};

/// The pool starts larger blocks on a page, as direct transfers need.
pub(super) const LARGEST_CACHED: usize = 256 << 10;

/// Its methods are called under a storage's lock, which holds `fork` back.
pub(super) struct OnDisk(Arc<Transfers>);

/// Who runs a transfer.
#[derive(PartialEq)]
enum Runner {
    Waiter,
    Worker,
}

struct Transfers {
    extent: Extent,
    may_run_ahead: bool,
    progress: Mutex<Progress>,
    has_ended: Condvar,
}

enum Progress {
    ToWrite(usize),
    ToRead(usize),
    Running,
    Ended(Result<(), String>),
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl OnDisk {
    /// # Safety
    /// The memory must stay valid until this has settled.
    pub(super) unsafe fn write(
        store: Arc<Store>,
        address: usize,
        bytes: usize,
        urgency: Urgency,
        has_spare_core: bool,
    ) -> Self {
        let (progress, has_ended) = (Mutex::new(Progress::ToWrite(address)), Condvar::new());
        let extent = store.take(bytes);
        // A small copy to the page cache takes less time than waking a thread. And one that takes a
        // core from an operator holds up all of that operator's threads.
        let may_run_ahead = bytes > LARGEST_CACHED && (extent.is_direct() || has_spare_core);
        let this = Self(Arc::new(Transfers { extent, may_run_ahead, progress, has_ended }));
        if urgency == Urgency::Ahead && may_run_ahead {
            Worker::get().add(&this.0);
        }
        this
    }
}

impl Replica for OnDisk {
    unsafe fn read(&mut self, address: usize, urgency: Urgency) -> Result<(), String> {
        *lock(&self.0.progress) = Progress::ToRead(address);
        if urgency == Urgency::Ahead && self.0.may_run_ahead {
            Worker::get().add(&self.0);
        }
        Ok(())
    }

    /// Small ones take no room to speak of, and must not hold up the large ones behind them.
    fn is_worth_reading_ahead(&self) -> bool {
        self.0.may_run_ahead || self.0.extent.bytes <= LARGEST_CACHED
    }

    fn finish(&mut self) -> Result<(), String> {
        loop {
            self.0.run_unless_started(Runner::Waiter);
            let progress = lock(&self.0.progress);
            let progress =
                self.0.has_ended.wait_while(progress, |it| matches!(it, Progress::Running));
            if let Progress::Ended(outcome) = &*progress.unwrap_or_else(PoisonError::into_inner) {
                return outcome.clone();
            }
        }
    }

    fn cancel(&mut self) {
        let progress = lock(&self.0.progress);
        let progress = self.0.has_ended.wait_while(progress, |it| matches!(it, Progress::Running));
        *progress.unwrap_or_else(PoisonError::into_inner) =
            Progress::Ended(Err("cancelled.".into()));
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Transfers {
    fn run_unless_started(&self, runner: Runner) {
        let mut progress = lock(&self.progress);
        if matches!(*progress, Progress::Running | Progress::Ended(_)) {
            return;
        }
        let work = mem::replace(&mut *progress, Progress::Running);
        drop(progress);
        let uses_team = runner == Runner::Waiter;
        // SAFETY: the memory is valid until the replica settles, and that waits while this runs.
        let outcome = unsafe {
            match work {
                Progress::ToWrite(address) => self.extent.write(address, uses_team),
                Progress::ToRead(address) => self.extent.read(address, uses_team),
                Progress::Running | Progress::Ended(_) => Ok(()),
            }
        };
        *lock(&self.progress) = Progress::Ended(outcome);
        self.has_ended.notify_all();
    }
}

struct Worker {
    ancestors: usize,
    queue: Mutex<Queue>,
    has_work: Condvar,
}

#[derive(Default)]
struct Queue {
    transfers: VecDeque<Weak<Transfers>>,
    has_thread: bool,
}

impl Worker {
    /// A forked child gets a new one.
    fn get() -> &'static Self {
        static WORKER: AtomicPtr<Worker> = AtomicPtr::new(ptr::null_mut());
        loop {
            let old = WORKER.load(Acquire);
            // SAFETY: workers are never freed.
            let worker = unsafe { old.as_ref() };
            if let Some(worker) = worker.filter(|it| it.ancestors == fork::ancestors()) {
                return worker;
            }
            let (queue, has_work) = Default::default();
            let new = Box::leak(Box::new(Self { ancestors: fork::ancestors(), queue, has_work }));
            _ = WORKER.compare_exchange(old, new, AcqRel, Acquire);
        }
    }

    fn add(&self, transfers: &Arc<Transfers>) {
        let mut queue = lock(&self.queue);
        queue.has_thread = queue.has_thread || spawn_background(c"torcharena-disk", Self::work);
        if queue.has_thread {
            queue.transfers.push_back(Arc::downgrade(transfers));
            drop(queue);
            self.has_work.notify_one();
        }
    }

    fn work() {
        while let Some(next) = Self::get().next() {
            let _busy = Busy::new();
            next.upgrade().inspect(|transfers| transfers.run_unless_started(Runner::Worker));
        }
    }

    fn next(&self) -> Option<Weak<Transfers>> {
        let (queue, patience) = (lock(&self.queue), Duration::from_secs(1));
        let waited =
            self.has_work.wait_timeout_while(queue, patience, |it| it.transfers.is_empty());
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        queue.has_thread = !queue.transfers.is_empty();
        queue.transfers.pop_front()
    }
}
