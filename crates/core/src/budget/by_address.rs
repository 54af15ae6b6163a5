//! The charges for blocks on GPUs, whose memory has no room for one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::charge::Charge;
use super::lock::SpinLock;

/// Each with a word of the caller's. CUDA gives all devices one address space.
pub(super) type Table = FxHashMap<usize, (Charge, usize)>;

/// A forest's lock may be taken inside this one.
pub(super) static TABLE: SpinLock<Table> = SpinLock::new(FxHashMap::with_hasher(FxBuildHasher));
/// Spares a free the lock while nothing is charged.
static LENGTH: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn insert(address: usize, charge: Charge, word: usize) {
    // A block that was freed without a word gives up its charge here.
    drop(change(|table| table.insert(address, (charge, word))));
}

/// Refunds the block's charge, if it has one, and returns its word.
#[inline(always)]
pub fn remove(address: usize) -> Option<usize> {
    if LENGTH.load(Relaxed) == 0 {
        return None;
    }
    let (charge, word) = change(|table| table.remove(&address))?;
    charge.refund();
    Some(word)
}

pub fn with_charge<R>(address: usize, work: impl FnOnce(&Charge) -> R) -> Option<R> {
    TABLE.lock().get(&address).map(|(charge, _)| work(charge))
}

#[inline(always)]
fn change<R>(work: impl FnOnce(&mut Table) -> R) -> R {
    let mut table = TABLE.lock();
    let result = work(&mut table);
    LENGTH.store(table.len(), Relaxed);
    result
}
