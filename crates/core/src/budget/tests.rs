use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};
use std::{iter, thread};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::refusal::OverLimit;
use super::tree::{ROOT, Tree, UNLIMITED};
use super::*;

const DEVICES: ByDevice<Device> = [Device::CPU, Device(1), Device(2)];

type ByDevice<T> = [T; 3];

#[derive(Debug, Clone)]
enum Step {
    Open {
        parent: Option<usize>,
        limits: ByDevice<Option<usize>>,
    },
    Charge {
        account: usize,
        device: Device,
        bytes: usize,
    },
    Free(usize),
    Keep(usize),
    Close(usize),
    /// Drops the budget, and keeps a handle that only reads.
    Retire(usize),
    Forget(usize),
}

/// Each step comes with whether it runs on a thread of its own.
fn steps() -> impl Strategy<Value = Vec<(Step, bool)>> {
    // Picks count back from the newest, so that small ones build deep chains.
    let pick = || prop_oneof![0..2usize, 0..64usize];
    let parent = prop::option::weighted(0.9, pick());
    let limits = prop::array::uniform3(prop::option::of(0..400usize));
    let charge = (pick(), prop::sample::select(&DEVICES), 0..100usize);
    let step = prop_oneof![
        6 => (parent, limits).prop_map(|(parent, limits)| Step::Open { parent, limits }),
        14 => charge.prop_map(|(account, device, bytes)| Step::Charge { account, device, bytes }),
        6 => pick().prop_map(Step::Free),
        1 => pick().prop_map(Step::Keep),
        1 => pick().prop_map(Step::Close),
        1 => pick().prop_map(Step::Retire),
        3 => pick().prop_map(Step::Forget),
    ];
    prop::collection::vec((step, prop::bool::weighted(0.05)), 1..120)
}

/// An account, and beside it the figures that the obvious sums give.
struct Modelled {
    budget: Option<Budget>,
    handle: Option<Account>,
    parent: Option<usize>,
    limits: Limits,
    is_closed: bool,
    peaks: ByDevice<usize>,
}

struct Model {
    accounts: Vec<Modelled>,
    /// Each with the number of its account.
    charges: Vec<(Charge, Option<usize>, Device)>,
    leftover: &'static Leftover,
}

impl Model {
    fn lineage(&self, account: Option<usize>) -> impl Iterator<Item = usize> {
        iter::successors(account, |&number| self.accounts[number].parent)
    }

    fn live(&self, account: usize, device: Device) -> usize {
        let inside = self.charges.iter().filter(|it| self.lineage(it.1).any(|n| n == account));
        inside.filter(|it| it.2 == device).map(|it| it.0.bytes()).sum()
    }

    fn pick_account(&self, pick: usize, fits: fn(&Modelled) -> bool) -> Option<usize> {
        (0..self.accounts.len()).rev().filter(|&n| fits(&self.accounts[n])).cycle().nth(pick)
    }

    fn pick_budget(&self, pick: usize) -> Option<usize> {
        self.pick_account(pick, |it| it.budget.is_some())
    }

    fn pick_charge(&self, pick: usize) -> Option<usize> {
        (0..self.charges.len()).rev().cycle().nth(pick)
    }

