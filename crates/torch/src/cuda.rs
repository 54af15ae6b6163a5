//! Counts and limits what torch's CUDA allocator hands out.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use torcharena_core::budget::{Device, Failure, Payer, Reservation, by_address};
use torcharena_core::os::imports::Imports;
use torcharena_core::spill::LastResort;

use crate::card;
use crate::message::caught;
use crate::patch::{PATCHER, Patcher};
use crate::router::{Refused, Router};

/// Torch's caching allocator rounds each request up to this.
const GRANULE: usize = 512;
/// Torch has an error of its own for a larger request.
const LARGEST_REQUEST: usize = 1 << 60;

/// Mirrors `Gate` in cuda.cpp. A deleter crosses as its address.
#[repr(C)]
struct Gate {
    reserve: extern "C" fn(usize, &mut MaybeUninit<Reservation>, &mut Refused) -> bool,
    make_room: unsafe extern "C" fn(usize, *const c_char, &mut Refused) -> bool,
    settle: unsafe extern "C" fn(*mut Reservation, usize, usize),
    forget: extern "C" fn(usize) -> usize,
}

const _: () = assert!(size_of::<Reservation>() == 24, "`Reserved` in cuda.cpp holds one");

shim! {
    fn ta_install_cuda_gate(patcher: &Patcher, gate: *const Gate);
    fn ta_follow_cuda(follow: extern "C" fn(i8, usize));
    fn ta_has_cuda() -> bool;
    fn ta_cuda_is_gated() -> bool;
    fn ta_cuda_has_started() -> bool;
    fn ta_current_cuda_device() -> i32;
}

/// Set once anything may spill.
pub(crate) static LAST_RESORT: OnceLock<&dyn LastResort> = OnceLock::new();

/// Call it once. It starts nothing, and does nothing where torch has no CUDA.
pub(super) fn install<R: Router>() {
    let (reserve, settle) = (Callbacks::<R>::reserve, Callbacks::<R>::settle);
    let gate = Gate { reserve, make_room: Callbacks::<R>::make_room, settle, forget };
    // SAFETY: the callbacks may be called from any thread, for the life of the process.
    unsafe { ta_install_cuda_gate(&PATCHER, &gate) };
}

/// From now on `follower` hears of the bytes in use on each GPU, under the lock of torch's allocator,
/// and blocks that nobody pays for can spill.
pub fn follow(follower: extern "C" fn(i8, usize)) {
    // SAFETY: the callback may be called from any thread.
    unsafe { ta_follow_cuda(follower) };
}

/// Why a limit on CUDA memory would do nothing, if it would.
pub fn why_uncounted() -> Option<&'static str> {
    // SAFETY: they have no preconditions.
    let (has_cuda, is_gated) = unsafe { (ta_has_cuda(), ta_cuda_is_gated()) };
    if has_cuda && !is_gated {
        return Some(
            "this torch's GPU allocator is not one whose memory can be counted, as on ROCm",
        );
    }
    // Only a Rust program can load it late, since `import torch` loads it.
    let is_late =
        !has_cuda && cfg!(feature = "linked") && Imports::of("libtorch_cuda.so").is_some();
    is_late.then_some("libtorch_cuda.so was loaded after the first scope had opened")
}

/// Whether a GPU may have tensors. Until the gate is installed, it may.
#[inline]
pub fn has_started() -> bool {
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
                let (device, bytes) = (current_device()?, bytes.next_multiple_of(GRANULE));
                let outcome = payer.pay(|| Reservation::new(payer, device, bytes));
                outcome.map_err(|failure| refused.fill::<R>(payer, (device, bytes), failure)).ok()
            })
        };
        caught(attempt).flatten().map(|reservation| reserved.write(reservation)).is_some()
    }

    /// # Safety
    /// The message must be a C string.
    unsafe extern "C" fn make_room(
        bytes: usize,
        message: *const c_char,
        refused: &mut Refused,
    ) -> bool {
        // SAFETY: promised by the caller.
        let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
        let attempt = |payer: Payer<'_>| {
            let device = current_device()?;
            match make_room_on_card(payer, device, bytes) {
                Ok(true) => return Some(()),
                Ok(false) => {
                    let text = explain_full_card(payer, device, bytes, &message)?;
                    refused.fill::<R>(payer, (device, bytes), Failure::NoRoom(text));
                    refused.device = device;
                }
                Err(failure) => refused.fill::<R>(payer, (device, bytes), failure),
            }
            None
        };
        caught(|| R::with_payer(attempt)).flatten().is_some()
    }

    /// # Safety
    /// Call it once for each reservation that `reserve` wrote.
    unsafe extern "C" fn settle(reserved: *mut Reservation, block: usize, deleter: usize) {
        // SAFETY: promised by the caller.
        let reservation = unsafe { reserved.read() };
        caught(|| {
            if block != 0 {
                // The payer is looked up again, since torch may have run Python code meanwhile.
                let charge = match reservation.is_private() {
                    true => reservation.commit(Payer::default()),
                    false => R::with_payer(|payer| reservation.commit(payer)),
                };
                by_address::insert(block, charge, deleter);
            }
        });
    }
}

fn could_fit(device: Device, bytes: usize) -> bool {
    device.capacity().is_none_or(|capacity| bytes <= capacity)
}

/// The payer's own arenas spill first.
fn make_room_on_card(payer: Payer<'_>, device: Device, bytes: usize) -> Result<bool, Failure> {
    if !could_fit(device, bytes) {
        return Ok(false);
    }
    let own = payer.observers().map(|it| it.make_room_on_card(device, bytes));
    let others = LAST_RESORT.get().into_iter().map(|it| it.make_room_on_card(device, bytes));
    own.chain(others).find(|outcome| *outcome != Ok(false)).unwrap_or(Ok(false))
}

/// Adds to torch's own `message`. `None` where we have no part in the work, so that it stays as it is.
fn explain_full_card(
    payer: Payer<'_>,
    device: Device,
    bytes: usize,
    message: &str,
) -> Option<String> {
    let own = payer.observers().find_map(|it| it.explain_full_card(device));
    let remark = own.or_else(|| LAST_RESORT.get()?.explain_full_card(device));
    if payer.is_nobody() && remark.is_none() {
        return None;
    }
    let parts = card::now(device).map(|card| card.explain(device, bytes));
    let lines = [Some(message.to_owned()), parts, remark.filter(|_| could_fit(device, bytes))];
    Some(lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))
}

/// For use inside an allocation, which starts CUDA anyway.
#[inline]
fn current_device() -> Option<Device> {
    // SAFETY: it has no preconditions.
    let device = Device::cuda(unsafe { ta_current_cuda_device() }.try_into().ok()?)?;
    if device.capacity().is_none() {
        card::learn_capacity(device);
    }
    Some(device)
}

extern "C" fn forget(block: usize) -> usize {
    caught(|| by_address::remove(block)).flatten().unwrap_or(0)
}
