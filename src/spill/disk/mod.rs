//! Where the CPU's storages go: unlinked files, and a thread that writes and reads them.
//!
//! While the machine has memory to spare, the page cache is faster than any disk, and the kernel
//! takes it back when others need it. Once a pass finds that its file did not stay there, the next
//! ones bypass the cache. That costs the CPU no copy, and pushes nothing else out.

mod extents;
mod folder;
mod idle;
mod open;
mod store;
mod stripes;
mod transfer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;

use self::store::{Mode, Store};
use self::transfer::{LARGEST_CACHED, OnDisk};
use super::fork::lock;
use super::replica::{Replica, Urgency};
use crate::os::openmp;

/// After so many passes the cache is tried again, since memory may have become free.
const DIRECT_PASSES: u32 = 64;
/// The most threads that write to the page cache at once. Each needs a file.
const MOST_WRITERS: usize = 4;

/// What one pass of a line tells the next about its files.
#[derive(Clone, Copy, Default)]
pub(super) struct Experience {
    /// How many more passes bypass the page cache.
    direct_passes: u32,
    was_large: bool,
}

pub(crate) struct Disk {
    folder: OnceLock<Result<PathBuf, String>>,
    experience: Experience,
    is_open: AtomicBool,
    cores: OnceLock<usize>,
    /// The cached one, then the direct one.
    slots: [Mutex<Slot>; 2],
}

#[derive(Default)]
struct Slot {
    store: Weak<Store>,
    /// Until the pass ends. From then on, the file closes as its last storage leaves.
    held: Option<Arc<Store>>,
}

impl Disk {
    pub(super) fn new(folder: Option<PathBuf>, experience: Experience) -> Self {
        let folder = folder.map_or_else(OnceLock::new, |folder| OnceLock::from(Ok(folder)));
        let (cores, slots) = Default::default();
        Self { folder, experience, is_open: AtomicBool::new(true), cores, slots }
    }

    /// Starts to write.
    ///
    /// # Safety
    /// The memory must stay valid until the replica has settled.
    pub(crate) unsafe fn write(
        &self,
        address: usize,
        bytes: usize,
        urgency: Urgency,
    ) -> Result<Box<dyn Replica>, String> {
        let cores =
            *self.cores.get_or_init(|| thread::available_parallelism().map_or(1, usize::from));
        let (team, Experience { direct_passes, was_large }) =
            (openmp::team_size(), self.experience);
        let has_spare_core = team < cores;
        let store = self.store(match direct_passes {
            0 if was_large && !has_spare_core => Mode::Cached(team.min(MOST_WRITERS)),
            1.. if bytes > LARGEST_CACHED => Mode::Direct,
            _ => Mode::Cached(1),
        })?;
        // SAFETY: promised by the caller.
        Ok(Box::new(unsafe { OnDisk::write(store, address, bytes, urgency, has_spare_core) }))
    }

    /// Leaves the files open for a moment, for a pass that is expected soon.
    pub(super) fn keep_files(&self) {
        self.slots.iter().filter_map(|slot| lock(slot).held.clone()).for_each(idle::keep);
    }

    pub(super) fn close(&self) -> Experience {
        self.is_open.store(false, Relaxed);
        let [cached, _] = self.slots.each_ref().map(|slot| lock(slot).held.take());
        let direct_passes = match self.experience.direct_passes {
            0 if cached.as_ref().is_some_and(|store| store.missed_the_cache()) => DIRECT_PASSES,
            passes => passes.saturating_sub(1),
        };
        Experience { direct_passes, was_large: cached.is_some_and(|store| store.is_large()) }
    }

    fn store(&self, mode: Mode) -> Result<Arc<Store>, String> {
        let mut slot = lock(&self.slots[usize::from(mode == Mode::Direct)]);
        if let Some(store) = slot.store.upgrade().filter(|store| !store.is_shared()) {
            return Ok(store);
        }
        let folder = self.folder.get_or_init(folder::choose).clone()?;
        let store = open::store_in(folder, mode)?;
        store.begin_pass();
        slot.store = Arc::downgrade(&store);
        slot.held = self.is_open.load(Relaxed).then(|| store.clone());
        Ok(store)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn write(disk: &Disk, memory: &[u8]) -> Box<dyn Replica> {
        // SAFETY: it is settled before the memory goes.
        let written = unsafe { disk.write(memory.as_ptr() as usize, memory.len(), Urgency::Now) };
        let mut replica = written.unwrap();
        replica.finish().unwrap();
        replica
    }

    #[test]
    fn bytes_come_back_through_the_cache_and_past_it() {
        for (direct_passes, next) in [(0, 0), (2, 1)] {
            let disk = Disk::new(None, Experience { direct_passes, was_large: false });
            let memory: Vec<_> = (0..3 * MIB + 5).map(|it| (it % 251) as u8).collect();
            let (mut replica, mut found) = (write(&disk, &memory), vec![0; memory.len()]);
            // SAFETY: as above.
            unsafe { replica.read(found.as_mut_ptr() as usize, Urgency::Ahead) }.unwrap();
            assert!(replica.finish().is_ok() && found == memory);
            assert_eq!(disk.close().direct_passes, next);
        }
    }
}
