//! Sees every tensor come and go, and every allocation. Installed when the first arena opens.

use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;
use std::sync::OnceLock;

use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::budget::{Budget, Refusal};
use crate::python::host::{self, host, presenter};
use crate::python::tracking::births::{self, BIRTHS};
use crate::python::tracking::current;
use crate::python::tracking::refusal;
use crate::sys::allocator::{self, Router};

struct Originals {
    deallocate: ffi::destructor,
    clear: ffi::inquiry,
    initialise_class: ffi::initproc,
}

static ORIGINALS: OnceLock<Originals> = OnceLock::new();

#[inline]
pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    if are_installed() { Ok(()) } else { install_once(py) }
}

pub(crate) fn are_installed() -> bool {
    ORIGINALS.get().is_some()
}

/// `class` and all that derive from it.
pub(crate) fn class_tree<'py>(class: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyType>>> {
    let subclasses = class.py().get_type::<PyType>().getattr("__subclasses__")?;
    let (mut tree, mut next) = (vec![class.clone()], 0);
    while let Some(class) = tree.get(next) {
        let children: Vec<Bound<PyType>> = subclasses.call1((class,))?.extract()?;
        tree.extend(children);
        next += 1;
    }
    Ok(tree)
}

/// Replaces `tp_alloc` where it is the stock one, and says whether it did.
pub(crate) fn wrap_allocation(class: &Bound<'_, PyType>, hook: ffi::allocfunc) -> bool {
    let class = class.as_type_ptr();
    // SAFETY: the GIL is held, and every hook ends in the function that it replaces.
    unsafe {
        let stock = ffi::PyType_GenericAlloc as ffi::allocfunc;
        let is_stock = (*class).tp_alloc.is_some_and(|own| std::ptr::fn_addr_eq(own, stock));
        if is_stock {
            (*class).tp_alloc = Some(hook);
            ffi::PyType_Modified(class);
        }
        is_stock
    }
}

#[cold]
fn install_once(py: Python<'_>) -> PyResult<()> {
    let tensor = host(py).tensor.bind(py);
    let metaclass = tensor.get_type();
    let initialiser = metaclass.getattr("__dict__")?.get_item("__init__")?;
    let (classes, metaclasses) = (class_tree(tensor)?, class_tree(&metaclass)?);
    // SAFETY: the GIL is held, and each hook calls the function that it replaces.
    unsafe {
        // Python subclasses look up their native base's deallocator each time, so one patch
        // serves them all, and none gets the different `tp_free` that forbids `__class__ = ...`.
        let base = (*tensor.as_type_ptr()).tp_base;
        let stock =
            (*base).tp_dealloc.zip((*base).tp_clear).zip((*metaclass.as_type_ptr()).tp_init);
        let is_slot = ffi::Py_TYPE(initialiser.as_ptr()) == &raw mut ffi::PyWrapperDescr_Type;
        let Some(((deallocate, clear), initialise_class)) = stock.filter(|_| is_slot) else {
            return Err(host::ArenaError::new_err("torch's tensor classes are not as expected"));
        };
        if ORIGINALS.set(Originals { deallocate, clear, initialise_class }).is_err() {
            return Ok(());
        }
        (*base).tp_dealloc = Some(deallocate_tensor);
        (*base).tp_clear = Some(clear_tensor);
        // `tp_alloc` is not inherited, so classes yet to come are patched by their metaclass.
        let hook = initialise_tensor_class as ffi::initproc;
        (*initialiser.as_ptr().cast::<ffi::PyWrapperDescrObject>()).d_wrapped = hook as *mut c_void;
        for metaclass in &metaclasses {
            let slot = &mut (*metaclass.as_type_ptr()).tp_init;
            if slot.is_some_and(|own| std::ptr::fn_addr_eq(own, initialise_class)) {
                *slot = Some(hook);
            }
        }
    }
    for class in &classes {
        wrap_allocation(class, allocate_tensor);
    }
    allocator::install::<CurrentArena>();
    Ok(())
}

unsafe extern "C" fn allocate_tensor(class: *mut PyTypeObject, items: isize) -> *mut PyObject {
    // SAFETY: Python calls this with the GIL held, and `deallocate_tensor` removes the record.
    unsafe {
        let object = ffi::PyType_GenericAlloc(class, items);
        let record = || births::record(Python::assume_attached(), object as usize, false);
        if !object.is_null() && catch_unwind(record).unwrap_or(false) {
            ffi::Py_AddPendingCall(Some(take_census), std::ptr::null_mut());
        }
        object
    }
}

/// Gives `None` if the record could not be removed, and then the object must stay as it is.
///
/// # Safety
/// The GIL must be held.
#[inline]
unsafe fn forget(object: *mut PyObject) -> Option<&'static Originals> {
    // SAFETY: promised by the caller.
    let remove =
        || drop(BIRTHS.write(unsafe { Python::assume_attached() }).remove(object as usize));
    catch_unwind(remove).ok().and(ORIGINALS.get())
}

unsafe extern "C" fn deallocate_tensor(object: *mut PyObject) {
    // SAFETY: Python calls this with the GIL held, in place of the function that it calls.
    unsafe { forget(object).inspect(|originals| (originals.deallocate)(object)) };
}

/// The collector's clear drops the native tensor without the GIL, so no record may lead to it then.
unsafe extern "C" fn clear_tensor(object: *mut PyObject) -> c_int {
    // SAFETY: as for `deallocate_tensor`.
    unsafe { forget(object).map_or(0, |originals| (originals.clear)(object)) }
}

unsafe extern "C" fn initialise_tensor_class(
    class: *mut PyObject,
    arguments: *mut PyObject,
    keywords: *mut PyObject,
) -> c_int {
    let Some(originals) = ORIGINALS.get() else { return -1 };
    // SAFETY: Python calls this with the GIL held, on an instance of the metaclass.
    unsafe {
        let status = (originals.initialise_class)(class, arguments, keywords);
        let py = Python::assume_attached();
        let class = Borrowed::from_ptr(py, class).cast_unchecked::<PyType>();
        if ffi::PyType_IsSubtype(class.as_type_ptr(), host(py).tensor.as_ptr().cast()) != 0 {
            wrap_allocation(&class, allocate_tensor);
        }
        status
    }
}

/// Runs on the main thread, between two instructions.
extern "C" fn take_census(_: *mut c_void) -> c_int {
    let call = |py: Python<'_>| match presenter(py).call_method0("take_census") {
        Ok(_) => 0,
        Err(error) => {
            error.restore(py);
            -1
        }
    };
    catch_unwind(|| Python::try_attach(call)).ok().flatten().unwrap_or(0)
}

struct CurrentArena;

impl Router for CurrentArena {
    #[inline]
    fn with_budget<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R {
        current::with_current(|arena| work(arena.map(|arena| &arena.ledger.budget)))
    }

    /// Takes the GIL, as libtorch itself does whenever it copies a tensor that Python knows.
    fn explain(refusal: Refusal) -> String {
        let explained = Python::try_attach(|py| refusal::explain(py, refusal)).flatten();
        explained.unwrap_or_else(|| refusal.describe("The arena"))
    }
}
