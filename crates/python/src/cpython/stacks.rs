//! Frames that may move or return whenever Python code runs, so only copies of them are handed out.

use std::iter;
use std::rc::Rc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyFunction};
use rustc_hash::FxHashSet;
use torcharena_core::leaks::Line;

use super::code::Origin;
use super::frame::{CallId, Frame, ThisThread};
use super::gil::CollectorPaused;
use super::object::{
    address, class_name, each_referent, has_weak_references, is_of_heap_class, reference_count,
};

/// What a frame held at one moment.
pub struct FrameSnapshot<'py> {
    pub origin: Origin,
    /// The address of its code.
    pub code: usize,
    pub variables: Vec<Local<'py>>,
    /// The names of a module or class body, then the globals.
    pub namespaces: Vec<Bound<'py, PyDict>>,
}

pub struct Local<'py> {
    pub name: Rc<str>,
    /// A cell is given as its contents, and its own address.
    pub object: Bound<'py, PyAny>,
    pub cell: Option<usize>,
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
pub fn finished_frame<'py>(object: &Bound<'py, PyFrame>) -> Option<FrameSnapshot<'py>> {
    // SAFETY: a finished function makes no progress, and any other is only asked whether it is one.
    let frame = Some(unsafe { Frame::of(object) }).filter(|frame| frame.has_finished())?;
    FrameSnapshot::of(object.py(), frame)
}

/// Lets go of all that a finished call still holds. A running one is left as it is.
pub fn clear_finished_frame(frame: &Bound<'_, PyFrame>) {
    if finished_frame(frame).is_none() || frame.call_method0("clear").is_err() {
        return;
    }
    // Before 3.13, this brings the copy that `locals()` made up to date.
    drop(frame.getattr("f_locals"));
    // A nested function that only its own call holds, as a module with hooks is run by, still has
    // its parent's variables in its closure.
    let mut functions = Vec::new();
    each_referent(frame, |it| {
        let is_only_here = it.is_exact_instance_of::<PyFunction>() && reference_count(it) == 1;
        functions.extend(is_only_here.then(|| it.clone()));
    });
    for function in functions.iter().filter(|it| !has_weak_references(it)) {
        // SAFETY: it is a function, and nothing can call it again.
        unsafe { ffi::PyFunction_SetClosure(function.as_ptr(), ffi::Py_None()) };
    }
}

/// The frame of a generator or a coroutine, and the attribute that gives it.
pub fn suspended_frame<'py>(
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

/// The [operands](Frame::operands) of every running function, each with the line that uses it.
pub fn stack_values(py: Python<'_>) -> PyResult<Vec<(usize, Line)>> {
    let by_frame = read_stacks(py, |frame, _| {
        let line = frame.code(py)?.line(frame.position());
        Some(frame.operands(py).map(|operand| (operand, line.clone())).collect::<Vec<_>>())
    });
    Ok(by_frame?.concat())
}

/// The frames of every thread: this one's first, and each from the innermost outwards.
pub fn running_frames(py: Python<'_>) -> PyResult<Vec<FrameSnapshot<'_>>> {
    read_stacks(py, |frame, _| FrameSnapshot::of(py, frame))
}

/// Where a frame stood at one moment.
pub struct RunningCall {
    pub call: CallId,
    pub position: usize,
    /// See [`Frame::operands`].
    pub operands: Vec<usize>,
    /// No Python frame lies inside it, so it is running, or its native callee is.
    pub is_innermost: bool,
}

/// All threads' calls, but for the one that has called the extension.
pub fn running_calls(py: Python<'_>) -> PyResult<Vec<RunningCall>> {
    let caller = ThisThread::attached(py).frames().next().map(Frame::call);
    read_stacks(py, |frame, is_innermost| {
        let (call, position) = (frame.call(), frame.position());
        let operands = frame.operands(py).collect();
        (Some(call) != caller).then_some(RunningCall { call, position, operands, is_innermost })
    })
}

/// The addresses of the objects that other threads have passed to the native calls they are in.
pub fn operands_of_other_threads(py: Python<'_>) -> PyResult<FxHashSet<usize>> {
    with_other_threads(py, |tops| tops.iter().flat_map(|frame| frame.operands(py)).collect())
}

/// `read` is also told whether the frame is its thread's innermost. It must run no Python code.
fn read_stacks<T>(py: Python<'_>, read: impl Fn(Frame, bool) -> Option<T>) -> PyResult<Vec<T>> {
    with_other_threads(py, |others| {
        let tops = ThisThread::attached(py).frames().take(1).chain(others.iter().copied());
        let frames = tops.flat_map(|top| iter::successors(Some(top), |it| it.caller()).enumerate());
        frames.filter_map(|(depth, frame)| read(frame, depth == 0)).collect()
    })
}

/// Gives `read`, which must run no Python code, the innermost frame of each other thread.
fn with_other_threads<R>(py: Python<'_>, read: impl FnOnce(&[Frame]) -> R) -> PyResult<R> {
    let (_paused, this) = (CollectorPaused::new(py), ThisThread::attached(py));
    if this.is_the_only_one() {
        return Ok(read(&[]));
    }
    // Threads join the interpreter's list without the GIL, under a lock that only this takes.
    let threads = py.import("sys")?.call_method0("_current_frames")?.cast_into::<PyDict>()?;
    let objects: Vec<_> =
        threads.values().iter().filter_map(|it| it.cast_into::<PyFrame>().ok()).collect();
    // SAFETY: the GIL is held from here on, so no other thread makes progress.
    let mut tops: Vec<_> = objects.iter().map(|object| unsafe { Frame::of(object) }).collect();
    let own = this.frames().next().map(Frame::call);
    tops.retain(|frame| !frame.has_finished() && Some(frame.call()) != own);
    Ok(read(&tops))
}
