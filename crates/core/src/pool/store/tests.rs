//! Each test has a store of its own, and asks the kernel what is resident there.

use std::collections::BTreeSet;
use std::iter;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::os::memory::PAGE;
use crate::os::valgrind;
use crate::pool::chunks::CHUNK;
use crate::pool::large::Layout;
use crate::pool::slabs::{MAX_SMALL, class_of, class_size};

const MIB: usize = 1 << 20;

/// A small block, or the whole span of another.
struct Block {
    range: Range,
    is_small: bool,
    is_written: bool,
}

impl Block {
    /// A word on each of its pages.
    fn marks(&self) -> impl Iterator<Item = usize> {
        let later = (self.range.start + 1).next_multiple_of(PAGE)..self.range.end;
        iter::once(self.range.start).chain(later.step_by(PAGE))
    }

    fn write(mut self) -> Self {
        for mark in self.marks() {
            valgrind::permit(mark, size_of::<usize>());
            // SAFETY: the block is ours.
            unsafe { (mark as *mut usize).write(mark ^ self.range.end) };
        }
        self.is_written = true;
        self
    }
}

impl Store {
    fn untouched(&mut self, bytes: usize) -> Block {
        let is_small = bytes <= MAX_SMALL;
        let (start, len) = if is_small {
            (self.take_small(class_of(bytes), |_| ()), class_size(class_of(bytes)))
        } else {
            let len = Layout::of(bytes).unwrap().len;
            (self.take(len), len)
        };
        Block { range: start.unwrap()..start.unwrap() + len, is_small, is_written: false }
    }

    fn written(&mut self, bytes: usize) -> Block {
        self.untouched(bytes).write()
    }

    fn free(&mut self, block: Block) {
        // SAFETY: the block is ours.
        let is_intact = |mark| unsafe { (mark as *const usize).read() } == mark ^ block.range.end;
        assert!(!block.is_written || block.marks().all(is_intact), "a live page was lost");
        if block.is_small {
            // SAFETY: it is consumed here.
            unsafe { self.give_small(block.range.start) }
        } else {
            self.give(block.range);
        }
    }

    fn resident(&self) -> usize {
        self.frames.committed.at_least(0).map(memory::resident_bytes).sum()
    }

    fn committed(&self) -> usize {
        self.frames.committed.at_least(0).map(|run| run.len()).sum()
    }

    /// Frees the blocks, after which nothing may be left.
    fn finish(mut self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.free(block));
        assert!(!self.sweep(true));
        assert_eq!((self.held_bytes(), self.committed()), (0, 0));
        assert!(self.spans.0.iter().all(|spans| spans.place_apart(1).is_none()));
    }
}

#[derive(Debug, Clone)]
enum Step {
    /// A burst of blocks of about one size, as a layer or a batch makes them.
    Allocate {
        bytes: usize,
        total: usize,
    },
    /// Frees all but one block in so many, which leaves holes of every size.
    Thin(usize),
    Free(usize),
    Sweep,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let bytes = (12..25u32).prop_flat_map(|bits| 1usize << bits..2 << bits);
    let step = prop_oneof![
        8 => (bytes, 1..24 * MIB).prop_map(|(bytes, total)| Step::Allocate { bytes, total }),
        3 => (2..40usize).prop_map(Step::Thin),
        4 => any::<usize>().prop_map(Step::Free),
        1 => Just(Step::Sweep),
    ];
    prop::collection::vec(step, 20..40)
}

/// The pages that the blocks are on, and the first of each slab, which has its tags.
fn bytes_of_pages_in_use(blocks: &[Block]) -> usize {
    let (whole, sharing): (Vec<_>, Vec<_>) = blocks.iter().partition(|it| it.range.len() > MIB);
    let headers = sharing.iter().filter(|it| it.is_small).map(|it| it.range.start / SLAB * SLAB);
    let pages = sharing.iter().flat_map(|it| outward(&it.range, PAGE).step_by(PAGE));
    let shared = pages.chain(headers).collect::<BTreeSet<_>>().len() * PAGE;
    shared + whole.iter().map(|it| it.range.len()).sum::<usize>()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: if valgrind::is_running() { 2 } else { 12 },
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        max_shrink_iters: 32,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_holds_no_more_than_its_peak_and_slack(steps in steps(), can_move in any::<bool>()) {
        const LIMIT: usize = 64 * MIB;
        let (mut store, mut live, mut peak) = (Store::new(), Vec::<Block>::new(), 0);
        if !can_move {
            store.frames.has_failed_to_move = true;
        }
        for step in steps {
            match step {
                Step::Allocate { bytes, total } => {
                    let room = LIMIT.saturating_sub(live.iter().map(|it| it.range.len()).sum());
                    let count = total.div_ceil(bytes).min(room / bytes);
                    live.extend((0..count).map(|more| store.written(bytes + more % 3 * 500)));
                }
                Step::Thin(period) => {
                    for (number, block) in std::mem::take(&mut live).into_iter().enumerate() {
                        if number % period == 1 { live.push(block) } else { store.free(block) }
                    }
                }
                Step::Free(pick) if !live.is_empty() => store.free(live.remove(pick % live.len())),
                Step::Free(_) => {}
                Step::Sweep => _ = store.sweep(false),
            }
            peak = peak.max(bytes_of_pages_in_use(&live));
            prop_assert!(store.resident() <= store.held_bytes());
            prop_assert!(store.held_bytes() <= peak + 10 * MIB + peak / 32);
        }
        store.sweep(true);
        prop_assert_eq!(store.held_bytes(), bytes_of_pages_in_use(&live));
        prop_assert_eq!(store.resident(), store.held_bytes());
        store.finish(live);
    }
}

