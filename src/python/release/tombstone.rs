//! Releases one tensor object.
//!
//! The object becomes a `ReleasedTensor`. All that it had (native tensor, attributes, hooks, weak
//! references) moves to a new object of its old class, the heir, which is then dropped. So the
//! tensor dies as it would have by reference counting, and a view or graph that shares it loses nothing.

use std::ffi::c_void;
use std::panic::catch_unwind;
use std::{mem, ptr};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::leaks::Line;
use crate::python::cpython;
use crate::python::cpython::gil::{self, CollectorPaused, Gil, address};
use crate::python::host::{self, LineTuple, host, line_tuple, presenter};
use crate::python::release::in_use::{InUse, Patience};
use crate::python::tracking::births::BIRTHS;
use crate::sys::object::entomb;
use crate::sys::tensor::dtype_name;

/// Who released it: `"locals"`, `"all"`, `"adopt"`, `"release"` or `"close"`.
#[derive(Clone, Copy)]
pub(crate) struct Cause {
    pub(crate) by: &'static str,
    pub(crate) line: &'static Line,
    /// The local that held it, or nothing.
    pub(crate) variable: &'static str,
}

struct Epitaph {
    cause: Cause,
    born: Option<&'static Line>,
    dtype: i32,
    shape: Option<Box<[i64]>>,
}

/// The fields of `torcharena._released.Epitaph`.
pub(crate) type EpitaphTuple =
    (String, Option<Vec<i64>>, Option<LineTuple>, LineTuple, &'static str, &'static str);

/// A retyped object, and what its heir is to get.
struct Estate {
    object: Py<PyAny>,
    class: Py<PyType>,
    attributes: Py<PyAny>,
    slots: Vec<(isize, Py<PyAny>)>,
    pin_storage: bool,
}

static EPITAPHS: Gil<FxHashMap<usize, Epitaph>> = Gil::new(FxHashMap::with_hasher(FxBuildHasher));
/// Retyped, but a native call may still be using them.
static WAITING: Gil<Vec<Estate>> = Gil::new(Vec::new());
static TRIM_IS_OWED: Gil<bool> = Gil::new(false);

pub(crate) fn prepare(py: Python<'_>) {
    unsafe extern "C" fn free(object: *mut c_void) {
        // SAFETY: Python calls this with the GIL held, in place of the function called below.
        unsafe {
            let forget =
                || drop(EPITAPHS.write(Python::assume_attached()).remove(&(object as usize)));
            drop(catch_unwind(forget));
            ffi::PyObject_GC_Del(object);
        }
    }
    // SAFETY: the class is ours, and has no instances yet.
    unsafe { (*host(py).released_tensor.bind(py).as_type_ptr()).tp_free = Some(free) };
}

pub(crate) fn is_released(object: &Bound<'_, PyAny>) -> bool {
    object.get_type_ptr().cast() == host(object.py()).released_tensor.as_ptr()
}

/// Whether a NumPy array may point into the storage and rely on this very object to keep it.
pub(crate) fn may_back_an_array(object: &Bound<'_, PyAny>) -> bool {
    let is_plain = object.get_type_ptr().cast() == host(object.py()).tensor.as_ptr();
    let facts = host::native(object).filter(|_| is_plain).map(|tensor| tensor.facts());
    facts.is_some_and(|facts| facts.storage_bytes > 0 && !facts.resizable && !facts.requires_grad)
}

/// Releases a tensor that no other thread can reach. Finalizers may run.
pub(crate) fn release_private(object: &Bound<'_, PyAny>, cause: Cause) -> PyResult<()> {
    let paused = CollectorPaused::new(object.py());
    let heir = retype(object, cause, false)?.map(|estate| estate.settle(object.py())).transpose();
    drop(paused);
    heir.map(drop)
}

/// Releases tensors whoever refers to them. Each raises from now on, and its memory goes as soon
/// as no native call can be using it.
pub(crate) fn force<'a, 'py: 'a>(
    py: Python<'py>,
    tensors: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
    cause: Cause,
    patience: Patience,
) -> PyResult<()> {
    let paused = CollectorPaused::new(py);
    for tensor in tensors {
        if let Some(estate) = retype(tensor, cause, may_back_an_array(tensor))? {
            WAITING.write(py).push(estate);
        }
    }
    drop(paused);
    finish_waiting(py, patience)
}

#[inline]
pub(crate) fn finish_waiting(py: Python<'_>, patience: Patience) -> PyResult<()> {
    if WAITING.read(py).is_empty() { Ok(()) } else { finish_those_not_in_use(py, patience) }
}

/// Hands free pages back now, and again when what is waiting has gone.
pub(crate) fn trim(py: Python<'_>) {
    *TRIM_IS_OWED.write(py) = !WAITING.read(py).is_empty();
    crate::pool::trim();
}

fn finish_those_not_in_use(py: Python<'_>, patience: Patience) -> PyResult<()> {
    let paused = CollectorPaused::new(py);
    let Some(in_use) = InUse::find(py, patience) else { return Ok(()) };
    let waiting = mem::take(&mut *WAITING.write(py));
    let (busy, free): (_, Vec<_>) =
        waiting.into_iter().partition(|it| in_use.includes(it.object.bind(py)));
    *WAITING.write(py) = busy;
    // Dropping an heir lets go of the GIL, so all are detached first.
    let heirs: Vec<_> = free.into_iter().map(|estate| estate.settle(py)).collect();
    drop(paused);
    let has_freed = !heirs.is_empty();
    let outcome = heirs.into_iter().try_for_each(|heir| heir.map(drop));
    if has_freed && *TRIM_IS_OWED.read(py) {
        trim(py);
    }
    outcome
}

