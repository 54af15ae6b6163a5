use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::thresholds::{MOST_INTERVALS, MOST_LIVES, MOST_TRACKS, SMALLEST_TRACED};

const ROLES: [Role; 4] = [Role::Other, Role::Gradient, Role::Activation, Role::Parameter];

fn from_line(number: u32) -> Source {
    Source { place: Some(Place::new("a.py".into(), number, "f".into())), ..Source::default() }
}

/// Each event comes three microseconds after the last.
fn with_tracks() -> Table {
    let now = AtomicU64::new(0);
    Table::new(Some(Tracks::new(Box::new(move || {
        Duration::from_micros(now.fetch_add(3, Relaxed))
    }))))
}

fn stacked(table: &Table) -> Vec<usize> {
    let tracks = table.tracks().unwrap();
    let mut totals = vec![0; tracks.seconds().len()];
    for (_, bytes) in tracks.lines() {
        assert_eq!(bytes.len(), totals.len());
        totals.iter_mut().zip(bytes).for_each(|(total, bytes)| *total += bytes);
    }
    totals
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn the_peak_is_what_a_copy_at_each_new_peak_would_give(
        steps in prop::collection::vec((0..5u8, 0..6u32, 1..100usize), 1..1500),
    ) {
        // Every block ever made, and the indices of those that are alive and were at the peak.
        let (mut made, mut alive, mut at_peak) = (Vec::<(BlockId, u32, Role, usize)>::new(), Vec::<usize>::new(), Vec::new());
        let (mut table, mut peak) = (with_tracks(), 0);
        for (action, line, bytes) in steps {
            let chosen = bytes % alive.len().max(1);
            match action {
                2 | 3 if !alive.is_empty() => {
                    let (id, ..) = made[alive.swap_remove(chosen)];
                    table.remove(id);
                }
                4 if !alive.is_empty() => {
                    let (id, _, role, _) = &mut made[alive[chosen]];
                    table.label(*id, ROLES[line as usize % 4], None);
                    *role = ROLES[line as usize % 4].max(*role);
                }
                _ => {
                    alive.push(made.len());
                    made.push((table.add(from_line(line), bytes), line, Role::Other, bytes));
                }
            }
            let live = alive.iter().map(|&index| made[index].3).sum();
            if live > peak {
                (peak, at_peak) = (live, alive.clone());
            }
        }
        let expected = |indices: &[usize]| {
            let mut sums = BTreeMap::<_, Sum>::new();
            for &(_, line, role, bytes) in indices.iter().map(|&index| &made[index]) {
                *sums.entry((line, role)).or_default() += Sum::one(bytes);
            }
            sums
        };
        let keyed = |(it, sum): (&Source, Sum)| ((it.place.as_ref().unwrap().number, it.role), sum);
        prop_assert_eq!(table.at_peak().map(keyed).collect::<BTreeMap<_, _>>(), expected(&at_peak));
        prop_assert_eq!(table.live().map(keyed).collect::<BTreeMap<_, _>>(), expected(&alive));
        prop_assert_eq!(stacked(&table).into_iter().max(), Some(peak));
    }
}

#[test]
fn endless_lines_and_modules_take_bounded_space_and_the_peak_stays() {
    let mut table = with_tracks();
    for number in 0..30_000 {
        let source = Source { module: Some(ModuleName::default()), ..from_line(number) };
        let id = table.add(source, if number == 777 { 900 } else { 1 });
        table.remove(id);
    }
    let tracks = table.tracks().unwrap();
    assert!(table.size() < 2000 && tracks.lines().count() <= MOST_TRACKS + 1);
    assert!(tracks.seconds().len() <= MOST_INTERVALS + 1);
    let lines: Vec<_> = table.at_peak().map(|it| it.0.place.as_ref().unwrap().number).collect();
    assert_eq!(lines, [777]);
    assert!(tracks.lines().any(|it| *it.0 == from_line(777).place && it.1.contains(&900)));
    assert_eq!(stacked(&table).into_iter().filter(|&total| total > 1).collect::<Vec<_>>(), [900]);
}

#[test]
fn a_brief_peak_stays_brief_through_a_long_pause_and_nothing_counts_after_the_stop() {
    let now = Arc::new(AtomicU64::new(10));
    let seconds = now.clone();
    let clock = Box::new(move || Duration::from_secs(seconds.load(Relaxed)));
    let mut table = Table::new(Some(Tracks::new(clock)));
    let ids = [table.add(from_line(1), 5), table.add(from_line(2), 7)];
    table.remove(ids[0]);
    now.store(70, Relaxed);
    table.add(from_line(3), 1);
    now.store(100, Relaxed);
    table.stop_tracks();
    now.store(200, Relaxed);
    table.remove(ids[1]);

    let mut ends: Vec<_> =
        table.tracks().unwrap().seconds().into_iter().zip(stacked(&table)).collect();
    ends.reverse();
    ends.dedup_by_key(|it| it.1);
    let ends: Vec<_> = ends.into_iter().rev().map(|(end, total)| (end.round(), total)).collect();
    assert_eq!(ends, [(10.0, 0), (10.0, 12), (70.0, 7), (100.0, 8)]);
}

#[test]
fn the_trace_keeps_an_early_peak_in_bounded_space() {
    let mut table = Table::new(None);
    table.add(from_line(0), SMALLEST_TRACED);
    for step in 0..5 * MOST_LIVES {
        let id = table.add(from_line(1), SMALLEST_TRACED << usize::from(step == 9000));
        table.remove(id);
    }
    let lives = table.lives_around_peak();
    let peak = lives.iter().find(|life| life.bytes > SMALLEST_TRACED).unwrap();
    assert_eq!((lives.len(), peak.died), (MOST_LIVES + 1, Some(peak.born)));
    assert!(lives.iter().any(|life| life.born == 1 && life.died.is_none()));
}

#[test]
fn at_a_refusal_the_trace_has_the_request_and_what_the_error_went_on_to_free() {
    let mut table = Table::new(None);
    let [gone, held] = [0, 1].map(|line| table.add(from_line(line), 1 << 30));
    table.remove(gone);
    table.note_refusal(from_line(2), 7, Traits::default());
    table.remove(held);
    let lives = table.lives_at_refusal().unwrap();
    let deaths: Vec<_> = lives.iter().map(|life| (life.born, life.died)).collect();
    assert_eq!(deaths, [(1, Some(2)), (2, None), (3, None)]);
}
