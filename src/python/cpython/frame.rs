//! Threads and their frames, read in place.

use std::ffi::{c_int, c_ulong, c_void};
use std::iter;
use std::ptr::NonNull;

use pyo3::ffi::{self, PyObject, PyThreadState};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame};

use super::Code;

unsafe extern "C" {
    fn ta_thread_frame(thread: *mut PyThreadState) -> Option<Frame>;
    fn ta_thread_context(thread: *mut PyThreadState) -> *mut PyObject;
    fn ta_thread_pthread(thread: *mut PyThreadState) -> c_ulong;
    fn ta_thread_kernel_id(thread: *mut PyThreadState) -> c_ulong;
    fn ta_has_frame_hook() -> bool;
    fn ta_frame_of(object: *mut PyObject) -> Frame;
    fn ta_frame_caller(frame: Frame) -> Option<Frame>;
    fn ta_frame_code(frame: Frame) -> *mut PyObject;
    fn ta_frame_position(frame: Frame) -> c_int;
    fn ta_frame_names(frame: Frame) -> *mut PyObject;
    fn ta_frame_globals(frame: Frame) -> *mut PyObject;
    fn ta_frame_has_finished(frame: Frame) -> bool;
    fn ta_frame_slot(frame: Frame, index: c_int, borrowed: *mut bool) -> *mut PyObject;
    fn ta_frame_stack_end(frame: Frame) -> c_int;
}

/// The calling thread, or another for as long as the GIL is held without a break.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Thread(NonNull<PyThreadState>);

impl Thread {
    /// Needs no GIL: only its own thread changes a thread's frames and context.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        // SAFETY: it reads a thread-specific key, and may be called without the GIL.
        NonNull::new(unsafe { ffi::PyGILState_GetThisThreadState() }).map(Self)
    }

    #[inline]
    pub(crate) fn attached(_py: Python<'_>) -> Self {
        // SAFETY: a thread that holds the GIL has a state.
        Self(unsafe { NonNull::new_unchecked(ffi::PyThreadState_Get()) })
    }

    pub(crate) fn others(py: Python<'_>) -> Vec<Self> {
        // SAFETY: Python threads leave the list only while they hold the GIL.
        let first = unsafe { ffi::PyInterpreterState_ThreadHead(ffi::PyInterpreterState_Get()) };
        // SAFETY: as above.
        let next =
            |thread: &NonNull<_>| NonNull::new(unsafe { ffi::PyThreadState_Next(thread.as_ptr()) });
        let all = iter::successors(NonNull::new(first), next).map(Self);
        all.filter(|thread| *thread != Self::attached(py)).collect()
    }

    /// From the innermost outwards.
    #[inline]
    pub(crate) fn frames(self) -> impl Iterator<Item = Frame> {
        // SAFETY: see the type.
        let mut next = unsafe { ta_thread_frame(self.0.as_ptr()) };
        let mut started = false;
        iter::from_fn(move || {
            if std::mem::replace(&mut started, true) {
                next = next?.caller();
            }
            next
        })
    }

    /// Identifies the `contextvars` context, of which each asyncio task has its own.
    #[inline]
    pub(crate) fn context_id(self) -> usize {
        // SAFETY: see the type.
        unsafe { ta_thread_context(self.0.as_ptr()) as usize }
    }

    pub(crate) fn context(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let thread = Self::attached(py);
        // SAFETY: the GIL is held. Copying makes the thread's context if it has none yet.
        unsafe {
            if thread.context_id() == 0 {
                Bound::from_owned_ptr_or_err(py, ffi::PyContext_CopyCurrent())?;
            }
            Ok(Bound::from_borrowed_ptr(py, thread.context_id() as *mut PyObject))
        }
    }

    pub(crate) fn kernel_id(self) -> u64 {
        // SAFETY: see the type.
        unsafe { ta_thread_kernel_id(self.0.as_ptr()) }
    }

    pub(crate) fn pthread(self) -> libc::pthread_t {
        // SAFETY: see the type.
        unsafe { ta_thread_pthread(self.0.as_ptr()) }
    }
}

/// A frame that is on a [`Thread`]'s stack. Once it may have returned, it is only good to compare.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Frame(NonNull<c_void>);

