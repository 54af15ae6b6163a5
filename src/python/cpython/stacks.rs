//! Frames that may move or return whenever Python code runs, so only copies of them are handed out.

use std::iter;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame};

use super::code::Origin;
use super::frame::{CallId, Frame, ThisThread};
use super::gil::CollectorPaused;
use super::object::{address, class_name, each_referent, is_of_heap_class};
use crate::leaks::Line;

/// What a frame held at one moment.
pub(crate) struct FrameSnapshot<'py> {
    pub(crate) origin: Origin,
    /// The address of its code.
    pub(crate) code: usize,
    pub(crate) variables: Vec<Local<'py>>,
    /// The names of a module or class body, then the globals.
    pub(crate) namespaces: Vec<Bound<'py, PyDict>>,
}

pub(crate) struct Local<'py> {
    pub(crate) name: Rc<str>,
    /// A cell is given as its contents, and its own address.
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) cell: Option<usize>,
}

impl<'py> FrameSnapshot<'py> {
    fn of(py: Python<'py>, frame: Frame) -> Option<Self> {
        let (code, mut variables) = (frame.code(py)?, Vec::new());
        for slot in 0..code.slots() {
            let Some(variable) = frame.variable(py, slot) else { continue };
            let cell = code.is_cell(slot).then(|| address(&variable.object));
            let mut add = |it: &Bound<'py, PyAny>| {
                variables.push(Local { name: code.slot_name(slot), object: it.clone(), cell });
            };
            if cell.is_some() {
                each_referent(&variable.object, add)
            } else {
                add(&variable.object)
            }
        }
        let namespaces = [frame.names(py).filter(|_| !code.is_function()), frame.globals(py)];
        let namespaces = namespaces.into_iter().flatten().map(|it| it.to_owned()).collect();
        Some(Self { origin: code.origin(), code: code.address(), variables, namespaces })
    }
}

/// `None` while the frame's function may still run.
pub(crate) fn finished_frame<'py>(object: &Bound<'py, PyFrame>) -> Option<FrameSnapshot<'py>> {
    // SAFETY: a finished function makes no progress, and any other is only asked whether it is one.
    let frame = Some(unsafe { Frame::of(object) }).filter(|frame| frame.has_finished())?;
    FrameSnapshot::of(object.py(), frame)
}

/// The frame of a generator or a coroutine, and the attribute that gives it.
pub(crate) fn suspended_frame<'py>(
    object: &Bound<'py, PyAny>,
) -> Option<(&'static str, FrameSnapshot<'py>)> {
    // A class of the user's may have one of these names too.
    let attribute = match &*(!is_of_heap_class(object)).then(|| class_name(object))? {
        "generator" => "gi_frame",
        "coroutine" => "cr_frame",
        "async_generator" => "ag_frame",
        _ => return None,
    };
    let frame = object.getattr(attribute).ok()?.cast_into::<PyFrame>().ok()?;
    // SAFETY: the GIL is held until the snapshot is made, so the function makes no progress.
    Some((attribute, FrameSnapshot::of(object.py(), unsafe { Frame::of(&frame) })?))
}

/// Whether this thread is inside a function with one of these names. It makes no Python object.
pub(crate) fn is_inside(py: Python<'_>, functions: &[&str]) -> bool {
    let mut running = ThisThread::attached(py).frames().filter_map(|frame| frame.code(py));
    running.any(|code| functions.contains(&code.function()))
}

/// The [operands](Frame::operands) of every running function, each with the line that uses it.
pub(crate) fn stack_values(py: Python<'_>) -> PyResult<Vec<(usize, Line)>> {
    let by_frame = read_stacks(py, |frame, _| {
        let line = frame.code(py)?.line(frame.position());
        Some(frame.operands(py).map(|operand| (operand, line.clone())).collect::<Vec<_>>())
    });
    Ok(by_frame?.concat())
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
