//! What is remembered of each released tensor, for the error that using it raises.

use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::leaks::Line;
use torcharena_torch::tensor::{Facts, dtype_name};

use crate::arenas::BIRTHS;
use crate::cpython::{self, Gil, OnDeath, address};
use crate::host::{self, Cause, ReleaseRecord, callbacks, host};

/// What releases a tensor, and where.
#[derive(Clone)]
pub struct Reason {
    pub cause: Cause,
    pub line: Line,
    /// The local that held it.
    pub variable: Option<Rc<str>>,
}

/// Cheap to make, since most are never read.
struct Entry {
    reason: Reason,
    born: Option<Line>,
    dtype: i32,
    shape: Option<Box<[i64]>>,
}

/// By the address of the released object.
struct Entries(FxHashMap<usize, Entry>);

// SAFETY: lines are copied and dropped only under the GIL.
static ENTRIES: Gil<Entries> =
    unsafe { Gil::with_counts(Entries(FxHashMap::with_hasher(FxBuildHasher))) };

impl OnDeath for Entries {
    fn dying(py: Python<'_>, address: usize) {
        ENTRIES.write(py).0.remove(&address);
    }
}

impl Entry {
    fn new(facts: &Facts, born: Option<Line>, reason: Reason) -> Self {
        Self { reason, born, dtype: facts.dtype, shape: facts.shape().map(Box::from) }
    }

    fn to_record(&self) -> ReleaseRecord {
        ReleaseRecord {
            dtype: dtype_name(self.dtype),
            shape: self.shape.as_deref().map(Vec::from),
            born: self.born.as_ref().map(Into::into),
            released: (&self.reason.line).into(),
            cause: self.reason.cause,
            variable: self.reason.variable.as_deref().map(Into::into),
        }
    }
}

pub fn prepare(py: Python<'_>) {
    // SAFETY: the package defines the class, and the collector tracks tensors.
    unsafe { cpython::hook_free::<Entries>(host(py).released_tensor.bind(py)) };
}

/// Takes a tensor that has just been released out of its arena, and remembers it here.
#[inline]
pub(super) fn remember(tensor: &Bound<'_, PyAny>, facts: &Facts, reason: Reason) {
    let born = BIRTHS.write(tensor.py()).release(address(tensor)).map(|birth| birth.line);
    ENTRIES.write(tensor.py()).0.insert(address(tensor), Entry::new(facts, born, reason));
}

pub fn record_of(py: Python<'_>, address: usize) -> Option<ReleaseRecord> {
    ENTRIES.read(py).0.get(&address).map(Entry::to_record)
}

pub fn released_error(py: Python<'_>, address: usize) -> PyErr {
    host::built_error(py, callbacks(py).released_error(py, record_of(py, address)))
}

/// Marks a tensor that a real run would have released, so that using it warns.
pub fn mark_dry_run(tensor: &Bound<'_, PyAny>, reason: Reason) -> PyResult<()> {
    let py = tensor.py();
    let Some(facts) = host::facts(tensor) else { return Ok(()) };
    let born =
        BIRTHS.read(py).get(address(tensor)).and_then(|it| Some(it.birth.as_ref()?.line.clone()));
    callbacks(py).mark_dry_run(py, tensor, Entry::new(&facts, born, reason).to_record())
}
