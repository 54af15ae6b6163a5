//! Rations files, since each graph that outlives its arena keeps one open.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use super::idle;
use super::store::{Mode, Store};
use crate::spill::fork::lock;

/// Beyond this many, passes share. Until then each has its own, whose space goes back with it.
const MOST_STORES: usize = 32;

static OPEN: Mutex<Vec<Weak<Store>>> = Mutex::new(Vec::new());

pub(super) fn store_in(folder: PathBuf, mode: Mode) -> Result<Arc<Store>, String> {
    let (mut open, serves) = (lock(&OPEN), |store: &Store| store.can_serve(&folder, mode));
    open.retain(|store| store.strong_count() > 0);
    let shared = || open.iter().skip(MOST_STORES).filter_map(Weak::upgrade).find(|it| serves(it));
    if let Some(store) = idle::take(serves).or_else(shared) {
        return Ok(store);
    }
    let store = Arc::new(Store::create(folder, mode)?);
    open.push(Arc::downgrade(&store));
    Ok(store)
}
