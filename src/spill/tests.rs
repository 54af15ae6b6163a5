//! Plays training steps with storages of our own, against real accounts and real files.

use std::alloc::{self, Layout};
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;

use super::fork::lock;
use super::{Claim, Disk, Lessons, Replica, Spiller, Storage, Unavailable, Urgency};
use crate::budget::{Account, Budget, Charge, Device, Limits, Payer};

const KIB: usize = 1024;

/// What the storages of one arena share.
struct World {
    account: Account,
    is_disk_full: AtomicBool,
    /// Transfers that were started, by urgency.
    writes: [AtomicUsize; 2],
    reads: [AtomicUsize; 2],
}

struct Memory {
    address: usize,
    layout: Layout,
    _charge: Charge,
}

impl Memory {
    /// Some start on a page, as the pool's large blocks do, and some do not.
    fn new(world: &World, bytes: usize) -> Option<Self> {
        let payer = Payer { account: Some(&world.account), ..Payer::default() };
        let _charge = payer.pay(|| Charge::new(payer, bytes)).ok()?;
        let layout =
            Layout::from_size_align(bytes, if bytes.is_multiple_of(3) { 64 } else { 4096 }).ok()?;
        // SAFETY: no test asks for zero bytes.
        Some(Self { address: unsafe { alloc::alloc_zeroed(layout) } as usize, layout, _charge })
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is ours, and this long.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.layout.size()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.bytes().fill(0xff);
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}

struct Data {
    world: &'static World,
    size: usize,
    memory: Mutex<Option<Memory>>,
}

/// A user of a storage.
#[derive(Clone)]
struct Tensor(Arc<Data>);

impl Tensor {
    fn new(world: &'static World, size: usize, seed: u8) -> Option<Self> {
        let memory = Mutex::new(Some(Memory::new(world, size)?));
        Some(Self(Arc::new(Data { world, size, memory }))).inspect(|tensor| tensor.fill(seed))
    }

    /// No two nearby pages are alike, and the last byte differs from the others.
    fn values(&self, seed: u8) -> Vec<u8> {
        let mut values = vec![seed; self.0.size];
        values.iter_mut().step_by(4096).zip(0..).for_each(|(it, page): (_, u32)| *it = page as u8);
        values[self.0.size - 1] = !seed;
        values
    }

    fn fill(&self, seed: u8) {
        lock(&self.0.memory).as_mut().unwrap().bytes().copy_from_slice(&self.values(seed));
    }

    fn holds(&self, seed: u8) -> bool {
        lock(&self.0.memory).as_mut().is_some_and(|memory| *memory.bytes() == self.values(seed))
    }
}

struct Fake(std::sync::Weak<Data>);

impl Fake {
    fn data(&self) -> Arc<Data> {
        self.0.upgrade().expect("a storage is touched only while it has a claim")
    }
}

impl Storage for Fake {
    type Block = Memory;
    type Source = &'static World;

    fn source(&self) -> &'static World {
        self.data().world
    }

    fn allocate(world: &'static World, bytes: usize) -> Option<Memory> {
        Memory::new(world, bytes)
    }

    fn has_only(&self, users: usize) -> bool {
        self.0.strong_count() == users
    }

    fn bytes(&self) -> usize {
        self.data().size
    }

    fn note_use(&mut self) {}

    unsafe fn write(&mut self, disk: &Disk, urgency: Urgency) -> Result<Box<dyn Replica>, String> {
        let data = self.data();
        if data.world.is_disk_full.load(SeqCst) {
            return Err("the disk is full.".into());
        }
        data.world.writes[urgency as usize].fetch_add(1, SeqCst);
        let address = lock(&data.memory).as_ref().unwrap().address;
        // SAFETY: passed on from the caller.
        Ok(Box::new(Counted(unsafe { disk.write(address, data.size, urgency) }?, data.world)))
    }

    unsafe fn detach(&mut self) -> Memory {
        lock(&self.data().memory).take().unwrap()
    }

    fn attach(&mut self, block: Memory) -> usize {
        let address = block.address;
        assert!(lock(&self.data().memory).replace(block).is_none());
        address
    }
}

