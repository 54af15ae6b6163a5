//! The lines in a refusal's message, and the note that gives them for torch's own such errors.

use std::any::Any;
use std::cmp::Reverse;
use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::budget::{AccountId, Bytes, Charge, Device, Payer};
use torcharena_core::profile::{Role, Sum};
use torcharena_core::thresholds::LINES_IN_A_REFUSAL;
use torcharena_torch::graph::Edge;
use torcharena_torch::tensor::Facts;

use crate::arenas::{Arena, BIRTHS};
use crate::cpython::CollectorPaused;
use crate::host::{self, host};
use crate::profile::{Contents, Ledger, Visited, ledger_at_refusal, steady_facts};
use crate::reach::backward::grad_of;
use crate::reach::{attribute_dict, training};

const INTRODUCTION: &str = "The largest live lines";

/// By what follows "from" in the message.
type Lines = FxHashMap<String, Sum>;

/// The lines that took the most of the exhausted account.
pub fn largest_lines(py: Python<'_>, account: AccountId, device: Device) -> String {
    let (over, ledger) = ledger_at_refusal(account, device).unzip();
    let lines = gather(py, account, device, ledger);
    let rows = table(lines, over.map_or(0, |over| over.live));
    if rows.is_empty() { rows } else { format!(" {INTRODUCTION}:{rows}") }
}

/// Adds the same lines to an out-of-memory error that has none, as it leaves an arena.
#[cold]
pub fn add_note(arena: &Rc<Arena>, error: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, text) = (error.py(), error.str()?.to_string_lossy().into_owned());
    let notes = error.getattr_opt("__notes__")?.map(|notes| notes.to_string()).unwrap_or_default();
    if text.contains(INTRODUCTION) || notes.contains(INTRODUCTION) {
        return Ok(());
    }
    // The device is what ran out, so the outermost arena has the most to say.
    let Some(arena) = arena.lineage().take_while(|it| !it.is_inherited()).last() else {
        return Ok(());
    };
    let account = arena.account();
    let observers = Payer::from(&arena.ledger.budget).observers().map(|it| &**it as &dyn Any);
    let ledger = observers.filter_map(<dyn Any>::downcast_ref::<Ledger>).next();
    for device in account.devices().into_iter().filter(|&it| may_be_about(&text, it)) {
        let (live, ledger) = (account.live_on(device), ledger.map(|it| it.contents(device)));
        let rows = table(gather(py, account.id(), device, ledger), live);
        if !rows.is_empty() {
            let start = format!("{} holds {} on {device}.", arena.describe(), Bytes(live));
            error.call_method1("add_note", (format!("{start} {INTRODUCTION}:{rows}"),))?;
        }
    }
    Ok(())
}

/// Torch's caching allocator says which GPU ran out. Other errors may say only that it was one.
fn may_be_about(error: &str, device: Device) -> bool {
    let number = |rest: &str| rest.split_once(" has a total")?.0.parse().ok();
    match error.split("GPU ").skip(1).find_map(number) {
        Some(index) => device.cuda_index() == Some(index),
        None => {
            let is_on_a_gpu = error.contains("CUDA") || error.contains("Allocation on device");
            is_on_a_gpu == (device != Device::CPU)
        }
    }
}

/// A ledger has the large blocks. The others are looked for from the tensors that Python has.
fn gather(py: Python<'_>, account: AccountId, device: Device, ledger: Option<Contents>) -> Lines {
    let mut lines = Lines::default();
    let Contents { rows, smallest_block } =
        ledger.unwrap_or(Contents { rows: Vec::new(), smallest_block: usize::MAX });
    for (source, sum) in rows {
        let place = source.place.as_ref().map_or("native code".into(), ToString::to_string);
        let remark = match source.role {
            Role::Gradient => " (gradients)",
            Role::Optimizer => " (optimizer)",
            _ => "",
        };
        *lines.entry(place + remark).or_default() += sum;
    }
    if smallest_block > 0 {
        let mut seen = FxHashSet::default();
        each_reachable(py, |facts, from| {
            let bytes = |charge: &Charge| charge.is_within(account).then(|| charge.bytes());
            let bytes = facts.with_charge(bytes).flatten().filter(|&it| it < smallest_block);
            if let Some(bytes) = bytes.filter(|_| facts.device() == Some(device))
                && seen.insert(facts.storage)
            {
                *lines.entry(from.to_string()).or_default() += Sum::one(bytes);
            }
        });
    }
    lines
}

/// What arenas saw born, then what their graphs saved, then the gradients of modules.
fn each_reachable(py: Python<'_>, mut visit: impl FnMut(&Facts, &dyn std::fmt::Display)) {
    let _paused = CollectorPaused::new(py);
    let births = BIRTHS.read(py);
    let mut born: Vec<_> = births
        .iter()
        .filter_map(|(address, it)| {
            Some((it.serial, births.object(py, address)?, it.birth.as_ref()?.line.clone()))
        })
        .collect();
    drop(births);
    // Oldest first, so that a storage is put down to its base and not to a view.
    born.sort_unstable_by_key(|it| it.0);
    for (_, tensor, line) in &born {
        steady_facts(tensor).inspect(|facts| visit(facts, line));
    }
    let mut visited = Visited::new();
    for (_, tensor, line) in born.iter().filter(|it| steady_facts(&it.1).is_some()) {
        let root = host::native(tensor).and_then(Edge::as_it_stands);
        visited.walk(py, root, false, |saved| visit(saved, line));
    }
    let modules = training::instances(py, std::slice::from_ref(&host(py).module));
    let parameters = modules.iter().flatten().filter_map(|it| attribute_dict(it, "_parameters"));
    for tensor in parameters.flat_map(|dict| dict.values()).chain(born.into_iter().map(|it| it.1)) {
        let grad = steady_facts(&tensor).and_then(|facts| Some(grad_of(&tensor, &facts)?.facts()));
        grad.inspect(|grad| visit(grad, &"backward (gradients)"));
    }
}

/// The last row makes the others add up to `live`.
fn table(lines: Lines, live: usize) -> String {
    let mut largest: Vec<_> = lines.into_iter().collect();
    largest.sort_unstable_by_key(|(from, sum)| (Reverse(sum.bytes), from.clone()));
    let (mut text, mut rest) = (String::new(), live);
    for (from, Sum { bytes, count }) in largest.into_iter().take(LINES_IN_A_REFUSAL) {
        let plural = if count == 1 { "" } else { "s" };
        text += &format!("\n  {} in {count} tensor{plural} from {from}", Bytes(bytes));
        rest = rest.saturating_sub(bytes);
    }
    if rest > 0 {
        text += &format!("\n  {} from elsewhere", Bytes(rest));
    }
    text
}
