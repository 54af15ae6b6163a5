//! The names of a module or notebook that its functions read as globals.
//!
//! Functions written in the running code are known from its bytecode. Those of an earlier cell or
//! `exec` are found by a search from the namespace, which is repeated only when they may differ.

use std::mem::ManuallyDrop;
use std::rc::Rc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyModule, PyString, PyType, PyWeakrefReference};
use rustc_hash::FxHashSet;
use torcharena_core::thresholds::{HELPER_SEARCH_ALLOWANCE, HELPER_SEARCH_ALLOWANCE_PER_BLOCK};

use super::access::{ANY_NAME, Runs};
use super::callees::Callees;
use super::idioms::generator_is_consumed;
use crate::cpython::code::Code;
use crate::cpython::gil::CollectorPaused;
use crate::cpython::interned;
use crate::cpython::object::{address, can_refer, each_referent, instance_dict, reference_count};

#[derive(Default)]
pub(super) struct Helpers {
    /// The addresses of the code objects nested in this one.
    own_code: FxHashSet<usize>,
    /// By the code's own functions, and by its generators that may be stored.
    read_by_own_code: FxHashSet<Rc<str>>,
    search: Search,
    allowance: isize,
}

#[derive(Default)]
struct Search {
    namespace: usize,
    /// Each function holds its globals, so a new function shows in their reference count.
    references: usize,
    functions: Vec<Weak>,
    read: FxHashSet<Rc<str>>,
}

impl Helpers {
    pub(super) fn of(callees: Callees) -> Self {
        let code = callees.code;
        let mut helpers = Self { allowance: HELPER_SEARCH_ALLOWANCE, ..Self::default() };
        let all = code.bytecode();
        for (index, instruction) in all.iter().enumerate() {
            let Some(nested) = code.loaded_by(instruction) else { continue };
            nested.each_scope(|scope, runs, globals| {
                helpers.own_code.insert(scope.address());
                match runs {
                    Runs::AtOnce => {}
                    Runs::WhenIterated if generator_is_consumed(callees, &all[..index]) => {}
                    _ => helpers.read_by_own_code.extend(globals),
                }
            });
        }
        helpers
    }

    /// Whether any function reads the name, as of the last [`Self::refresh`].
    pub(super) fn read(&self, name: &str) -> bool {
        self.search.read.contains(name) || self.search.read.contains(ANY_NAME)
    }

    /// Runs no Python code.
    pub(super) fn refresh(&mut self, namespace: &Bound<'_, PyDict>) {
        self.allowance = self.allowance.saturating_add(HELPER_SEARCH_ALLOWANCE_PER_BLOCK);
        let is_dead = |function: &Weak| function.0.bind(namespace.py()).upgrade().is_none();
        if self.search.namespace != address(namespace)
            || self.search.functions.iter().any(is_dead)
            || (self.search.references != reference_count(namespace) && self.allowance > 0)
        {
            self.search = self.search(namespace);
        }
    }

    fn search(&mut self, namespace: &Bound<'_, PyDict>) -> Search {
        let _paused = CollectorPaused::new(namespace.py());
        let references = reference_count(namespace);
        let read = self.read_by_own_code.clone();
        let mut search =
            Search { namespace: address(namespace), references, read, functions: vec![] };
        // Without a `__name__` of its own, a namespace gives its classes that of `builtins`.
        let module = text_at(namespace, interned!(namespace.py(), "__name__"));
        let module = module.as_deref().unwrap_or("builtins");
        // SAFETY: the GIL is held.
        let builtins = unsafe { ffi::PyEval_GetBuiltins() } as usize;
        let mut seen = FxHashSet::from_iter([address(namespace), builtins]);
        // A variable for the namespace itself, or for its module, can be used to read any other.
        let is_alias = |value: Bound<'_, PyAny>| {
            let members = value.cast::<PyModule>().ok().and_then(|module| instance_dict(module));
            members.map_or(value, Bound::into_any).is(namespace)
        };
        if namespace.iter().any(|(_, value)| is_alias(value)) {
            search.read.insert(ANY_NAME.into());
        }
        let mut work = vec![namespace.as_any().clone()];
        while let Some(object) = work.pop() {
            if !may_hold_helpers(&object, module) {
                continue;
            }
            if let Ok(function) = object.cast_exact::<PyFunction>() {
                // SAFETY: it is a function, which keeps both of these alive.
                let (globals, code) = unsafe {
                    let code = Code::of(object.py(), ffi::PyFunction_GetCode(function.as_ptr()));
                    (ffi::PyFunction_GetGlobals(function.as_ptr()) as usize, code)
                };
                // Another module's function may wrap one of ours, but its globals are not searched.
                seen.insert(globals);
                let is_new = |code: &Code| {
                    globals == search.namespace
                        && !self.own_code.contains(&code.address())
                        && seen.insert(code.address())
                };
                if let Some(code) = code.filter(is_new) {
                    code.each_scope(|_, _, globals| search.read.extend(globals));
                    search.functions.extend(Weak::to(function));
                }
            }
            each_referent(&object, |referent| {
                self.allowance -= 1;
                if can_refer(referent) && seen.insert(address(referent)) {
                    work.push(referent.clone());
                }
            });
        }
        search
    }
}

/// Modules lead to the whole heap, and the classes of other modules to much of it.
fn may_hold_helpers(object: &Bound<'_, PyAny>, own_module: &str) -> bool {
    let Ok(class) = object.cast::<PyType>() else {
        return !object.is_instance_of::<PyModule>();
    };
    // SAFETY: a class keeps its dictionary alive, if it has one there.
    let members = unsafe { Borrowed::from_ptr_or_opt(class.py(), (*class.as_type_ptr()).tp_dict) };
    let module =
        members.and_then(|it| text_at(&*it.cast().ok()?, interned!(class.py(), "__module__")));
    module.is_some_and(|module| module == own_module)
}

fn text_at(dict: &Bound<'_, PyDict>, key: &Bound<'_, PyString>) -> Option<String> {
    Some(dict.get_item(key).ok()??.cast::<PyString>().ok()?.to_string_lossy().into())
}

/// A weak reference that a dying code object can drop. PyO3 would not know that the GIL is held.
struct Weak(ManuallyDrop<Py<PyWeakrefReference>>);

impl Weak {
    fn to(object: &Bound<'_, PyAny>) -> Option<Self> {
        Some(Self(ManuallyDrop::new(PyWeakrefReference::new(object).ok()?.unbind())))
    }
}

impl Drop for Weak {
    fn drop(&mut self) {
        // SAFETY: it lives in a code object, which is only used and freed under the GIL.
        unsafe { ffi::Py_DECREF(self.0.as_ptr()) };
    }
}
