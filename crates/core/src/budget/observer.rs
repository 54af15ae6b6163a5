//! How others follow an account's blocks.

use std::any::Any;

use super::device::Device;
use super::refusal::{Failure, OverLimit};

/// Hears of each block that is charged to an account, or to one inside it.
///
/// Any thread may call it, without the GIL and under libtorch's locks, but under none of ours.
pub trait Observer: Any + Send + Sync {
    /// It may not be told of smaller blocks, which then cost no more than without it.
    fn smallest_block(&self) -> usize {
        0
    }

    /// Runs on the thread that allocates. Returns a note, which stays with the block, or `None` to
    /// hear no more of it.
    fn charged(&self, device: Device, bytes: usize) -> Option<u64>;

    /// The block is being freed. On a GPU this runs under the lock of torch's allocator, so
    /// it must not call libtorch, nor wait for a thread that does.
    fn refunded(&self, note: u64, device: Device, bytes: usize);

    /// The block has moved to disk, and does not count until it is back. If it is freed meanwhile,
    /// that is for zero bytes.
    fn moved_out(&self, _note: u64, _bytes: usize) {}

    fn moved_in(&self, _note: u64, _bytes: usize) {}

    /// A limit is about to refuse. `true` has the allocation tried again, and an error takes the
    /// refusal's place.
    fn make_room(&self, _over: &OverLimit) -> Result<bool, Failure> {
        Ok(false)
    }

    /// The same, when the limits have admitted a request and the GPU itself has no room for it.
    fn make_room_on_card(&self, _device: Device, _bytes: usize) -> Result<bool, Failure> {
        Ok(false)
    }

    /// A request has failed for good, whatever the cause. Runs on the thread that made it.
    fn refused(&self, _device: Device, _bytes: usize) {}

    /// A sentence to add to a refusal that stands.
    fn explain(&self, _over: &OverLimit) -> Option<String> {
        None
    }

    /// The same, for the error of a GPU that stays full.
    fn explain_full_card(&self, _device: Device) -> Option<String> {
        None
    }
}
