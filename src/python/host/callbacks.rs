//! The package's functions that build errors and warnings, each with its signature.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::findings::{Alarm, Finding, Next};
use super::values::{Fate, HandleEnd, ReleaseRecord, SourceLine};

/// What a callback's result can be turned into.
trait Returned: Sized {
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self;
}

impl Returned for PyErr {
    /// The error that the callback built, or else the one that it raised.
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self {
        result.map_or_else(|failure| failure, PyErr::from_value)
    }
}

impl Returned for PyResult<()> {
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self {
        result.map(drop)
    }
}

impl Returned for PyResult<Option<Py<PyAny>>> {
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self {
        result.map(|object| (!object.is_none()).then(|| object.unbind()))
    }
}

impl Returned for PyResult<Option<u64>> {
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self {
        result?.extract()
    }
}

impl Returned for PyResult<Next> {
    fn from_call(result: PyResult<Bound<'_, PyAny>>) -> Self {
        Ok(result?.extract()?)
    }
}

macro_rules! callbacks {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        /// Mirrors `_Callbacks` in `_native.pyi`. One that is missing fails the import.
        #[derive(FromPyObject)]
        pub(crate) struct Callbacks {
            $($name: Py<PyAny>,)*
        }

        impl Callbacks {$(
            $(#[$doc])*
            pub(crate) fn $name(&self, py: Python<'_>, $($argument: $kind),*) -> $result {
                Returned::from_call(self.$name.bind(py).call1(($($argument,)*)))
            }
        )*}
    };
}

callbacks! {
    fn released_error(record: Option<ReleaseRecord>) -> PyErr;
    fn freed_graph_error(arena: SourceLine) -> PyErr;
    fn closed_error(label: &str, made: SourceLine, how: HandleEnd, end: SourceLine) -> PyErr;
    fn warn_unclosed(label: &str, made: SourceLine, fate: Fate) -> PyResult<()>;
    /// Warns if the findings have grown. `notes` is where it remembers its last look at this line.
    fn judge_watch(alarm: Alarm, findings: Vec<Finding>, notes: &Bound<'_, PyDict>) -> PyResult<Next>;
    /// A number for the outermost module call that this thread is in.
    fn module_call() -> PyResult<Option<u64>>;
    /// What torch has allocated on all GPUs together, in arenas or not. `None` if it cannot say.
    fn gpu_bytes() -> PyResult<Option<u64>>;
    /// Warns at most once for each line.
    fn warn_once(text: &str, line: SourceLine) -> PyResult<()>;
    /// Marks a tensor that a real run would have released, so that using it warns.
    fn mark_dry_run(tensor: &Bound<'_, PyAny>, record: ReleaseRecord) -> PyResult<()>;
    fn warn_dry_run_close(label: &str, arena: SourceLine) -> PyResult<()>;
    /// Makes a module let go of its `script_object`s, and raise when it is used.
    fn drop_native_state(module: &Bound<'_, PyAny>, line: SourceLine) -> PyResult<()>;
    /// Raises `LeakError` if what survives a `leak_check` is a leak.
    fn check_for_leaks(block: &Bound<'_, PyAny>) -> PyResult<()>;
    /// Tells `torcharena run` that memory has grown enough for another look.
    fn census_is_due() -> PyResult<()>;
    /// Makes thread pools pass on the watchers of limited arenas.
    fn watch_executors() -> PyResult<()>;
    /// What Dynamo runs on this thread's frames, if it is compiling them.
    fn frame_callback() -> PyResult<Option<Py<PyAny>>>;
}
