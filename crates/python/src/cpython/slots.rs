//! Replaces type slots, to hear of objects as they are allocated and freed.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::fn_addr_eq;
use std::sync::OnceLock;

use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::gil::from_hook;

pub trait OnAllocation {
    /// The place for work that may let another thread run. That thread's collector would crash on an
    /// object which is not filled in yet.
    #[inline]
    fn before(_py: Python<'_>) {}

    /// The object is all zeros, so its native fields must not be read.
    fn allocated(object: &Bound<'_, PyAny>);
}

pub trait OnDeath {
    fn dying(py: Python<'_>, address: usize);
}

/// What [`hook_lifecycle`] replaced.
struct Originals {
    class: Py<PyType>,
    deallocate: ffi::destructor,
    clear: ffi::inquiry,
    initialise_class: ffi::initproc,
}

static ORIGINALS: OnceLock<Originals> = OnceLock::new();

/// `class` and all that derive from it.
pub fn class_tree<'py>(class: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyType>>> {
    let subclasses = class.py().get_type::<PyType>().getattr("__subclasses__")?;
    let (mut tree, mut next) = (vec![class.clone()], 0);
    while let Some(class) = tree.get(next) {
        let children: Vec<Bound<PyType>> = subclasses.call1((class,))?.extract()?;
        tree.extend(children);
        next += 1;
    }
    Ok(tree)
}

/// Hooks the allocation of this one class, if that is still the stock one. Says whether it was.
pub fn hook_allocation<H: OnAllocation>(class: &Bound<'_, PyType>) -> bool {
    let class = class.as_type_ptr();
    // SAFETY: the GIL is held, and the hook calls the function that it replaces.
    unsafe {
        let stock = ffi::PyType_GenericAlloc as ffi::allocfunc;
        let is_stock = (*class).tp_alloc.is_some_and(|own| fn_addr_eq(own, stock));
        if is_stock {
            (*class).tp_alloc = Some(allocate::<H>);
            ffi::PyType_Modified(class);
        }
        is_stock
    }
}

/// Hooks allocation and death for `class` and all its subclasses, present and future. It works for
/// one class in a process, whose base and metaclass must be written in C. Says whether they are.
pub fn hook_lifecycle<H: OnAllocation + OnDeath>(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let metaclass = class.get_type();
    let initialiser = metaclass.getattr("__dict__")?.get_item("__init__")?;
    let (classes, metaclasses) = (class_tree(class)?, class_tree(&metaclass)?);
    // SAFETY: the GIL is held, and each hook calls the function that it replaces.
    unsafe {
        // Python subclasses look up their native base's deallocator each time, so one patch
        // serves them all, and none gets the different `tp_free` that forbids `__class__ = ...`.
        let base = (*class.as_type_ptr()).tp_base;
        let stock =
            (*base).tp_dealloc.zip((*base).tp_clear).zip((*metaclass.as_type_ptr()).tp_init);
        let is_slot = ffi::Py_TYPE(initialiser.as_ptr()) == &raw mut ffi::PyWrapperDescr_Type;
        let Some(((deallocate, clear), initialise_class)) = stock.filter(|_| is_slot) else {
            return Ok(false);
        };
        let class = class.clone().unbind();
        if ORIGINALS.set(Originals { class, deallocate, clear, initialise_class }).is_err() {
            return Ok(true);
        }
        (*base).tp_dealloc = Some(deallocate_object::<H>);
        (*base).tp_clear = Some(clear_object::<H>);
        // `tp_alloc` is not inherited, so classes yet to come are patched by their metaclass.
        let hook = initialise_subclass::<H> as ffi::initproc;
        (*initialiser.as_ptr().cast::<ffi::PyWrapperDescrObject>()).d_wrapped = hook as *mut c_void;
        for metaclass in &metaclasses {
            let slot = &mut (*metaclass.as_type_ptr()).tp_init;
            if slot.is_some_and(|own| fn_addr_eq(own, initialise_class)) {
                *slot = Some(hook);
            }
        }
    }
    for class in &classes {
        hook_allocation::<H>(class);
    }
    Ok(true)
}

/// Hooks the last step of deallocation, for this one class.
///
/// # Safety
/// It must be a Python class whose instances the collector tracks.
pub unsafe fn hook_free<H: OnDeath>(class: &Bound<'_, PyType>) {
    unsafe extern "C" fn free<H: OnDeath>(object: *mut c_void) {
        // SAFETY: Python calls this with the GIL held, in place of the function that it calls.
        unsafe {
            announce_death::<H>(object.cast());
            ffi::PyObject_GC_Del(object);
        }
    }
    // SAFETY: promised by the caller.
    unsafe { (*class.as_type_ptr()).tp_free = Some(free::<H>) };
}

/// Makes calls of `class` go straight to the `__new__` of `base`. Says whether that is a base of
/// it.
pub fn use_new_of(base: &Bound<'_, PyType>, class: &Bound<'_, PyType>) -> bool {
    // SAFETY: the classes are alive, and a base's `tp_new` serves its subclasses.
    unsafe {
        let is_subclass = ffi::PyType_IsSubtype(class.as_type_ptr(), base.as_type_ptr()) != 0;
        if is_subclass {
            (*class.as_type_ptr()).tp_new = (*base.as_type_ptr()).tp_new;
        }
        is_subclass
    }
}

type Task = fn(Python<'_>) -> PyResult<()>;

/// Has the main thread run the task between two instructions. A hook is no place for Python code.
pub fn run_soon(task: Task) {
    extern "C" fn run(task: *mut c_void) -> c_int {
        // SAFETY: it is the task that was passed below.
        let task = unsafe { std::mem::transmute::<*mut c_void, Task>(task) };
        from_hook(|py| task(py).map_err(|error| error.restore(py)).map_or(-1, |()| 0)).unwrap_or(0)
    }
    // SAFETY: it may be called at any time.
    unsafe { ffi::Py_AddPendingCall(Some(run), task as *mut c_void) };
}

/// Has the main thread raise the error between two instructions, as it would a signal handler's.
pub fn raise_soon(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it was boxed for this one call.
        let error = unsafe { Box::from_raw(error.cast::<PyErr>()) };
        from_hook(|py| error.restore(py)).map_or(0, |()| -1)
    }
    // SAFETY: it may be called at any time.
    unsafe { ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
}

unsafe extern "C" fn allocate<H: OnAllocation>(
    class: *mut PyTypeObject,
    items: isize,
) -> *mut PyObject {
    // SAFETY: Python calls this with the GIL held, in place of the function that it calls.
    unsafe {
        drop(catch_unwind(|| H::before(Python::assume_attached())));
        let object = ffi::PyType_GenericAlloc(class, items);
        if let Some(object) = Borrowed::from_ptr_or_opt(Python::assume_attached(), object) {
            drop(catch_unwind(AssertUnwindSafe(|| H::allocated(&object))));
        }
        object
    }
}

/// Says whether the hook ran to its end. If not, it may still know the object, which must stay.
///
/// # Safety
/// The GIL must be held.
#[inline(always)]
unsafe fn announce_death<H: OnDeath>(object: *mut PyObject) -> bool {
    // SAFETY: promised by the caller.
    catch_unwind(|| H::dying(unsafe { Python::assume_attached() }, object as usize)).is_ok()
}

unsafe extern "C" fn deallocate_object<H: OnDeath>(object: *mut PyObject) {
    // SAFETY: Python calls this with the GIL held, in place of the function that it calls.
    unsafe {
        if let Some(originals) = ORIGINALS.get().filter(|_| announce_death::<H>(object)) {
            (originals.deallocate)(object);
        }
    }
}

/// The collector's clear may empty the object with the GIL released, so that is a death too.
unsafe extern "C" fn clear_object<H: OnDeath>(object: *mut PyObject) -> c_int {
    // SAFETY: as for `deallocate_object`.
    unsafe {
        ORIGINALS.get().filter(|_| announce_death::<H>(object)).map_or(0, |it| (it.clear)(object))
    }
}

unsafe extern "C" fn initialise_subclass<H: OnAllocation>(
    class: *mut PyObject,
    arguments: *mut PyObject,
    keywords: *mut PyObject,
) -> c_int {
    let Some(originals) = ORIGINALS.get() else { return -1 };
    // SAFETY: Python calls this with the GIL held, on an instance of the metaclass.
    unsafe {
        let status = (originals.initialise_class)(class, arguments, keywords);
        let class = Borrowed::from_ptr(Python::assume_attached(), class).cast_unchecked::<PyType>();
        if ffi::PyType_IsSubtype(class.as_type_ptr(), originals.class.as_ptr().cast()) != 0 {
            hook_allocation::<H>(&class);
        }
        status
    }
}
