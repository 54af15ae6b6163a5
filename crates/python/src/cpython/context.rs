//! A `contextvars` variable that a thread can read without the GIL.
//!
//! A context keeps its variables in an immutable tree, which only the thread that is in the context
//! replaces. The collector's traversal walks that tree without touching a reference count, so this
//! looks for the one value whose class is ours.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use pyo3::PyClass;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;

use super::first_use::interned;
use super::frame::ThisThread;
use super::object::traverse;

/// No other variable may ever hold a `T`.
pub struct ContextVariable<T> {
    variable: Py<PyAny>,
    class: usize,
    /// The classes of the tree and of its nodes, which Python does not export.
    tree_classes: Vec<usize>,
    _value: PhantomData<fn() -> T>,
}

impl<T: PyClass<Frozen = True> + Sync> ContextVariable<T> {
    pub fn new(py: Python<'_>, name: &CStr) -> PyResult<Self> {
        // SAFETY: the GIL is held, and the result is a new reference.
        let make = || unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyContextVar_New(name.as_ptr(), ptr::null_mut()))
        };
        // SAFETY: as above.
        let sample = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyContext_New()) }?;
        // So many variables need both the small and the large kind of node.
        for _ in 0..128 {
            sample.call_method1("run", (make()?.getattr("set")?, py.None()))?;
        }
        let variable = make()?;
        let leaves = [variable.get_type_ptr() as usize, py.None().bind(py).get_type_ptr() as usize];
        let mut tree_classes = Vec::new();
        // SAFETY: the sample is alive, and nothing changes it.
        unsafe {
            walk(sample.as_ptr(), &mut |_, class| {
                if !leaves.contains(&class) && !tree_classes.contains(&class) {
                    tree_classes.push(class);
                }
                !leaves.contains(&class)
            });
        }
        let class = py.get_type::<T>().as_ptr() as usize;
        Ok(Self { variable: variable.unbind(), class, tree_classes, _value: PhantomData })
    }

    pub fn object(&self) -> &Py<PyAny> {
        &self.variable
    }

    pub fn set(&self, py: Python<'_>, value: Option<Py<T>>) -> PyResult<()> {
        self.variable.call_method1(py, interned!(py, "set"), (value,)).map(drop)
    }

    /// # Safety
    /// The result must not be used once this thread has run Python code.
    pub unsafe fn get<'a>(&self, thread: ThisThread<'_>) -> Option<&'a T> {
        let (context, mut found) = (thread.context_id() as *mut PyObject, ptr::null_mut());
        if context.is_null() {
            return None;
        }
        // SAFETY: see the module. The context keeps the value alive, and a frozen class may be read
        // by any thread. `Py` is a bare pointer, and this one is never dropped.
        unsafe {
            walk(context, &mut |object, class| {
                if class == self.class {
                    found = object;
                }
                self.tree_classes.contains(&class)
            });
            let value: Option<ManuallyDrop<Py<T>>> = std::mem::transmute_copy(&found);
            value.map(|value| &*ptr::from_ref(value.get()))
        }
    }
}

/// Shows `enter` each object that `root` refers to, with its class, and goes into those it accepts.
///
/// # Safety
/// `root`, and all that is accepted, must be alive and must not change meanwhile.
unsafe fn walk(root: *mut PyObject, enter: &mut dyn FnMut(*mut PyObject, usize) -> bool) {
    // SAFETY: promised by the caller.
    unsafe {
        traverse(root, |object| {
            if enter(object, ffi::Py_TYPE(object) as usize) {
                walk(object, enter);
            }
        });
    }
}