/// Gives `None` for what is released already, or has native fields that we cannot move.
fn retype(object: &Bound<'_, PyAny>, cause: Cause, pin_storage: bool) -> PyResult<Option<Estate>> {
    let py = object.py();
    let (class, released) = (object.get_type(), host(py).released_tensor.bind(py));
    let Some(tensor) = host::native(object).filter(|_| !class.is(released)) else {
        return Ok(None);
    };
    // SAFETY: the classes are alive.
    let extra =
        unsafe { (*class.as_type_ptr()).tp_basicsize - (*released.as_type_ptr()).tp_basicsize };
    let mut places = if extra == 0 { Vec::new() } else { gil::members(object) };
    places.retain(|member| member.is_slot);
    if extra as usize != places.len() * size_of::<usize>() {
        return Ok(None);
    }
    // SAFETY: the GIL is held. Once its attributes and slots are out, the object has the layout
    // of the released class, to which it holds a reference in place of the one to its own.
    let (attributes, slots) = unsafe {
        let attributes = ffi::PyObject_GenericGetDict(object.as_ptr(), ptr::null_mut());
        let attributes = Bound::from_owned_ptr_or_err(py, attributes)?;
        set_attributes(object, &PyDict::new(py))?;
        let take = |member: &gil::Member| {
            let value = Bound::from_owned_ptr_or_opt(py, member.place.replace(ptr::null_mut()))?;
            Some((member.place.byte_offset_from(object.as_ptr()), value.unbind()))
        };
        let slots = places.iter().filter_map(take).collect();
        (*object.as_ptr()).ob_type = released.clone().into_ptr().cast();
        ffi::Py_DECREF(class.as_ptr());
        (attributes.unbind(), slots)
    };
    let facts = tensor.facts();
    let born = BIRTHS.write(py).release(address(object)).map(|birth| birth.line);
    let epitaph = Epitaph { cause, born, dtype: facts.dtype, shape: facts.shape().map(Box::from) };
    EPITAPHS.write(py).insert(address(object), epitaph);
    let (object, class) = (object.clone().unbind(), class.unbind());
    Ok(Some(Estate { object, class, attributes, slots, pin_storage }))
}

impl Estate {
    /// Returns the heir. Runs no Python code while the collector is paused.
    fn settle(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let object = self.object.bind(py);
        // SAFETY: the heir is of the object's old class, so it has the same slots, and it gets its
        // native tensor before anything else can see it. Callers know that no call uses the object.
        unsafe {
            let heir = ffi::PyType_GenericAlloc(self.class.as_ptr().cast(), 0);
            let heir = Bound::from_owned_ptr_or_err(py, heir)?;
            entomb(object.as_ptr(), heir.as_ptr(), raise_released, self.pin_storage)
                .map_err(|thrown| host::ArenaError::new_err(thrown.0))?;
            cpython::move_weak_references(object, &heir);
            for (offset, value) in self.slots {
                *heir.as_ptr().byte_offset(offset).cast::<*mut PyObject>() = value.into_ptr();
            }
            set_attributes(&heir, self.attributes.bind(py))?;
            Ok(heir)
        }
    }
}

fn set_attributes(object: &Bound<'_, PyAny>, dict: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: both are alive.
    match unsafe { ffi::PyObject_GenericSetDict(object.as_ptr(), dict.as_ptr(), ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(object.py())),
    }
}

pub(crate) fn epitaph(py: Python<'_>, address: usize) -> Option<EpitaphTuple> {
    let epitaphs = EPITAPHS.read(py);
    let Epitaph { cause, born, dtype, shape } = epitaphs.get(&address)?;
    let (dtype, shape) = (dtype_name(*dtype), shape.as_deref().map(Vec::from));
    Some((dtype, shape, born.map(line_tuple), line_tuple(cause.line), cause.by, cause.variable))
}

/// Marks a tensor that a real run would have released, so that using it warns.
pub(crate) fn rehearse(object: &Bound<'_, PyAny>, cause: Cause) -> PyResult<()> {
    let py = object.py();
    let Some(facts) = host::native(object).map(|tensor| tensor.facts()) else { return Ok(()) };
    let born =
        BIRTHS.read(py).get(address(object)).and_then(|it| it.birth).map(|it| line_tuple(it.line));
    let (dtype, shape) = (dtype_name(facts.dtype), facts.shape().map(Vec::from));
    let epitaph: EpitaphTuple =
        (dtype, shape, born, line_tuple(cause.line), cause.by, cause.variable);
    presenter(py).call_method1("rehearse_release", (object, epitaph)).map(drop)
}

unsafe extern "C" fn raise_released(object: *const c_void) {
    let raise = |py: Python<'_>| {
        let error = presenter(py).call_method1("released_error", (epitaph(py, object as usize),));
        host::presented(error).restore(py);
    };
    drop(catch_unwind(|| Python::try_attach(raise)));
}
