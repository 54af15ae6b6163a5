//! Shared libraries that are loaded at run time.

use std::ffi::{CStr, CString, c_void};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Never unloaded, so its functions stay valid.
pub(crate) struct Library(*mut c_void);

impl Library {
    /// Resolves every symbol now, so that a missing one is an error here and not a crash later.
    ///
    /// # Safety
    /// Loading runs the library's initialisers.
    pub(crate) unsafe fn open(path: &Path) -> Result<Self, String> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: promised by the caller.
        checked(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) }).map(Self)
    }

    /// # Safety
    /// `F` must be the function's pointer type.
    pub(crate) unsafe fn function<F>(&self, name: &str) -> Result<F, String> {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        // SAFETY: the library is open, and the caller vouches for the type.
        unsafe { checked(libc::dlsym(self.0, name.as_ptr())).map(|it| mem::transmute_copy(&it)) }
    }
}

fn checked(result: *mut c_void) -> Result<*mut c_void, String> {
    if !result.is_null() {
        return Ok(result);
    }
    // SAFETY: after a failure, `dlerror` gives this thread's message.
    Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned())
}
