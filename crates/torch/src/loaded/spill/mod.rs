//! Connects autograd's saved tensors to the spiller that their storage is charged to, or else to that
//! of the process.

pub(super) mod storage;

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{io, ptr};

use torcharena_core::budget::{Device, Observer};
use torcharena_core::os::imports::Imports;
use torcharena_core::pager;
use torcharena_core::spill::{self, Spillers, Unavailable};

use self::storage::Storage;
use crate::allocator::Router;
use crate::cuda;
use crate::message::{caught, lend};
use crate::patch::{PATCHER, Patcher};
use crate::tensor::Native;

pub type Spiller = spill::Spiller<Storage>;
type Claim = spill::Claim<Storage>;
type Work = unsafe extern "C" fn(state: *mut c_void);

shim! {
    fn ta_spill_install(patcher: &Patcher, callbacks: &Callbacks) -> *const [Redirection; 5];
    fn ta_spill_set_peeking(peeking: bool) -> bool;
}

/// Mirrors `SpillCallbacks` in spill.cpp.
#[repr(C)]
struct Callbacks {
    open_arenas: &'static AtomicUsize,
    wants: extern "C" fn(Native<'_>) -> bool,
    claim: extern "C" fn(Native<'_>, Storage) -> Option<Box<Claim>>,
    with_bytes: unsafe extern "C" fn(&Claim, bool, Work, *mut c_void) -> *const c_char,
    note_use: extern "C" fn(&Claim),
    unclaim: extern "C" fn(Box<Claim>),
    holds_gil: extern "C" fn() -> bool,
}

/// Mirrors `Redirection` in spill.cpp.
#[derive(Clone, Copy)]
#[repr(C)]
struct Redirection {
    symbol_prefix: *const c_char,
    function: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("{0} is not loaded")]
    NotLoaded(&'static str),
    #[error("{0} does not import {1:?}")]
    NotImported(&'static str, &'static CStr),
    #[error(transparent)]
    Redirect(#[from] io::Error),
}

/// The libraries whose calls are redirected, each with the redirections that it must have.
const CALLERS: [(&str, &[usize]); 2] =
    [("libtorch_cpu.so", &[0, 3, 4]), ("libtorch_python.so", &[0, 1, 2, 4])];

static OPEN_ARENAS: AtomicUsize = AtomicUsize::new(0);
static OPEN: Spillers<Storage> = Spillers::new();
static OF_PROCESS: OnceLock<Arc<Spiller>> = OnceLock::new();

/// From now on any GPU that fills up spills, whenever the job has a memory limit. Call it after
/// [`install`].
pub fn cover_process() {
    extern "C" fn follow(index: i8, bytes: usize) {
        if let Some((spiller, device)) = OF_PROCESS.get().zip(Device::cuda(index as usize)) {
            spiller.note_level(device, bytes);
        }
    }

    OF_PROCESS.get_or_init(|| {
        let spiller = Arc::new(Spiller::for_process());
        cuda::follow(follow);
        std::mem::forget(Open::new(spiller.clone()));
        spiller
    });
}

/// It may have storages left from a limit that has been lifted.
pub fn of_process() -> Option<&'static Arc<Spiller>> {
    OF_PROCESS.get()
}

/// Lists a spiller for any thread that finds a GPU full. While none exists, saving a tensor costs
/// only a call and a test more than it did.
pub struct Open(Arc<Spiller>);

impl Open {
    pub fn new(spiller: Arc<Spiller>) -> Self {
        OPEN_ARENAS.fetch_add(1, Relaxed);
        OPEN.add(spiller.clone());
        Self(spiller)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        OPEN_ARENAS.fetch_sub(1, Relaxed);
        OPEN.remove(&self.0);
    }
}

/// While it lives, this thread's `_raw_saved_*.data` brings nothing back, and is `None` instead.
pub struct Peeking(bool, PhantomData<*const ()>);

impl Peeking {
    pub fn new() -> Self {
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
pub fn install<R: Router>() -> Result<(), InstallError> {
    storage::install::<R>();
    cuda::LAST_RESORT.get_or_init(|| &OPEN);
    let open_arenas = &OPEN_ARENAS;
    let callbacks =
        Callbacks { open_arenas, wants, claim, with_bytes, note_use, unclaim, holds_gil };
    // SAFETY: the callbacks may be called from any thread, and the shim's table is static.
    let redirections = unsafe { *ta_spill_install(&PATCHER, &callbacks) };
    // SAFETY: so are its strings.
    let prefixes = redirections.map(|entry| unsafe { CStr::from_ptr(entry.symbol_prefix) });
    let mut slots = Vec::new();
    for (library, needed) in CALLERS {
        let mut lacking = needed.to_vec();
        for (symbol, slot) in Imports::of(library).ok_or(InstallError::NotLoaded(library))?.slots()
        {
            let is_its = |prefix: &&CStr| symbol.to_bytes().starts_with(prefix.to_bytes());
            let Some(index) = prefixes.iter().position(is_its) else { continue };
            lacking.retain(|&other| other != index);
            slots.push((index, slot));
        }
        if let Some(&index) = lacking.first() {
            return Err(InstallError::NotImported(library, prefixes[index]));
        }
    }
    slots.sort_by_key(|&(index, _)| index);
    for (index, slot) in slots {
        // SAFETY: the shim's replacement does what the original does, and is never unloaded.
        unsafe { slot.redirect(redirections[index].function) }?;
    }
    Ok(())
}

/// The innermost spiller that the tensor's storage is charged to, and that wants it. The process's is
/// the outermost.
fn with_spiller<R>(
    tensor: Native<'_>,
    work: impl FnOnce(&Spiller, Device, usize) -> R,
) -> Option<R> {
    fn as_spiller(observer: &Arc<dyn Observer>) -> Option<&Spiller> {
        (&**observer as &dyn Any).downcast_ref()
    }
    let facts = cuda::has_started().then(|| tensor.facts())?;
    let device = facts.device().filter(|&it| it != Device::CPU)?;
    // A spiller may have to wait for a `fork`, so it is not asked under the lock of the charges.
    let observers = facts.with_charge(|charge| charge.observers().cloned().collect::<Vec<_>>());
    let of_process = OF_PROCESS.get().filter(|_| pager::is_limited()).map(|it| &**it);
    let mut spillers = observers.iter().flatten().filter_map(as_spiller).chain(of_process);
    let spiller = spillers.find(|it| it.wants(device, facts.storage_bytes))?;
    Some(work(spiller, device, facts.storage))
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
    is_peek: bool,
    work: Work,
    state: *mut c_void,
) -> *const c_char {
    // SAFETY: the shim passes a function with its state.
    let work = || unsafe { work(state) };
    let outcome = caught(|| match is_peek {
        true => claim.if_here(work).ok_or(Unavailable::NoMemory),
        false => claim.with_bytes(work),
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

extern "C" fn unclaim(claim: Box<Claim>) {
    caught(|| drop(claim));
}
