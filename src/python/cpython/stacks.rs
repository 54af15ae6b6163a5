//! Frames that may move or return whenever Python code runs, so only copies of them are handed out.

use std::iter;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame};

use super::code::Origin;
use super::frame::{CallId, Frame, ThisThread};
use super::gil::CollectorPaused;
use super::object::each_referent;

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
pub(crate) fn running_frames(py: Python<'_>) -> PyResult<Vec<FrameSnapshot<'_>>> {
    read_stacks(py, |frame, _| FrameSnapshot::of(py, frame))
}

/// Where a frame stood at one moment.
pub(crate) struct RunningCall {
    pub(crate) call: CallId,
    pub(crate) position: usize,
    /// See [`Frame::operands`].
    pub(crate) operands: Vec<usize>,
    /// No Python frame lies inside it, so it is running, or its native callee is.
    pub(crate) is_innermost: bool,
}

/// All threads' calls, but for the one that has called the extension.
pub(crate) fn running_calls(py: Python<'_>) -> PyResult<Vec<RunningCall>> {
    let caller = ThisThread::attached(py).frames().next().map(Frame::call);
    read_stacks(py, |frame, is_innermost| {
        let (call, position) = (frame.call(), frame.position());
        (Some(call) != caller).then(|| RunningCall {
            call,
            position,
            operands: frame.operands(py).collect(),
            is_innermost,
        })
    })
}

/// `read` is also told whether the frame is its thread's innermost. It must run no Python code.
fn read_stacks<T>(py: Python<'_>, read: impl Fn(Frame, bool) -> Option<T>) -> PyResult<Vec<T>> {
    let _paused = CollectorPaused::new(py);
    // Threads join the interpreter's list without the GIL, under a lock that only this takes.
    let threads = py.import("sys")?.call_method0("_current_frames")?.cast_into::<PyDict>()?;
    let objects: Vec<_> =
        threads.values().iter().filter_map(|it| it.cast_into::<PyFrame>().ok()).collect();
    let own = ThisThread::attached(py).frames().next();
    // SAFETY: the GIL is held from here on, so no other thread makes progress.
    let others = objects.iter().map(|object| unsafe { Frame::of(object) });
    let others =
        others.filter(|frame| !frame.has_finished() && Some(frame.call()) != own.map(Frame::call));
    let stacks =
        own.into_iter().chain(others).map(|top| iter::successors(Some(top), |it| it.caller()));
    Ok(stacks
        .flat_map(Iterator::enumerate)
        .filter_map(|(depth, frame)| read(frame, depth == 0))
        .collect())
}
