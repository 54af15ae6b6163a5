//! Records which storages operators are given.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::thread::{self, ThreadId};

use crate::tensor::Native;

shim! {
    fn ta_start_recording() -> NonNull<c_void>;
    fn ta_stop_recording(operands: NonNull<c_void>, is_same_thread: bool);
    fn ta_record_operand(tensor: Native<'_>);
    fn ta_was_operand(operands: NonNull<c_void>, tensor: Native<'_>) -> bool;
    fn ta_hold_storage(operands: NonNull<c_void>, tensor: Native<'_>);
    fn ta_free_operands(operands: NonNull<c_void>);
}

/// A set of storages, held weakly. Dropping it can free those that it was told to hold.
pub struct Operands {
    raw: NonNull<c_void>,
    recording_on: Option<ThreadId>,
}

impl Operands {
    /// Starts to record this thread's operators.
    pub fn record() -> Self {
        // SAFETY: it has no preconditions.
        Self { raw: unsafe { ta_start_recording() }, recording_on: Some(thread::current().id()) }
    }

    pub fn is_recording(&self) -> bool {
        self.recording_on.is_some()
    }

    pub fn stop(&mut self) {
        if let Some(thread) = self.recording_on.take() {
            // SAFETY: the set is alive.
            unsafe { ta_stop_recording(self.raw, thread == thread::current().id()) };
        }
    }

    pub fn contains(&self, tensor: Native<'_>) -> bool {
        // SAFETY: both are alive.
        unsafe { ta_was_operand(self.raw, tensor) }
    }

    /// Keeps the tensor's storage for as long as this set lives.
    pub fn hold(&mut self, tensor: Native<'_>) {
        // SAFETY: both are alive.
        unsafe { ta_hold_storage(self.raw, tensor) }
    }
}

impl Drop for Operands {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: nothing records in it now, and it is freed once.
        unsafe { ta_free_operands(self.raw) }
    }
}

/// Adds a tensor to each set that is recording.
pub fn record(tensor: Native<'_>) {
    // SAFETY: the tensor is alive.
    unsafe { ta_record_operand(tensor) }
}
