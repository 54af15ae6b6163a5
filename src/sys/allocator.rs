//! Installs the pool as libtorch's CPU allocator, and the gate on its CUDA allocator.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::{env, panic, ptr};

use super::message::lend;
use super::router::Refused;
pub(crate) use super::router::Router;
use crate::budget::{AccountId, Device};
use crate::pool::{self, ForkSafeOnce};

shim! {
    fn ta_install_allocator(
        allocate: unsafe extern "C" fn(usize, *mut Refused) -> *mut c_void,
        elaborate: unsafe extern "C" fn(AccountId, Device) -> *const c_char,
        free: unsafe extern "C" fn(*mut c_void) -> bool,
    );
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
        super::cuda::install::<R>();
    });
}

struct Callbacks<R>(PhantomData<R>);

impl<R: Router> Callbacks<R> {
    unsafe extern "C" fn allocate(bytes: usize, refused: *mut Refused) -> *mut c_void {
        let attempt = || {
            R::with_payer(|payer| {
                if payer.is_nobody() || bytes == 0 {
                    pool::make_way(bytes);
                    return 0;
                }
                payer.pay(|| pool::allocate(payer, bytes)).unwrap_or_else(|failure| {
                    // SAFETY: the shim passes the address of a local.
                    unsafe { &mut *refused }.fill::<R>(payer, failure);
                    0
                })
            })
        };
        panic::catch_unwind(attempt).map_or(ptr::null_mut(), |block| block as *mut c_void)
    }

    extern "C" fn elaborate(account: AccountId, device: Device) -> *const c_char {
        let text = panic::catch_unwind(|| R::elaborate(account, device)).ok().flatten();
        text.map_or(ptr::null(), |text| lend(&text))
    }
}

unsafe extern "C" fn free(block: *mut c_void) -> bool {
    // SAFETY: libtorch frees each block once. If the pool fails, the block leaks.
    panic::catch_unwind(|| unsafe { pool::free(block as usize) }).unwrap_or(true)
}
