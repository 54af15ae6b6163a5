//! The start and the end of a limit, for arenas and budgets alike.

use std::rc::Rc;

use pyo3::prelude::*;
use torcharena_core::budget::{Bytes, Device, Limits};
use torcharena_core::leaks::Line;
use torcharena_torch::cuda;

use crate::arenas::{Arena, Attachment};
use crate::cpython::Gil;
use crate::host::{ArenaError, callbacks};
use crate::limits::covers::Covering;

/// A limit that is in force. Dropping it lifts it.
pub(super) struct InForce {
    pub(super) covering: Covering,
    /// The arena whose account has the limit, unless it is a budget's.
    pub(super) arena: Option<Rc<Arena>>,
    pub(super) attachment: Attachment,
}

/// Keeps a limit in force until it is called.
#[pyclass(frozen, module = "torcharena._native")]
struct Lingering(Gil<Option<InForce>>);

#[pymethods]
impl Lingering {
    fn __call__(&self, task: &Bound<'_, PyAny>) {
        let limit = self.0.write(task.py()).take();
        drop(limit);
    }
}

impl InForce {
    /// Middleware ends its block once a response has begun, and the task that the block started
    /// then streams the body. That task stays covered until the response has been sent.
    pub(super) fn end(mut self, py: Python<'_>) -> PyResult<()> {
        self.covering.leave_context(py)?;
        let is_limit = self.arena.as_ref().is_none_or(|it| it.options.covers_other_work());
        if is_limit
            && !matches!(self.attachment, Attachment::Running(_))
            && let Some(task) = callbacks(py).responding_task(py)?
        {
            // SAFETY: arenas are copied and dropped only under the GIL, and frames are only named.
            let lingering = Lingering(unsafe { Gil::with_counts(Some(self)) });
            task.call_method1(py, "add_done_callback", (lingering,))?;
        }
        Ok(())
    }
}

impl Drop for InForce {
    fn drop(&mut self) {
        self.arena.as_ref().inspect(|arena| arena.ledger.budget.close());
    }
}

/// Fails if the limits could not hold.
pub(super) fn prepare(py: Python<'_>, limits: &Limits, line: &Line) -> PyResult<()> {
    match limits.covers_cuda().then(cuda::why_uncounted).flatten() {
        Some(reason) if callbacks(py).gpu_count(py)? > 0 => Err(ArenaError::new_err(format!(
            "the limit at {line} cannot hold on a GPU: {reason}. To limit the CPU alone, write \
             {{\"cpu\": size}}."
        ))),
        _ => Ok(()),
    }
}

/// `name` is as a message starts.
pub(super) fn missed_its_block(name: &str) -> PyErr {
    ArenaError::new_err(format!(
        "{name} was entered in one context and left in another, so it did not cover the work in \
         between. If this is a FastAPI dependency, make it `async def`."
    ))
}

pub(super) fn warn_after_dry_run(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let (options, account) = (&arena.options, arena.account());
    let fate = if options.spill.is_some() { "had to spill" } else { "run out of memory" };
    let excess = account.devices().into_iter().find_map(|device| {
        let (peak, limit) = (account.peak_on(device), options.limit.on(device)?);
        (peak > limit).then_some((device, Bytes(peak), Bytes(limit)))
    });
    let Some((device, peak, limit)) = excess else { return Ok(()) };
    let place = if device == Device::CPU { String::new() } else { format!(" on {device}") };
    let name = arena.describe();
    let text =
        format!("{name} would have {fate}: it used {peak}{place}, and its limit is {limit}.");
    callbacks(py).warn_once(py, &text, (&arena.site.line).into())
}
