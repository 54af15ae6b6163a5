//! Makes room before `malloc` hands out a large block, as it does for NumPy and for the workspaces
//! of torch's kernels. They are filled faster than tensors could be written out afterwards.
//!
//! The caller may hold any lock, so it only asks the watcher, and waits for a limited time.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::guard::wrap;
use super::published;
use super::state::WATCHER;
use super::watcher::ROUNDS;
use crate::os::interpose;
use crate::thresholds::{LARGE_MALLOC, SLOWEST_DISK};

/// The closure picks the size from the arguments.
macro_rules! sized {
    ($name:literal, |$arguments:pat_param| $size:expr) => {
        wrap!($name, |arguments, call| {
            let $arguments = arguments;
            if $size >= LARGE_MALLOC {
                ask_for($size);
            }
            call(arguments)
        })
    };
}

pub fn install() -> io::Result<()> {
    let wrappers = [
        sized!(c"malloc", |[size, ..]| size),
        sized!(c"calloc", |[count, size, ..]| count.saturating_mul(size)),
        sized!(c"realloc", |[_, size, ..]| size),
        sized!(c"aligned_alloc", |[_, size, ..]| size),
        sized!(c"posix_memalign", |[_, _, size, ..]| size),
    ];
    // SAFETY: each wrapper does what its function does, and this library is never unloaded.
    unsafe { interpose::install(&wrappers) }
}

#[cold]
fn ask_for(bytes: usize) {
    // A request beyond the limit is for address space that will stay mostly empty, or will fail.
    if bytes > published::LIMIT.load(Relaxed) {
        return;
    }
    published::MALLOC_REQUEST.fetch_max(bytes, Relaxed);
    if published::MALLOC_ROOM.fetch_sub(bytes as isize, Relaxed) >= bytes as isize {
        return;
    }
    let deadline = Instant::now() + Duration::from_secs((1 + bytes / SLOWEST_DISK) as u64);
    // The round that is under way may not have seen the request.
    for _ in 0..2 {
        let rounds = ROUNDS.rings();
        WATCHER.ring();
        while ROUNDS.rings() == rounds && Instant::now() < deadline {
            ROUNDS.wait(rounds, deadline.saturating_duration_since(Instant::now()));
        }
    }
}
