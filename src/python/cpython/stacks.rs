//! Frames that may move or return whenever Python code runs, so only copies of them are handed out.

use std::ffi::c_ulong;
use std::iter;
use std::ptr::NonNull;
use std::rc::Rc;

use pyo3::ffi::{self, PyThreadState};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame};

use super::code::Origin;
use super::frame::Frame;
use super::gil::CollectorPaused;
use super::object::each_referent;

unsafe extern "C" {
    fn ta_thread_pthread(thread: *mut PyThreadState) -> c_ulong;
    fn ta_thread_kernel_id(thread: *mut PyThreadState) -> c_ulong;
}

/// What a frame held at one moment.
pub(crate) struct FrameSnapshot<'py> {
    pub(crate) origin: Origin,
    /// A cell is given as its contents.
    pub(crate) variables: Vec<(Rc<str>, Bound<'py, PyAny>)>,
    /// The names of a module or class body, then the globals.
    pub(crate) namespaces: Vec<Bound<'py, PyDict>>,
}

impl<'py> FrameSnapshot<'py> {
    fn of(py: Python<'py>, frame: Frame) -> Option<Self> {
        let (code, mut variables) = (frame.code(py)?, Vec::new());
        for slot in 0..code.slots() {
            let Some(variable) = frame.variable(py, slot) else { continue };
            let mut add =
                |it: &Bound<'py, PyAny>| variables.push((code.slot_name(slot), it.clone()));
            if code.is_cell(slot) {
                each_referent(&variable.object, add)
            } else {
                add(&variable.object)
            }
        }
        let namespaces = [frame.names(py).filter(|_| !code.is_function()), frame.globals(py)];
        let namespaces = namespaces.into_iter().flatten().map(|it| it.to_owned()).collect();
        Some(Self { origin: code.origin(), variables, namespaces })
    }
}

/// `None` while the frame's function may still run.
pub(crate) fn finished_frame<'py>(object: &Bound<'py, PyFrame>) -> Option<FrameSnapshot<'py>> {
    // SAFETY: a finished function makes no progress, and any other is only asked whether it is one.
    let frame = Some(unsafe { Frame::of(object) }).filter(|frame| frame.has_finished())?;
    FrameSnapshot::of(object.py(), frame)
}

/// The frames of every thread: this one's first, and each from the innermost outwards.
pub(crate) fn running_frames(py: Python<'_>) -> Vec<FrameSnapshot<'_>> {
    let _paused = CollectorPaused::new(py);
    // SAFETY: the GIL is held, and no Python code runs here.
    let stacks = iter::once(unsafe { ffi::PyThreadState_Get() })
        .chain(other_states(py))
        .flat_map(|it| unsafe { Frame::stack_of(it) });
    stacks.filter_map(|frame| FrameSnapshot::of(py, frame)).collect()
}

/// Another thread that is running Python code.
pub(crate) struct OtherThread {
    /// For each frame, innermost first. See [`Frame::operands`].
    pub(crate) operands: Vec<Vec<usize>>,
    pub(crate) kernel_id: u64,
    pub(crate) pthread: libc::pthread_t,
}

impl OtherThread {
    pub(crate) fn all(py: Python<'_>) -> Vec<Self> {
        // SAFETY: the GIL is held, and no Python code runs here.
        let read = |state| unsafe {
            let operands = Frame::stack_of(state).map(|it| it.operands(py).collect()).collect();
            Self {
                operands,
                kernel_id: ta_thread_kernel_id(state),
                pthread: ta_thread_pthread(state),
            }
        };
        other_states(py).map(read).filter(|thread| !thread.operands.is_empty()).collect()
    }
}

fn other_states(_py: Python<'_>) -> impl Iterator<Item = *mut PyThreadState> {
    // SAFETY: Python threads leave the list only while they hold the GIL.
    unsafe {
        let first = NonNull::new(ffi::PyInterpreterState_ThreadHead(ffi::PyInterpreterState_Get()));
        let all = iter::successors(first, |it| NonNull::new(ffi::PyThreadState_Next(it.as_ptr())));
        all.map(NonNull::as_ptr).filter(|&state| state != ffi::PyThreadState_Get())
    }
}
