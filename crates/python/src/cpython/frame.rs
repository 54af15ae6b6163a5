//! The calling thread's frames, read in place.

use std::ffi::{c_int, c_void};
use std::iter;
use std::marker::PhantomData;
use std::ptr::NonNull;

use pyo3::ffi::{self, PyObject, PyThreadState};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame};
use torcharena_core::leaks::Line;

use super::code::{Code, Origin, native_line};

type RawFrame = NonNull<c_void>;

unsafe extern "C" {
    fn ta_thread_frame(thread: *mut PyThreadState) -> Option<RawFrame>;
    fn ta_thread_context(thread: *mut PyThreadState) -> *mut PyObject;
    fn ta_has_frame_hook() -> bool;
    fn ta_frame_of(object: *mut PyObject) -> RawFrame;
    fn ta_frame_caller(frame: RawFrame) -> Option<RawFrame>;
    fn ta_frame_code(frame: RawFrame) -> *mut PyObject;
    fn ta_frame_position(frame: RawFrame) -> c_int;
    fn ta_frame_names(frame: RawFrame) -> *mut PyObject;
    fn ta_frame_globals(frame: RawFrame) -> *mut PyObject;
    fn ta_frame_has_finished(frame: RawFrame) -> bool;
    fn ta_frame_slot(frame: RawFrame, index: c_int, borrowed: *mut bool) -> *mut PyObject;
    fn ta_frame_stack_end(frame: RawFrame) -> c_int;
}

/// The calling thread, during one native call. Its Python frames cannot return before that does.
#[derive(Clone, Copy)]
pub struct ThisThread<'call>(NonNull<PyThreadState>, PhantomData<&'call ()>);

impl<'call> ThisThread<'call> {
    #[inline]
    pub fn attached(_py: Python<'call>) -> Self {
        // SAFETY: a thread that holds the GIL has a state.
        Self(unsafe { NonNull::new_unchecked(ffi::PyThreadState_Get()) }, PhantomData)
    }

    /// Needs no GIL, since only its own thread changes a thread's frames and context.
    /// Gives `None` on a thread that Python does not know.
    #[inline(always)]
    pub fn with<R>(work: impl FnOnce(ThisThread<'_>) -> R) -> Option<R> {
        // SAFETY: it reads a thread-specific key, and may be called without the GIL.
        let state = NonNull::new(unsafe { ffi::PyGILState_GetThisThreadState() })?;
        Some(work(ThisThread(state, PhantomData)))
    }

    /// From the innermost outwards.
    #[inline]
    pub fn frames(self) -> impl Iterator<Item = Frame<'call>> {
        // SAFETY: see the type.
        let mut next =
            unsafe { ta_thread_frame(self.0.as_ptr()) }.map(|raw| Frame(raw, PhantomData));
        // Unlike `successors`, this looks for a caller only when one is asked for.
        let mut has_started = false;
        iter::from_fn(move || {
            if std::mem::replace(&mut has_started, true) {
                next = next?.caller();
            }
            next
        })
    }

    /// A thread that joins meanwhile has no frames before it has had the GIL.
    pub(super) fn is_the_only_one(self) -> bool {
        let state = self.0.as_ptr();
        // SAFETY: it reads this thread's own state and interpreter, and only compares what it
        // finds.
        unsafe {
            ffi::PyInterpreterState_ThreadHead(ffi::PyInterpreterState_Get()) == state
                && ffi::PyThreadState_Next(state).is_null()
        }
    }

    /// Identifies the `contextvars` context, of which each asyncio task has its own.
    #[inline]
    pub fn context_id(self) -> usize {
        // SAFETY: see the type.
        unsafe { ta_thread_context(self.0.as_ptr()) as usize }
    }

    pub fn context(py: Python<'call>) -> PyResult<Bound<'call, PyAny>> {
        let thread = Self::attached(py);
        // SAFETY: the GIL is held. Copying makes the thread's context if it has none yet.
        unsafe {
            if thread.context_id() == 0 {
                Bound::from_owned_ptr_or_err(py, ffi::PyContext_CopyCurrent())?;
            }
            Ok(Bound::from_borrowed_ptr(py, thread.context_id() as *mut PyObject))
        }
    }

    /// A dictionary that Python clears as the thread ends, before `join` returns.
    pub fn storage(py: Python<'call>) -> Option<Bound<'call, PyAny>> {
        // SAFETY: the GIL is held, and the thread's state keeps its dictionary alive.
        unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyThreadState_GetDict()) }
    }
}

/// A frame that stays where it is for `'call`. To remember one for longer, take its [`CallId`].
// The lifetime rejects `Python::attach(|py| ThisThread::attached(py).frames().next())`.
#[derive(Clone, Copy)]
pub struct Frame<'call>(RawFrame, PhantomData<&'call ()>);

/// Names a call, and is only good to compare. A frame's address alone is soon reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallId {
    frame: usize,
    code: usize,
}

impl CallId {
    /// Whether it is a call of the function with this code object.
    pub fn runs(self, code: &Bound<'_, PyAny>) -> bool {
        self.code == code.as_ptr() as usize
    }
}

pub struct Variable<'py> {
    pub object: Bound<'py, PyAny>,
    /// The frame's own slot adds nothing to the object's reference count.
    pub is_borrowed: bool,
}

impl<'call> Frame<'call> {
    /// # Safety
    /// The frame's function must make no progress while the result is in use.
    pub(super) unsafe fn of(object: &'call Bound<'_, PyFrame>) -> Self {
        // SAFETY: the object is a frame.
        Self(unsafe { ta_frame_of(object.as_ptr()) }, PhantomData)
    }

