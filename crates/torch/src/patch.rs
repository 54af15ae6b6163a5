//! Lends the shim the means to redirect a function.

use std::ffi::{CStr, c_char};

use torcharena_core::os::imports::{Imports, Slot};

/// Mirrors `Patcher` in patch.h.
#[repr(C)]
pub(super) struct Patcher {
    import_slot: unsafe extern "C" fn(*const c_char, *const c_char, usize) -> usize,
    redirect: unsafe extern "C" fn(usize, usize) -> bool,
}

pub(super) static PATCHER: Patcher = Patcher { import_slot, redirect };

/// # Safety
/// The names must be C strings.
unsafe extern "C" fn import_slot(
    library: *const c_char,
    function: *const c_char,
    address: usize,
) -> usize {
    // SAFETY: promised by the caller.
    let (library, function) = unsafe { (CStr::from_ptr(library), CStr::from_ptr(function)) };
    let imports = Imports::of(&library.to_string_lossy());
    imports.and_then(|it| it.slot(function, address)).map_or(0, |slot| slot.address)
}

/// # Safety
/// As for [`Slot::redirect`].
unsafe extern "C" fn redirect(address: usize, function: usize) -> bool {
    // SAFETY: passed on from the caller.
    unsafe { Slot { address }.redirect(function) }.is_ok()
}
