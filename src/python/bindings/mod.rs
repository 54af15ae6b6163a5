//! What Python calls: signatures, checks of arguments, and forwarding.

mod arena;
mod arguments;
mod functions;

use pyo3::prelude::*;

pub(crate) use self::arena::Hidden;
use super::owned::handle::Handle;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<arena::ArenaObject>()?;
    module.add_class::<Handle>()?;
    functions::register(module)
}
