//! Plays training steps with storages of our own, against real accounts.

mod fakes;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;

use super::fork::lock;
use super::{Claim, LastPasses, Spiller, Unavailable};
use crate::budget::{Budget, Device, Limits};
use fakes::{Fake, Memory, Tensor, World, gpu};

const KIB: usize = 1024;

/// The claim goes before the tensor.
struct SavedTensor(Claim<Fake>, Tensor);

impl SavedTensor {
    fn unpack(&self) -> Option<Tensor> {
        let is_out = lock(&self.1.0.memory).is_none();
        self.1.0.world.misses.fetch_add(is_out.into(), SeqCst);
        match self.0.with_bytes(|| self.1.clone()) {
            Ok(tensor) => Some(tensor),
            Err(Unavailable::NoMemory) => None,
            Err(Unavailable::Lost(reason)) => panic!("{reason}"),
        }
    }
}

struct Pass {
    world: &'static World,
    spiller: Arc<Spiller<Fake>>,
    _budget: Budget,
}

impl Pass {
    fn new(limit: usize, lessons: LastPasses) -> Self {
        Self::within([Some(limit), None], usize::MAX, lessons)
    }

    /// The limits are on the GPU and on the CPU.
    fn within(sizes: [Option<usize>; 2], card: usize, lessons: LastPasses) -> Self {
        let mut limits = Limits::from(sizes[1]);
        sizes[0].inspect(|&limit| limits.set(gpu(), limit));
        let spiller = Arc::new(Spiller::new(limits.clone(), None, lessons, None));
        let mut budget = Budget::with_limits(None, &limits, None);
        budget.observe(spiller.clone());
        let (times_full, is_bus_broken, writes, reads, misses) = Default::default();
        let (account, card) = (budget.account().clone(), card.into());
        let world = World { account, card, times_full, is_bus_broken, writes, reads, misses };
        // Listed, so that a leak checker does not count it.
        static WORLDS: Mutex<Vec<&World>> = Mutex::new(Vec::new());
        let world = &*Box::leak(Box::new(world));
        lock(&WORLDS).push(world);
        Self { world, spiller, _budget: budget }
    }

    fn save(&self, tensor: &Tensor) -> SavedTensor {
        let (copy, id) = (tensor.clone(), Arc::as_ptr(&tensor.0) as usize);
        SavedTensor(self.spiller.claim(gpu(), id, Fake(Arc::downgrade(&copy.0))).unwrap(), copy)
    }

    fn forward(&self, layers: u8, size: usize) -> Vec<SavedTensor> {
        (0..layers).map(|layer| self.save(&Tensor::new(self.world, size, layer).unwrap())).collect()
    }

    fn step(&self, layers: u8, size: usize) {
        let mut graph = self.forward(layers, size);
        while let Some(saved) = graph.pop() {
            let operand = saved.unpack().unwrap();
            assert!(operand.holds(graph.len() as u8));
            Memory::new(self.world, size).expect("room for a gradient");
        }
    }

    fn moved(&self) -> usize {
        self.spiller.moved().map(|it| it.1).sum()
    }

    /// How many were waited for at once, and how many ran ahead.
    fn transfers(&self) -> ([usize; 2], [usize; 2]) {
        let load = |counts: &[AtomicUsize; 2]| counts.each_ref().map(|it| it.load(SeqCst));
        let (reads, misses) = (self.world.reads.load(SeqCst), self.world.misses.load(SeqCst));
        (load(&self.world.writes), [misses, reads - misses])
    }
}

const LAYER: usize = 260 * KIB;

#[test]
fn a_step_that_fits_writes_nothing() {
    let pass = Pass::new(21 * LAYER, LastPasses::default());
    pass.step(20, LAYER);
    assert_eq!((pass.moved(), pass.transfers()), (0, ([0, 0], [0, 0])));
}

#[test]
fn only_the_first_write_of_a_first_pass_is_waited_for_and_only_what_must_move_does() {
    let pass = Pass::new(12 * LAYER, LastPasses::default());
    pass.step(40, LAYER);
    let (writes, reads) = pass.transfers();
    assert_eq!((pass.moved(), writes[0], reads[0]), (29 * LAYER, 1, 0));
}

