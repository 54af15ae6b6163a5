//! Failures on their way into and out of the shim.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The text of a C++ exception.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Thrown(pub String);

/// # Safety
/// `message` must be what a shim function has just returned: null, or a C string.
pub(super) unsafe fn checked(message: *const c_char) -> Result<(), Thrown> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: promised by the caller.
    Err(Thrown(unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned()))
}

/// `None` if `work` panics, which must not unwind into the shim.
#[inline]
pub(super) fn caught<R>(work: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// Lends the shim a message to throw. It is valid until this thread lends the next one.
pub(super) fn lend(message: &str) -> *const c_char {
    thread_local! {
        static LENT: Cell<Option<CString>> = const { Cell::new(None) };
    }
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    let pointer = message.as_ptr();
    LENT.try_with(|lent| lent.set(Some(message)))
        .map_or(c"failed while the thread was ending".as_ptr(), |()| pointer)
}
