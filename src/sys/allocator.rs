//! Installs the pool as libtorch's CPU allocator.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::{env, panic, ptr};

use super::message::lend;
use crate::budget::{AccountId, Budget, Refusal};
use crate::pool::{self, ForkSafeOnce};

/// Mirrors `Refused` in allocator.cpp, which starts as zeros.
#[repr(C)]
struct Refused {
    message: *const c_char,
    /// Stays zero unless it was a limit that refused.
    account: AccountId,
}

assert_layout!(Refused, 16, message: 0, account: 8);

shim! {
    fn ta_install_allocator(
        allocate: unsafe extern "C" fn(usize, *mut Refused) -> *mut c_void,
        elaborate: unsafe extern "C" fn(AccountId) -> *const c_char,
        free: unsafe extern "C" fn(*mut c_void) -> bool,
    );
}

/// Says who pays for the calling thread's allocations.
pub(crate) trait Router {
    /// Gives `None` for the budget where the previous allocator should serve.
    fn with_budget<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R;

    /// Words a refusal. libtorch may be holding its own locks, so this must not wait for the GIL.
    fn explain(refusal: Refusal) -> String;

    /// More to say about an exhausted account. It is asked each time the error's text is read.
    fn elaborate(_account: AccountId) -> Option<String> {
        None
    }
}

/// The first router to be installed stays. A process has one for each copy of this crate.
#[inline]
pub(crate) fn install<R: Router>() {
    static INSTALLED: ForkSafeOnce = ForkSafeOnce::new();
    INSTALLED.call_once(|| {
        let setting = env::var("TORCHARENA").unwrap_or_default();
        pool::configure(setting.trim().eq_ignore_ascii_case("poison"));
        // SAFETY: the callbacks may be called from any thread, for the life of the process.
        unsafe { ta_install_allocator(Callbacks::<R>::allocate, Callbacks::<R>::elaborate, free) };
    });
}

struct Callbacks<R>(PhantomData<R>);

impl<R: Router> Callbacks<R> {
    unsafe extern "C" fn allocate(bytes: usize, refused: *mut Refused) -> *mut c_void {
        let attempt = || {
            let block = R::with_budget(|budget| match budget {
                Some(budget) if bytes > 0 => pool::allocate(budget, bytes),
                _ => Ok(0),
            });
            block.unwrap_or_else(|refusal| {
                // SAFETY: the shim passes the address of a local.
                let refused = unsafe { &mut *refused };
                refused.message = lend(&R::explain(refusal));
                if let Refusal::OverLimit(over) = refusal {
                    refused.account = over.account;
                }
                0
            })
        };
        panic::catch_unwind(attempt).map_or(ptr::null_mut(), |block| block as *mut c_void)
    }

    extern "C" fn elaborate(account: AccountId) -> *const c_char {
        let text = panic::catch_unwind(|| R::elaborate(account)).ok().flatten();
        text.map_or(ptr::null(), |text| lend(&text))
    }
}

unsafe extern "C" fn free(block: *mut c_void) -> bool {
    // SAFETY: libtorch frees each block once. If the pool fails, the block leaks.
    panic::catch_unwind(|| unsafe { pool::free(block as usize) }).unwrap_or(true)
}
