//! What Python calls: signatures, checks of arguments, and forwarding.
//!
//! It may use every other folder, and decides nothing itself. What needs no check is exported from
//! where it is defined. `_native.pyi` is its stub.

mod arena;
mod arguments;
mod budget;
mod functions;
mod handle;
mod inspection;
mod limit;
mod memory;
mod run;
mod setup;
mod supervisor;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::exceptions::PyImportError;
    use pyo3::prelude::*;
    use torcharena_core::thresholds;

    #[pymodule_export]
    use crate::api::functions::{
        birth_count, format_size, is_released, keep, kept_bytes, parse_limit, release,
        release_record, resumable_checks, stats, tensors_in, trim, user_line,
    };
    #[pymodule_export]
    use crate::api::inspection::{
        StorageIds, census_of_process, find_again, listen_for_model_use, paths_to,
    };
    #[pymodule_export]
    use crate::api::memory::{
        configure_job, enforce_memory_limit, join_job, memory_settings, paging, prepare_job,
    };
    #[pymodule_export]
    use crate::api::run::{
        Farewell, Starter, anonymous_bytes, array_rows, before_exit, catch_sigterm, count_a_birth,
        imported_bytes, mapped_weights, release_sigterm, replace_starter, start_gauges, starter,
        wait_for_work,
    };
    #[pymodule_export]
    use crate::api::setup::{
        after_fork_in_child, connect, construct_natively, hooks, load_adapter, shut_down,
    };
    #[pymodule_export]
    use crate::api::supervisor::{Gauges, data_files, die_with_parent, family, least_limit};
    #[pymodule_export]
    use crate::api::{arena::ArenaObject, budget::BudgetObject};
    #[pymodule_export]
    use crate::host::{
        Access, Alarm, Cause, Fate, Finding, HandleEnd, Holder, Members, Next, PinnedBy,
        ReleaseRecord, Root, Sign,
    };
    #[pymodule_export]
    use crate::{
        arenas::{Purpose, samples::first_model_use, samples::schedule_census},
        inspect::{history::ArenaTotals, history::History, watch::outside_pool},
        job::{arrays::follow_arrays, levels::has_grown},
        limits::payer::inheritance,
        owners::Handle,
        profile::list_modules,
        release::{Capture, warn_on_use},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const LEAK_BYTES: usize = thresholds::LEAK_BYTES;
    #[pymodule_export]
    const LEAK_PASSES: usize = thresholds::LEAK_PASSES;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        if !crate::cpython::is_main_interpreter(module.py()) {
            return Err(PyImportError::new_err(
                "it does not work in a subinterpreter, since its hooks are for the whole process",
            ));
        }
        // It only lists the public names, which stubtest would have the stub list a second time.
        module.delattr("__all__")
    }
}
