//! Has a thread that runs into a barrier wait, and passes every other `SIGSEGV` on.
//!
//! Our handler has to stay installed and unblocked. So a handler that the program sets, such as
//! `faulthandler`'s, is only noted, and is called from ours.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::{io, mem, process, ptr};

use libc::{SIGSEGV, sigaction, siginfo_t, sigset_t};
use rustc_hash::FxBuildHasher;

use super::{barrier, wrap};
use crate::os::interpose::Wrapper;

const SEGV_ACCERR: c_int = 2;

/// The program's latest actions, so that one can be read while the next is written.
struct Actions {
    ring: [UnsafeCell<sigaction>; 16],
    begun: AtomicUsize,
    current: AtomicUsize,
}

// SAFETY: an entry is written before it becomes current, and not again for many changes.
unsafe impl Sync for Actions {}

// SAFETY: zeros are the default action, and valid atomics.
static ACTIONS: Actions = unsafe { mem::zeroed() };
/// The child of a `vfork` shares our memory, but has handlers of its own.
static PROCESS: AtomicU32 = AtomicU32::new(0);

impl Actions {
    fn get(&self) -> sigaction {
        // SAFETY: see the type's `Sync`.
        unsafe { *self.ring[self.current.load(SeqCst)].get() }
    }

    fn replace(&self, action: sigaction) -> sigaction {
        let (old, index) = (self.get(), (self.begun.fetch_add(1, SeqCst) + 1) % self.ring.len());
        // SAFETY: see the type's `Sync`.
        unsafe { *self.ring[index].get() = action };
        self.current.store(index, SeqCst);
        old
    }
}

/// Call it before [`wrappers`] are installed.
pub(super) fn catch() -> io::Result<()> {
    claim_for_this_process();
    // With no stack of its own, the handler could not pass on a stack overflow.
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
    let (ours, mut theirs) = (action(on_fault as *const () as usize, flags), action(0, 0));
    // SAFETY: the handler is sound on any thread, and this library is never unloaded.
    if unsafe { libc::sigaction(SIGSEGV, &ours, &mut theirs) } != 0 {
        return Err(io::Error::last_os_error());
    }
    ACTIONS.replace(theirs);
    Ok(())
}

pub(super) fn claim_for_this_process() {
    PROCESS.store(process::id(), SeqCst);
}

pub(super) fn wrappers() -> [Wrapper; 4] {
    [
        wrap!(c"sigaction", |arguments @ [signal, new, old, ..], call| {
            if !is_ours(signal) {
                return call(arguments);
            }
            // SAFETY: each is an action, or null.
            unsafe {
                let new = (new as *const sigaction).as_ref();
                let before = new.map_or_else(|| ACTIONS.get(), |&new| ACTIONS.replace(new));
                if let Some(old) = (old as *mut sigaction).as_mut() {
                    *old = before;
                }
            }
            0
        }),
        wrap!(c"signal", |arguments @ [signal, handler, ..], call| match is_ours(signal) {
            true => ACTIONS.replace(action(handler, libc::SA_RESTART)).sa_sigaction,
            false => call(arguments),
        }),
        wrap!(c"pthread_sigmask", |arguments, call| never_blocking(arguments, call)),
        wrap!(c"sigprocmask", |arguments, call| never_blocking(arguments, call)),
    ]
}

fn is_ours(signal: usize) -> bool {
    signal as c_int == SIGSEGV && PROCESS.load(SeqCst) == process::id()
}

/// A fault on a thread that blocks the signal would end the process.
fn never_blocking(mut arguments: [usize; 6], call: impl Fn([usize; 6]) -> usize) -> usize {
    // SAFETY: the second argument is a set, or null.
    let mut set = unsafe { (arguments[1] as *const sigset_t).as_ref() }.copied();
    if let Some(set) = set.as_mut().filter(|_| arguments[0] as c_int != libc::SIG_UNBLOCK) {
        // SAFETY: the set is our copy.
        unsafe { libc::sigdelset(set, SIGSEGV) };
        arguments[1] = ptr::from_mut(set) as usize;
    }
    call(arguments)
}

fn action(handler: usize, flags: c_int) -> sigaction {
    // SAFETY: zeros are an empty mask.
    sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } }
}

/// Returning runs the instruction again.
extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel describes the signal.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    if code == SEGV_ACCERR && (barrier::wait_at(&(address..address + 1)) || is_news(address)) {
        return;
    }
    let theirs = ACTIONS.get();
    if theirs.sa_flags & libc::SA_RESETHAND != 0 {
        ACTIONS.replace(action(libc::SIG_DFL, 0));
    }
    let was_sent = code <= 0;
    match theirs.sa_sigaction {
        libc::SIG_IGN if was_sent => {}
        // SAFETY: the kernel's form of an action is four words, and zeros are the default. A fault
        // happens again by itself.
        libc::SIG_DFL | libc::SIG_IGN => unsafe {
            libc::syscall(libc::SYS_rt_sigaction, SIGSEGV, &[0usize; 4], 0usize, 8usize);
            if was_sent {
                libc::raise(SIGSEGV);
            }
        },
        // SAFETY: the program gave this handler. One that takes only the signal ignores the rest.
        handler => unsafe {
            type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
            mem::transmute::<usize, Handler>(handler)(signal, info, context);
        },
    }
}

/// A barrier may have been lifted since the fault. So a fault is real only if it comes twice to one
/// thread at one address, with none lifted in between.
fn is_news(address: usize) -> bool {
    static LAST: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];
    let thread = rustix::thread::gettid().as_raw_pid() as usize;
    let fault = FxBuildHasher.hash_one((thread, address, barrier::lifts()));
    LAST[thread % LAST.len()].swap(fault, SeqCst) != fault
}
