//! Where the CPU's storages go: unlinked files, and a thread that writes and reads them.
//!
//! Large storages bypass the page cache. That costs the CPU no copy, and keeps them out of RAM,
//! which is what they were moved for. Small ones would each wait for the device, so they go through
//! the cache. So does everything on a slow disk, where spare RAM is worth using if there is any.

mod extents;
mod folder;
mod store;
mod transfer;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use self::store::{Speed, Store};
use self::transfer::{LARGEST_CACHED, OnDisk};
use super::fork::lock;
use super::replica::{Replica, Urgency};

pub(crate) struct Disk {
    folder: OnceLock<Result<PathBuf, String>>,
    speed: Arc<Speed>,
    /// The cached one, then the direct one. Each closes as its last storage leaves.
    stores: [Mutex<Weak<Store>>; 2],
}

impl Disk {
    pub(super) fn new(folder: Option<PathBuf>, is_slow: bool) -> Self {
        let folder = folder.map_or_else(OnceLock::new, |folder| OnceLock::from(Ok(folder)));
        Self { folder, speed: Arc::new(Speed::new(is_slow)), stores: Default::default() }
    }

    pub(super) fn is_slow(&self) -> bool {
        self.speed.is_slow()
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
        let store = self.store(bytes > LARGEST_CACHED && !self.is_slow())?;
        // SAFETY: promised by the caller.
        Ok(Box::new(unsafe { OnDisk::write(store, address, bytes, urgency) }))
    }

    fn store(&self, is_direct: bool) -> Result<Arc<Store>, String> {
        let mut slot = lock(&self.stores[usize::from(is_direct)]);
        if let Some(store) = slot.upgrade().filter(|store| !store.is_shared()) {
            return Ok(store);
        }
        let folder = self.folder.get_or_init(folder::choose).clone()?;
        let store = Arc::new(Store::create(folder, is_direct.then(|| self.speed.clone()))?);
        *slot = Arc::downgrade(&store);
        Ok(store)
    }
}