/// Tells one call from another for longer than a frame's address does, which is soon reused.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Call {
    frame: Frame,
    code: usize,
}

/// Whether something, such as `torch.compile`, is intercepting the frames of some thread.
pub(crate) fn is_under_frame_hook(_py: Python<'_>) -> bool {
    // SAFETY: the GIL is held.
    unsafe { ta_has_frame_hook() }
}

pub(crate) struct Slot<'py> {
    pub(crate) object: Borrowed<'py, 'py, PyAny>,
    /// The slot adds nothing to the object's reference count.
    pub(crate) borrowed: bool,
}

impl Frame {
    /// Valid while the frame object is alive and its function makes no progress.
    pub(crate) fn of(object: &Bound<'_, PyFrame>) -> Self {
        // SAFETY: the object is a frame.
        unsafe { ta_frame_of(object.as_ptr()) }
    }

    #[inline]
    pub(crate) fn caller(self) -> Option<Self> {
        // SAFETY: see the type.
        unsafe { ta_frame_caller(self) }
    }

    #[inline]
    pub(crate) fn code<'py>(self, py: Python<'py>) -> Option<Code<'py>> {
        // SAFETY: the frame keeps its code alive.
        unsafe { Code::of(py, ta_frame_code(self)) }
    }

    /// Needs no GIL.
    #[inline]
    pub(crate) fn call(self) -> Call {
        // SAFETY: see the type.
        Call { frame: self, code: unsafe { ta_frame_code(self) } as usize }
    }

    /// The running instruction, in code units.
    #[inline]
    pub(crate) fn position(self) -> usize {
        // SAFETY: see the type.
        unsafe { ta_frame_position(self) }.max(0) as usize
    }

    pub(crate) fn has_finished(self) -> bool {
        // SAFETY: see the type.
        unsafe { ta_frame_has_finished(self) }
    }

    /// The namespace of a module or class body, or a function's `locals()` snapshot.
    pub(crate) fn names(self, py: Python<'_>) -> Option<Borrowed<'_, '_, PyDict>> {
        // SAFETY: the frame keeps it alive.
        unsafe { Borrowed::from_ptr_or_opt(py, ta_frame_names(self)) }?.cast().ok()
    }

    pub(crate) fn globals(self, py: Python<'_>) -> Option<Borrowed<'_, '_, PyDict>> {
        // SAFETY: the frame keeps it alive.
        unsafe { Borrowed::from_ptr_or_opt(py, ta_frame_globals(self)) }?.cast().ok()
    }

    /// A variable, by its index among the code's slots.
    pub(crate) fn variable<'py>(self, py: Python<'py>, index: usize) -> Option<Slot<'py>> {
        debug_assert!(self.code(py).is_some_and(|code| index < code.slots()));
        let (object, borrowed) = self.slot(index);
        // SAFETY: a variable is null or a live object.
        Some(Slot { object: unsafe { Borrowed::from_ptr_or_opt(py, object) }?, borrowed })
    }

    /// The addresses on the value stack, operands of the running instruction included.
    /// They may be of objects that the instruction has already freed.
    pub(crate) fn operands(self, py: Python<'_>) -> impl Iterator<Item = usize> {
        let range = self.code(py).map_or(0..0, |code| {
            // SAFETY: see the type.
            let saved = usize::try_from(unsafe { ta_frame_stack_end(self) });
            code.slots()..saved.unwrap_or_else(|_| code.slots() + code.depth_at(self.position()))
        });
        range.map(move |index| self.slot(index).0 as usize)
    }

    /// The addresses on the value stack that hold no reference of their own.
    pub(crate) fn borrowed_operands(self, code: Code) -> impl Iterator<Item = usize> {
        // SAFETY: see the type. Versions that borrow always save the end of the stack.
        let end = unsafe { ta_frame_stack_end(self) }.max(0) as usize;
        let slots = (code.slots()..end).map(move |index| self.slot(index));
        slots.filter(|(_, borrowed)| *borrowed).map(|(object, _)| object as usize)
    }

    fn slot(self, index: usize) -> (*mut PyObject, bool) {
        let mut borrowed = false;
        // SAFETY: callers stay within the frame's variables and stack.
        (unsafe { ta_frame_slot(self, index as c_int, &mut borrowed) }, borrowed)
    }
}