    #[inline]
    pub fn caller(self) -> Option<Self> {
        // SAFETY: a caller outlasts its callee.
        unsafe { ta_frame_caller(self.0) }.map(|raw| Self(raw, PhantomData))
    }

    #[inline]
    pub fn code(self, py: Python<'call>) -> Option<Code<'call>> {
        // SAFETY: the frame keeps its code alive.
        unsafe { Code::of(py, ta_frame_code(self.0)) }
    }

    #[inline]
    pub fn call(self) -> CallId {
        // SAFETY: see the type.
        CallId { frame: self.0.as_ptr() as usize, code: unsafe { ta_frame_code(self.0) } as usize }
    }

    /// It needs no GIL.
    #[inline]
    pub fn code_address(self) -> usize {
        self.call().code
    }

    /// For a method, the address of `self` or of its cell. It needs no GIL.
    ///
    /// # Safety
    /// The frame's code must have a variable.
    pub unsafe fn first_variable_address(self) -> usize {
        self.slot(0).0 as usize
    }

    /// The running instruction, in code units.
    #[inline]
    pub fn position(self) -> usize {
        // SAFETY: see the type.
        unsafe { ta_frame_position(self.0) }.max(0) as usize
    }

    pub(super) fn has_finished(self) -> bool {
        // SAFETY: see the type.
        unsafe { ta_frame_has_finished(self.0) }
    }

    /// The namespace of a module or class body, or a function's `locals()` snapshot.
    pub fn names<'py>(self, py: Python<'py>) -> Option<Borrowed<'call, 'py, PyDict>> {
        // SAFETY: the frame keeps it alive, and never replaces it.
        unsafe { Borrowed::from_ptr_or_opt(py, ta_frame_names(self.0)) }?.cast().ok()
    }

    pub fn globals<'py>(self, py: Python<'py>) -> Option<Borrowed<'call, 'py, PyDict>> {
        // SAFETY: as above.
        unsafe { Borrowed::from_ptr_or_opt(py, ta_frame_globals(self.0)) }?.cast().ok()
    }

    /// A variable, by its index among the code's slots.
    pub fn variable<'py>(self, py: Python<'py>, index: usize) -> Option<Variable<'py>> {
        self.code(py).filter(|code| index < code.slots())?;
        let (object, is_borrowed) = self.slot(index);
        // SAFETY: a variable is null or a live object.
        let object = unsafe { Bound::from_borrowed_ptr_or_opt(py, object) }?;
        Some(Variable { object, is_borrowed })
    }

    /// The addresses on the value stack, operands of the running instruction included.
    /// They may be of objects that the instruction has already freed.
    pub fn operands(self, py: Python<'call>) -> impl Iterator<Item = usize> {
        let range = self.code(py).map_or(0..0, |code| {
            // SAFETY: see the type.
            let saved = usize::try_from(unsafe { ta_frame_stack_end(self.0) });
            code.slots()..saved.unwrap_or_else(|_| code.slots() + code.depth_at(self.position()))
        });
        range.map(move |index| self.slot(index).0 as usize)
    }

    /// The addresses on the value stack that hold no reference of their own.
    pub fn borrowed_operands(self, py: Python<'call>) -> impl Iterator<Item = usize> {
        // SAFETY: see the type. Versions that borrow always save the end of the stack.
        let end = unsafe { ta_frame_stack_end(self.0) }.max(0) as usize;
        let start = if end == 0 { 0 } else { self.code(py).map_or(end, Code::slots) };
        let slots = (start..end).map(move |index| self.slot(index));
        slots.filter(|(_, is_borrowed)| *is_borrowed).map(|(object, _)| object as usize)
    }

    fn slot(self, index: usize) -> (*mut PyObject, bool) {
        let mut is_borrowed = false;
        // SAFETY: callers stay within the frame's variables and stack.
        (unsafe { ta_frame_slot(self.0, index as c_int, &mut is_borrowed) }, is_borrowed)
    }
}

/// Whether something, such as `torch.compile`, is intercepting the frames of some thread.
pub fn is_under_frame_hook(_py: Python<'_>) -> bool {
    // SAFETY: the GIL is held.
    unsafe { ta_has_frame_hook() }
}

/// The innermost line that is the user's, or the one that started the thread's work, or failing those
/// a library's other than torch. `trusted_file` counts as the user's even if it is installed.
#[inline(always)]
pub fn user_line(py: Python<'_>, trusted_file: Option<&str>) -> Line {
    let mut best: Option<(Frame, Code)> = None;
    for frame in ThisThread::attached(py).frames() {
        let Some(code) = frame.code(py) else { continue };
        if code.origin() == Origin::User || trusted_file == Some(code.file()) {
            return code.line(frame.position()).clone();
        }
        if best.is_none_or(|(_, best)| best.origin() == Origin::Internal) {
            best = Some((frame, code));
        }
    }
    if let Some(starter) = super::starter::starter() {
        return super::code::line_at(py, &starter);
    }
    best.map_or_else(|| native_line(py), |(frame, code)| code.line(frame.position()).clone())
}

/// Every line of the stack, innermost first.
pub fn user_stack(py: Python<'_>) -> Box<[Line]> {
    let frames = ThisThread::attached(py).frames();
    frames.filter_map(|frame| Some(frame.code(py)?.line(frame.position()).clone())).collect()
}
