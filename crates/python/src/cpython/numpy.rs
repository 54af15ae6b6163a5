//! NumPy's allocator of arrays' data, and the one field of an array that we read.
//!
//! The default handler's functions are replaced in place. `PyDataMem_SetHandler` would cover only
//! one `contextvars` context, and so no other thread.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use pyo3::exceptions::PyValueError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

/// The slot of `PyDataMem_DefaultHandler` in NumPy's C API, since 1.22.
const DEFAULT_HANDLER: usize = 306;

/// Any thread may call these, with the GIL or without.
pub trait ArrayHook {
    fn allocated(address: usize, bytes: usize);
    fn freeing(address: usize);
}

/// NumPy's `PyDataMem_Handler`, whose `version` says whether this is its layout.
#[repr(C)]
struct Handler {
    name: [c_char; 127],
    version: u8,
    functions: Functions,
}

/// NumPy's `PyDataMemAllocator`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Functions {
    context: usize,
    malloc: unsafe extern "C-unwind" fn(usize, usize) -> usize,
    calloc: unsafe extern "C-unwind" fn(usize, usize, usize) -> usize,
    realloc: unsafe extern "C-unwind" fn(usize, usize, usize) -> usize,
    free: unsafe extern "C-unwind" fn(usize, usize, usize),
}

static ORIGINAL: OnceLock<Functions> = OnceLock::new();

/// `api` is the `_ARRAY_API` of a NumPy that has handlers. A second call does nothing.
pub fn hook_arrays<H: ArrayHook>(api: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: each capsule's name is checked, and says what it points to. The handler is a static
    // of NumPy's, which is read under the GIL.
    let handler = unsafe {
        let table = ffi::PyCapsule_GetPointer(api.as_ptr(), std::ptr::null()).cast::<*mut c_void>();
        let capsule =
            table.as_ref().map(|_| *(*table.add(DEFAULT_HANDLER)).cast::<*mut PyObject>());
        let handler = capsule.map(|it| ffi::PyCapsule_GetPointer(it, c"mem_handler".as_ptr()));
        handler
            .and_then(|it| it.cast::<Handler>().as_mut())
            .ok_or_else(|| PyErr::fetch(api.py()))?
    };
    if handler.version != 1 {
        return Err(PyValueError::new_err("NumPy's allocator is not as expected"));
    }
    if ORIGINAL.set(handler.functions).is_ok() {
        let own = &mut handler.functions;
        (own.malloc, own.calloc) = (malloc::<H>, calloc::<H>);
        (own.realloc, own.free) = (realloc::<H>, free::<H>);
    }
    Ok(())
}

/// # Safety
/// It must be an `ndarray`.
pub unsafe fn array_data(array: &Bound<'_, PyAny>) -> usize {
    // SAFETY: the address is the first field after the object's header.
    unsafe { *array.as_ptr().add(1).cast::<usize>() }
}

fn original() -> &'static Functions {
    ORIGINAL.wait()
}

fn noted<H: ArrayHook>(address: usize, bytes: usize) -> usize {
    if address != 0 {
        H::allocated(address, bytes);
    }
    address
}

unsafe extern "C-unwind" fn malloc<H: ArrayHook>(context: usize, bytes: usize) -> usize {
    // SAFETY: NumPy's own arguments are passed on.
    noted::<H>(unsafe { (original().malloc)(context, bytes) }, bytes)
}

unsafe extern "C-unwind" fn calloc<H: ArrayHook>(
    context: usize,
    count: usize,
    each: usize,
) -> usize {
    // SAFETY: as above.
    noted::<H>(unsafe { (original().calloc)(context, count, each) }, count.saturating_mul(each))
}

unsafe extern "C-unwind" fn realloc<H: ArrayHook>(
    context: usize,
    old: usize,
    bytes: usize,
) -> usize {
    H::freeing(old);
    // SAFETY: as above.
    noted::<H>(unsafe { (original().realloc)(context, old, bytes) }, bytes)
}

unsafe extern "C-unwind" fn free<H: ArrayHook>(context: usize, address: usize, bytes: usize) {
    H::freeing(address);
    // SAFETY: as above.
    unsafe { (original().free)(context, address, bytes) }
}
