//! Knows which backward passes are running, and so which parts of a graph may be read or changed.
//!
//! The engine frees saved tensors and replaces gradients without the GIL, so holding the GIL is no
//! protection. But a pass is listed under the GIL, and touches only what its roots lead to. Each
//! answer here holds until the GIL is next released.

use std::cell::OnceCell;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use torcharena_core::thresholds::LONGEST_GRAPH_EDIT;
use torcharena_torch::graph::Edge;
use torcharena_torch::tensor::{Facts, Native};

use super::in_use::may_be_changing;
use crate::cpython::{self, CallId, Frame, Gil, ThisThread};
use crate::host::host;

struct Pass {
    id: u64,
    thread: ThreadId,
    roots: Vec<Edge>,
    /// The nodes, and the leaf tensors, that the roots lead to. Most passes are never asked.
    reached: OnceCell<FxHashSet<usize>>,
}

struct Edit {
    id: u64,
    thread: ThreadId,
    nodes: FxHashSet<usize>,
}

struct Running {
    passes: Vec<Pass>,
    /// The calls of the engine that were under way before it was hooked, and may reach anything.
    early_passes: Vec<CallId>,
    edits: Vec<Edit>,
    last_id: u64,
}

// SAFETY: libtorch counts references to nodes atomically.
static RUNNING: Gil<Running> = unsafe {
    Gil::with_counts(Running {
        passes: Vec::new(),
        early_passes: Vec::new(),
        edits: Vec::new(),
        last_id: 0,
    })
};

/// Call it once the engine has been hooked.
pub fn find_early_passes(py: Python<'_>) -> PyResult<()> {
    let calls = cpython::running_calls(py)?.into_iter().map(|running| running.call);
    RUNNING.write(py).early_passes =
        calls.filter(|it| it.runs(host(py).engine_caller.bind(py))).collect();
    Ok(())
}

/// After `fork`, the other threads' edits will never end, so waiting for one would be in vain.
/// Their passes stay listed, since what they reach may be half freed.
pub fn adopt_other_threads_edits(py: Python<'_>) {
    RUNNING.write(py).edits.iter_mut().for_each(|edit| edit.thread = thread::current().id());
}

/// Whether a running pass may be changing the node with this id.
pub fn is_running(py: Python<'_>, node: usize) -> bool {
    has_early_pass(py) || RUNNING.read(py).passes.iter().any(|pass| pass.reaches(node))
}

/// A tensor's gradient, unless another thread may be replacing it. Use it at once.
pub fn grad_of<'a>(tensor: &Bound<'_, PyAny>, facts: &Facts<'a>) -> Option<Native<'a>> {
    let (py, grad) = (tensor.py(), facts.grad?);
    let may_replace = |pass: &Pass| {
        // The engine runs the CPU's nodes on the thread that started the pass.
        let is_paused = facts.is_on_cpu && pass.thread == thread::current().id();
        !is_paused && (pass.reaches(facts.id) || facts.node().is_some_and(|it| pass.reaches(it)))
    };
    let is_unsafe = has_early_pass(py)
        || may_be_changing(tensor)
        || RUNNING.read(py).passes.iter().any(may_replace);
    (!is_unsafe).then_some(grad)
}

/// While it lives, no pass that reaches one of its nodes can start.
pub struct GraphEdit<'py>(Python<'py>, u64);

impl<'py> GraphEdit<'py> {
    pub fn begin(py: Python<'py>, nodes: FxHashSet<usize>) -> Self {
        let running = &mut *RUNNING.write(py);
        running.last_id += 1;
        running.edits.push(Edit { id: running.last_id, thread: thread::current().id(), nodes });
        Self(py, running.last_id)
    }
}

impl Drop for GraphEdit<'_> {
    fn drop(&mut self) {
        RUNNING.write(self.0).edits.retain(|edit| edit.id != self.1);
    }
}

/// Lists a pass, once no part of its graph is being edited. `None` if that would never be.
pub fn begin(py: Python<'_>, roots: Vec<Edge>) -> Option<u64> {
    let mut pass = Pass { id: 0, thread: thread::current().id(), roots, reached: OnceCell::new() };
    let mut waiting_since = None;
    while let Some(editor) = pass.blocked_by(py) {
        if editor == pass.thread
            || waiting_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_GRAPH_EDIT
        {
            return None;
        }
        py.detach(|| thread::sleep(Duration::from_micros(100)));
        pass.reached.take();
    }
    let running = &mut *RUNNING.write(py);
    if !running.early_passes.is_empty() {
        // A frame at the same address means that the earlier one has returned.
        let caller = ThisThread::attached(py).frames().next().map(Frame::call);
        running.early_passes.retain(|&call| Some(call) != caller);
    }
    running.last_id += 1;
    running.passes.push(Pass { id: running.last_id, ..pass });
    Some(running.last_id)
}

pub fn end(py: Python<'_>, id: u64) {
    let mut running = RUNNING.write(py);
    let pass =
        running.passes.iter().rposition(|it| it.id == id).map(|it| running.passes.remove(it));
    // Dropping the roots can run finalizers.
    drop((running, pass));
}

impl Pass {
    /// The thread that is editing a part of this pass's graph.
    fn blocked_by(&self, py: Python<'_>) -> Option<ThreadId> {
        let running = RUNNING.read(py);
        let edit = running.edits.iter().find(|edit| edit.nodes.iter().any(|&it| self.reaches(it)));
        edit.map(|edit| edit.thread)
    }

    /// A node's edges never change once it is in a graph, so they can be followed meanwhile.
    fn reaches(&self, node_or_leaf: usize) -> bool {
        let walk = || {
            let (mut reached, mut work) = (FxHashSet::default(), self.roots.clone());
            while let Some(edge) = work.pop() {
                let facts = edge.facts();
                if reached.insert(facts.id) {
                    reached.extend(facts.leaf());
                    work.extend(edge.next());
                }
            }
            reached
        };
        self.reached.get_or_init(walk).contains(&node_or_leaf)
    }
}

fn has_early_pass(py: Python<'_>) -> bool {
    if RUNNING.read(py).early_passes.is_empty() {
        return false;
    }
    let Ok(calls) = cpython::running_calls(py) else { return true };
    let early = &mut RUNNING.write(py).early_passes;
    early.retain(|&call| calls.iter().any(|running| running.call == call));
    !early.is_empty()
}
