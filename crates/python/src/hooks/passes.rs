//! All that happens around a backward pass, whoever starts it.

use pyo3::prelude::*;
use torcharena_torch::cuda;
use torcharena_torch::graph::Edge;
use torcharena_torch::loan::Lending;
use torcharena_torch::passes::{self, AroundPass, Refused};

use crate::arenas::loans;
use crate::blocks::profiling;
use crate::cpython::{from_hook, taking_the_gil};
use crate::host::{ArenaError, arena_error};
use crate::limits::payer;
use crate::owners::threads;
use crate::reach::backward;

struct Pass {
    id: u64,
    lending: Option<Lending>,
}

pub(super) fn install(py: Python<'_>) -> PyResult<()> {
    passes::watch::<Pass>().map_err(arena_error)?;
    backward::find_early_passes(py)
}

impl AroundPass for Pass {
    fn begin(roots: Vec<Edge>) -> Result<Option<Self>, Refused> {
        let begin = |py: Python<'_>| {
            profiling::before_backward(py, &roots);
            let id = backward::begin(py, roots).ok_or(Refused)?;
            // The CPU's nodes run on the caller's own thread. On a GPU's, a hook may make a handle
            // for a caller that has no queue yet.
            let has_helpers = cuda::has_started() && threads::release_queue(py).is_ok();
            Ok(Self { id, lending: has_helpers.then(|| payer::lend(py)) })
        };
        taking_the_gil(begin).transpose()
    }

    fn end(self) {
        taking_the_gil(|py| {
            self.lending.inspect(|lending| loans::end(py, lending));
            backward::end(py, self.id);
            // The resources that hooks closed have waited for their own thread.
            threads::release_queued(py);
        });
    }

    fn raise() {
        let error = ArenaError::new_err(
            "backward cannot start, because free_graphs=True is in the middle of freeing this \
             graph. Do not run backward or wait for it in a finalizer, nor fork while another \
             thread ends such a block.",
        );
        from_hook(|py| error.restore(py));
    }
}