#[test]
fn the_next_pass_writes_ahead_exactly_what_will_move() {
    let first = Pass::new(12 * LAYER, LastPasses::default());
    first.step(40, LAYER);
    let second = Pass::new(12 * LAYER, first.spiller.close());
    second.step(40, LAYER);
    assert_eq!(second.transfers().0, [0, 29]);
}

#[test]
fn a_pass_with_other_sizes_or_another_limit_ignores_the_lesson() {
    let first = Pass::new(12 * LAYER, LastPasses::default());
    first.step(40, LAYER);
    let lessons = first.spiller.close();
    for (limit, size) in [(12 * LAYER, LAYER / 4), (50 * LAYER, LAYER)] {
        let pass = Pass::new(limit, lessons.clone());
        pass.step(40, size);
        assert_eq!(pass.transfers().0, [0, 0]);
    }
}

#[test]
fn a_full_card_is_seldom_hit_and_the_next_pass_waits_for_no_write() {
    let first = Pass::within([None, None], 64 * LAYER, LastPasses::default());
    first.step(128, LAYER);
    assert!(first.world.times_full.load(SeqCst) <= 9 && first.transfers().1[0] == 0);
    let second = Pass::within([None, None], 64 * LAYER, first.spiller.close());
    second.step(128, LAYER);
    assert_eq!(second.transfers().0, [0, first.moved() / LAYER]);
}

#[test]
fn pinned_memory_takes_half_of_the_cpus_limit_and_makes_way_for_the_rest() {
    const MIB: usize = 1024 * KIB;
    // It is in two pieces, and goes to the file in two stages.
    let (size, pinned) = (4 * MIB + 3, 4 * MIB + 4);
    let pass = Pass::within([Some(3 * size), Some(5 * pinned)], usize::MAX, LastPasses::default());
    let graph = pass.forward(9, size);
    assert_eq!(pass.world.account.peak_on(Device::CPU), 2 * pinned);
    assert!(pass.world.charge(Device::CPU, 5 * pinned).is_some());
    assert!(graph.iter().zip(0..).all(|(saved, layer)| saved.unpack().unwrap().holds(layer)));
}

#[test]
fn a_storage_that_was_saved_again_leaves_after_those_saved_in_between() {
    let pass = Pass::new(3 * LAYER, LastPasses::default());
    let skip = Tensor::new(pass.world, LAYER, 0).unwrap();
    let (first, between, last) = (pass.save(&skip), pass.forward(2, LAYER), pass.save(&skip));
    drop(skip);
    Memory::new(pass.world, 2 * LAYER).unwrap();
    let is_here = |saved: &SavedTensor| saved.0.if_here(|| ()).is_some();
    assert_eq!([&first, &between[0], &between[1], &last].map(is_here), [true, false, false, true]);
}

#[test]
fn each_pass_through_a_retained_graph_reads_only_what_does_not_fit() {
    let pass = Pass::new(12 * LAYER, LastPasses::default());
    let graph = pass.forward(40, LAYER);
    for _ in 0..3 {
        let before = pass.transfers().1;
        for (layer, saved) in graph.iter().enumerate().rev() {
            assert!(saved.unpack().unwrap().holds(layer as u8));
        }
        let after = pass.transfers().1;
        let reads = after.iter().sum::<usize>() - before.iter().sum::<usize>();
        assert!((28..=30).contains(&reads), "{before:?} to {after:?}");
    }
}

#[test]
fn threads_unpack_one_graph_while_each_needs_the_others_room() {
    let pass = Pass::new(8 * LAYER, LastPasses::default());
    let graph = pass.forward(16, LAYER);
    std::thread::scope(|scope| {
        for stride in [1, 3, 7] {
            let graph = &graph;
            scope.spawn(move || {
                for layer in (0..100).map(|turn| turn * stride % 16) {
                    assert!(graph[layer].unpack().is_none_or(|it| it.holds(layer as u8)));
                }
            });
        }
    });
    drop(graph);
    assert_eq!(pass.world.account.live_on(gpu()), 0);
}

