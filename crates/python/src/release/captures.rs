//! Keeps release away from the memory of captured CUDA graphs, which know it by address alone.
//!
//! What operators and tensor methods were given during a capture is known to be in the graph. But a
//! kernel can be handed any address, so all that was born before the capture ended may be.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::prelude::*;
use torcharena_torch::operands::{self, Operands};

use crate::arenas::{Arena, BIRTHS, current};
use crate::cpython::{self, Gil, address};
use crate::host::{self, callbacks};
use crate::reach::backward::grad_of;

struct Graph {
    operands: Operands,
    /// Its capture began before graphs were followed, so it may use more than `operands`.
    is_early: bool,
    /// The serial of the last birth before the capture ended.
    last_birth: u64,
    /// Those that were open then. What their members' autograd graphs saved may be older.
    arenas: Vec<Weak<Arena>>,
}

/// By the order of their captures.
// SAFETY: the shim locks what other threads record in, and arenas are touched only under the GIL.
static GRAPHS: Gil<BTreeMap<u64, Graph>> = unsafe { Gil::with_counts(BTreeMap::new()) };
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Stands for a graph from the start of its capture, for as long as it can be replayed.
#[pyclass(frozen, module = "torcharena._native")]
pub struct Capture(u64);

#[pymethods]
impl Capture {
    #[new]
    fn begin(py: Python<'_>, is_early: bool) -> Self {
        let graphs = &mut *GRAPHS.write(py);
        let number = graphs.last_key_value().map_or(0, |(last, _)| last + 1);
        let (operands, arenas) = (Operands::record(), Vec::new());
        graphs.insert(number, Graph { operands, is_early, last_birth: u64::MAX, arenas });
        OPEN.fetch_add(1, Relaxed);
        Self(number)
    }

    /// Ending twice is harmless.
    fn end(&self, py: Python<'_>) {
        let graphs = &mut *GRAPHS.write(py);
        if let Some(graph) = graphs.get_mut(&self.0).filter(|it| it.operands.is_recording()) {
            graph.operands.stop();
            graph.last_birth = BIRTHS.read(py).serial;
            let current = current::arena(py);
            let open = current.iter().flat_map(Arena::lineage);
            graph.arenas = open.map(|arena| Rc::downgrade(&arena)).collect();
            OPEN.fetch_sub(1, Relaxed);
        }
    }

    #[staticmethod]
    fn any_is_open() -> bool {
        is_capturing()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        cpython::from_hook(|py| {
            self.end(py);
            // Freeing a storage can run Python code, so the borrow ends first.
            let graph = GRAPHS.write(py).remove(&self.0);
            drop(graph);
        });
    }
}

#[inline]
pub fn is_capturing() -> bool {
    OPEN.load(Relaxed) != 0
}

/// For a tensor whose method has run. Triton's launchers call `data_ptr`, and no operator.
pub(super) fn note_use(tensor: &Bound<'_, PyAny>) {
    host::native(tensor).filter(|_| is_capturing()).map(operands::record);
}

/// Whether an arena must leave this member as it would be without arenas.
#[inline]
pub fn may_be_in_a_graph(member: &Bound<'_, PyAny>) -> bool {
    let (py, graphs) = (member.py(), &GRAPHS.read(member.py()));
    let Some(tensor) = (!graphs.is_empty()).then(|| host::native(member)).flatten() else {
        return false;
    };
    let facts = tensor.facts();
    // Pinned memory is not the pool's, and a graph cannot copy from any other host memory.
    let is_reachable = !facts.is_on_cpu || facts.with_charge(|_| ()).is_none();
    let births = BIRTHS.read(py);
    let record = births.get(address(member));
    let birth = record.map_or(0, |record| record.serial);
    let owns_it = |arena: Rc<Arena>| record.is_some_and(|record| record.belongs_to(&arena));
    graphs.values().any(|it| {
        (is_reachable && birth <= it.last_birth)
            || it.operands.contains(tensor)
            || (facts.node().is_some() && it.arenas.iter().filter_map(Weak::upgrade).any(owns_it))
    })
}

/// The user has asked for these tensors to go. What a graph is known to use stays until it does.
/// Says whether there was any.
pub(super) fn hold_for_graphs(py: Python<'_>, tensors: &[Bound<'_, PyAny>]) -> bool {
    let mut has_held = false;
    for graph in GRAPHS.write(py).values_mut() {
        for (object, tensor) in tensors.iter().filter_map(|it| Some((it, host::native(it)?))) {
            for tensor in [Some(tensor), grad_of(object, &tensor.facts())].into_iter().flatten() {
                let birth = BIRTHS.read(py).get(address(object)).map_or(0, |record| record.serial);
                let is_as_old = birth <= graph.last_birth && !tensor.facts().is_on_cpu;
                if graph.operands.contains(tensor) || (graph.is_early && is_as_old) {
                    graph.operands.hold(tensor);
                    has_held = true;
                }
            }
        }
    }
    has_held
}

pub(super) fn warn_of_holding(py: Python<'_>) -> PyResult<()> {
    let text = "A CUDA graph uses memory that is being released here, so that memory stays until \
                the graph is reset or deleted.";
    callbacks(py).warn_once(py, text, (&cpython::user_line(py, None)).into())
}
