//! What the allocators ask of the extension.

use std::any::Any;
use std::sync::Arc;

use torcharena_core::budget::{AccountId, Device, Observer, Payer, Refusal};
use torcharena_core::pager;
use torcharena_torch::allocator::Router;
use torcharena_torch::spill::Spiller;

use super::payer;
use super::refusal::largest_lines;
use crate::cpython::{self, compiled::is_in_compiled_graph};

const COMPILED: &str = " A compiled graph is running, and torch holds all of one graph's activations \
    at once, so none of those can spill. Compile the model block by block, with block.compile() for \
    each of its layers and without CUDA graphs, or use checkpointing.";

pub struct Payers;

impl Router for Payers {
    #[inline]
    fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R {
        payer::with_payer(work)
    }

    fn explain(refusal: Refusal) -> String {
        let name = refusal.account().and_then(payer::describe);
        refusal.describe(name.as_deref().unwrap_or("The arena"))
    }

    fn elaborate(account: Option<AccountId>, device: Device) -> Option<String> {
        cpython::if_gil_is_held(|py| {
            let is_in_the_way = device != Device::CPU && spills() && is_in_compiled_graph(py);
            let lines = account.map(|account| largest_lines(py, account, device));
            [is_in_the_way.then_some(COMPILED), lines.as_deref()].into_iter().flatten().collect()
        })
    }
}

fn spills() -> bool {
    let is_spiller = |it: &Arc<dyn Observer>| (&**it as &dyn Any).is::<Spiller>();
    pager::is_limited() || payer::with_payer(|payer| payer.observers().any(is_spiller))
}
