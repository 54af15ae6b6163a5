//! Rations files, since each graph that outlives its arena keeps one open.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use super::idle;
use super::store::Store;
use crate::spill::fork::lock;

/// Beyond this many, passes share. Until then each has its own, whose space goes back with it.
const MOST_FILES: usize = 32;

static OPEN: Mutex<Vec<Weak<Store>>> = Mutex::new(Vec::new());

pub(super) fn store_in(folder: PathBuf, is_direct: bool) -> Result<Arc<Store>, String> {
    let (mut open, serves) = (lock(&OPEN), |store: &Store| store.can_serve(&folder, is_direct));
    open.retain(|store| store.strong_count() > 0);
    let shared = || open.iter().skip(MOST_FILES).filter_map(Weak::upgrade).find(|it| serves(it));
    if let Some(store) = idle::take(serves).or_else(shared) {
        return Ok(store);
    }
    let store = Arc::new(Store::create(folder, is_direct)?);
    open.push(Arc::downgrade(&store));
    Ok(store)
}
