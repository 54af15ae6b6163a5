//! Releases one tensor object, in two steps.
//!
//! First its class becomes `ReleasedTensor`, so that Python code can no longer use it. Then all
//! that it had (native tensor, attributes, hooks, weak references) moves to a successor, a new
//! object of its old class, and a tombstone takes the native tensor's place. Dropping the successor
//! ends the tensor as reference counting would have, so a view or graph that shares it loses
//! nothing.

use std::ffi::c_void;

use pyo3::prelude::*;
use torcharena_torch::graph::{StrongTensor, WeakTensor};
use torcharena_torch::object::entomb;

use super::record::{self, Reason};
use crate::cpython::{CollectorPaused, Contents, from_hook, hide_from_collector};
use crate::host::{self, arena_error, host};

/// A tensor between the two steps.
pub(super) struct PendingRelease {
    object: Py<PyAny>,
    contents: Contents,
    /// The tombstone is to keep the storage alive.
    pub(super) pin_storage: bool,
}

pub fn is_released(object: &Bound<'_, PyAny>) -> bool {
    object.get_type_ptr().cast() == host(object.py()).released_tensor.as_ptr()
}

/// Releases a tensor that no other thread or running call can reach. Finalizers may run.
pub fn release_unshared(object: &Bound<'_, PyAny>, reason: Reason) -> PyResult<()> {
    let paused = CollectorPaused::new(object.py());
    let successor =
        PendingRelease::begin(object, reason)?.map(|it| it.finish(object.py(), false)).transpose();
    drop(paused);
    successor.map(drop)
}

impl PendingRelease {
    /// Gives `None` for what is released already, or has native fields that we cannot move.
    #[inline]
    pub(super) fn begin(object: &Bound<'_, PyAny>, reason: Reason) -> PyResult<Option<Self>> {
        let Some(tensor) = host::native(object).filter(|_| !is_released(object)) else {
            return Ok(None);
        };
        let released = host(object.py()).released_tensor.bind(object.py());
        // SAFETY: both classes derive from `torch.Tensor`, and `ReleasedTensor` adds no field.
        let Some(contents) = unsafe { Contents::take(object, released) }? else { return Ok(None) };
        // Code that goes through `gc.get_objects()` would use it. It refers to nothing now.
        hide_from_collector(object);
        record::remember(object, &tensor.facts(), reason);
        Ok(Some(Self { object: object.clone().unbind(), contents, pin_storage: false }))
    }

    /// Holds the native tensor, if something else does.
    pub(super) fn hold_if_shared(&self, py: Python<'_>) -> Option<StrongTensor> {
        let tensor = host::native(self.object.bind(py))?;
        (tensor.facts().other_users() > 0).then(|| WeakTensor::new(tensor).upgrade())?
    }

    /// Returns the successor. No native call may be using the object, and the collector must be
    /// paused. `may_race` says that another thread may have just let go of the native tensor.
    #[inline]
    pub(super) fn finish(self, py: Python<'_>, may_race: bool) -> PyResult<Bound<'_, PyAny>> {
        let object = self.object.into_bound(py);
        // SAFETY: the contents are this tensor's, and `entomb` always initialises the successor.
        unsafe {
            self.contents.into_successor(&object, |successor| {
                let (old, new) = (object.as_ptr(), successor.as_ptr());
                entomb(old, new, raise_released, self.pin_storage, may_race).map_err(arena_error)
            })
        }
    }
}

unsafe extern "C" fn raise_released(object: *const c_void) {
    from_hook(|py| record::released_error(py, object as usize).restore(py));
}
