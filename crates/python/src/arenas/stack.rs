//! The arenas that one thread has entered in one `contextvars` context.
//!
//! Looking up changes no reference count, so it needs no GIL. No operation depends on how many
//! arenas are open, or on how many other threads have closed.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::arena::{Arena, Attachment};
use crate::cpython::{CallId, Frame, ThisThread};

/// An arena, after the number that tells in which order it was entered.
type Entry = (u64, Rc<Arena>);

#[derive(Default)]
pub struct Stack {
    running: Vec<Entry>,
    floating: Vec<Entry>,
    resumable: FxHashMap<CallId, Vec<Entry>>,
    /// What lookups found closed by another thread. They cannot drop it without the GIL.
    closed: Vec<Entry>,
    entered: u64,
}

impl Stack {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
            && self.floating.is_empty()
            && self.resumable.is_empty()
            && self.closed.is_empty()
    }

    #[inline]
    pub fn push(&mut self, arena: Rc<Arena>) {
        self.entered += 1;
        let list = match arena.attachment {
            Attachment::Running(_) => &mut self.running,
            Attachment::Floating => &mut self.floating,
            Attachment::Resumable(call) => self.resumable.entry(call).or_default(),
        };
        list.push((self.entered, arena));
    }

    /// Drops a closed arena if it is the last of its kind. Otherwise it goes with that one, or by
    /// [`Self::prune`].
    #[inline]
    pub fn pop(&mut self, closed: &Arena) {
        let pop_closed =
            |list: &mut Vec<Entry>| while list.pop_if(|it| !it.1.is_open()).is_some() {};
        match closed.attachment {
            Attachment::Running(_) => pop_closed(&mut self.running),
            Attachment::Floating => pop_closed(&mut self.floating),
            Attachment::Resumable(call) => {
                self.resumable.get_mut(&call).map(pop_closed);
                if self.resumable.get(&call).is_some_and(Vec::is_empty) {
                    self.resumable.remove(&call);
                }
            }
        }
        self.closed.clear();
    }

    /// Drops every closed arena, and returns how many remain.
    pub fn prune(&mut self) -> usize {
        for list in [&mut self.running, &mut self.floating, &mut self.closed]
            .into_iter()
            .chain(self.resumable.values_mut())
        {
            list.retain(|entry| entry.1.is_open());
        }
        self.resumable.retain(|_, list| !list.is_empty());
        self.arenas().count()
    }

    pub fn arenas(&self) -> impl Iterator<Item = &Rc<Arena>> {
        let lists = [&self.running, &self.floating].into_iter().chain(self.resumable.values());
        lists.flatten().map(|entry| &entry.1)
    }

    #[inline(always)]
    pub fn innermost(&mut self, thread: ThisThread) -> Option<&Rc<Arena>> {
        let is_simple = self.floating.is_empty() && self.resumable.is_empty();
        if is_simple && self.running.last().is_none_or(|entry| entry.1.is_open()) {
            return self.running.last().map(|entry| &entry.1);
        }
        self.innermost_by_frames(thread)
    }

    /// A resumed generator's arena is inside its consumer's, even though it was entered earlier.
    #[inline(never)]
    fn innermost_by_frames(&mut self, thread: ThisThread) -> Option<&Rc<Arena>> {
        for list in [&mut self.running, &mut self.floating] {
            self.closed.extend(std::iter::from_fn(|| list.pop_if(|entry| !entry.1.is_open())));
        }
        fn later<'a>(first: Option<&'a Entry>, second: Option<&'a Entry>) -> Option<&'a Entry> {
            first.into_iter().chain(second).max_by_key(|entry| entry.0)
        }
        let running = self.running.last();
        let attached_to = |call| {
            let resumed =
                self.resumable.get(&call).and_then(|it| it.iter().rfind(|it| it.1.is_open()));
            later(resumed, running.filter(|entry| entry.1.attachment == Attachment::Running(call)))
        };
        let attached = match self.resumable.is_empty() {
            true => running,
            false => thread.frames().map(Frame::call).find_map(attached_to).or(running),
        };
        later(attached, self.floating.last()).map(|entry| &entry.1)
    }
}
