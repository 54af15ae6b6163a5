//! Borrows the OpenMP threads of the calling thread, which otherwise spin while it copies.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem;
use std::sync::OnceLock;

type Work = unsafe extern "C" fn(*mut c_void);

/// GCC's entry points, which the runtimes of LLVM and Intel offer too.
struct Runtime {
    parallel: unsafe extern "C" fn(Work, *mut c_void, c_uint, c_uint),
    max_threads: unsafe extern "C" fn() -> c_int,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Looks for a runtime that is loaded already. Without one, a team is the calling thread alone.
pub(crate) fn find() {
    // SAFETY: it only looks a name up.
    let symbol = |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    let found = [c"GOMP_parallel", c"omp_get_max_threads"].map(symbol);
    if !found.iter().any(|it| it.is_null()) {
        // SAFETY: OpenMP's ABI fixes these signatures, and torch never unloads its runtime.
        RUNTIME.get_or_init(|| unsafe {
            Runtime {
                parallel: mem::transmute_copy(&found[0]),
                max_threads: mem::transmute_copy(&found[1]),
            }
        });
    }
}

/// How many threads this one computes with.
pub(crate) fn team_size() -> usize {
    // SAFETY: it has no preconditions.
    RUNTIME.get().map_or(1, |runtime| unsafe { (runtime.max_threads)() }.max(1) as usize)
}

/// Runs `work` once on each thread of the team. It must not panic. A forked child has no team, and
/// would wait for it for ever.
pub(crate) fn on_each_thread<F: Fn() + Sync>(work: F) {
    unsafe extern "C" fn run<F: Fn()>(work: *mut c_void) {
        // SAFETY: it is the closure below, which outlives the region.
        unsafe { (*work.cast::<F>())() }
    }
    match RUNTIME.get() {
        // SAFETY: the call returns once every thread has finished. Zero asks for the usual team.
        Some(it) => unsafe { (it.parallel)(run::<F>, (&raw const work).cast_mut().cast(), 0, 0) },
        None => work(),
    }
}
