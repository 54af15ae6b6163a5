//! Source lines, interned so that a record of birth costs one pointer and no reference count.

use std::fmt;

use rustc_hash::FxHashMap;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Line {
    /// Dense, from zero, so that tables can be indexed by line.
    pub(crate) id: usize,
    pub(crate) file: &'static str,
    pub(crate) number: u32,
    pub(crate) function: &'static str,
}

/// Never shrinks: there are only so many lines in a program.
pub(crate) struct Lines {
    names: FxHashMap<Box<str>, &'static str>,
    lines: FxHashMap<(&'static str, u32, &'static str), &'static Line>,
}

impl Lines {
    pub(crate) const fn new() -> Self {
        Self {
            names: FxHashMap::with_hasher(rustc_hash::FxBuildHasher),
            lines: FxHashMap::with_hasher(rustc_hash::FxBuildHasher),
        }
    }

    pub(crate) fn name(&mut self, name: &str) -> &'static str {
        if let Some(known) = self.names.get(name) {
            return known;
        }
        let interned = &*String::leak(name.into());
        self.names.insert(name.into(), interned);
        interned
    }

    pub(crate) fn get(
        &mut self,
        file: &'static str,
        number: u32,
        function: &'static str,
    ) -> &'static Line {
        let id = self.lines.len();
        let make = || &*Box::leak(Box::new(Line { id, file, number, function }));
        self.lines.entry((file, number, function)).or_insert_with(make)
    }
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.number)
    }
}
