//! The names of a module or notebook that its functions read as globals.
//!
//! Functions written in the running code are known from its bytecode. Those of an earlier cell or
//! `exec` are found by a search from the namespace, which is repeated only when they may differ.

use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::rc::Rc;

use pyo3::ffi::{self, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyDict, PyFunction, PyModule, PyString, PyType, PyWeakrefMethods, PyWeakrefReference,
};
use rustc_hash::FxHashSet;

use super::access::Runs;
use super::idioms::generator_is_consumed;
use crate::python::cpython::code::Code;
use crate::python::cpython::gil::CollectorPaused;
use crate::python::cpython::object::{address, can_refer, each_referent, reference_count};

/// How many objects repeated searches may visit: at first, and for each block that ends. A loop that
/// stores a new function on each pass would otherwise cost a whole search each time.
const FIRST_ALLOWANCE: isize = 1 << 18;
const ALLOWANCE_PER_BLOCK: isize = 256;

pub(super) struct Helpers {
    /// The addresses of the code objects nested in this one.
    own_code: FxHashSet<usize>,
    read_by_functions: FxHashSet<Rc<str>>,
    search: RefCell<Search>,
    allowance: Cell<isize>,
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
    pub(super) fn of(code: Code) -> Self {
        let mut helpers = Self {
            own_code: FxHashSet::default(),
            read_by_functions: FxHashSet::default(),
            search: RefCell::default(),
            allowance: Cell::new(FIRST_ALLOWANCE),
        };
        let all = code.bytecode().0;
        for (index, instruction) in all.iter().enumerate() {
            let Some(nested) = code.loaded_by(instruction) else { continue };
            nested.each_scope(|scope, runs, globals| {
                helpers.own_code.insert(scope.address());
                match runs {
                    Runs::AtOnce => {}
                    Runs::WhenIterated if generator_is_consumed(code, &all[..index]) => {}
                    _ => helpers.read_by_functions.extend(globals),
                }
            });
        }
        helpers
    }

    /// Whether the code's own functions read the name, or a generator that may be stored does.
    pub(super) fn own_code_reads(&self, name: &str) -> bool {
        self.read_by_functions.contains(name)
    }

    /// Whether a function from other code reads the name, as of the last [`Self::refresh`].
    pub(super) fn other_code_reads(&self, name: &str) -> bool {
        self.search.borrow().read.contains(name)
    }

    /// Runs no Python code.
    pub(super) fn refresh(&self, namespace: &Bound<'_, PyDict>) {
        let mut search = self.search.borrow_mut();
        let mut allowance = self.allowance.get().saturating_add(ALLOWANCE_PER_BLOCK);
        if search.namespace != address(namespace)
            || search.functions.iter().any(|function| function.is_dead(namespace.py()))
            || (search.references != reference_count(namespace) && allowance > 0)
        {
            let visited;
            (*search, visited) = self.search(namespace);
            allowance -= visited as isize;
        }
        self.allowance.set(allowance);
    }

    fn search(&self, namespace: &Bound<'_, PyDict>) -> (Search, usize) {
        let _paused = CollectorPaused::new(namespace.py());
        let references = reference_count(namespace);
        let mut search = Search { namespace: address(namespace), references, ..Search::default() };
        // Without a `__name__` of its own, a namespace gives its classes that of `builtins`.
        let module = text_at(namespace, intern!(namespace.py(), "__name__"));
        let module = module.as_deref().unwrap_or("builtins");
        // SAFETY: the GIL is held.
        let builtins = unsafe { ffi::PyEval_GetBuiltins() } as usize;
        let (mut seen, mut visited) = (FxHashSet::from_iter([address(namespace), builtins]), 0);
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
                visited += 1;
                if can_refer(referent) && seen.insert(address(referent)) {
                    work.push(referent.clone());
                }
            });
        }
        (search, visited)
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
        members.and_then(|it| text_at(&*it.cast().ok()?, intern!(class.py(), "__module__")));
    module.is_some_and(|module| module == own_module)
}

fn text_at(dict: &Bound<'_, PyDict>, key: &Bound<'_, PyString>) -> Option<String> {
    Some(dict.get_item(key).ok()??.cast::<PyString>().ok()?.to_string_lossy().into())
}

/// A weak reference that a dying code object can drop. PyO3 would not know that the GIL is held.
struct Weak(NonNull<PyObject>);

impl Weak {
    fn to(object: &Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: the object is alive, and the result is a new reference.
        let weak = unsafe {
            let weak = ffi::PyWeakref_NewRef(object.as_ptr(), ptr::null_mut());
            Bound::from_owned_ptr_or_err(object.py(), weak).ok()?
        };
        NonNull::new(weak.into_ptr()).map(Self)
    }

    fn is_dead(&self, py: Python<'_>) -> bool {
        // SAFETY: this owns a weak reference object.
        let weak = unsafe {
            Borrowed::from_ptr(py, self.0.as_ptr()).cast_unchecked::<PyWeakrefReference>()
        };
        weak.upgrade().is_none()
    }
}

impl Drop for Weak {
    fn drop(&mut self) {
        // SAFETY: it lives in a code object, which is only used and freed under the GIL.
        unsafe { ffi::Py_DECREF(self.0.as_ptr()) };
    }
}
