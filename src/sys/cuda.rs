//! Counts and limits what torch's CUDA allocator hands out.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::router::{Refused, Router};
use crate::budget::{Device, Payer, Reservation, by_address};
use crate::os::imports::{Imports, Slot};

/// Torch's caching allocator rounds each request up to this.
const GRANULE: usize = 512;
/// Torch has an error of its own for a larger request.
const LARGEST_REQUEST: usize = 1 << 60;

/// Mirrors `Gate` in cuda.cpp. A deleter crosses as its address.
#[repr(C)]
struct Gate {
    reserve: extern "C" fn(usize, &mut MaybeUninit<Reservation>, &mut Refused) -> bool,
    settle: unsafe extern "C" fn(*mut Reservation, usize, usize),
    forget: extern "C" fn(usize) -> usize,
    import_slot: unsafe extern "C" fn(*const c_char, *const c_char) -> usize,
    redirect: unsafe extern "C" fn(usize, usize) -> bool,
}

assert_layout!(Gate, 40, reserve: 0, settle: 8, forget: 16, import_slot: 24, redirect: 32);
const _: () = assert!(size_of::<Reservation>() == 24, "`Reserved` in cuda.cpp holds one");

/// Mirrors `Coverage` in cuda.cpp, which makes its values.
#[repr(u8)]
#[expect(dead_code)]
enum Coverage {
    NoCuda,
    Counted,
    Uncounted,
}

shim! {
    fn ta_install_cuda_gate(gate: *const Gate);
    fn ta_cuda_coverage() -> Coverage;
    fn ta_cuda_has_started() -> bool;
    fn ta_current_cuda_device() -> i32;
}

/// Call it once. It starts nothing, and does nothing where torch has no CUDA.
pub(super) fn install<R: Router>() {
    let (reserve, settle) = (Callbacks::<R>::reserve, Callbacks::<R>::settle);
    let gate = Gate { reserve, settle, forget, import_slot, redirect };
    // SAFETY: the callbacks may be called from any thread, for the life of the process.
    unsafe { ta_install_cuda_gate(&gate) };
}

/// Why a limit on CUDA memory would do nothing, if it would.
pub(crate) fn why_uncounted() -> Option<&'static str> {
    // SAFETY: it has no preconditions.
    let coverage = unsafe { ta_cuda_coverage() };
    // Only a Rust program can load it late, since `import torch` loads it.
    let is_late = || !cfg!(extension) && Imports::of("libtorch_cuda.so").is_some();
    match coverage {
        Coverage::NoCuda if is_late() => {
            Some("libtorch_cuda.so was loaded after the first scope had opened")
        }
        Coverage::NoCuda | Coverage::Counted => None,
        Coverage::Uncounted => {
            Some("this torch's GPU allocator is not one whose memory can be counted, as on ROCm")
        }
    }
}

/// Whether a GPU may have tensors. Until the gate is installed, it may.
#[inline]
pub(crate) fn has_started() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ta_cuda_has_started() }
}

struct Callbacks<R>(PhantomData<R>);

impl<R: Router> Callbacks<R> {
    extern "C" fn reserve(
        bytes: usize,
        reserved: &mut MaybeUninit<Reservation>,
        refused: &mut Refused,
    ) -> bool {
        let attempt = || {
            R::with_payer(|payer| {
                if payer.is_nobody() || !(1..=LARGEST_REQUEST).contains(&bytes) {
                    return None;
                }
                // SAFETY: this is inside an allocation.
                let device = Device::cuda(unsafe { ta_current_cuda_device() }.try_into().ok()?)?;
                let bytes = bytes.next_multiple_of(GRANULE);
                let outcome = payer.pay(|| Reservation::new(payer, device, bytes));
                outcome.map_err(|failure| refused.fill::<R>(payer, failure)).ok()
            })
        };
        let reservation = catch_unwind(AssertUnwindSafe(attempt)).ok().flatten();
        reservation.map(|reservation| reserved.write(reservation)).is_some()
    }

    /// # Safety
    /// Call it once for each reservation that `reserve` wrote.
    unsafe extern "C" fn settle(reserved: *mut Reservation, block: usize, deleter: usize) {
        // SAFETY: promised by the caller.
        let reservation = unsafe { reserved.read() };
        drop(catch_unwind(AssertUnwindSafe(|| {
            if block != 0 {
                // The payer is looked up again, since torch may have run Python code meanwhile.
                let charge = match reservation.is_private() {
                    true => reservation.commit(Payer::default()),
                    false => R::with_payer(|payer| reservation.commit(payer)),
                };
                by_address::insert(block, charge, deleter);
            }
        })));
    }
}

extern "C" fn forget(block: usize) -> usize {
    catch_unwind(|| by_address::remove(block)).ok().flatten().unwrap_or(0)
}

/// # Safety
/// Both must be C strings.
unsafe extern "C" fn import_slot(library: *const c_char, function: *const c_char) -> usize {
    // SAFETY: promised by the caller.
    let (library, function) = unsafe { (CStr::from_ptr(library), CStr::from_ptr(function)) };
    let imports = Imports::of(&library.to_string_lossy());
    let found = imports.and_then(|it| it.slots().find(|(name, _)| *name == function));
    found.map_or(0, |(_, slot)| slot.address)
}

/// # Safety
/// As for [`Slot::redirect`].
unsafe extern "C" fn redirect(address: usize, function: usize) -> bool {
    // SAFETY: passed on from the caller.
    unsafe { Slot { address }.redirect(function) }.is_ok()
}
