//! Puts signals off for a while, and has them arrive afresh afterwards.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{mem, ptr};

/// Those that people, timers and job managers send.
const SIGNALS: [c_int; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
];
/// Long enough for the program to have gone on. One that came just before a call such as `sleep`
/// would not interrupt it, and Python would act on it only once that had returned.
const DELAY_NANOSECONDS: libc::c_long = 1_000_000;

/// One bit for each signal.
static ARRIVED: AtomicU64 = AtomicU64::new(0);

/// While it lives, no handler of those signals runs. Only the main thread may make one, since only
/// that thread can change Python's handlers.
pub struct DeferredSignals {
    handled: Vec<(c_int, libc::sigaction)>,
    _thread: PhantomData<*const ()>,
}

impl DeferredSignals {
    pub fn new() -> Self {
        let mut handled = Vec::with_capacity(SIGNALS.len());
        for signal in SIGNALS {
            let stock = action_of(signal);
            if ![libc::SIG_DFL, libc::SIG_IGN, noting()].contains(&stock.sa_sigaction) {
                let sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
                let ours = libc::sigaction { sa_sigaction: noting(), sa_flags, ..stock };
                // SAFETY: the handler only sets a bit.
                unsafe { libc::sigaction(signal, &ours, ptr::null_mut()) };
                handled.push((signal, stock));
            }
        }
        Self { handled, _thread: PhantomData }
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        for (signal, stock) in &self.handled {
            // A finalizer may have installed another meanwhile.
            if action_of(*signal).sa_sigaction == noting() {
                // SAFETY: it was the signal's action before.
                unsafe { libc::sigaction(*signal, stock, ptr::null_mut()) };
            }
            if ARRIVED.fetch_and(!(1 << signal), SeqCst) & 1 << signal != 0 {
                send_soon(*signal);
            }
        }
    }
}

pub(super) fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: with no new action, it only writes the old one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

fn noting() -> libc::sighandler_t {
    extern "C" fn note(signal: c_int) {
        ARRIVED.fetch_or(1 << signal, SeqCst);
    }
    note as *const () as libc::sighandler_t
}

/// A timer that sends the signal to this process. It is never deleted.
pub(super) fn timer_for(signal: c_int) -> Option<libc::timer_t> {
    // SAFETY: zeros are a valid event, and the id is read only once it has been written.
    unsafe {
        let (mut event, mut timer) = (mem::zeroed::<libc::sigevent>(), ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        (libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0).then_some(timer)
    }
}

fn send_soon(signal: c_int) {
    // SAFETY: zeros are a valid delay, and the timer is this process's.
    unsafe {
        let mut delay: libc::itimerspec = mem::zeroed();
        delay.it_value.tv_nsec = DELAY_NANOSECONDS;
        match timer_for(signal) {
            Some(timer) => libc::timer_settime(timer, 0, &delay, ptr::null_mut()),
            None => libc::raise(signal),
        };
    }
}
