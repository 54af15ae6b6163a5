//! Installs the pool as libtorch's CPU allocator.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::sync::Once;
use std::{env, panic, ptr};

use crate::budget::{Budget, Refusal};
use crate::pool;

shim! {
    fn ta_install_allocator(
        allocate: unsafe extern "C" fn(usize, *mut *const c_char) -> *mut c_void,
        free: unsafe extern "C" fn(*mut c_void) -> bool,
    );
}

/// Says who pays for the calling thread's allocations.
pub(crate) trait Router {
    /// Gives `None` for the budget where the previous allocator should serve.
    fn with_budget<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R;
    fn explain(refusal: Refusal) -> String;
}

/// The first router to be installed stays. A process has one for each copy of this crate.
#[inline]
pub(crate) fn install<R: Router>() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let setting = env::var("TORCHARENA").unwrap_or_default();
        pool::configure(setting.trim().eq_ignore_ascii_case("poison"));
        // SAFETY: both callbacks may be called from any thread, for the life of the process.
        unsafe { ta_install_allocator(Callbacks::<R>::allocate, free) };
    });
}

struct Callbacks<R>(PhantomData<R>);

impl<R: Router> Callbacks<R> {
    unsafe extern "C" fn allocate(bytes: usize, message: *mut *const c_char) -> *mut c_void {
        let attempt = || {
            let block = R::with_budget(|budget| match budget {
                Some(budget) if bytes > 0 => pool::allocate(budget, bytes),
                _ => Ok(0),
            });
            block.unwrap_or_else(|refusal| {
                // SAFETY: the shim passes the address of a local.
                unsafe { *message = super::message::lend(&R::explain(refusal)) };
                0
            })
        };
        panic::catch_unwind(attempt).map_or(ptr::null_mut(), |block| block as *mut c_void)
    }
}

unsafe extern "C" fn free(block: *mut c_void) -> bool {
    // SAFETY: libtorch frees each block once. If the pool fails, the block leaks.
    panic::catch_unwind(|| unsafe { pool::free(block as usize) }).unwrap_or(true)
}