#[derive(Debug, Clone)]
enum Action {
    Make(usize),
    Save(usize),
    Unpack(usize),
    Change(usize, u8),
    DropTensor(usize),
    DropSaved(usize),
    SetBusBroken(bool),
    FillTheCpu,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => prop_oneof![1..9 * KIB, 250 * KIB..400 * KIB, Just(1100 * KIB + 1)].prop_map(Action::Make),
        4 => any::<usize>().prop_map(Action::Save),
        3 => any::<usize>().prop_map(Action::Unpack),
        1 => any::<(usize, u8)>().prop_map(|(index, seed)| Action::Change(index, seed)),
        6 => any::<usize>().prop_map(Action::DropTensor),
        1 => any::<usize>().prop_map(Action::DropSaved),
        1 => proptest::bool::weighted(0.3).prop_map(Action::SetBusBroken),
        1 => Just(Action::FillTheCpu),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: if crate::os::valgrind::is_running() { 4 } else { 60 },
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_program_reads_what_it_wrote_and_fails_only_if_it_cannot_fit(
        actions in proptest::collection::vec(action(), 150),
        on_cpu in proptest::option::of(1..3000 * KIB),
        is_the_card_the_limit: bool,
    ) {
        const LIMIT: usize = 2000 * KIB;
        let mut lessons = LastPasses::default();
        for _ in 0..2 {
            let pass = match is_the_card_the_limit {
                true => Pass::within([None, on_cpu], LIMIT, lessons),
                false => Pass::within([Some(LIMIT), on_cpu], usize::MAX, lessons),
            };
            // With each, the index of its storage's value.
            let (mut held, mut graph) = (Vec::<(Tensor, usize)>::new(), Vec::<(SavedTensor, usize)>::new());
            let mut seeds = Vec::new();
            for action in &actions {
                let in_use: std::collections::HashMap<_, _> = held.iter().map(|it| (it.1, it.0.0.size)).collect();
                let may_fail = |size| {
                    pass.world.is_bus_broken.load(SeqCst) || in_use.values().sum::<usize>() + size > LIMIT
                };
                let (tensors, saves) = (held.len(), graph.len());
                match *action {
                    Action::Make(size) => match Tensor::new(pass.world, size, size as u8) {
                        Some(tensor) => {
                            held.push((tensor, seeds.len()));
                            seeds.push(size as u8);
                        }
                        None => prop_assert!(may_fail(size)),
                    },
                    Action::Save(index) if tensors > 0 => {
                        graph.push((pass.save(&held[index % tensors].0), held[index % tensors].1));
                    }
                    Action::Unpack(index) if saves > 0 => {
                        let (saved, storage) = &graph[index % saves];
                        match saved.unpack() {
                            Some(tensor) => held.push((tensor, *storage)),
                            None => prop_assert!(may_fail(saved.1.0.size)),
                        }
                    }
                    Action::Change(index, seed) if tensors > 0 => {
                        held[index % tensors].0.fill(seed);
                        seeds[held[index % tensors].1] = seed;
                    }
                    Action::DropTensor(index) if tensors > 0 => drop(held.swap_remove(index % tensors)),
                    Action::DropSaved(index) if saves > 0 => drop(graph.swap_remove(index % saves)),
                    Action::SetBusBroken(is_broken) => pass.world.is_bus_broken.store(is_broken, SeqCst),
                    Action::FillTheCpu => prop_assert!(pass.world.charge(Device::CPU, on_cpu.unwrap_or(1)).is_some()),
                    _ => {}
                }
                prop_assert!(held.iter().all(|(tensor, storage)| tensor.holds(seeds[*storage])));
            }
            drop((held, graph));
            prop_assert!(pass.world.account.peak_on(gpu()) <= LIMIT && pass.world.account.live_on(gpu()) == 0);
            prop_assert_eq!(pass.world.account.live(), 0);
            lessons = pass.spiller.close();
        }
    }
}