struct Counted(Box<dyn Replica>, &'static World);

impl Replica for Counted {
    unsafe fn read(&mut self, address: usize, urgency: Urgency) -> Result<(), String> {
        self.1.reads[urgency as usize].fetch_add(1, SeqCst);
        // SAFETY: passed on from the caller.
        unsafe { self.0.read(address, urgency) }
    }

    fn finish(&mut self) -> Result<(), String> {
        self.0.finish()
    }

    fn cancel(&mut self) {
        self.0.cancel();
    }
}

/// The claim goes before the tensor.
struct SavedTensor(Claim<Fake>, Tensor);

impl SavedTensor {
    fn unpack(&self) -> Option<Tensor> {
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
    fn new(limit: usize, lessons: Lessons) -> Self {
        let limits = Limits::from(Some(limit));
        let spiller = Arc::new(Spiller::new(limits.clone(), None, lessons, None));
        let mut budget = Budget::with_limits(None, &limits, None);
        budget.observe(spiller.clone());
        let (is_disk_full, writes, reads) = Default::default();
        let world = World { account: budget.account().clone(), is_disk_full, writes, reads };
        // Listed, so that a leak checker does not count it.
        static WORLDS: Mutex<Vec<&World>> = Mutex::new(Vec::new());
        let world = &*Box::leak(Box::new(world));
        lock(&WORLDS).push(world);
        Self { world, spiller, _budget: budget }
    }

    fn save(&self, tensor: &Tensor) -> SavedTensor {
        let (copy, id) = (tensor.clone(), Arc::as_ptr(&tensor.0) as usize);
        SavedTensor(
            self.spiller.claim(Device::CPU, id, Fake(Arc::downgrade(&copy.0))).unwrap(),
            copy,
        )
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
        (load(&self.world.writes), load(&self.world.reads))
    }
}

const LAYER: usize = 260 * KIB;

#[test]
fn a_step_that_fits_writes_nothing() {
    let pass = Pass::new(21 * LAYER, Lessons::default());
    pass.step(20, LAYER);
    assert_eq!((pass.moved(), pass.transfers()), (0, ([0, 0], [0, 0])));
}

#[test]
fn only_the_first_write_of_a_first_pass_is_waited_for_and_only_what_must_move_does() {
    let pass = Pass::new(12 * LAYER, Lessons::default());
    pass.step(40, LAYER);
    let (writes, reads) = pass.transfers();
    assert_eq!((pass.moved(), writes[0], reads[0]), (29 * LAYER, 1, 0));
}

#[test]
fn the_next_pass_writes_ahead_exactly_what_will_move() {
    let first = Pass::new(12 * LAYER, Lessons::default());
    first.step(40, LAYER);
    let second = Pass::new(12 * LAYER, first.spiller.close());
    second.step(40, LAYER);
    assert_eq!(second.transfers().0, [0, 29]);
}

#[test]
fn a_pass_with_other_sizes_or_another_limit_ignores_the_lesson() {
    let first = Pass::new(12 * LAYER, Lessons::default());
    first.step(40, LAYER);
    let lessons = first.spiller.close();
    for (limit, size) in [(12 * LAYER, LAYER / 4), (50 * LAYER, LAYER)] {
        let pass = Pass::new(limit, lessons.clone());
        pass.step(40, size);
        assert_eq!(pass.transfers().0, [0, 0]);
    }
}

#[test]
fn a_storage_that_was_saved_again_leaves_after_those_saved_in_between() {
    let pass = Pass::new(3 * LAYER, Lessons::default());
    let skip = Tensor::new(pass.world, LAYER, 0).unwrap();
    let (first, between, last) = (pass.save(&skip), pass.forward(2, LAYER), pass.save(&skip));
    drop(skip);
    Memory::new(pass.world, 2 * LAYER).unwrap();
    let is_here = |saved: &SavedTensor| saved.0.if_here(|| ()).is_some();
    assert_eq!([&first, &between[0], &between[1], &last].map(is_here), [true, false, false, true]);
}

#[test]
fn each_pass_through_a_retained_graph_reads_only_what_does_not_fit() {
    let pass = Pass::new(12 * LAYER, Lessons::default());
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
    let pass = Pass::new(8 * LAYER, Lessons::default());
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
    assert_eq!(pass.world.account.live(), 0);
}

#[derive(Debug, Clone)]
enum Action {
    Make(usize),
    Save(usize),
    Unpack(usize),
    Change(usize, u8),
    DropTensor(usize),
    DropSaved(usize),
    SetDiskFull(bool),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => prop_oneof![1..9 * KIB, 250 * KIB..400 * KIB, Just(1100 * KIB + 1)].prop_map(Action::Make),
        4 => any::<usize>().prop_map(Action::Save),
        3 => any::<usize>().prop_map(Action::Unpack),
        1 => any::<(usize, u8)>().prop_map(|(index, seed)| Action::Change(index, seed)),
        6 => any::<usize>().prop_map(Action::DropTensor),
        1 => any::<usize>().prop_map(Action::DropSaved),
        1 => proptest::bool::weighted(0.3).prop_map(Action::SetDiskFull),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_program_reads_what_it_wrote_and_fails_only_if_it_cannot_fit(
        actions in proptest::collection::vec(action(), 150),
    ) {
        const LIMIT: usize = 2000 * KIB;
        let mut lessons = Lessons::default();
        for _ in 0..2 {
            let pass = Pass::new(LIMIT, lessons);
            // With each, the index of its storage's value.
            let (mut held, mut graph) = (Vec::<(Tensor, usize)>::new(), Vec::<(SavedTensor, usize)>::new());
            let mut seeds = Vec::new();
            for action in &actions {
                let in_use: std::collections::HashMap<_, _> = held.iter().map(|it| (it.1, it.0.0.size)).collect();
                let may_fail = |size| {
                    pass.world.is_disk_full.load(SeqCst) || in_use.values().sum::<usize>() + size > LIMIT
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
                    Action::SetDiskFull(is_full) => pass.world.is_disk_full.store(is_full, SeqCst),
                    _ => {}
                }
                prop_assert!(held.iter().all(|(tensor, storage)| tensor.holds(seeds[*storage])));
            }
            drop((held, graph));
            prop_assert!(pass.world.account.peak() <= LIMIT && pass.world.account.live() == 0);
            lessons = pass.spiller.close();
        }
    }
}
