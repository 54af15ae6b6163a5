//! What spilling needs of a storage, and of the host memory that it is copied to.

use std::ops::Range;

use crate::budget::Payer;

/// A storage that autograd has saved. Its methods are called only while it has a claim.
pub trait Storage: Send + 'static {
    /// Memory that no storage has yet.
    type Block;
    type Buffer: Buffer;
    /// What allocates for this storage. It stays usable without the storage's lock.
    type Source: Copy + Send + Sync;

    fn source(&self) -> Self::Source;

    /// Counts in the calling thread's accounts, and so may ask a spiller for room.
    fn allocate(source: Self::Source, bytes: usize) -> Option<Self::Block>;

    /// Gives `work` the calling thread's accounts, for host memory that a storage moves to.
    fn with_payer<R>(source: Self::Source, work: impl FnOnce(Payer<'_>) -> R) -> R;

    /// Pinned memory, from a cache that rounds each size up to a power of two. It counts nowhere.
    fn pin(source: Self::Source, bytes: usize) -> Option<Self::Buffer>;

    /// Gives back what is idle in that cache.
    fn empty_pinned_cache();

    /// # Safety
    /// The memory must outlive the buffer, and be used by nothing else during a copy.
    unsafe fn borrow(source: Self::Source, memory: Range<usize>) -> Self::Buffer;

    /// Whether it is certain that just this many tensors have it, and that nothing else can reach
    /// it.
    fn has_only(&self, users: usize) -> bool;

    /// Its size now. Whoever holds it may resize it.
    fn bytes(&self) -> usize;

    /// No more work can be queued on it until `note_use`.
    fn note_idle(&mut self) {}

    /// The calling thread is about to compute with it, on its current stream.
    fn note_use(&mut self);

    /// Waits for the work that is queued on an idle storage, and returns its address.
    fn wait_until_unused(&mut self) -> Result<usize, String>;

    /// Takes its memory away.
    ///
    /// # Safety
    /// Nothing may use it until it has been given a block, and the bytes have been read into that.
    unsafe fn detach(&mut self) -> Self::Block;

    /// Gives it memory again, and returns the address.
    fn attach(&mut self, block: Self::Block) -> usize;
}

/// Host memory, with one copy at a time to or from the device. That must finish before it is dropped.
pub trait Buffer: Send {
    fn address(&self) -> usize;

    /// # Safety
    /// The device must have as many bytes at `address`, unchanged until the copy has finished.
    unsafe fn start_filling(&mut self, address: usize) -> Result<(), String>;

    /// # Safety
    /// The device must have as many bytes at `address`, left alone until the copy has finished.
    unsafe fn start_returning(&mut self, address: usize) -> Result<(), String>;

    /// Waits for the copy, if there is one. It has finished then, whatever the outcome.
    fn finish(&mut self) -> Result<(), String>;
}
