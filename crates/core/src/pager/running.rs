//! The operators that this thread is inside, and the blocks that they have pinned.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

thread_local! {
    static RUNNING: RefCell<Running> = const { RefCell::new(Running { frames: Vec::new(), pins: Vec::new() }) };
}

struct Running {
    frames: Vec<Frame>,
    pins: Vec<Pin>,
}

struct Frame {
    name: *const c_char,
    first_pin: usize,
}

/// A block's address and id. It may have been freed since.
pub type Pin = (usize, u64);

/// `None` on a thread that is ending.
fn with<R>(work: impl FnOnce(&mut Running) -> R) -> Option<R> {
    RUNNING.try_with(|running| work(&mut running.borrow_mut())).ok()
}

/// # Safety
/// The name must last until the matching [`leave`].
pub unsafe fn enter(name: *const c_char) {
    with(|it| it.frames.push(Frame { name, first_pin: it.pins.len() }));
}

/// Returns the operator's pins.
pub fn leave() -> Vec<Pin> {
    with(|it| Some(it.pins.split_off(it.frames.pop()?.first_pin))).flatten().unwrap_or_default()
}

/// Says `false` outside operators.
pub fn pin(pin: Pin) -> bool {
    with(|it| it.frames.last().map(|_| it.pins.push(pin))).flatten().is_some()
}

pub fn has(pin: Pin) -> bool {
    with(|it| it.pins.contains(&pin)) == Some(true)
}

pub fn pins() -> Vec<Pin> {
    with(|it| it.pins.clone()).unwrap_or_default()
}

/// Tells the innermost operator from others. It is zero outside them.
pub fn innermost() -> usize {
    with(|it| it.frames.last().map(|frame| frame.name as usize)).flatten().unwrap_or(0)
}

/// The one that the program called.
pub fn outermost_name() -> Option<String> {
    // SAFETY: the operator is still running.
    let name = |frame: &Frame| unsafe { CStr::from_ptr(frame.name) }.to_string_lossy().into_owned();
    with(|it| it.frames.first().map(name))?
}
