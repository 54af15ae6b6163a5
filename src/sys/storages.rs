//! Sends the storages that Python code makes directly through the installed CPU allocator.
//!
//! `UntypedStorage` asks for torch's *default* allocator, which cannot be set. `deepcopy`, `pickle`
//! and the legacy `torch.load` all make their storages that way.

use std::ffi::CStr;
use std::path::Path;

use crate::os::imports::Imports;
use crate::os::library::Library;

const BINDINGS: &str = "libtorch_python.so";
/// `c10::GetDefaultCPUAllocator()` and `c10::GetCPUAllocator()`.
const DEFAULT_ALLOCATOR: &CStr = c"_ZN3c1022GetDefaultCPUAllocatorEv";
const INSTALLED_ALLOCATOR: &str = "_ZN3c1015GetCPUAllocatorEv";

/// Only torch's Python bindings are affected, so an allocator that wraps the default one still
/// gets it. Call it with the GIL. Calling it again changes nothing.
pub(crate) fn use_installed_allocator() -> Result<(), String> {
    redirect().map_err(|error| format!("cannot count what UntypedStorage allocates: {error}"))
}

fn redirect() -> Result<(), String> {
    let imports = Imports::of(BINDINGS).ok_or(format!("{BINDINGS} is not loaded"))?;
    // SAFETY: torch has loaded the library already, and only the address is taken.
    let installed =
        unsafe { Library::open(Path::new("libc10.so"))?.function(INSTALLED_ALLOCATOR)? };
    for (_, slot) in imports.slots().filter(|(symbol, _)| *symbol == DEFAULT_ALLOCATOR) {
        // SAFETY: the two functions have one signature, and the caller holds the GIL.
        unsafe { slot.redirect(installed) }.map_err(|error| error.to_string())?;
    }
    Ok(())
}
