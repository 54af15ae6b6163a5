//! The package's functions that build errors and warnings, each with its signature.

#![expect(clippy::disallowed_macros, reason = "it is extracted once, at import")]

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::findings::{Alarm, Finding, Next};
use super::values::{Fate, HandleEnd, ReleaseRecord, SourceLine, Trace};

macro_rules! callbacks {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of `torcharena._callbacks`. One that is missing fails the import.
        #[derive(FromPyObject)]
        pub struct Callbacks {
            $($name: Py<PyAny>,)*
        }

        #[allow(unused_parens, clippy::needless_question_mark, reason = "some return nothing")]
        impl Callbacks {$(
            $(#[$doc])*
            pub fn $name(&self, py: Python<'_>, $($argument: $kind),*) -> PyResult<($($result)?)> {
                let _result = self.$name.bind(py).call1(($($argument,)*))?;
                Ok(($(_result.extract::<$result>()?)?))
            }
        )*}
    };
}

/// The error that a callback built, or else the one that it raised.
pub fn built_error(py: Python<'_>, result: PyResult<Py<PyAny>>) -> PyErr {
    result.map_or_else(|failure| failure, |error| PyErr::from_value(error.into_bound(py)))
}

callbacks! {
    fn released_error(record: Option<ReleaseRecord>) -> Py<PyAny>;
    fn freed_graph_error(arena: SourceLine) -> Py<PyAny>;
    fn closed_error(label: &str, made: SourceLine, how: HandleEnd, end: SourceLine) -> Py<PyAny>;
    fn warn_unclosed(label: &str, made: SourceLine, fate: Fate);
    /// Warns if the findings have grown. `notes` is where it remembers its last look at this line.
    fn judge_watch(alarm: Alarm, findings: Vec<Finding>, notes: &Bound<'_, PyDict>) -> Next;
    /// A number for the outermost module call that this thread is in.
    fn module_call() -> Option<u64>;
    /// What torch has allocated on all GPUs together, in arenas or not. `None` if it cannot say.
    fn gpu_bytes() -> Option<u64>;
    /// Warns at most once for each line.
    fn warn_once(text: &str, line: SourceLine);
    /// For a block that would refuse or report something, if arenas were on.
    fn warn_of_being_off(what: &str, line: SourceLine);
    /// Marks a tensor that a real run would have released, so that using it warns.
    fn mark_dry_run(tensor: &Bound<'_, PyAny>, record: ReleaseRecord);
    fn warn_dry_run_close(label: &str, arena: SourceLine);
    /// Makes a module let go of its `script_object`s, and raise when it is used.
    fn drop_native_state(module: &Bound<'_, PyAny>, line: SourceLine);
    /// Adds a note to an out-of-memory error, if the traces show what would help.
    fn advise_on_refusal(error: &Bound<'_, PyAny>, traces: Vec<Trace>);
    /// Raises `LeakError` if what survives a `leak_check` is a leak.
    fn check_for_leaks(block: &Bound<'_, PyAny>);
    /// Tells `torcharena run` that memory has grown enough for another look.
    fn census_is_due();
    /// Holds the main thread back until `torcharena run` has reported, and ended the process.
    fn sigterm_has_arrived();
    /// Makes new threads and pools' jobs inherit their cover, through this `contextvars` variable.
    fn cover_threads(variable: &Py<PyAny>);
    /// Has each CUDA graph keep a `Capture`.
    fn follow_cuda_graphs();
    /// An asyncio future for the sending of a response that the running code has only asked for.
    fn responding_task() -> Option<Py<PyAny>>;
    /// How many GPUs torch can use.
    fn gpu_count() -> u64;
    /// What Dynamo runs on this thread's frames, if it is compiling them.
    fn frame_callback() -> Option<Py<PyAny>>;
}
