use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LIMITS: [Option<usize>; 4] = [Some(150), Some(300), Some(600), None];

#[derive(Debug, Clone)]
enum Step {
    Enter { budget: usize, around: Option<usize> },
    Close(usize),
    Charge { entry: usize, bytes: usize },
    Free(usize),
    Read(usize),
}

/// Picks count back from the newest, so that small ones build deep chains.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let pick = || prop_oneof![0..2usize, 0..64usize];
    let enter = (0..LIMITS.len(), prop::option::weighted(0.9, pick()));
    let step = prop_oneof![
        5 => enter.prop_map(|(budget, around)| Step::Enter { budget, around }),
        2 => pick().prop_map(Step::Close),
        8 => (pick(), 1..100usize).prop_map(|(entry, bytes)| Step::Charge { entry, bytes }),
        5 => pick().prop_map(Step::Free),
        2 => (0..LIMITS.len()).prop_map(Step::Read),
    ];
    prop::collection::vec(step, 1..200)
}

fn budget(limit: Option<usize>) -> Arc<SharedBudget> {
    Arc::new(SharedBudget::new(limit.into(), String::new()))
}

fn charge(entry: &Arc<Entry>, bytes: usize) -> Result<Charge, Refusal> {
    Charge::new(Payer { account: None, shared: Some(entry) }, bytes)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn figures_and_refusals_equal_those_of_visiting_every_open_entry(steps in steps()) {
        let budgets = LIMITS.map(budget);
        // Each entry with its budget, the one around it, and whether it is open.
        let mut entries = Vec::<(Arc<Entry>, usize, Option<usize>, bool)>::new();
        let (mut charges, mut expected) = (Vec::new(), [Figures::default(); 4]);
        for step in steps.into_iter().chain((0..LIMITS.len()).map(Step::Read)) {
            let newest = |pick| (0..entries.len()).rev().cycle().nth(pick);
            match step {
                Step::Enter { budget, around } => {
                    let around = around.and_then(newest);
                    let entry = Entry::open(budgets[budget].clone(), around.map(|it| &entries[it].0));
                    entries.push((entry, budget, around, true));
                }
                Step::Close(pick) => {
                    let Some(index) = newest(pick) else { continue };
                    entries[index].0.close();
                    entries[index].3 = false;
                }
                Step::Charge { entry, bytes } => {
                    let Some(index) = newest(entry) else { continue };
                    let chain = std::iter::successors(Some(index), |&it| entries[it].2);
                    let mut payers: Vec<_> = chain.filter(|&it| entries[it].3).map(|it| entries[it].1).collect();
                    payers.sort_unstable();
                    payers.dedup();
                    let fits = |&it: &usize| LIMITS[it].is_none_or(|limit| expected[it].live + bytes <= limit);
                    let outcome = charge(&entries[index].0, bytes);
                    prop_assert_eq!(outcome.is_ok(), payers.iter().all(fits));
                    let Ok(charge) = outcome else { continue };
                    for &it in &payers {
                        expected[it].live += bytes;
                        expected[it].peak = expected[it].peak.max(expected[it].live);
                    }
                    charges.push((charge, payers));
                }
                Step::Free(pick) if !charges.is_empty() => {
                    let (charge, payers) = charges.swap_remove(pick % charges.len());
                    payers.into_iter().for_each(|it| expected[it].live -= charge.bytes());
                }
                Step::Free(_) => {}
                Step::Read(it) => prop_assert_eq!(budgets[it].figures_on(Device::CPU), expected[it]),
            }
        }
    }
}

#[test]
fn entries_that_each_open_before_the_last_closes_form_no_chain() {
    let mut old = Entry::open(budget(None), None);
    for _ in 0..1000 {
        let new = Entry::open(budget(None), Some(&old));
        std::mem::replace(&mut old, new).close();
        assert!(old.depth < 16);
    }
}
