//! What spilling needs of the place that a storage moves to.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// The caller is about to wait for it.
    Now,
    /// It should run while the caller computes.
    Ahead,
}

/// A storage's bytes in another place. It has one transfer at a time, and starts with the write.
/// Dropping it settles it.
pub(crate) trait Replica: Send {
    /// Starts to copy the bytes back.
    ///
    /// # Safety
    /// The write must have succeeded. The memory must be as large as the storage was, and be left
    /// alone until this has settled.
    unsafe fn read(&mut self, address: usize, urgency: Urgency) -> Result<(), String>;

    /// Waits for the transfer to end. That settles it, whatever the outcome.
    fn finish(&mut self) -> Result<(), String>;

    /// Settles it as soon as it can, which may leave the transfer undone.
    fn cancel(&mut self);

    /// Not if the read would only start once it is waited for.
    fn is_worth_reading_ahead(&self) -> bool {
        true
    }
}
