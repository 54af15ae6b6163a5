//! Puts the pager and the pool in front of libtorch's CPU allocator, and the gate in front of its
//! CUDA allocator.

use std::env;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use crate::message::{caught, lend};
use crate::patch::{PATCHER, Patcher};
use crate::router::Refused;

pub use super::router::Router;
use torcharena_core::budget::{AccountId, Device, Failure};
use torcharena_core::pager;
use torcharena_core::pool::{self, ForkSafeOnce};

shim! {
    fn ta_install_allocator(
        patcher: &Patcher,
        allocate: unsafe extern "C" fn(usize, *mut Refused) -> *mut c_void,
        elaborate: unsafe extern "C" fn(AccountId, Device) -> *const c_char,
        free: unsafe extern "C" fn(*mut c_void) -> bool,
    ) -> bool;
    fn ta_install_recovery(patcher: &Patcher) -> Option<NonNull<c_char>>;
    fn ta_install_rollback(is_limited: extern "C" fn() -> bool) -> Option<NonNull<c_char>>;
    fn ta_quotes_failed_allocation(text: *const u8, length: usize) -> bool;
}

/// A part of torch that could not be patched.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum Unpatchable {
    #[error("the system does not let libtorch's CPU allocator be patched")]
    Allocator,
    #[error("this libtorch does not let its {0} be patched, so a refusal could crash it")]
    Recovery(&'static str),
}

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

/// The first router to be installed stays. A process has one for each copy of this crate.
#[inline]
pub fn install<R: Router>() -> Result<(), Unpatchable> {
    static ONCE: ForkSafeOnce = ForkSafeOnce::new();
    ONCE.call_once(|| {
        let setting = env::var("TORCHARENA").unwrap_or_default();
        pool::configure(setting.trim().eq_ignore_ascii_case("poison"));
        let (allocate, elaborate) = (Callbacks::<R>::allocate, Callbacks::<R>::elaborate);
        // SAFETY: the callbacks may be called from any thread, for the life of the process.
        let is_installed = unsafe { ta_install_allocator(&PATCHER, allocate, elaborate, free) };
        IS_INSTALLED.store(is_installed, Relaxed);
        super::cuda::install::<R>();
    });
    if is_installed() { Ok(()) } else { Err(Unpatchable::Allocator) }
}

pub fn is_installed() -> bool {
    IS_INSTALLED.load(Relaxed)
}

/// Makes torch survive refusals. Call it before a limit takes effect.
#[inline]
pub fn install_recovery<R: Router>() -> Result<(), Unpatchable> {
    static ONCE: ForkSafeOnce = ForkSafeOnce::new();
    static MISSING: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: the callback may be called from any thread, and the shim names a part in static text.
    unsafe {
        ONCE.call_once(|| {
            let sparse = ta_install_rollback(Callbacks::<R>::is_limited);
            let missing = ta_install_recovery(&PATCHER).or(sparse);
            MISSING.store(missing.map_or(ptr::null_mut(), NonNull::as_ptr), Relaxed);
        });
        let Some(missing) = NonNull::new(MISSING.load(Relaxed)) else { return Ok(()) };
        Err(Unpatchable::Recovery(CStr::from_ptr(missing.as_ptr()).to_str().unwrap_or_default()))
    }
}

/// Whether an error's text has in it the very message of an allocation that failed lately.
pub fn quotes_failed_allocation(text: &str) -> bool {
    // SAFETY: the shim reads this many bytes.
    unsafe { ta_quotes_failed_allocation(text.as_ptr(), text.len()) }
}

struct Callbacks<R>(PhantomData<R>);

impl<R: Router> Callbacks<R> {
    unsafe extern "C" fn allocate(bytes: usize, refused: *mut Refused) -> *mut c_void {
        let attempt = || {
            R::with_payer(|payer| {
                let from_pool = || {
                    if payer.is_nobody() || bytes == 0 {
                        pool::make_way(bytes);
                        return Ok(0);
                    }
                    payer.pay(|| pool::allocate(payer, bytes))
                };
                let mut paged = pager::allocate(payer, bytes);
                while matches!(paged, Err(Failure::NoRoom(_))) && unpin(bytes) {
                    paged = pager::allocate(payer, bytes);
                }
                paged.and_then(|block| block.map_or_else(from_pool, Ok)).unwrap_or_else(|failure| {
                    // SAFETY: the shim passes the address of a local.
                    unsafe { &mut *refused }.fill::<R>(payer, (Device::CPU, bytes), failure);
                    0
                })
            })
        };
        caught(attempt).map_or(ptr::null_mut(), |block| block as *mut c_void)
    }

    extern "C" fn is_limited() -> bool {
        let has_limit = || R::with_payer(|payer| payer.may_refuse());
        pager::is_limited() || caught(has_limit).unwrap_or(false)
    }

    extern "C" fn elaborate(account: AccountId, device: Device) -> *const c_char {
        let account = Some(account).filter(|it| !it.is_blank());
        caught(|| R::elaborate(account, device)).flatten().map_or(ptr::null(), |text| lend(&text))
    }
}

/// The pager cannot move what GPUs have spilled, but their spillers can.
#[cold]
fn unpin(bytes: usize) -> bool {
    super::cuda::LAST_RESORT.get().is_some_and(|spillers| spillers.unpin(bytes))
}

unsafe extern "C" fn free(block: *mut c_void) -> bool {
    // SAFETY: libtorch frees each block once. If the pool fails, the block leaks.
    caught(|| unsafe { pager::free(block as usize) || pool::free(block as usize) }).unwrap_or(true)
}
