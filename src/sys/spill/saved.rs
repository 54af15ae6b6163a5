//! Has libtorch tell us of each tensor that autograd saves, and answers for those that we hold.

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::storage::Storage;
use crate::budget::{Device, Observer};
use crate::os::imports::Imports;
use crate::os::openmp;
use crate::spill::{self, Unavailable};
use crate::sys::message::lend;
use crate::sys::tensor::Native;

pub(crate) type Spiller = spill::Spiller<Storage>;
type Claim = spill::Claim<Storage>;
type Work = unsafe extern "C" fn(state: *mut c_void);

shim! {
    fn ta_spill_install(callbacks: *const Callbacks, redirections: *mut [Redirection; 4]);
    fn ta_spill_set_peeking(peeking: bool) -> bool;
}

/// Mirrors `Access` in spill.cpp.
#[repr(u8)]
#[expect(dead_code, reason = "the shim makes these")]
enum Access {
    Use,
    Peek,
}

/// Mirrors `SpillCallbacks` in spill.cpp.
#[repr(C)]
struct Callbacks {
    open_arenas: &'static AtomicUsize,
    wants: extern "C" fn(Native<'_>) -> bool,
    claim: extern "C" fn(Native<'_>, Storage) -> Option<Box<Claim>>,
    with_bytes: unsafe extern "C" fn(&Claim, Access, Work, *mut c_void) -> *const c_char,
    note_use: extern "C" fn(&Claim),
    drop: extern "C" fn(Box<Claim>),
    holds_gil: extern "C" fn() -> bool,
}

assert_layout!(Callbacks, 56, open_arenas: 0, holds_gil: 48);

/// Mirrors `Redirection` in spill.cpp.
#[derive(Clone, Copy)]
#[repr(C)]
struct Redirection {
    symbol_prefix: *const c_char,
    function: usize,
}

static OPEN_ARENAS: AtomicUsize = AtomicUsize::new(0);

/// While none of these exists, saving a tensor costs only a call and a test more than it did.
pub(crate) struct Open(());

impl Open {
    pub(crate) fn new() -> Self {
        OPEN_ARENAS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        OPEN_ARENAS.fetch_sub(1, Relaxed);
    }
}

/// While it lives, this thread's `_raw_saved_*.data` brings nothing back, and is `None` instead.
pub(crate) struct Peeking(bool, PhantomData<*const ()>);

impl Peeking {
    pub(crate) fn new() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { ta_spill_set_peeking(true) }, PhantomData)
    }
}

impl Drop for Peeking {
    fn drop(&mut self) {
        // SAFETY: it has no preconditions.
        unsafe { ta_spill_set_peeking(self.0) };
    }
}

/// Call it until it has succeeded once, and on one thread at a time. Other libraries go on calling
/// the original functions, so what they save stays, and what they unpack comes back all the same.
pub(crate) fn install() -> Result<(), String> {
    let callbacks = Callbacks {
        open_arenas: &OPEN_ARENAS,
        wants,
        claim,
        with_bytes,
        note_use,
        drop: drop_claim,
        holds_gil,
    };
    openmp::find();
    let mut redirections = [Redirection { symbol_prefix: ptr::null(), function: 0 }; 4];
    // SAFETY: the callbacks may be called from any thread, and the shim gives four static strings.
    let prefixes = unsafe {
        ta_spill_install(&callbacks, &mut redirections);
        redirections.map(|it| CStr::from_ptr(it.symbol_prefix))
    };
    let mut slots = Vec::new();
    for (library, needed) in
        [("libtorch_cpu.so", &[0, 3][..]), ("libtorch_python.so", &[0, 1, 2, 3])]
    {
        let imports = Imports::of(library).ok_or(format!("{library} is not loaded"))?;
        let first = slots.len();
        slots.extend(imports.slots().filter_map(|(symbol, slot)| {
            let is_it = |prefix: &&CStr| symbol.to_bytes().starts_with(prefix.to_bytes());
            Some((prefixes.iter().position(is_it)?, slot))
        }));
        if let Some(&lacking) = needed.iter().find(|&&it| slots[first..].iter().all(|s| s.0 != it))
        {
            return Err(format!("{library} does not import {:?}", prefixes[lacking]));
        }
    }
    slots.sort_by_key(|slot| slot.0);
    for (index, slot) in slots {
        // SAFETY: the shim's replacement does what the original does, and is never unloaded.
        unsafe { slot.redirect(redirections[index].function) }
            .map_err(|error| error.to_string())?;
    }
    Ok(())
}

/// The innermost spiller that the tensor's storage is charged to, and that wants it.
fn with_spiller<R>(
    tensor: Native<'_>,
    work: impl FnOnce(&Spiller, Device, usize) -> R,
) -> Option<R> {
    fn as_spiller(observer: &Arc<dyn Observer>) -> Option<&Spiller> {
        (&**observer as &dyn Any).downcast_ref()
    }
    let facts = tensor.facts();
    let device = facts.device()?;
    let wants = |it: &&Arc<dyn Observer>| {
        as_spiller(it).is_some_and(|spiller| spiller.wants(device, facts.storage_bytes))
    };
    let observer = facts.with_charge(|charge| charge.observers().find(wants).cloned())??;
    Some(work(as_spiller(&observer)?, device, facts.storage))
}

fn caught<R>(work: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

extern "C" fn holds_gil() -> bool {
    // SAFETY: any thread may ask.
    unsafe { pyo3::ffi::PyGILState_Check() != 0 }
}

extern "C" fn wants(tensor: Native<'_>) -> bool {
    caught(|| with_spiller(tensor, |_, _, _| ())).flatten().is_some()
}

extern "C" fn claim(tensor: Native<'_>, storage: Storage) -> Option<Box<Claim>> {
    caught(|| with_spiller(tensor, |spiller, device, id| spiller.claim(device, id, storage)))??
        .map(Box::new)
}

unsafe extern "C" fn with_bytes(
    claim: &Claim,
    access: Access,
    work: Work,
    state: *mut c_void,
) -> *const c_char {
    // SAFETY: the shim passes a function with its state.
    let work = || unsafe { work(state) };
    let outcome = caught(|| match access {
        Access::Use => claim.with_bytes(work),
        Access::Peek => claim.if_here(work).ok_or(Unavailable::NoMemory),
    });
    match outcome {
        Some(Ok(()) | Err(Unavailable::NoMemory)) => ptr::null(),
        Some(Err(Unavailable::Lost(reason))) => lend(&reason),
        None => c"torcharena failed while it brought a saved tensor back".as_ptr(),
    }
}

extern "C" fn note_use(claim: &Claim) {
    caught(|| claim.note_use());
}

extern "C" fn drop_claim(claim: Box<Claim>) {
    caught(|| drop(claim));
}
