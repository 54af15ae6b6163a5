//! Freed blocks that keep their pages for the next request of their size, which saves its page
//! faults.

use std::collections::BTreeMap;

use crate::os::memory;

#[derive(Clone, Copy)]
pub struct Spare {
    pub start: usize,
    pub len: usize,
    /// As a block's.
    pub missing: usize,
}

#[derive(Default)]
pub struct Spares {
    by_size: BTreeMap<(usize, u64), Spare>,
    /// The sizes, by when they were freed.
    by_age: BTreeMap<u64, usize>,
    frees: u64,
    pub bytes: usize,
    pub missing: usize,
}

impl Spares {
    /// # Safety
    /// The pages must be the caller's to give up.
    pub unsafe fn add(&mut self, spare: Spare) {
        self.frees += 1;
        self.by_size.insert((spare.len, self.frees), spare);
        self.by_age.insert(self.frees, spare.len);
        self.bytes += spare.len;
        self.missing += spare.missing;
    }

    /// The latest of this size, which is the likeliest to be in the processor's cache.
    pub fn take(&mut self, len: usize) -> Option<Spare> {
        let (&key, _) = self.by_size.range((len, 0)..=(len, u64::MAX)).next_back()?;
        self.remove(key)
    }

    /// Gives back the oldest until this many bytes have gone. Says whether any did.
    pub fn release(&mut self, bytes: usize) -> bool {
        let before = self.bytes;
        while before - self.bytes < bytes
            && let Some((&age, &len)) = self.by_age.first_key_value()
            && let Some(spare) = self.remove((len, age))
        {
            // SAFETY: it was given up, and is no longer listed.
            unsafe { memory::release(spare.start..spare.start + spare.len) };
        }
        self.bytes < before
    }

    /// Finds out how much of each is resident.
    pub fn recount(&mut self) {
        if self.missing > 0 {
            for spare in self.by_size.values_mut().filter(|spare| spare.missing > 0) {
                spare.missing =
                    spare.len - memory::resident_bytes(spare.start..spare.start + spare.len);
            }
            self.missing = self.by_size.values().map(|spare| spare.missing).sum();
        }
    }

    fn remove(&mut self, key: (usize, u64)) -> Option<Spare> {
        let spare = self.by_size.remove(&key)?;
        self.by_age.remove(&key.1);
        self.bytes -= spare.len;
        self.missing -= spare.missing;
        Some(spare)
    }
}
