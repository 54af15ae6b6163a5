//! Leak watch: takes a census when a line's survivors keep growing, or the whole process does.
//!
//! The package judges what it finds, and warns.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use torcharena_core::leaks::Look;
use torcharena_core::os::resident::resident_bytes;
use torcharena_core::os::trim_malloc;
use torcharena_core::{pager, pool};
use torcharena_torch::cuda;

use super::survey::{self, Subject};
use crate::arenas::{Arena, BIRTHS, Purpose};
use crate::cpython::collector_is_enabled;
use crate::host::{Alarm, Next, Sign, callbacks};
use crate::profile;

/// Call it once the arena has closed.
#[inline]
pub fn after_pass(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let site = &*arena.site;
    if site.growth.borrow_mut().observe(site.level()) {
        look_at_survivors(py, arena)?;
    }
    let wants_sample = site.climb.borrow_mut().wants_sample(site.passes.get());
    if wants_sample { sample_process(py, arena) } else { Ok(()) }
}

/// Resident bytes that the pool does not hold. It is negative if many of the pool's are untouched.
#[pyfunction]
pub fn outside_pool() -> Option<isize> {
    Some(resident_bytes()? as isize - (pool::reserved_bytes() + pager::anonymous_bytes()) as isize)
}

#[cold]
fn look_at_survivors(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let site = &*arena.site;
    // The layers of one forward pass are many passes of an arena that is inside a module.
    if let Some(call) = module_call(py)?
        && !site.growth.borrow_mut().has_risen_in_enough_calls(call)
    {
        return Ok(());
    }
    let before = resident_bytes();
    collect_garbage(py)?;
    let persists = site.growth.borrow_mut().persists(site.level());
    if persists && judge(py, arena, Sign::Survivors)? == Next::LookSoon {
        site.growth.borrow_mut().look_again_soon();
    }
    if let Some((before, after)) = before.zip(resident_bytes()) {
        site.climb.borrow_mut().leave_out(before, after);
    }
    Ok(())
}

#[cold]
fn sample_process(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let (site, pass) = (&*arena.site, arena.site.passes.get());
    if site.has_warned.get() || arena.options.purpose != Purpose::Ordinary {
        return Ok(());
    }
    let Some(bytes) = process_bytes(py)? else { return Ok(()) };
    if site.first_measure.get().is_none() {
        site.first_measure.set(outside_pool().map(|outside| (BIRTHS.read(py).serial, outside)));
    }
    if !site.climb.borrow_mut().has_risen(pass, bytes) {
        return Ok(());
    }
    let call = module_call(py)?;
    let look = site.climb.borrow_mut().step(pass, bytes, call);
    let Some(look) = look else { return Ok(()) };
    collect_garbage(py)?;
    judge(py, arena, if look == Look::First { Sign::Climb } else { Sign::LongClimb })?;
    let bytes = process_bytes(py)?.unwrap_or(bytes);
    site.climb.borrow_mut().rebase(pass, bytes);
    Ok(())
}

/// Resident memory and GPU memory together. It only prompts a look, which goes by device.
fn process_bytes(py: Python<'_>) -> PyResult<Option<usize>> {
    let on_gpus = if cuda::has_started() { callbacks(py).gpu_bytes(py)? } else { Some(0) };
    Ok(resident_bytes().zip(on_gpus).map(|(resident, on_gpus)| resident + on_gpus as usize))
}

/// The number of the outermost module call that this thread is in.
fn module_call(py: Python<'_>) -> PyResult<Option<u64>> {
    profile::prepare(py)?;
    if profile::is_in_module_call(py) { callbacks(py).module_call(py) } else { Ok(None) }
}

fn collect_garbage(py: Python<'_>) -> PyResult<()> {
    if collector_is_enabled(py) {
        py.import("gc")?.call_method0("collect")?;
    }
    Ok(())
}

fn judge(py: Python<'_>, arena: &Arena, sign: Sign) -> PyResult<Next> {
    let site = &*arena.site;
    // It is set meanwhile, so that two threads do not both warn.
    if site.has_warned.get() || site.is_judging.replace(true) {
        return Ok(Next::Wait);
    }
    // So that no look counts the free pages in glibc's heap as growth.
    trim_malloc();
    let alarm = Alarm {
        sign,
        arena: (&site.line).into(),
        name: arena.options.name.as_deref().map(Into::into),
        passes: site.passes.get(),
        frees_graphs: arena.options.free_graphs,
        measured_since: site.first_measure.get().map_or(0, |(births, _)| births),
        outside_pool: site.first_measure.get().map(|(_, bytes)| bytes).zip(outside_pool()),
    };
    let subject = if sign == Sign::Survivors { Subject::Site(site) } else { Subject::Process };
    // The census needs memory of its own, which must neither add to the program's peak nor stay.
    pool::make_way(32 << 20);
    let next = survey::take_fully(py, &subject).and_then(|findings| {
        trim_malloc();
        let notes = site.notes.get_or_init(|| PyDict::new(py).unbind());
        callbacks(py).judge_watch(py, alarm, findings, notes.bind(py))
    });
    // A filter may have made an error of the warning.
    site.has_warned.set(!matches!(next, Ok(Next::Wait | Next::LookSoon)));
    site.is_judging.set(false);
    next
}
