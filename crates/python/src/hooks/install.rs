//! Installs a feature's hooks at its first use.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use super::list::{Feature, HOOKS, Hook, Install};
use crate::arenas::{Options, Policy, Purpose};
use crate::cpython::CollectorPaused;
use crate::host::ArenaError;

/// A bit for each feature whose hooks are all in place.
static READY: AtomicU16 = AtomicU16::new(0);

/// Fails if this torch or Python does not take one of the feature's hooks.
#[inline]
pub fn require(py: Python<'_>, feature: Feature) -> PyResult<()> {
    if READY.load(Relaxed) & 1 << feature as u16 == 0 { prepare(py, feature) } else { Ok(()) }
}

/// What an arena with these options uses.
#[inline]
pub fn features_of(options: &Options) -> impl Iterator<Item = Feature> + use<> {
    let is_arena = options.purpose != Purpose::Unscoped;
    let is_forceful = options.policy == Policy::All || options.free_graphs || options.dry_run;
    let uses = [
        (Feature::Arena, is_arena),
        (Feature::Locals, is_arena && options.policy != Policy::None),
        (Feature::Limit, !options.limit.is_empty()),
        (Feature::Release, is_forceful),
        (Feature::Spill, options.spill.is_some()),
        (Feature::Report, options.has_profile() || options.purpose == Purpose::LeakCheck),
    ];
    uses.into_iter().filter_map(|(feature, is_used)| is_used.then_some(feature))
}

#[cold]
fn prepare(py: Python<'_>, feature: Feature) -> PyResult<()> {
    static OUTCOMES: [OnceLock<Result<(), String>>; HOOKS.len()] =
        [const { OnceLock::new() }; HOOKS.len()];

    for (hook, outcome) in HOOKS.iter().zip(&OUTCOMES) {
        if hook.features.contains(&feature)
            && let Err(cause) = install(py, hook, outcome)?
        {
            let (feature, name) = (feature.name(), hook.name);
            return Err(ArenaError::new_err(format!(
                "{feature} cannot work here, since the hook {name:?} cannot be installed: {cause}. \
                 To see what does work, run: torcharena doctor"
            )));
        }
    }
    READY.fetch_or(1 << feature as u16, Relaxed);
    Ok(())
}

/// The outer error is an interruption, such as a Ctrl-C.
fn install(
    py: Python<'_>,
    hook: &Hook,
    outcome: &OnceLock<Result<(), String>>,
) -> PyResult<Result<(), String>> {
    if let Some(outcome) = outcome.get() {
        return Ok(outcome.clone());
    }
    let result = match hook.install {
        Install::Native(install) => {
            // No other thread runs meanwhile. One that fails halfway is never tried again.
            let _paused = CollectorPaused::new(py);
            install(py).map_err(|error| error.value(py).to_string())
        }
        Install::InPython(install) => match install(py) {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                return Ok(Err(error.to_string()));
            }
            interrupted_or_done => Ok(interrupted_or_done?),
        },
        Install::WhenNeeded => Ok(()),
    };
    Ok(outcome.get_or_init(|| result).clone())
}
