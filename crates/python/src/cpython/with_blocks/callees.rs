//! Knows a few functions and classes, by what a name refers to and not by how it is spelt.

use std::cell::RefCell;
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cpython::code::Code;
use crate::cpython::object::{address, instance_dict};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// It makes a context manager that swallows no exception.
    NeverSuppresses,
    /// It uses up the generator that it is given.
    Consumes,
    Range,
}

/// By address, with the object that keeps it from being reused.
static KNOWN: OnceLock<FxHashMap<usize, (Kind, Py<PyAny>)>> = OnceLock::new();

pub fn know_callees(py: Python<'_>, never_suppressing: &[Py<PyAny>]) -> PyResult<()> {
    let consumers = ["all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"];
    let mut known: Vec<_> =
        never_suppressing.iter().map(|it| (Kind::NeverSuppresses, it.bind(py).clone())).collect();
    let builtins = py.import("builtins")?;
    known.push((Kind::Range, builtins.getattr("range")?));
    for name in consumers {
        known.push((Kind::Consumes, builtins.getattr(name)?));
    }
    let by_address = |(kind, it): (Kind, Bound<PyAny>)| (address(&it), (kind, it.unbind()));
    KNOWN.get_or_init(|| known.into_iter().map(by_address).collect());
    Ok(())
}

/// A global name and then attributes of modules, each by its index in `co_names`.
pub(super) type Path = Vec<usize>;

/// Where a running frame looks names up, in order, before the builtins.
pub type Namespaces<'a, 'py> = [Option<&'a Bound<'py, PyDict>>; 2];

/// What an analysis has taken for granted. It is good for as long as all of that holds.
#[derive(Default)]
pub(super) struct Assumptions {
    made: RefCell<Vec<(Path, Kind)>>,
    /// The names that the code assigns other than by importing. A later pass may find another
    /// value.
    reassigned: FxHashSet<usize>,
}

impl Assumptions {
    pub(super) fn for_code(code: Code) -> Self {
        let all = code.bytecode();
        let stores = all.windows(2).filter(|pair| {
            matches!(pair[1].name, "STORE_NAME" | "STORE_GLOBAL")
                && !pair[0].name.starts_with("IMPORT_")
        });
        Self { made: RefCell::default(), reassigned: stores.map(|pair| pair[1].argument).collect() }
    }

    #[inline]
    pub(super) fn hold(&self, code: Code, namespaces: Namespaces) -> bool {
        self.made.borrow().iter().all(|(path, kind)| kind_at(code, namespaces, path) == Some(*kind))
    }
}

/// The names of one running frame.
#[derive(Clone, Copy)]
pub(super) struct Callees<'a, 'py> {
    pub(super) code: Code<'py>,
    pub(super) namespaces: Namespaces<'a, 'py>,
    pub(super) assumptions: &'a Assumptions,
}

impl Callees<'_, '_> {
    pub(super) fn is(self, path: Path, kind: Kind) -> bool {
        let is_so = !self.assumptions.reassigned.contains(&path[0])
            && kind_at(self.code, self.namespaces, &path) == Some(kind);
        let (mut made, assumption) = (self.assumptions.made.borrow_mut(), (path, kind));
        if is_so && !made.contains(&assumption) {
            made.push(assumption);
        }
        is_so
    }
}

/// It runs no Python code.
fn kind_at(code: Code, namespaces: Namespaces, path: &[usize]) -> Option<Kind> {
    let py = code.py();
    // SAFETY: the GIL is held, and the running frame keeps its builtins alive.
    let builtins = unsafe { Borrowed::from_ptr_or_opt(py, ffi::PyEval_GetBuiltins()) }?;
    let (builtins, first) = (builtins.cast::<PyDict>().ok()?, code.name(path[0])?);
    let mut places = namespaces.into_iter().flatten().chain([&*builtins]);
    let mut object = places.find_map(|names| names.get_item(&first).ok()?)?;
    for &name in &path[1..] {
        let members = instance_dict(object.cast::<PyModule>().ok()?)?;
        object = members.get_item(code.name(name)?).ok()??;
    }
    Some(KNOWN.get()?.get(&address(&object))?.0)
}