#[test]
fn free_neighbours_coalesce() {
    let mut store = Store::new();
    let [first, second, third, last] = [(); 4].map(|()| store.written(MIB));
    let (start, held) = (first.range.start, store.held_bytes());
    [first, third, second].into_iter().for_each(|block| store.free(block));
    let joined = store.written(3 * MIB);
    assert_eq!((joined.range.start, store.held_bytes()), (start, held));
    store.finish([joined, last]);
}

#[test]
fn idle_pages_go_at_the_second_sweep_unless_they_are_used_again() {
    let mut store = Store::new();
    let [busy, between, idle] = [MIB, MIB, 3 * MIB].map(|bytes| store.written(bytes));
    let (held, idle_len) = (store.held_bytes(), idle.range.len());
    [idle, busy].into_iter().for_each(|block| store.free(block));
    assert!(store.sweep(false));
    assert_eq!(store.resident(), held);
    let busy = store.written(MIB);
    store.free(busy);
    assert!(store.sweep(false));
    assert_eq!([store.held_bytes(), store.resident()], [held - idle_len; 2]);
    store.finish([between]);
}

#[test]
fn a_long_step_keeps_its_pages_until_the_program_goes_quiet_or_for_a_bounded_time() {
    for goes_quiet in [true, false] {
        let mut store = Store::new();
        let [idle, between] = [8 * MIB, MIB].map(|bytes| store.written(bytes));
        store.free(idle);
        let mut held_after = |ticks, bytes: Option<usize>| {
            for _ in 0..ticks {
                for _ in 0..4 {
                    if let Some(block) = bytes.map(|bytes| store.written(bytes)) {
                        store.free(block);
                    }
                }
                store.tick();
            }
            store.held_bytes()
        };
        assert!(held_after(5, Some(MIB)) > 9 * MIB);
        let held = if goes_quiet { held_after(1, None) } else { held_after(13, Some(MIB)) };
        assert!(held < 3 * MIB);
        store.finish([between]);
    }
}

#[test]
fn a_survivor_keeps_only_its_own_pages_of_a_slab() {
    let mut store = Store::new();
    let mut blocks: Vec<_> = (0..28).map(|_| store.written(PAGE)).collect();
    let survivor = blocks.swap_remove(13);
    blocks.into_iter().for_each(|block| store.free(block));
    assert!(store.sweep(false) && !store.sweep(false));
    assert_eq!([store.held_bytes(), store.resident()], [3 * PAGE; 2]);
    store.finish([survivor]);
}

#[test]
fn the_pages_of_holes_that_are_too_small_move_to_where_they_are_needed() {
    let mut store = Store::new();
    let [first, between, last] = [12 * MIB, MIB, 12 * MIB].map(|bytes| store.written(bytes));
    let after = store.written(MIB);
    [first, last].into_iter().for_each(|block| store.free(block));
    let larger = store.untouched(20 * MIB);
    // Valgrind, like Linux before 5.7, cannot move pages.
    if store.frames.can_move() {
        assert!(memory::resident_bytes(larger.range.clone()) >= 18 * MIB);
    }
    let larger = larger.write();
    assert!(store.resident() <= 27 * MIB + slack(27 * MIB));
    store.finish([between, after, larger]);
}

#[test]
fn growing_sizes_keep_neither_address_space_nor_commitment() {
    let mut store = Store::new();
    let mut block = store.untouched(MIB);
    for size in (1..12).map(|step| step * CHUNK / 2) {
        let next = store.untouched(size);
        store.free(std::mem::replace(&mut block, next));
        assert!(store.committed() <= size + 3 * FRAME);
    }
    store.finish([block]);
}

#[test]
fn a_span_that_is_sparsely_written_neither_gathers_pages_nor_keeps_them() {
    let mut store = Store::new();
    for round in 0..4 {
        let cache = store.untouched(32 * MIB);
        let start = cache.range.start + round * MIB;
        Block { range: start..start + MIB, ..cache }.write();
        assert_eq!(memory::resident_bytes(cache.range.clone()), MIB);
        let work = store.written(6 * MIB);
        [cache, work].into_iter().for_each(|block| store.free(block));
        assert!(store.held_bytes() < 7 * MIB);
    }
    let dense = store.written(32 * MIB);
    store.free(dense);
    assert!(store.resident() >= 32 * MIB);
    store.finish([]);
}

#[test]
fn a_locked_page_goes_back_with_the_rest() {
    let mut store = Store::new();
    let [locked, survivor] = [MIB; 2].map(|bytes| store.written(bytes));
    // SAFETY: locking changes neither contents nor access.
    assert_eq!(unsafe { libc::mlock((locked.range.start + PAGE) as _, PAGE) }, 0);
    store.free(locked);
    store.sweep(true);
    assert_eq!([store.held_bytes(), store.resident()], [survivor.range.len(); 2]);
    store.finish([survivor]);
}

#[test]
fn it_keeps_only_the_idle_pages_that_the_headroom_could_use() {
    let mut store = Store::new();
    let [earlier, live] = [48 * MIB, 4 * MIB].map(|bytes| store.written(bytes));
    store.free(earlier);
    store.shrink_to_headroom(2 * MIB);
    assert!((15 * MIB..17 * MIB).contains(&store.resident()));
    store.finish([live]);
}
