//! Counts the native calls that are running on each instance of one class.
//!
//! Each method, getter, setter and item slot of the class is replaced by a wrapper. The method
//! table itself is patched, so bound methods that already exist go through the wrappers too.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr};

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};
use rustc_hash::FxHashMap;
use torcharena_core::os::process;

use super::gil::{Gil, after_call};
use super::slots::class_tree;

pub trait OnReturn {
    /// Whether [`Self::returned`] has anything to do. It is asked after every call.
    fn is_waiting(py: Python<'_>) -> bool;
    /// A call on the object has ended. The call's exception, if any, is set aside.
    fn returned(object: &Bound<'_, PyAny>);
}

/// Any of the wrapped functions. All take `self` and at most three more words, and return at most
/// one, which the 64-bit C calling conventions pass in the same registers whatever their types.
/// It may unwind, because that is how Python ends a daemon thread.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize) -> usize;

/// A C function has no closure, so each wrapped one needs a wrapper of its own: this many squared.
const SIDE: usize = 32;

static ORIGINALS: [AtomicUsize; SIDE * SIDE] = [const { AtomicUsize::new(0) }; SIDE * SIDE];

#[derive(Clone, Copy, PartialEq)]
struct Call {
    object: usize,
    /// Of the function.
    index: usize,
    thread: usize,
}

struct Calls {
    /// For all threads. Greenlets, and threads that end inside a call, rule out a list that runs
    /// through the stacks.
    running: Vec<Call>,
    /// By index: whether the function changes its object.
    mutates: Vec<bool>,
}

static CALLS: Gil<Calls> = Gil::new(Calls { running: Vec::new(), mutates: Vec::new() });

impl Calls {
    #[inline(always)]
    fn end(&mut self, call: Call) {
        match self.running.pop() {
            Some(last) if last != call => self.end_out_of_turn(call, last),
            _ => {}
        }
    }

    /// `last` has been taken off the list, and takes the place of `call`.
    #[cold]
    fn end_out_of_turn(&mut self, call: Call, last: Call) {
        match self.running.iter_mut().rfind(|running| **running == call) {
            Some(place) => *place = last,
            None => self.running.push(last),
        }
    }
}

/// Whether some thread, this one included, is inside a call on the object at `address`.
pub fn is_in_call(py: Python<'_>, address: usize) -> bool {
    CALLS.read(py).running.iter().any(|call| call.object == address)
}

/// As [`is_in_call`], for setters and the methods that `count_calls` was told change their object.
pub fn is_being_changed(py: Python<'_>, address: usize) -> bool {
    let calls = CALLS.read(py);
    calls.running.iter().any(|call| call.object == address && calls.mutates[call.index])
}

/// After `fork`, the other threads' calls will never return. An object that one was changing may be
/// half changed, so it stays in use.
pub fn forget_other_threads_calls(py: Python<'_>) {
    let Calls { running, mutates } = &mut *CALLS.write(py);
    running.retain(|call| call.thread == process::thread_id() || mutates[call.index]);
}

/// Starts counting, for `class`, which is written in C, and its subclasses. Call it once.
pub fn count_calls<H: OnReturn>(
    class: &Bound<'_, PyType>,
    mutates: fn(&str) -> bool,
) -> PyResult<()> {
    let py = class.py();
    let members: Vec<(Bound<PyString>, Bound<PyAny>)> = class
        .getattr("__dict__")?
        .call_method0("items")?
        .try_iter()?
        .map(|it| it?.extract())
        .collect::<PyResult<_>>()?;
    let (classes, wrappers) = (class_tree(class)?, wrappers::<H>());
    let mut places = Vec::new();
    for (name, member) in &members {
        // SAFETY: the class keeps its members alive.
        let functions = unsafe { functions_of(member.as_ptr(), mutates(name.to_str()?)) };
        places.extend(functions);
    }
    if places.len() > ORIGINALS.len() {
        return Err(PyImportError::new_err(format!(
            "{class} has more methods than can be counted"
        )));
    }
    let (mut calls, mut indices) = (CALLS.write(py), FxHashMap::default());
    calls.mutates = vec![false; places.len()];
    for (place, mutates) in places {
        // Names that share a function share its wrapper: Python compares them to fill slots.
        let next = indices.len();
        // SAFETY: the GIL is held, and each place holds a function.
        let index = *indices.entry(unsafe { *place }).or_insert(next);
        calls.mutates[index] |= mutates;
        let wrapper = wrappers[index / SIDE][index % SIDE] as usize;
        // SAFETY: as above, and the wrapper calls the function that it replaces.
        unsafe {
            let original = place.replace(wrapper);
            ORIGINALS[index].store(original, Relaxed);
            // Every class has its own copy of a slot.
            for slot in classes.iter().flat_map(|class| item_slots(class.as_type_ptr())) {
                if !slot.is_null() && *slot == original {
                    *slot = wrapper;
                }
            }
        }
    }
    Ok(())
}

/// Where a descriptor keeps its C functions, and whether each changes the object.
unsafe fn functions_of(member: *mut ffi::PyObject, mutates: bool) -> Vec<(*mut usize, bool)> {
    // SAFETY: the caller passes a live object, and its type says which structure it is.
    unsafe {
        let kind = ffi::Py_TYPE(member);
        let mut places: Vec<(*mut usize, bool)> = if kind == &raw mut ffi::PyMethodDescr_Type {
            let method = (*member.cast::<ffi::PyMethodDescrObject>()).d_method;
            vec![((&raw mut (*method).ml_meth).cast(), mutates)]
        } else if kind == &raw mut ffi::PyGetSetDescr_Type {
            let property = (*member.cast::<ffi::PyGetSetDescrObject>()).d_getset;
            vec![
                ((&raw mut (*property).get).cast(), false),
                ((&raw mut (*property).set).cast(), true),
            ]
        } else if kind == &raw mut ffi::PyWrapperDescr_Type {
            let slot: *mut *mut c_void =
                &raw mut (*member.cast::<ffi::PyWrapperDescrObject>()).d_wrapped;
            vec![(slot.cast(), mutates)]
        } else {
            Vec::new()
        };
        places.retain(|&(place, _)| *place != 0);
        places
    }
}

/// The slots behind `len(x)`, `x[i]` and `x[i] = v`. Those that the class lacks are null.
unsafe fn item_slots(class: *mut ffi::PyTypeObject) -> [*mut usize; 3] {
    // SAFETY: the caller passes a live class.
    match unsafe { (*class).tp_as_mapping.as_mut() } {
        Some(slots) => [
            (&raw mut slots.mp_length).cast(),
            (&raw mut slots.mp_subscript).cast(),
            (&raw mut slots.mp_ass_subscript).cast(),
        ],
        None => [ptr::null_mut(); 3],
    }
}

fn wrappers<H: OnReturn>() -> &'static [[Function; SIDE]; SIDE] {
    macro_rules! table {
        ($($index:literal)*) => { table!([$($index)*] [$($index)*]) };
        ([$($row:literal)*] $columns:tt) => { [$(table!(row $row $columns)),*] };
        (row $row:literal [$($column:literal)*]) => { [$(wrapper::<H, { $row * SIDE + $column }>),*] };
    }
    const {
        &table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    }
}

unsafe extern "C-unwind" fn wrapper<H: OnReturn, const INDEX: usize>(
    object: usize,
    a: usize,
    b: usize,
    c: usize,
) -> usize {
    // SAFETY: Python calls this in place of the function with this index.
    unsafe { call::<H>(object, a, b, c, INDEX) }
}

/// Holds nothing that needs dropping across the call, so that unwinding passes through untouched.
#[inline(never)]
unsafe extern "C-unwind" fn call<H: OnReturn>(
    object: usize,
    a: usize,
    b: usize,
    c: usize,
    index: usize,
) -> usize {
    // SAFETY: Python holds the GIL as it calls a method, and again as that returns.
    let py = unsafe { Python::assume_attached() };
    let this = Call { object, index, thread: process::thread_id() };
    CALLS.write(py).running.push(this);
    // SAFETY: `count_calls` stored the function before it installed the wrapper.
    let result = unsafe {
        mem::transmute::<usize, Function>(ORIGINALS[index % ORIGINALS.len()].load(Relaxed))(
            object, a, b, c,
        )
    };
    CALLS.write(py).end(this);
    if H::is_waiting(py) {
        // SAFETY: our caller keeps the object alive.
        unsafe { report_return::<H>(object) };
    }
    result
}

#[cold]
unsafe fn report_return<H: OnReturn>(object: usize) {
    // SAFETY: the caller passes a live object.
    after_call(|py| H::returned(&*unsafe { Borrowed::from_ptr(py, object as *mut ffi::PyObject) }));
}
