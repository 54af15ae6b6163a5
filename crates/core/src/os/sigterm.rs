//! Delays SIGTERM's default action, so that a report can be written first.
//!
//! Python's `signal` module does not know of this handler. A program that asks still sees the
//! default, so it neither calls ours from its own nor declines to install one.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::SeqCst};
use std::{mem, process, ptr};

use super::{signals, wakeup};

/// The report needs the GIL, which a stuck thread may never give up.
const LONGEST_DELAY_SECONDS: libc::time_t = 20;

static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);
/// Children inherit the handler, and have nobody to write a report.
static PROCESS: AtomicI32 = AtomicI32::new(0);
/// Sends the signal again when the delay is over.
static TIMER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

static STOP_PROGRAM: OnceLock<fn()> = OnceLock::new();

/// Installs the handler, unless the signal is handled or ignored already. The handler calls
/// `stop_program`, so that the program does not run on while the report is written.
pub fn catch(stop_program: fn()) {
    STOP_PROGRAM.get_or_init(|| stop_program);
    if current_handler() != libc::SIG_DFL {
        return;
    }
    if PROCESS.load(SeqCst) == 0 {
        let Some(timer) = signals::timer_for(libc::SIGTERM) else { return };
        TIMER.store(timer, SeqCst);
        PROCESS.store(process::id() as i32, SeqCst);
    }
    // SAFETY: zeros are a valid action, and the handler makes only async-signal-safe calls.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = our_handler();
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGTERM, &action, ptr::null_mut());
    }
}

pub fn has_arrived() -> bool {
    HAS_ARRIVED.load(SeqCst)
}

/// Restores the default action, and takes it if the signal has arrived.
pub fn release() {
    if current_handler() == our_handler() {
        // SAFETY: it has no preconditions.
        unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
    }
    if has_arrived() {
        terminate();
    }
}

extern "C" fn handle(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes the signal's details, and the timer was made before the handler
    // was installed. Every call is async-signal-safe but the last, and if that hangs the timer ends
    // it.
    unsafe {
        let is_overdue = (*info).si_code == libc::SI_TIMER && has_arrived();
        if is_overdue || libc::getpid() != PROCESS.load(SeqCst) {
            terminate();
        }
        // Job managers often send it twice, which must not cut the report short.
        if !HAS_ARRIVED.swap(true, SeqCst) {
            let mut delay: libc::itimerspec = mem::zeroed();
            delay.it_value.tv_sec = LONGEST_DELAY_SECONDS;
            libc::timer_settime(TIMER.load(SeqCst), 0, &delay, ptr::null_mut());
            wakeup::send();
            STOP_PROGRAM.get().inspect(|stop| stop());
        }
    }
}

fn terminate() -> ! {
    // SAFETY: the set is written before it is read. Every call is async-signal-safe.
    unsafe {
        let mut only = mem::zeroed();
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, libc::SIGTERM);
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::raise(libc::SIGTERM);
        // The first process of a container is immune to default actions.
        libc::_exit(128 + libc::SIGTERM)
    }
}

fn our_handler() -> libc::sighandler_t {
    handle as *const () as libc::sighandler_t
}

fn current_handler() -> libc::sighandler_t {
    signals::action_of(libc::SIGTERM).sa_sigaction
}
