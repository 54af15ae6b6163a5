//! What spilling needs of a storage.

use super::disk::Disk;
use super::replica::{Replica, Urgency};

/// A storage that autograd has saved. Its methods are called only while it has a claim.
pub(crate) trait Storage: Send + 'static {
    /// Memory that no storage has yet.
    type Block;
    /// What allocates for this storage. It stays usable without the storage's lock.
    type Source: Copy + Send + Sync;

    fn source(&self) -> Self::Source;

    /// Counts in the calling thread's accounts, and so may ask a spiller for room.
    fn allocate(source: Self::Source, bytes: usize) -> Option<Self::Block>;

    /// Whether it is certain that just this many tensors have it, and that nothing else can reach it.
    fn has_only(&self, users: usize) -> bool;

    /// Its size now. Whoever holds it may resize it.
    fn bytes(&self) -> usize;

    /// The calling thread is about to compute with it. A GPU's storage notes the stream.
    fn note_use(&mut self);

    /// Starts to copy it out. The CPU's storages go to `disk`.
    ///
    /// # Safety
    /// It must keep its memory, unchanged, until the replica has settled.
    unsafe fn write(&mut self, disk: &Disk, urgency: Urgency) -> Result<Box<dyn Replica>, String>;

    /// Takes its memory away.
    ///
    /// # Safety
    /// Nothing may use it until it has been given a block, and the bytes have been read into that.
    unsafe fn detach(&mut self) -> Self::Block;

    /// Gives it memory again, and returns the address.
    fn attach(&mut self, block: Self::Block) -> usize;
}
