//! What Python calls: signatures, checks of arguments, and forwarding.
//!
//! It may use every other folder, and decides nothing itself. `_native.pyi` is its stub.

mod arena;
mod arguments;
mod budget;
mod capture;
mod functions;
mod handle;
mod inspection;
mod limit;
mod run;
mod setup;
mod spill;

use pyo3::prelude::*;

use crate::python::block::Watchers;
use crate::python::census::history::{ArenaTotals, History};
use crate::python::host;
use crate::python::owned::Handle;
use crate::python::release::Capture;
use crate::python::tracking::Purpose;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arena::ArenaObject>()?;
    module.add_class::<budget::BudgetObject>()?;
    module.add_class::<Capture>()?;
    module.add_class::<Watchers>()?;
    module.add_class::<ArenaTotals>()?;
    module.add_class::<Handle>()?;
    module.add_class::<History>()?;
    module.add_class::<Purpose>()?;
    host::add_classes(module)?;
    run::register(module)?;
    inspection::register(module)?;
    setup::register(module)?;
    functions::register(module)
}
