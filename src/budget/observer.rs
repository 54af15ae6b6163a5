//! How others follow an account's blocks.

use std::any::Any;
use std::iter;
use std::sync::Arc;

use super::device::Device;
use super::refusal::OverLimit;

/// Hears of each block that is charged to an account, or to one inside it.
///
/// Any thread may call it, without the GIL and under libtorch's locks, but under none of ours.
pub(crate) trait Observer: Any + Send + Sync {
    /// It may not be told of smaller blocks, which then cost no more than without it.
    #[cfg(extension)]
    fn smallest_block(&self) -> usize {
        0
    }

    /// Runs on the thread that allocates. Returns a note, which stays with the block, or `None` to
    /// hear no more of it.
    fn charged(&self, device: Device, bytes: usize) -> Option<u64>;

    /// The block is being freed or kept. On a GPU this runs under the lock of torch's allocator, so
    /// it must not call libtorch, nor wait for a thread that does.
    fn refunded(&self, note: u64, device: Device, bytes: usize);

    /// A limit is about to refuse. `true` has the allocation tried again, and an error's text takes
    /// the refusal's place.
    fn make_room(&self, _over: &OverLimit) -> Result<bool, String> {
        Ok(false)
    }

    /// A sentence to add to a refusal that stands.
    fn explain(&self, _over: &OverLimit) -> Option<String> {
        None
    }
}

/// An account's own observers, then those of the accounts around it.
#[derive(Clone, Default)]
pub(super) struct Observers(Option<Arc<(Arc<dyn Observer>, Observers)>>);

impl Observers {
    #[cfg(extension)]
    pub(super) fn push(&mut self, observer: Arc<dyn Observer>) {
        *self = Self(Some(Arc::new((observer, self.clone()))));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<dyn Observer>> {
        iter::successors(self.0.as_deref(), |(_, outer)| outer.0.as_deref()).map(|it| &it.0)
    }
}

impl Drop for Observers {
    /// In a loop, since there may be too many to recurse through.
    #[inline]
    fn drop(&mut self) {
        while let Some((_, mut outer)) = self.0.take().and_then(Arc::into_inner) {
            self.0 = outer.0.take();
        }
    }
}
