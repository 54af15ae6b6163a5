//! Finds out which tensors a native call may be using right now.
//!
//! A tensor's methods borrow its native handle and let go of the GIL, so taking the handle away
//! under one would crash it. As in a conservative collector, a tensor is taken to be in use if its
//! address is on a stack. We hold the GIL, so every thread comes to a stop sooner or later.

use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::os::threads::{self, Activity};
use crate::python::cpython::{OtherThread, ThisThread, address};
use crate::sys::object::native_address;

/// How long to wait for threads that are computing. What has to wait longer is tried again later.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// For calls that are made at every step.
    Routine,
    /// For calls whose purpose is to get memory back.
    Deliberate,
}

/// The operands of the instruction that each other thread is in. Unlike [`InUse`] it reads no
/// native stack, where a stale word could pass for a tensor, so it may be a reason to release.
pub(crate) fn running_operands(py: Python<'_>) -> FxHashSet<usize> {
    OtherThread::all(py).into_iter().flat_map(|mut other| other.operands.swap_remove(0)).collect()
}

pub(crate) struct InUse(FxHashSet<usize>);

impl InUse {
    /// Gives `None` if some thread is still computing after `patience`. The answer holds until
    /// the GIL is next released.
    pub(crate) fn find(py: Python<'_>, patience: Patience) -> Option<Self> {
        let milliseconds = match patience {
            Patience::Routine => 1,
            Patience::Deliberate => 100,
        };
        let deadline = Instant::now() + Duration::from_millis(milliseconds);
        // Our own caller holds what it asks us to release. A call further out may be using it.
        let outer_frames = ThisThread::attached(py).frames().skip(1);
        let mut words: FxHashSet<_> = outer_frames.flat_map(|frame| frame.operands(py)).collect();
        for other in OtherThread::all(py) {
            words.extend(other.operands.iter().flatten());
            // The native stack shows calls that Python's does not, as through a bound method.
            loop {
                match threads::activity(other.kernel_id) {
                    Activity::Running if Instant::now() >= deadline => return None,
                    Activity::Running => thread::sleep(Duration::from_micros(20)),
                    Activity::Parked | Activity::Unknown => break,
                    Activity::Contending { stack_pointer } => {
                        // SAFETY: a thread with Python frames needs the GIL to end.
                        words
                            .extend(unsafe { threads::stack_words(other.pthread, stack_pointer) }?);
                        break;
                    }
                }
            }
        }
        Some(Self(words))
    }

    pub(crate) fn includes(&self, tensor: &Bound<'_, PyAny>) -> bool {
        let native_handle = native_address(address(tensor));
        self.0.contains(&address(tensor)) || self.0.contains(&native_handle)
    }
}
