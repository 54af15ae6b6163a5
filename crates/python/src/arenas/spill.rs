//! An arena's spilling, from the start of its block to the end: the pager on the CPU, and a spiller
//! on GPUs.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use torcharena_core::budget::{Budget, Device, Limits, Observer, Payer};
use torcharena_core::pager;
use torcharena_torch::spill::{self, Open, Spiller};

use super::site::Site;

/// The `spill=` argument, unless it is false.
#[derive(Clone)]
pub struct Spill {
    pub folder: Option<Rc<Path>>,
}

pub struct Spilling {
    on_cpu: Arc<pager::Spilling>,
    on_gpus: Arc<Spiller>,
    open: Cell<Option<Open>>,
}

impl Spill {
    pub fn start(&self, budget: &mut Budget, limits: &Limits, site: &Site) -> Spilling {
        let as_spiller = |it: &Arc<dyn Observer>| Arc::downcast(it.clone()).ok();
        let outer = Payer::from(&*budget).observers().find_map(as_spiller);
        let outer = outer.or_else(|| spill::of_process().cloned());
        let (folder, lessons) =
            (self.folder.as_deref().map(Path::to_path_buf), site.lessons.borrow().clone());
        let on_gpus = Arc::new(Spiller::new(limits.clone(), folder.clone(), lessons, outer));
        let limit = limits.on(Device::CPU).unwrap_or(usize::MAX);
        let on_cpu = Arc::new(pager::Spilling::open(limit, folder, site.pass_start.get()));
        budget.observe(on_gpus.clone());
        budget.observe(on_cpu.clone());
        Spilling { open: Cell::new(Some(Open::new(on_gpus.clone()))), on_cpu, on_gpus }
    }
}

impl Spilling {
    /// The bytes that have moved out so far, for each device on which any have.
    pub fn moved(&self) -> impl Iterator<Item = (Device, usize)> {
        let on_cpu = Some((Device::CPU, self.on_cpu.moved())).filter(|it| it.1 > 0);
        on_cpu.into_iter().chain(self.on_gpus.moved())
    }

    pub fn finish(&self, site: &Site) {
        if self.open.take().is_some() {
            site.lessons.replace(self.on_gpus.close());
            site.pass_start.set(self.on_cpu.close());
        }
    }
}
