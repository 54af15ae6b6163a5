//! What a census and the leak watch hand to the package. `_native.pyi` mirrors it.

#![expect(clippy::disallowed_types, reason = "PyO3 makes an enum's members at import")]

use std::fmt;

use pyo3::prelude::*;
use torcharena_core::leaks::Via;

use super::values::SourceLine;

/// [`Via`], for Python.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum PinnedBy {
    View,
    Numpy,
    Grad,
    Graph,
}

impl From<Via> for PinnedBy {
    fn from(via: Via) -> Self {
        match via {
            Via::View => Self::View,
            Via::NumPy => Self::Numpy,
            Via::Grad => Self::Grad,
            Via::Graph => Self::Graph,
        }
    }
}

/// What a path starts from.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Root {
    Variable,
    ExitCallback,
    AutocastCache,
    Garbage,
    /// An object that only native code or a running expression holds.
    Unnamed,
}

/// How one object on a path leads to the next.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Access {
    Attribute,
    /// Its name is the `repr` of the key or the index, or `...` if that cannot be told.
    Item,
    /// One that Python has no syntax for. Its name says what has the reference.
    Hidden,
    /// It stands for the middle of a very long path.
    Omitted,
}

pub type Step = (Access, String);

/// The path from a root to an object. `str()` writes it as Python would.
#[pyclass(frozen, get_all, str, module = "torcharena._native")]
#[derive(Clone)]
pub struct Holder {
    pub root: Root,
    /// The variable's name, or a description of any other root.
    pub name: String,
    /// The `id` of the running function's code, if the root is one of its variables.
    pub code: Option<usize>,
    /// The root is a variable of the user's own code, and not of a library's.
    pub is_users: bool,
    pub steps: Vec<Step>,
}

impl Holder {
    pub fn new(root: Root, name: impl Into<String>) -> Self {
        Self { root, name: name.into(), code: None, is_users: false, steps: Vec::new() }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.root {
            Root::Variable => write!(formatter, "{}", self.name)?,
            _ => write!(formatter, "<{}>", self.name)?,
        }
        self.steps.iter().try_for_each(|(access, name)| match access {
            Access::Attribute => write!(formatter, ".{name}"),
            Access::Item => write!(formatter, "[{name}]"),
            Access::Hidden => write!(formatter, ".<{name}>"),
            Access::Omitted => write!(formatter, "..."),
        })
    }
}

/// A local variable's name, and the `id` of its value and of that value's class.
pub type RootVariable = (String, usize, usize);

/// What a group consists of.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash, Default)]
pub enum Members {
    #[default]
    Tensors,
    Arrays,
    Objects,
}

/// One group that a census found.
#[pyclass(frozen, get_all, module = "torcharena._native")]
#[derive(Clone, Default)]
pub struct Finding {
    pub members: Members,
    pub device: String,
    pub born: Option<SourceLine>,
    pub pinned_born: Option<SourceLine>,
    pub stack: Vec<SourceLine>,
    pub count: usize,
    pub direct_bytes: usize,
    pub pinned_by: Option<PinnedBy>,
    pub pinned_count: usize,
    pub pinned_bytes: usize,
    /// How much of its direct and pinned bytes an arena was charged for.
    pub charged_bytes: usize,
    pub graph_nodes: usize,
    /// How many of its tensors have no storage to measure, as sparse and oneDNN ones do not.
    pub unmeasured: usize,
    /// For a snapshot: each storage's id, its holder's number, and its direct and pinned bytes.
    pub storages: Vec<(usize, usize, usize, usize)>,

    /// The path to the newest member, which `pattern` stands for without its indices and keys.
    pub holder: Option<Holder>,
    pub pattern: u64,
    /// The local that starts it, unless it is a tensor or a tuple, whose addresses are soon reused.
    pub root_variable: Option<RootVariable>,
    /// The path to the container in which the members' paths part.
    pub collection: Option<Holder>,
    /// The `id` of that container, or else of what holds the newest member.
    pub owner: Option<usize>,
    /// The container's entries, and how many of them the group takes.
    pub slots: usize,
    pub filled: usize,
    /// The newest member's shape.
    pub shape: Vec<i64>,

    /// At how many distinct times its tensors were born, and the first and last of them.
    pub birth_times: usize,
    pub first_birth: u64,
    pub last_birth: u64,

    pub is_state: bool,
    /// The newest member was passed to `keep`.
    pub is_kept: bool,
    /// The leak watch has already warned of the arena that made it.
    pub was_reported: bool,
    /// The newest member is one that the compiler traces with, which has a device but no memory.
    pub is_fake: bool,
    /// Its container stops growing by itself.
    pub is_bounded: bool,
    /// Its graph uses each of many weights only a few times, as one forward pass does.
    pub is_one_forward: bool,
    /// The newest member is as new as anything that the group pins, so it was not changed in place.
    pub is_made_anew: bool,
    /// The newest member spans less than half of its storage.
    pub is_small_view: bool,
    /// A gradient in it has a graph of its own.
    pub has_grad_graph: bool,
}

/// What made the leak watch look.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Sign {
    /// What the passes leave behind has grown. The census is of that.
    Survivors,
    /// The process grows steadily. The census is of all its tensors.
    Climb,
    /// It has gone on doing so since the last `Climb`.
    LongClimb,
}

#[pyclass(frozen, get_all, module = "torcharena._native")]
pub struct Alarm {
    pub sign: Sign,
    pub arena: SourceLine,
    pub name: Option<String>,
    pub passes: u64,
    pub frees_graphs: bool,
    /// The count of births when the process was first measured.
    pub measured_since: u64,
    /// Resident bytes outside the pool: then, and just before this census.
    pub outside_pool: Option<(isize, isize)>,
}

/// What the leak watch does after a look.
#[pyclass(frozen, eq, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[pyo3(module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Wait,
    LookSoon,
    Stop,
}
