//! Keeps large files open between the passes of a loop.
//!
//! Writing over pages that a file already has takes a third of the time of giving it new ones.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::store::Store;
use crate::os::process::{at_fork, at_load, spawn_background};
use crate::spill::fork::lock;

const PATIENCE: Duration = Duration::from_secs(3);

struct Idle {
    /// Each with the moment at which it closes, earliest first.
    stores: Vec<(Instant, Arc<Store>)>,
    has_thread: bool,
}

static IDLE: Mutex<Idle> = Mutex::new(Idle { stores: Vec::new(), has_thread: false });

pub(super) fn keep(store: Arc<Store>) {
    if store.is_large() {
        let mut idle = lock(&IDLE);
        idle.has_thread = idle.has_thread || spawn_background(c"torcharena-file", close_in_time);
        if idle.has_thread {
            idle.stores.push((Instant::now() + PATIENCE, store));
        }
    }
}

pub(super) fn take(serves: impl Fn(&Store) -> bool) -> Option<Arc<Store>> {
    let stores = &mut lock(&IDLE).stores;
    Some(stores.remove(stores.iter().rposition(|it| serves(&it.1))?).1)
}

fn close_in_time() {
    loop {
        let (mut idle, now) = (lock(&IDLE), Instant::now());
        let expired: Vec<_> = idle.stores.extract_if(.., |it| it.0 <= now).collect();
        let next = idle.stores.first().map(|it| it.0);
        idle.has_thread = next.is_some();
        // Closing a large file is slow, so the lock goes first.
        drop(idle);
        drop(expired);
        let Some(next) = next else { return };
        thread::sleep(next.saturating_duration_since(Instant::now()));
    }
}

at_load!(register);

extern "C" fn register() {
    /// A child has no thread to close them, and would hold their space for all its life.
    extern "C" fn in_child() {
        if let Ok(mut idle) = IDLE.try_lock() {
            *idle = Idle { stores: Vec::new(), has_thread: false };
        }
    }
    at_fork(None, None, Some(in_child));
}
