//! Turns sightings of live tensors into groups, counting each storage once.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Line;

/// How a holder keeps alive what it does not refer to itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    View,
    NumPy,
    Grad,
    Graph,
}

#[derive(Clone, Copy)]
pub struct Storage {
    pub id: usize,
    pub bytes: usize,
    /// What an arena was charged for it.
    pub charged: usize,
}

/// One live tensor or handle, as the census found it.
pub struct Sighting {
    /// The object that Python code refers to: this tensor, or the one that pins it.
    pub anchor: usize,
    /// Equal for anchors whose paths differ only in indices and keys.
    pub holder: u64,
    pub device: usize,
    pub anchor_line: Option<Line>,
    pub is_state: bool,
    /// `None` for the anchor itself.
    pub via: Option<Via>,
    pub line: Option<Line>,
    /// The number of the pass that made it, or its serial number among all births.
    pub birth_time: Option<u64>,
    /// `None` if its bytes were allocated outside what the report covers.
    pub storage: Option<Storage>,
    pub logical_bytes: usize,
}

#[derive(Default)]
pub struct Group {
    pub line: Option<Line>,
    pub holder: u64,
    pub device: usize,
    pub anchors: FxHashSet<usize>,
    /// The anchor of the newest sighting.
    pub example: usize,
    pub is_state: bool,
    pub direct_bytes: usize,
    pub pinned_count: usize,
    pub pinned_bytes: usize,
    pub charged_bytes: usize,
    /// Each storage's id, the anchor that holds it, and its direct and pinned bytes.
    pub claims: Vec<(usize, usize, usize, usize)>,
    pub birth_times: FxHashSet<u64>,
    newest: Option<u64>,
    pinned_by_way: FxHashMap<Via, usize>,
    pinned_by_line: FxHashMap<Line, usize>,
}

impl Group {
    /// The way in which the most bytes are pinned.
    pub fn via(&self) -> Option<Via> {
        self.pinned_by_way.iter().max_by_key(|&(via, bytes)| (bytes, via)).map(|(via, _)| *via)
    }

    /// The line at which the most pinned bytes were born.
    pub fn pinned_line(&self) -> Option<Line> {
        let largest = self.pinned_by_line.iter().max_by_key(|&(line, bytes)| (bytes, line.id));
        largest.map(|(line, _)| line.clone())
    }
}

/// Returns the groups, largest first.
pub fn group(sightings: &[Sighting]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    let mut index = FxHashMap::default();
    let mut unclaimed = FxHashMap::default();
    let mut claim = |group: &mut Group, sighting: &Sighting, is_direct: bool| {
        let Some(storage) = sighting.storage else { return 0 };
        let left: &mut usize = unclaimed.entry(storage.id).or_insert_with(|| {
            group.charged_bytes += storage.charged;
            storage.bytes
        });
        let claimed = if is_direct { sighting.logical_bytes.min(*left) } else { *left };
        *left -= claimed;
        let (direct, pinned) = if is_direct { (claimed, 0) } else { (0, claimed) };
        group.claims.extend((claimed > 0).then_some((storage.id, sighting.anchor, direct, pinned)));
        group.direct_bytes += direct;
        group.pinned_bytes += pinned;
        claimed
    };

    let mut places = Vec::with_capacity(sightings.len());
    for sighting in sightings {
        let &Sighting { anchor: example, holder, device, is_state, .. } = sighting;
        let key = (sighting.anchor_line.as_ref().map(|line| line.id), holder, device, is_state);
        let place = *index.entry(key).or_insert_with(|| {
            let line = sighting.anchor_line.clone();
            groups.push(Group { line, holder, device, is_state, example, ..Group::default() });
            groups.len() - 1
        });
        places.push(place);
        let group = &mut groups[place];
        group.anchors.insert(sighting.anchor);
        group.birth_times.extend(sighting.birth_time);
        // Where no arena saw the births, the last in the container stands for the newest.
        if sighting.birth_time > group.newest || group.newest.is_none() && sighting.via.is_none() {
            (group.newest, group.example) = (sighting.birth_time, sighting.anchor);
        }
        if sighting.via.is_none() {
            claim(group, sighting, true);
        }
    }

    // What no anchor spans is pinned. The rest of an anchor's own storage goes last, so that the
    // base of a view can give its line first.
    let in_order = |own: bool| {
        sightings.iter().zip(&places).filter(move |(sighting, _)| sighting.via.is_none() == own)
    };
    for (sighting, &place) in in_order(false).chain(in_order(true)) {
        let group = &mut groups[place];
        let bytes = claim(group, sighting, false);
        if bytes > 0 {
            group.pinned_count += 1;
            *group.pinned_by_way.entry(sighting.via.unwrap_or(Via::View)).or_default() += bytes;
            if let Some(line) = sighting.line.clone() {
                *group.pinned_by_line.entry(line).or_default() += bytes;
            }
        }
    }
    groups.sort_by_key(|group| {
        Reverse((group.direct_bytes + group.pinned_bytes, group.anchors.len()))
    });
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sighting(anchor: usize, holder: u64, storage: usize, logical_bytes: usize) -> Sighting {
        Sighting {
            anchor,
            holder,
            device: 0,
            anchor_line: None,
            is_state: false,
            via: None,
            line: None,
            birth_time: Some(anchor as u64),
            storage: Some(Storage { id: storage, bytes: 100, charged: 100 }),
            logical_bytes,
        }
    }

    #[test]
    fn small_views_pin_the_rest_of_their_storage_once() {
        let groups = group(&[sighting(1, 0, 7, 10), sighting(2, 0, 7, 10), sighting(3, 0, 8, 10)]);
        let [only] = &groups[..] else { panic!("one holder makes one group") };
        assert_eq!((only.anchors.len(), only.direct_bytes, only.pinned_bytes), (3, 30, 170));
        assert_eq!((only.via(), only.example), (Some(Via::View), 3));
    }

    #[test]
    fn what_is_held_directly_is_not_also_pinned() {
        let saved = Sighting { via: Some(Via::Graph), ..sighting(1, 0, 7, 100) };
        let groups = group(&[saved, sighting(2, 1, 7, 100)]);
        let bytes: Vec<_> = groups.iter().map(|g| (g.direct_bytes, g.pinned_bytes)).collect();
        assert_eq!(bytes, [(100, 0), (0, 0)]);
    }
}
