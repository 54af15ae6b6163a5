use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::slabs::{CLASSES, class_of, class_size};
use super::*;
use crate::budget::{Budget, Device};

#[derive(Debug, Clone)]
enum Step {
    Allocate { bytes: usize, in_child: bool },
    Free(usize),
    FreeOnAnotherThread(usize),
    Keep(usize),
    CloseChild,
    Trim,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let bytes = prop_oneof![4 => 1..2048usize, 3 => 1..40_000usize, 1 => 1..3_000_000usize];
    let step = prop_oneof![
        20 => (bytes, any::<bool>()).prop_map(|(bytes, in_child)| Step::Allocate { bytes, in_child }),
        12 => any::<usize>().prop_map(Step::Free),
        1 => any::<usize>().prop_map(Step::FreeOnAnotherThread),
        2 => any::<usize>().prop_map(Step::Keep),
        1 => Just(Step::CloseChild),
        1 => Just(Step::Trim),
    ];
    prop::collection::vec(step, 1..200)
}

struct Block {
    address: usize,
    bytes: usize,
    in_child: bool,
    fill: u8,
}

impl Block {
    fn contents(&mut self) -> &mut [u8] {
        // SAFETY: a `Block` is a live allocation of this length.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }

    fn check_and_free(mut self) {
        let expected = vec![self.fill; self.bytes];
        assert!(self.contents() == expected, "a live block was overwritten or purged");
        // SAFETY: consumed here.
        assert!(unsafe { free(self.address) });
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn blocks_are_disjoint_and_aligned_and_counted_exactly(steps in steps()) {
        configure(false);
        let parent = Budget::open(None, None, None);
        let child = Budget::open(Some(&parent), None, None);
        let (mut live, mut peak) = (Vec::<Block>::new(), 0);
        for (number, step) in steps.into_iter().enumerate() {
            let count = live.len();
            match step {
                Step::Allocate { bytes, in_child } => {
                    let address = allocate(Payer::from(if in_child { &child } else { &parent }), bytes).unwrap();
                    prop_assert_eq!(address % 64, 0);
                    for other in &live {
                        prop_assert!(address + bytes <= other.address || other.address + other.bytes <= address);
                    }
                    let mut block = Block { address, bytes, in_child, fill: number as u8 | 1 };
                    block.contents().fill(number as u8 | 1);
                    live.push(block);
                }
                Step::Free(pick) if count > 0 => live.swap_remove(pick % count).check_and_free(),
                Step::FreeOnAnotherThread(pick) if count > 0 => {
                    let block = live.swap_remove(pick % count);
                    thread::spawn(|| block.check_and_free()).join().unwrap();
                }
                Step::Keep(pick) if count > 0 => {
                    let block = &live[pick % count];
                    // SAFETY: the block is live and ours.
                    unsafe { with_charge(block.address, Charge::keep) }.unwrap();
                }
                Step::CloseChild => child.close(),
                Step::Trim => trim(),
                _ => {}
            }
            let charged = || live.iter();
            let in_child = || charged().filter(|block| block.in_child).map(|block| block.bytes);
            let total: usize = charged().map(|block| block.bytes).sum();
            peak = total.max(peak);
            prop_assert_eq!(parent.account().live(), total);
            prop_assert_eq!(parent.account().peak_on(Device::CPU), peak);
            prop_assert_eq!(child.account().live(), in_child().sum::<usize>());
            prop_assert!(reserved_bytes() >= total);
        }
        live.into_iter().for_each(Block::check_and_free);
    }
}

#[test]
fn every_small_size_gets_the_tightest_class() {
    assert_eq!(class_size(CLASSES - 1), MAX_SMALL);
    for bytes in 1..=MAX_SMALL {
        let class = class_of(bytes);
        assert!(class_size(class) >= bytes && (class == 0 || class_size(class - 1) < bytes));
    }
}

#[test]
fn a_request_over_the_limit_is_refused_as_such_whatever_its_size() {
    configure(false);
    let budget = Budget::open(None, Some(100), None);
    for bytes in [101, MAX_SMALL + 1, 1 << 60, usize::MAX] {
        assert!(matches!(allocate(Payer::from(&budget), bytes), Err(Refusal::OverLimit(_))));
    }
    assert_eq!(budget.account().peak_on(Device::CPU), 0);
}

#[test]
fn a_refused_block_goes_back_to_the_pool() {
    configure(false);
    let budget = Budget::open(None, Some(100), None);
    let first = allocate(Payer::from(&budget), 100).unwrap();
    // SAFETY: it is freed once.
    assert!(unsafe { free(first) });
    assert!(allocate(Payer::from(&budget), 101).is_err());
    assert_eq!(allocate(Payer::from(&budget), 100), Ok(first));
    // SAFETY: as above.
    assert!(unsafe { free(first) });
}

#[test]
fn an_absurd_size_is_refused_and_not_counted() {
    let budget = Budget::open(None, None, None);
    for requested in [1 << 45, 1 << 60, usize::MAX] {
        assert_eq!(
            allocate(Payer::from(&budget), requested),
            Err(Refusal::Exhausted { requested })
        );
    }
    assert_eq!(budget.account().peak_on(Device::CPU), 0);
}

#[test]
fn a_foreign_pointer_is_left_alone() {
    let foreign = Box::new(0u8);
    // SAFETY: the pool did not make it.
    assert!(!unsafe { free(&raw const *foreign as usize) });
}

#[test]
#[ignore = "a fault for `make sanitize` to find"]
fn planted_leak() {
    configure(false);
    // On a thread of its own, so that no stack keeps a copy of the address.
    let leak = || allocate(Payer::from(&Budget::open(None, None, None)), 777).is_ok();
    assert!(thread::spawn(leak).join().unwrap());
}

#[test]
#[ignore = "a fault for `make sanitize` to find"]
fn planted_overrun() {
    configure(false);
    let block = allocate(Payer::from(&Budget::open(None, None, None)), 64).unwrap();
    assert!(valgrind::is_running(), "only there does a gap follow each block");
    // SAFETY: the write lands in that gap, and the block is freed once.
    unsafe {
        ((block + 64) as *mut u8).write_volatile(1);
        free(block);
    }
}
