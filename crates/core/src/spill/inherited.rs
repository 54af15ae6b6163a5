//! What closed arenas have left to an open one, oldest first.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::{iter, mem};

use super::fork::lock;

pub(super) struct Inherited<T>(Mutex<Place<T>>);

enum Place<T> {
    Here(BTreeMap<u64, Weak<T>>),
    /// Its arena has closed too.
    MovedTo(Arc<Inherited<T>>),
}

/// One item's right to be listed.
pub(super) struct Entry<T> {
    list: Arc<Inherited<T>>,
    age: u64,
}

impl<T> Inherited<T> {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Place::Here(BTreeMap::new()))))
    }

    pub(super) fn entry(self: &Arc<Self>) -> Entry<T> {
        static ENTRIES: AtomicU64 = AtomicU64::new(0);
        Entry { list: self.clone(), age: ENTRIES.fetch_add(1, Relaxed) }
    }

    pub(super) fn move_to(&self, heir: &Arc<Self>) {
        let mut place = lock(&self.0);
        if let Place::Here(items) = mem::replace(&mut *place, Place::MovedTo(heir.clone())) {
            heir.change(|own| own.extend(items));
        }
    }

    /// Holds no lock between items.
    pub(super) fn items(&self) -> impl Iterator<Item = Arc<T>> {
        let mut after = Unbounded;
        iter::from_fn(move || {
            let Place::Here(items) = &*lock(&self.0) else { return None };
            let (&age, item) = items.range((after, Unbounded)).next()?;
            after = Excluded(age);
            Some(item.clone())
        })
        .filter_map(|item| item.upgrade())
    }

    fn change(self: &Arc<Self>, work: impl FnOnce(&mut BTreeMap<u64, Weak<T>>)) {
        let mut list = self.clone();
        loop {
            let next = match &mut *lock(&list.0) {
                Place::Here(items) => return work(items),
                Place::MovedTo(heir) => heir.clone(),
            };
            list = next;
        }
    }
}

impl<T> Entry<T> {
    pub(super) fn set(&self, item: &Arc<T>, is_listed: bool) {
        self.list.change(|items| match is_listed {
            true => drop(items.insert(self.age, Arc::downgrade(item))),
            false => drop(items.remove(&self.age)),
        });
    }
}
