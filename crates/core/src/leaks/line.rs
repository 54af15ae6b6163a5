//! Source lines, interned so that recording one costs a pointer and comparing two is as cheap.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use derive_more::Deref;
use rustc_hash::{FxBuildHasher, FxHashMap};

#[derive(Debug, Clone, Deref)]
#[deref(forward)]
pub struct Line(Rc<Location>);

#[derive(Debug)]
pub struct Location {
    /// Counts up as lines are first seen, which gives reports a stable order.
    pub id: u64,
    pub file: Rc<str>,
    pub number: u32,
    pub function: Rc<str>,
}

pub struct Lines {
    known: FxHashMap<(Rc<str>, u32, Rc<str>), Line>,
    next_id: u64,
    prune_at: usize,
}

impl Lines {
    pub const fn new() -> Self {
        Self { known: FxHashMap::with_hasher(FxBuildHasher), next_id: 0, prune_at: 0 }
    }

    pub fn get(&mut self, file: &Rc<str>, number: u32, function: &Rc<str>) -> Line {
        // A program that compiles code as it runs has no end of lines.
        if self.known.len() >= self.prune_at {
            self.known.retain(|_, line| line.has_other_users(0));
            self.prune_at = 2 * self.known.len() + 256;
        }
        let make = |(file, _, function): &(Rc<str>, u32, Rc<str>)| {
            self.next_id += 1;
            let (file, function) = (file.clone(), function.clone());
            Line(Rc::new(Location { id: self.next_id, file, number, function }))
        };
        self.known.entry((file.clone(), number, function.clone())).or_insert_with_key(make).clone()
    }
}

impl Line {
    /// Whether anything refers to it besides the table of lines and the caller's `own` copies.
    pub fn has_other_users(&self, own: usize) -> bool {
        Rc::strong_count(&self.0) > 1 + own
    }
}

impl PartialEq for Line {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Line {}

impl Hash for Line {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_lasts_only_while_it_is_used() {
        let (mut lines, file, function) = (Lines::new(), "a.py".into(), "f".into());
        let held = lines.get(&file, 0, &function);
        (1..100_000).for_each(|number| drop(lines.get(&file, number, &function)));
        assert!(lines.known.len() < 1000);
        assert_eq!(lines.get(&file, 0, &function), held);
    }
}
