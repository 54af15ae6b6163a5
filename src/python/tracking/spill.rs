//! An arena's spiller, from the start of its block to the end.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use super::site::Site;
use crate::budget::{Budget, Device, Limits, Observer, Payer};
use crate::python::host::ArenaError;
use crate::sys::spill::{self, Open, Spiller};

/// The `spill=` argument, unless it is false.
#[derive(Clone)]
pub(crate) struct Spill {
    pub(crate) folder: Option<Rc<Path>>,
}

pub(crate) struct Spilling {
    spiller: Arc<Spiller>,
    open: Cell<Option<Open>>,
}

impl Spill {
    /// A program that never spills keeps its libtorch as it was.
    pub(crate) fn install(_py: Python<'_>) -> PyResult<()> {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Relaxed) {
            spill::install().map_err(|cause| {
                ArenaError::new_err(format!(
                    "spill=True cannot see what autograd saves in this build of torch: {cause}. \
                     It works with the wheels from PyPI and pytorch.org."
                ))
            })?;
            INSTALLED.store(true, Relaxed);
        }
        Ok(())
    }

    pub(super) fn start(&self, budget: &mut Budget, limits: &Limits, site: &Site) -> Spilling {
        let folder = self.folder.as_deref().map(Path::to_path_buf);
        let as_spiller = |it: &Arc<dyn Observer>| Arc::downcast(it.clone()).ok();
        let outer = Payer::from(&*budget).observers().find_map(as_spiller);
        let lessons = site.lessons.borrow().clone();
        let spiller = Arc::new(Spiller::new(limits.clone(), folder, lessons, outer));
        budget.observe(spiller.clone());
        Spilling { spiller, open: Cell::new(Some(Open::new())) }
    }
}

impl Spilling {
    /// The bytes that have moved out so far, for each device on which any have.
    pub(crate) fn moved(&self) -> impl Iterator<Item = (Device, usize)> {
        self.spiller.moved()
    }

    pub(crate) fn note_success(&self) {
        self.spiller.keep_files_for_a_loop();
    }

    pub(super) fn finish(&self, site: &Site) {
        if self.open.take().is_some() {
            site.lessons.replace(self.spiller.close());
        }
    }
}
