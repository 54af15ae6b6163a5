//! Strong and weak handles on the autograd graph. Dropping a strong one can run Python code.

use std::ffi::{c_char, c_void};
use std::panic::{RefUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use super::message::{Thrown, checked};
use super::object::Raise;
use super::tensor::Native;

type Boxed = NonNull<c_void>;

shim! {
    fn ta_next_sequence() -> u64;
    fn ta_edge_of(tensor: Native<'_>) -> Option<Boxed>;
    fn ta_edge_freed(tensor: Native<'_>, raise: Raise, subject: *const c_void, forget: unsafe extern "C" fn(*const c_void)) -> Option<Boxed>;
    fn ta_edge_next(edge: Boxed, index: usize) -> Option<Boxed>;
    fn ta_edge_facts(edge: Boxed, facts: *mut NodeFacts);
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
pub(crate) fn next_sequence() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { ta_next_sequence() }
}

/// Mirrors `NodeFacts` in graph.cpp.
#[derive(Default, Clone, Copy)]
#[repr(C)]
pub(crate) struct NodeFacts {
    pub(crate) id: usize,
    pub(crate) sequence: u64,
    edges: usize,
    pub(crate) is_leaf: bool,
    pub(crate) is_freed: bool,
}

assert_layout!(NodeFacts, 32, id: 0, sequence: 8, edges: 16, is_leaf: 24, is_freed: 25);

/// Why a node was freed. Autograd may use it and drop it on any thread.
pub(crate) trait Explanation: Send + Sync + RefUnwindSafe {
    /// Sets the Python error.
    fn raise(&self);
}

/// One input of a node.
pub(crate) struct Edge(Boxed);
pub(crate) struct WeakEdge(Boxed);
pub(crate) struct WeakTensor(Boxed);
pub(crate) struct StrongTensor(Boxed);

impl<'a> From<&'a StrongTensor> for Native<'a> {
    fn from(tensor: &'a StrongTensor) -> Self {
        // SAFETY: it owns a heap `at::Tensor`.
        unsafe { Self::new(tensor.0.as_ptr()) }
    }
}

impl Edge {
    /// Where the tensor's gradient goes, unless it is a leaf.
    pub(crate) fn of(tensor: Native<'_>) -> Option<Self> {
        // SAFETY: the tensor is alive.
        unsafe { ta_edge_of(tensor) }.map(Self)
    }

    /// A new node that takes the tensor's gradient, and raises if it is run.
    pub(crate) fn freed<E: Explanation>(tensor: Native<'_>, explanation: Arc<E>) -> Option<Self> {
        unsafe extern "C" fn raise<E: Explanation>(explanation: *const c_void) {
            // SAFETY: the node holds a reference.
            drop(catch_unwind(|| unsafe { &*explanation.cast::<E>() }.raise()));
        }
        unsafe extern "C" fn forget<E>(explanation: *const c_void) {
            // SAFETY: the shim gives the node's reference back once.
            drop(unsafe { Arc::from_raw(explanation.cast::<E>()) });
        }
        // SAFETY: the tensor is alive, and the shim takes over the reference.
        unsafe { ta_edge_freed(tensor, raise::<E>, Arc::into_raw(explanation).cast(), forget::<E>) }
            .map(Self)
    }

    pub(crate) fn facts(&self) -> NodeFacts {
        let mut facts = NodeFacts::default();
        // SAFETY: we own the edge.
        unsafe { ta_edge_facts(self.0, &mut facts) };
        facts
    }

    pub(crate) fn next(&self) -> impl Iterator<Item = Self> {
        // SAFETY: we own the edge, and the shim checks the index.
        (0..self.facts().edges).filter_map(|index| unsafe { ta_edge_next(self.0, index) }.map(Self))
    }

    /// Fails once another node leads to this one.
    pub(crate) fn link_to(&self, next: &Self) -> Result<(), Thrown> {
        // SAFETY: we own both edges.
        unsafe { checked(ta_edge_link(self.0, next.0)) }
    }

    pub(crate) fn attach_to(&self, tensor: Native<'_>) -> Result<(), Thrown> {
        // SAFETY: we own the edge, and the tensor is alive.
        unsafe { checked(ta_edge_attach(self.0, tensor)) }
    }

    pub(crate) fn downgrade(&self) -> WeakEdge {
        // SAFETY: we own the edge.
        WeakEdge(unsafe { ta_edge_downgrade(self.0) })
    }
}

impl WeakEdge {
    /// An edge to a leaf lasts as long as the leaf does.
    pub(crate) fn upgrade(&self) -> Option<Edge> {
        // SAFETY: we own the handle.
        unsafe { ta_weak_edge_upgrade(self.0) }.map(Edge)
    }
}

impl WeakTensor {
    pub(crate) fn new(tensor: Native<'_>) -> Self {
        // SAFETY: the tensor is alive.
        Self(unsafe { ta_tensor_downgrade(tensor) })
    }

    pub(crate) fn upgrade(&self) -> Option<StrongTensor> {
        // SAFETY: we own the handle, and the tensor that comes back is new.
        unsafe { ta_weak_tensor_upgrade(self.0) }.map(StrongTensor)
    }
}

macro_rules! dropped_by {
    ($($handle:ty => $function:ident),*) => {$(
        impl Drop for $handle {
            fn drop(&mut self) {
                // SAFETY: we own the handle, and this is its last use.
                unsafe { $function(self.0) }
            }
        }
    )*};
}

dropped_by!(Edge => ta_edge_drop, WeakEdge => ta_weak_edge_drop, WeakTensor => ta_weak_tensor_drop);
dropped_by!(StrongTensor => ta_tensor_drop);
