//! Knows which tensors can still be reached without a reference: by an address, or weakly.

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::pager;
use torcharena_torch::tensor::Facts;
use torcharena_torch::weak_storage::{WeakStorage, is_weakly_held};

use crate::arenas::BIRTHS;
use crate::cpython::{self, Gil, MethodHook, Original, compiled};
use crate::host::{self, host};
use crate::reach::backward::grad_of;
use crate::reach::{Reach, search};

/// A tensor's, of which an older torch lacks the second, then a storage's, then torch's own.
const METHODS: [&str; 5] =
    ["data_ptr", "const_data_ptr", "data_ptr", "_to_dlpack", "_to_dlpack_versioned"];

struct Taken {
    by_storage: FxHashMap<usize, WeakStorage>,
    prune_at: usize,
}

static TAKEN: Gil<Taken> =
    Gil::new(Taken { by_storage: FxHashMap::with_hasher(FxBuildHasher), prune_at: 0 });

pub fn follow_addresses(py: Python<'_>) -> PyResult<()> {
    let class = host(py).tensor_base.bind(py);
    cpython::hook_method::<GivesAddress<0>>(class)?;
    cpython::hook_method::<GivesAddress<1>>(class)?;
    cpython::hook_method::<GivesAddress<2>>(host(py).storage.bind(py))?;
    let torch = py.import("torch._C")?;
    cpython::hook_method::<GivesAddress<3>>(&torch)?;
    cpython::hook_method::<GivesAddress<4>>(&torch)
}

/// Whether the program could tell, with no error, that this tensor had been freed early, or the
/// storage of an attribute of it.
#[inline]
pub fn may_be_known_elsewhere(object: &Bound<'_, PyAny>) -> bool {
    let attributes = cpython::instance_dict(object).filter(|it| !it.is_empty());
    cpython::has_weak_references(object)
        || has_known_memory(object)
        || attributes
            .is_some_and(|it| search(&it, Reach::Strict).tensors.iter().any(has_known_memory))
}

#[inline]
fn has_known_memory(object: &Bound<'_, PyAny>) -> bool {
    let (py, Some(facts)) = (object.py(), host::facts(object)) else { return false };
    let has_weak =
        |it: Option<Bound<PyAny>>| it.is_some_and(|it| cpython::has_weak_references(&it));
    let storage_is_known =
        |it: &Facts| is_weakly_held(it) || has_weak(host::existing_storage(py, it));
    // An array that is still there holds the bytes itself. One that has gone may have left its
    // address.
    let had_an_array = || {
        facts.may_back_an_array()
            && facts.is_storage_unshared()
            && facts.with_charge(|_| ()).is_some()
    };
    // These may go with it.
    let mut held = [facts.base, grad_of(object, &facts)].into_iter().flatten();
    storage_is_known(&facts)
        || had_an_array()
        || held.any(|it| storage_is_known(&it.facts()) || has_weak(host::existing_object(py, it)))
}

struct GivesAddress<const METHOD: usize>;

impl<const METHOD: usize> MethodHook for GivesAddress<METHOD> {
    const NAME: &str = METHODS[METHOD];

    fn original() -> &'static Original {
        static ORIGINALS: [Original; METHODS.len()] = [const { Original::new() }; METHODS.len()];
        &ORIGINALS[METHOD]
    }

    fn returned(object: &Bound<'_, PyAny>) {
        let py = object.py();
        let facts = host::facts(object).or_else(|| host::storage_facts(object));
        let Some(facts) = facts.filter(|facts| matters(py, facts)) else { return };
        let taken = &mut *TAKEN.write(py);
        if taken.by_storage.len() >= taken.prune_at {
            taken.by_storage.retain(|_, storage| storage.is_alive());
            taken.prune_at = 2 * taken.by_storage.len() + 64;
        }
        if !taken.by_storage.contains_key(&facts.storage) {
            let weak = WeakStorage::for_an_address(&facts);
            taken.by_storage.extend(weak.map(|weak| (facts.storage, weak)));
        }
    }
}

/// Inductor takes the address of every tensor that it touches on a GPU, and keeps none.
fn matters(py: Python<'_>, facts: &Facts) -> bool {
    let may_be_in_arena = BIRTHS.read(py).live_tensors() > 0;
    match facts.is_on_cpu {
        true => may_be_in_arena,
        false => (may_be_in_arena || pager::is_limited()) && !compiled::is_address_for_inductor(py),
    }
}