    /// Gives `None` if there was nothing to pick.
    fn apply(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Open { parent, limits } => self.open(parent, limits),
            Step::Charge { account, device, bytes } => {
                self.charge(self.pick_budget(account)?, device, bytes)
            }
            Step::Free(pick) => drop(self.charges.remove(self.pick_charge(pick)?)),
            Step::Keep(pick) => {
                let number = self.pick_charge(pick)?;
                self.charges[number].0.keep();
            }
            Step::Close(pick) => self.closing(self.pick_budget(pick)?).budget.as_ref()?.close(),
            Step::Retire(pick) => self.closing(self.pick_budget(pick)?).budget = None,
            Step::Forget(pick) => {
                let account = self.closing(self.pick_account(pick, |it| it.handle.is_some())?);
                (account.budget, account.handle) = (None, None);
            }
        }
        Some(())
    }

    fn open(&mut self, parent: Option<usize>, sizes: ByDevice<Option<usize>>) {
        let mut limits = Limits::default();
        for (device, size) in iter::zip(DEVICES, sizes) {
            size.inspect(|&size| limits.set(device, size));
        }
        let parent = parent.and_then(|pick| self.pick_budget(pick));
        let pass = Pass { leftover: self.leftover, number: self.accounts.len() as u64 };
        let enclosing = parent.and_then(|number| self.accounts[number].budget.as_ref());
        let budget = Budget::with_limits(enclosing.map(Budget::account), &limits, Some(pass));
        let (handle, budget) = (Some(budget.account().clone()), Some(budget));
        self.accounts.push(Modelled {
            budget,
            handle,
            parent,
            limits,
            is_closed: false,
            peaks: [0; 3],
        });
    }

    fn closing(&mut self, number: usize) -> &mut Modelled {
        let account = &mut self.accounts[number];
        (account.limits, account.is_closed) = (Limits::default(), true);
        account
    }

    fn charge(&mut self, number: usize, device: Device, requested: usize) {
        let expected = self.lineage(Some(number)).find_map(|number| {
            let (account, live) = (&self.accounts[number], self.live(number, device));
            let limit = account.limits.on(device).filter(|&limit| live + requested > limit)?;
            let account = account.handle.as_ref()?.id();
            Some(Refusal::OverLimit(OverLimit { requested, limit, live, account, device }))
        });
        let payer = Payer::from(self.accounts[number].budget.as_ref().unwrap());
        let charge = if device == Device::CPU {
            assert_eq!(payer.admit(requested).err(), expected);
            Charge::new(payer, requested)
        } else {
            // As when torch itself runs out of memory. It must leave no trace.
            drop(Reservation::new(payer, device, requested + 1));
            Reservation::new(payer, device, requested).map(|it| it.commit(payer))
        };
        assert_eq!(charge.as_ref().err(), expected.as_ref());
        self.charges.extend(charge.map(|charge| (charge, Some(number), device)));
        for number in self.lineage(Some(number)).collect::<Vec<_>>() {
            let live = self.live(number, device);
            let peak = &mut self.accounts[number].peaks[usize::from(device.0)];
            *peak = live.max(*peak);
        }
    }

    fn readable(&self) -> impl Iterator<Item = (usize, &Account)> {
        self.accounts.iter().enumerate().filter_map(|(n, it)| Some((n, it.handle.as_ref()?)))
    }

    fn check_figures(&self) {
        for (number, account) in self.readable() {
            for (device, peak) in iter::zip(DEVICES, self.accounts[number].peaks) {
                let figures = (account.live_on(device), account.peak_on(device));
                assert_eq!(figures, (self.live(number, device), peak), "{number} on {device}");
            }
        }
        let is_closed =
            |account: Option<usize>| account.is_some_and(|n| self.accounts[n].is_closed);
        // A kept block is taken off at once, and its account adds it only as that closes.
        let weight = |(charge, account, _): &(Charge, _, _)| {
            isize::from(is_closed(*account)) - isize::from(charge.is_kept())
        };
        let blocks = self.charges.iter().map(weight).sum();
        let bytes = self.charges.iter().map(|it| weight(it) * it.0.bytes() as isize).sum();
        let left = self.leftover;
        assert_eq!((left.blocks.load(Relaxed), left.bytes.load(Relaxed)), (blocks, bytes));
    }

    fn check_ancestry(&self) {
        for (charge, own, _) in &self.charges {
            assert_eq!(charge.pass().map(|pass| pass.number as usize), *own);
            for (number, account) in self.readable() {
                assert_eq!(charge.is_within(account.id()), self.lineage(*own).any(|n| n == number));
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn figures_and_refusals_equal_those_of_summing_every_ancestor(steps in steps()) {
        static LEFTOVER: std::sync::LazyLock<Leftover> = std::sync::LazyLock::new(Leftover::default);
        let mut model = Model { accounts: Vec::new(), charges: Vec::new(), leftover: &LEFTOVER };
        for (step, is_elsewhere) in steps {
            if is_elsewhere {
                thread::scope(|s| drop(s.spawn(|| model.apply(step))));
            } else {
                model.apply(step);
            }
            model.check_figures();
        }
        model.check_ancestry();
        while model.apply(Step::Free(63)).is_some() {
            model.check_figures();
        }
    }
}

fn charge(budget: &Budget, bytes: usize) -> Charge {
    Charge::new(Payer::from(budget), bytes).unwrap()
}

#[test]
fn a_parents_limit_binds_its_child_until_the_parent_closes() {
    let parent = Budget::open(None, Some(1000), None);
    let child = Budget::open(Some(&parent), None, None);
    let _first = charge(&child, 1000);
    let over = OverLimit {
        requested: 1,
        limit: 1000,
        live: 1000,
        account: parent.account().id(),
        device: Device::CPU,
    };
    assert_eq!(Charge::new(Payer::from(&child), 1).err(), Some(Refusal::OverLimit(over)));
    parent.close();
    let _second = charge(&child, 1);
    assert_eq!(parent.account().live(), 1001);
}

#[test]
fn threads_cannot_exceed_a_limit_together() {
    const THREADS: usize = 4;
    let parent = Budget::open(None, Some(1000), None);
    let (start, passed_round) = (Barrier::new(THREADS), Mutex::new(Vec::new()));
    let work = || {
        start.wait();
        for _ in 0..2000 {
            let child = Budget::open(Some(&parent), None, None);
            let mine: Vec<_> =
                iter::from_fn(|| Charge::new(Payer::from(&child), 100).ok()).take(11).collect();
            // What another thread charged is freed here, after its account has gone.
            let theirs = std::mem::replace(&mut *passed_round.lock().unwrap(), mine);
            drop(theirs);
        }
    };
    thread::scope(|s| (0..THREADS).for_each(|_| drop(s.spawn(work))));
    drop(passed_round);
    assert_eq!((parent.account().live(), parent.account().peak_on(Device::CPU)), (0, 1000));
}

#[test]
fn an_account_lives_exactly_as_long_as_its_last_block() {
    let mut tree = Tree::new();
    let account = tree.open(ROOT, UNLIMITED, None);
    assert!(tree.charge(account, 5).is_ok());
    tree.close(account);
    tree.drop_handle(account);
    assert_eq!(tree.len(), 1);
    tree.refund(account, 5);
    assert_eq!(tree.len(), 0);
}

#[test]
fn accounts_that_each_open_before_the_last_closes_form_no_chain() {
    for allocates in [false, true] {
        let mut tree = Tree::new();
        let mut old = tree.open(ROOT, UNLIMITED, None);
        for _ in 0..1000 {
            let new = tree.open(old, UNLIMITED, None);
            if allocates {
                assert!(tree.charge(new, 1).is_ok());
                tree.refund(new, 1);
            }
            tree.close(old);
            tree.drop_handle(std::mem::replace(&mut old, new));
            assert!(tree.len() <= 2);
        }
    }
}

/// At a cost for each ancestor this would take minutes, and with recursion overflow its stack.
#[test]
fn deep_nesting_is_exact_and_needs_no_stack() {
    const DEPTH: usize = 100_000;
    let nest = |innermost_first: bool| {
        let outermost = Budget::open(None, Some(DEPTH + 1), None);
        let (mut budgets, mut charges) = (Vec::new(), Vec::new());
        for _ in 0..DEPTH {
            let budget = Budget::open(budgets.last().or(Some(&outermost)), None, None);
            drop(charge(&budget, 2));
            charges.push(charge(&budget, 1));
            assert_eq!(outermost.account().live(), charges.len());
            budgets.push(budget);
        }
        for (inside, budget) in iter::zip(1.., budgets.into_iter().rev()) {
            assert_eq!(
                (budget.account().live(), budget.account().peak_on(Device::CPU)),
                (inside, inside + 1)
            );
        }
        if innermost_first {
            charges.reverse();
        }
        drop(charges);
        assert_eq!(
            (outermost.account().live(), outermost.account().peak_on(Device::CPU)),
            (0, DEPTH + 1)
        );
    };
    let small_stack = thread::Builder::new().stack_size(64 << 10);
    small_stack.spawn(move || [false, true].map(nest)).unwrap().join().unwrap();
}
