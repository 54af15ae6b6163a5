//! What a census and the leak watch hand to the package. `_native.pyi` mirrors it.

use pyo3::prelude::*;

use super::values::SourceLine;
use crate::leaks::Via;

pub(super) fn add_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Alarm>()?;
    module.add_class::<Finding>()?;
    module.add_class::<Next>()?;
    module.add_class::<PinnedBy>()?;
    module.add_class::<Sign>()
}

/// [`Via`], for Python.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum PinnedBy {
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

/// A local variable's name, and the `id` of its value and of that value's class.
pub(crate) type RootVariable = (String, usize, usize);

/// One group of live tensors that a census found.
#[pyclass(frozen, get_all, module = "torcharena._native")]
#[derive(Clone)]
pub(crate) struct Finding {
    pub(crate) device: String,
    pub(crate) born: Option<SourceLine>,
    pub(crate) pinned_born: Option<SourceLine>,
    pub(crate) stack: Vec<SourceLine>,
    pub(crate) count: usize,
    pub(crate) direct_bytes: usize,
    pub(crate) pinned_by: Option<PinnedBy>,
    pub(crate) pinned_count: usize,
    pub(crate) pinned_bytes: usize,
    /// How much of its direct and pinned bytes an arena was charged for.
    pub(crate) charged_bytes: usize,
    pub(crate) graph_nodes: usize,
    /// How many of its tensors have no storage to measure, as sparse and oneDNN ones do not.
    pub(crate) unmeasured: usize,
    /// For a snapshot: each storage's id, its holder's number, and its direct and pinned bytes.
    pub(crate) storages: Vec<(usize, usize, usize, usize)>,

    /// The path to the newest member, which `pattern` stands for without its indices and keys.
    pub(crate) holder: Option<String>,
    pub(crate) pattern: u64,
    /// The `id` of the code of the running function whose variable starts the path.
    pub(crate) root_code: Option<usize>,
    /// That variable, unless its value is a tensor or a tuple, whose addresses are soon reused.
    pub(crate) root_variable: Option<RootVariable>,
    /// The path to the container in which the members' paths part.
    pub(crate) collection: Option<String>,
    /// The `id` of that container, or else of what holds the newest member.
    pub(crate) owner: Option<usize>,
    /// The container's entries, and how many of them the group takes.
    pub(crate) slots: usize,
    pub(crate) filled: usize,
    /// The newest member's shape.
    pub(crate) shape: Vec<i64>,

    /// At how many distinct times its tensors were born, and the first and last of them.
    pub(crate) birth_times: usize,
    pub(crate) first_birth: u64,
    pub(crate) last_birth: u64,

    pub(crate) is_state: bool,
    /// It was kept, or the leak watch has already warned of the arena that made it.
    pub(crate) is_excused: bool,
    /// The newest member is one that the compiler traces with, which has a device but no memory.
    pub(crate) is_fake: bool,
    /// Its container stops growing by itself.
    pub(crate) is_bounded: bool,
    /// Its graph uses each of many weights only a few times, as one forward pass does.
    pub(crate) is_one_forward: bool,
    /// The newest member is as new as anything that the group pins, so it was not changed in place.
    pub(crate) is_made_anew: bool,
    /// The newest member spans less than half of its storage.
    pub(crate) is_small_view: bool,
    /// A gradient in it has a graph of its own.
    pub(crate) has_grad_graph: bool,
}

/// What made the leak watch look.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Sign {
    /// What the passes leave behind has grown. The census is of that.
    Survivors,
    /// The process grows steadily. The census is of all its tensors.
    Climb,
    /// It has gone on doing so since the last `Climb`.
    LongClimb,
}

#[pyclass(frozen, get_all, module = "torcharena._native")]
pub(crate) struct Alarm {
    pub(crate) sign: Sign,
    pub(crate) arena: SourceLine,
    pub(crate) name: Option<String>,
    pub(crate) passes: u64,
    pub(crate) frees_graphs: bool,
    /// The count of births when the process was first measured.
    pub(crate) measured_since: u64,
    /// Resident bytes outside the pool: then, and just before this census.
    pub(crate) outside_pool: Option<(isize, isize)>,
}

/// What the leak watch does after a look.
#[pyclass(frozen, eq, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[pyo3(module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Next {
    Wait,
    LookSoon,
    Stop,
}
