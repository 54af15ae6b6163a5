//! Warns of a limit that cannot refuse, or that memory went past without being refused.

use pyo3::prelude::*;

use crate::budget::{Account, Bytes, Device};
use crate::leaks::Line;
use crate::python::host::callbacks;
use crate::python::tracking::{Arena, Limit, Options};
use crate::sys::cuda;

pub(super) fn warn_if_uncountable(py: Python<'_>, limit: &Limit, line: &Line) -> PyResult<()> {
    let Some(reason) = limit.by_device.covers_cuda().then(cuda::why_uncounted).flatten() else {
        return Ok(());
    };
    let text = format!("The limit on CUDA memory at {line} does nothing: {reason}.");
    callbacks(py).warn_once(py, &text, line.into())
}

pub(super) fn warn_at_end(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let (limit, account) = (&arena.options.limit, arena.account());
    let dry_run = || arena.options.dry_run.then(|| in_dry_run(&arena.options, account))?;
    let Some(problem) = dry_run().or_else(|| on_unnamed_gpu(limit, account)) else {
        return Ok(());
    };
    let text = format!("{} {problem}", arena.describe());
    callbacks(py).warn_once(py, &text, (&arena.site.line).into())
}

fn in_dry_run(options: &Options, account: &Account) -> Option<String> {
    let limit = &options.limit;
    let fate = if options.spill.is_some() { "had to spill" } else { "run out of memory" };
    account.devices().into_iter().find_map(|device| {
        let (peak, limit) = (account.peak_on(device), limit.by_device.on(device)?);
        let place = if device == Device::CPU { String::new() } else { format!(" on {device}") };
        (peak > limit).then(|| {
            let (peak, limit) = (Bytes(peak), Bytes(limit));
            format!("would have {fate}: it used {peak}{place}, and its limit is {limit}.")
        })
    })
}

pub(super) fn on_unnamed_gpu(limit: &Limit, account: &Account) -> Option<String> {
    let size = limit.by_device.on(Device::CPU).filter(|_| limit.names_no_device)?;
    let gpu = account.devices().into_iter().skip(1).find(|&gpu| account.peak_on(gpu) > size)?;
    let size = Bytes(size).to_string().replace(".0 ", "").replace(' ', "");
    Some(format!(
        "used more than its limit on {gpu}, because one size limits the CPU alone. To limit each \
         GPU too, write limit={{\"cpu\": \"{size}\", \"cuda\": \"{size}\"}}."
    ))
}
