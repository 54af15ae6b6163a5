//! What other threads read without the pager's lock.

use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};

/// No smaller block has ever been taken, or would be now.
pub static SMALLEST: AtomicUsize = AtomicUsize::new(usize::MAX);
/// The job's, or zero.
pub static LIMIT: AtomicUsize = AtomicUsize::new(0);
/// Whether what cannot move has passed the limit, so that small blocks are refused too.
pub static IS_OVER: AtomicBool = AtomicBool::new(false);
/// What `malloc` may take without waiting, and its largest request since we last looked.
pub static MALLOC_ROOM: AtomicIsize = AtomicIsize::new(isize::MAX);
pub static MALLOC_REQUEST: AtomicUsize = AtomicUsize::new(0);
