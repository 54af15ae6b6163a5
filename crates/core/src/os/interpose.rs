//! Puts a wrapper in front of a function of the C library, for every library of the process.
//!
//! The function's symbol is pointed at the wrapper, which serves `dlsym` and what loads later. Then
//! each table of imports that has its address already is rewritten. No code is changed.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{io, mem, ptr};

use libc::{Dl_info, Elf64_Sym};

use super::imports::{Imports, Slot};

pub struct Wrapper {
    pub name: &'static CStr,
    pub function: usize,
    /// Gets the wrapped function's address, before the wrapper can be called.
    pub original: &'static AtomicUsize,
}

/// Passes over a function that no loaded library defines, and one that is wrapped already.
///
/// # Safety
/// As for [`Slot::redirect`], and no other thread may be loading a library.
pub unsafe fn install(wrappers: &[Wrapper]) -> io::Result<()> {
    for wrapper in wrappers.iter().filter(|it| it.original.load(SeqCst) == 0) {
        let Some(original) = definition(wrapper.name) else { continue };
        wrapper.original.store(original, SeqCst);
        // It may have several names, such as `pread` and `pread64`.
        while let Some((symbol, base)) = symbol_at(original) {
            let value = Slot { address: symbol + mem::offset_of!(Elf64_Sym, st_value) };
            // SAFETY: the loader adds the base again. The rest is promised by the caller.
            unsafe { value.redirect(wrapper.function.wrapping_sub(base)) }?;
        }
    }
    for slot in Imports::all().iter().flat_map(Imports::unnamed_slots) {
        // SAFETY: the slot is a word of a loaded library.
        let target = unsafe { slot.target() };
        if let Some(wrapper) =
            wrappers.iter().find(|it| target != 0 && it.original.load(SeqCst) == target)
        {
            // SAFETY: promised by the caller.
            unsafe { slot.redirect(wrapper.function) }?;
        }
    }
    Ok(())
}

/// The definition that the process uses, which may be a preloaded library's.
fn definition(name: &CStr) -> Option<usize> {
    // SAFETY: these only look things up, in libraries that are loaded.
    let found = unsafe {
        let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        [libc::RTLD_DEFAULT, libc].map(|library| libc::dlsym(library, name.as_ptr()) as usize)
    };
    // For a function whose address an executable takes, the first is only the executable's stub.
    found.into_iter().find(|&address| symbol_at(address).is_some())
}

/// A symbol that defines a function at this address, and its library's base.
fn symbol_at(address: usize) -> Option<(usize, usize)> {
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: the loader fills both in, and its symbol is read only if it gave one.
    unsafe {
        let (mut info, mut symbol) = (mem::zeroed::<Dl_info>(), ptr::null_mut::<c_void>());
        libc::dladdr1(address as _, &mut info, &mut symbol, RTLD_DL_SYMENT);
        let entry = symbol.cast::<Elf64_Sym>().as_ref()?;
        let is_it = entry.st_shndx != 0 && info.dli_saddr as usize == address;
        is_it.then(|| (symbol as usize, address.wrapping_sub(entry.st_value as usize)))
    }
}
