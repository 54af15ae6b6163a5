//! Strong and weak handles on the autograd graph. Dropping a strong one can run Python code.

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use super::object::Raise;
use crate::message::{Thrown, checked};
use crate::tensor::Native;

type Boxed = NonNull<c_void>;

shim! {
    fn ta_next_sequence() -> u64;
    fn ta_edge_for_gradient(tensor: Native<'_>) -> Option<Boxed>;
    fn ta_edge_as_it_stands(tensor: Native<'_>) -> Option<Boxed>;
    fn ta_edge_freed(original: Boxed, is_junction: bool, raise: Raise, subject: *const c_void, forget: unsafe extern "C" fn(*const c_void)) -> Option<Boxed>;
    fn ta_edge_clone(edge: Boxed) -> Boxed;
    fn ta_edge_to_python(edge: Boxed) -> *mut PyObject;
    fn ta_edge_move_tensor_hooks(from: Boxed, to: Boxed) -> *const c_char;
    fn ta_edge_next(edge: Boxed, index: usize) -> Option<Boxed>;
    fn ta_edge_facts(edge: Boxed) -> NodeFacts;
    fn ta_edge_link(from: Boxed, to: Boxed) -> *const c_char;
    fn ta_edge_attach(edge: Boxed, tensor: Native<'_>) -> *const c_char;
    fn ta_edge_drop(edge: Boxed);
    fn ta_edge_downgrade(edge: Boxed) -> Boxed;
    fn ta_weak_edge_upgrade(weak: Boxed) -> Option<Boxed>;
    fn ta_weak_edge_drop(weak: Boxed);
    fn ta_tensor_downgrade(tensor: Native<'_>) -> Boxed;
    fn ta_weak_tensor_upgrade(weak: Boxed) -> Option<Boxed>;
    fn ta_tensor_drop(tensor: Boxed);
    fn ta_weak_tensor_drop(weak: Boxed);
}

/// The sequence number that this thread's next node will get.
pub fn next_sequence() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { ta_next_sequence() }
}

/// Mirrors `NodeFacts` in graph.cpp.
#[derive(Default, Clone, Copy)]
#[repr(C)]
pub struct NodeFacts {
    pub id: usize,
    pub sequence: u64,
    edges: usize,
    leaf: usize,
    /// It is one of ours, and stands where a part of the graph was freed.
    pub is_freed: bool,
    /// It is one of ours that no tensor has: it only bundles edges that several others share.
    pub is_junction: bool,
    /// Each thread numbers its nodes by itself.
    pub is_from_this_thread: bool,
}

impl NodeFacts {
    /// For the node that accumulates a leaf tensor's gradient, that tensor's id.
    pub fn leaf(&self) -> Option<usize> {
        Some(self.leaf).filter(|&id| id != 0)
    }
}

/// Why a node was freed. Autograd may use it and drop it on any thread.
pub trait Explanation: Send + Sync {
    /// Sets the Python error. It must not panic.
    fn raise(&self);
}

// An edge is one input of a node.
handle!(pub struct Edge, deleted by ta_edge_drop);
handle!(pub struct WeakEdge, deleted by ta_weak_edge_drop);
handle!(pub struct WeakTensor, deleted by ta_weak_tensor_drop);
handle!(pub struct StrongTensor, deleted by ta_tensor_drop);

impl<'a> From<&'a StrongTensor> for Native<'a> {
    fn from(tensor: &'a StrongTensor) -> Self {
        // SAFETY: it owns a heap `at::Tensor`.
        unsafe { Self::new(tensor.0.as_ptr()) }
    }
}

impl Edge {
    /// # Safety
    /// `edge` must point to one of libtorch's.
    pub(super) unsafe fn copy_of(edge: Boxed) -> Self {
        // SAFETY: promised by the caller.
        Self(unsafe { ta_edge_clone(edge) })
    }

    /// Where the tensor's gradient would go now. It brings a view's history up to date with its
    /// base's, so no other thread may be using the tensor.
    pub fn for_gradient_of(tensor: Native<'_>) -> Option<Self> {
        // SAFETY: the tensor is alive.
        unsafe { ta_edge_for_gradient(tensor) }.map(Self)
    }

    /// The tensor's `grad_fn`, read without changing anything.
    pub fn as_it_stands(tensor: Native<'_>) -> Option<Self> {
        // SAFETY: the tensor is alive.
        unsafe { ta_edge_as_it_stands(tensor) }.map(Self)
    }

    /// A new node that takes the gradients which this one takes, and raises if it is run.
    pub fn freed<E: Explanation>(&self, is_junction: bool, explanation: Arc<E>) -> Option<Self> {
        unsafe extern "C" fn raise<E: Explanation>(explanation: *const c_void) {
            // SAFETY: the node holds a reference.
            unsafe { &*explanation.cast::<E>() }.raise();
        }
        unsafe extern "C" fn forget<E>(explanation: *const c_void) {
            // SAFETY: the shim gives the node's reference back once.
            drop(unsafe { Arc::from_raw(explanation.cast::<E>()) });
        }
        let subject = Arc::into_raw(explanation).cast();
        // SAFETY: we own the edge, and the shim takes over the reference.
        unsafe { ta_edge_freed(self.0, is_junction, raise::<E>, subject, forget::<E>) }.map(Self)
    }

    pub fn facts(&self) -> NodeFacts {
        // SAFETY: we own the edge.
        unsafe { ta_edge_facts(self.0) }
    }

    pub fn next(&self) -> impl Iterator<Item = Self> {
        // SAFETY: we own the edge, and the shim checks the index.
        (0..self.facts().edges).filter_map(|index| unsafe { ta_edge_next(self.0, index) }.map(Self))
    }

    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the GIL is held, and the shim returns a new reference or sets an error.
        unsafe { Bound::from_owned_ptr_or_err(py, ta_edge_to_python(self.0)) }
    }

    /// Moves the hooks that were registered on this node's output tensors.
    pub fn move_tensor_hooks_to(&self, other: &Self) -> Result<(), Thrown> {
        // SAFETY: we own both edges.
        unsafe { checked(ta_edge_move_tensor_hooks(self.0, other.0)) }
    }

    /// Adds an edge to a node that [`Self::freed`] made.
    pub fn link_to(&self, next: &Self) -> Result<(), Thrown> {
        // SAFETY: we own both edges.
        unsafe { checked(ta_edge_link(self.0, next.0)) }
    }

    pub fn attach_to(&self, tensor: Native<'_>) -> Result<(), Thrown> {
        // SAFETY: we own the edge, and the tensor is alive.
        unsafe { checked(ta_edge_attach(self.0, tensor)) }
    }

    pub fn downgrade(&self) -> WeakEdge {
        // SAFETY: we own the edge.
        WeakEdge(unsafe { ta_edge_downgrade(self.0) })
    }
}

impl Clone for Edge {
    fn clone(&self) -> Self {
        // SAFETY: we own the edge.
        unsafe { Self::copy_of(self.0) }
    }
}

impl WeakEdge {
    /// An edge to a leaf lasts as long as the leaf does.
    pub fn upgrade(&self) -> Option<Edge> {
        // SAFETY: we own the handle.
        unsafe { ta_weak_edge_upgrade(self.0) }.map(Edge)
    }
}

impl WeakTensor {
    pub fn new(tensor: Native<'_>) -> Self {
        // SAFETY: the tensor is alive.
        Self(unsafe { ta_tensor_downgrade(tensor) })
    }

    pub fn upgrade(&self) -> Option<StrongTensor> {
        // SAFETY: we own the handle, and the tensor that comes back is new.
        unsafe { ta_weak_tensor_upgrade(self.0) }.map(StrongTensor)
    }
}
