//! Takes on memory that the pager did not allocate: tensors from before the limit, and mapped
//! weights.
//!
//! Only memory whose end we hear of can be adopted, since its addresses must not be moved after
//! that.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::data_files::{self, announce_change};
use super::guard::{Ranges, wrap};
use super::moves::Backing;
use super::state::{Locked, Mapping, lock, smallest_block};
use super::table::{Origin, State};
use crate::os::memory::{self, PAGE};
use crate::os::pages::PageMap;
use crate::os::{interpose, mappings};
use crate::thresholds::{MOST_BLOCKS, MOST_DECLINED};

static MAPPINGS: Ranges<4096> = Ranges::new();

pub fn install() -> io::Result<()> {
    let munmap = wrap!(c"munmap", |arguments @ [start, len, ..], call| {
        let range = start..start.saturating_add(len);
        let _announced = announce_change(&range);
        match MAPPINGS.overlaps(&range) {
            true => unmap(&range, || call(arguments)),
            false => call(arguments),
        }
    });
    let wrappers: Vec<_> = [munmap].into_iter().chain(data_files::wrappers()).collect();
    // SAFETY: each wrapper does what its function does, and this library is never unloaded.
    unsafe { interpose::install(&wrappers) }
}

fn unmap(range: &Range<usize>, call: impl FnOnce() -> usize) -> usize {
    let (mut pager, mut blocks) = (lock(), Vec::new());
    loop {
        let inside = pager.table.overlapping(range).find(|block| block.origin == Origin::Mapping);
        let Some(start) = inside.map(|block| block.pages.start) else { break };
        blocks.extend(pager.remove(start));
    }
    let result = call();
    let end = range.end.saturating_add(PAGE - 1);
    let has_gone =
        |it: &Range<usize>| result as i32 == 0 && range.start <= it.start && it.end <= end;
    pager.mappings.retain_mut(|mapping| {
        mapping.is_whole &= mapping.range.end <= range.start || range.end <= mapping.range.start;
        !has_gone(&mapping.range)
    });
    // What stays mapped still needs its extent.
    blocks.extract_if(.., |block| !has_gone(&block.pages)).for_each(std::mem::forget);
    drop(pager);
    result
}

impl Locked {
    /// `is_freed_here` says that [`free`](super::free) will be called with the first address.
    pub(super) fn adopt(&mut self, bytes: &Range<usize>, is_freed_here: bool) {
        let Some(limit) = self.limit() else { return };
        let pages = memory::inward(bytes, PAGE);
        let is_new =
            || self.table.overlapping(&pages).next().is_none() && self.table.len() < MOST_BLOCKS;
        if bytes.len() < smallest_block(limit) || pages.is_empty() || !is_new() {
            return;
        }
        if is_freed_here {
            let mut block = self.new_block(pages.clone(), Origin::Heap(bytes.start));
            block.missing = pages.len() - memory::resident_bytes(pages);
            self.gauge.fixed = self.gauge.fixed.saturating_sub(block.counted - block.missing);
            self.table.insert(block);
        } else if self.is_in_mapped_file(&pages) {
            let mut block = self.new_block(pages.clone(), Origin::Mapping);
            let present = PageMap::open().and_then(|map| map.present_bytes(&pages)).unwrap_or(0);
            (block.backing, block.state, block.counted) =
                (Backing::MappedFile, State::Out, present);
            self.gauge.fixed = self.gauge.fixed.saturating_sub(present);
            self.table.insert(block);
        }
    }

    fn is_in_mapped_file(&mut self, pages: &Range<usize>) -> bool {
        static DECLINED: Mutex<VecDeque<Range<usize>>> = Mutex::new(VecDeque::new());
        let holds =
            |mapping: &Range<usize>| mapping.start <= pages.start && pages.end <= mapping.end;
        if self.mappings.iter().any(|it| it.is_whole && holds(&it.range)) {
            return true;
        }
        // It is only ever taken under the pager's lock.
        let mut declined = DECLINED.lock().unwrap_or_else(PoisonError::into_inner);
        if declined.contains(pages) {
            return false;
        }
        // Reading the list of mappings is slow, and NumPy's arrays can be told without it.
        let first = pages.start..pages.start + PAGE;
        let is_heap = PageMap::open()
            .and_then(|map| map.private_runs(&first))
            .is_ok_and(|runs| !runs.is_empty());
        let mapping = (!is_heap).then(|| mappings::private_around(pages.start)).flatten();
        if let Some(mapping) = mapping.filter(holds)
            && let Some(listed) = MAPPINGS.add(&mapping)
        {
            self.mappings.push(Mapping { range: mapping, is_whole: true, _listed: listed });
            return true;
        }
        declined.truncate(MOST_DECLINED);
        declined.push_front(pages.clone());
        false
    }
}
