//! Moves members between arenas' lists, so that those which escape many arenas move as one.

use std::cell::RefCell;
use std::rc::Rc;

use super::arena::Arena;
use super::members::{self, List};

pub type Escapees = members::Escapees<Arena>;

/// The list that a member is in.
#[derive(Clone)]
pub enum Membership {
    Direct(Rc<Arena>),
    Escaped(Rc<Escapees>),
}

impl Escapees {
    pub fn of(arena: &Rc<Arena>) -> Rc<Self> {
        let new = || Rc::new(Self { arena: RefCell::new(arena.clone()), list: List::default() });
        arena.members.escapees.borrow_mut().get_or_insert_with(new).clone()
    }

    /// Gives the longer of this list and `heir`'s to `heir`. Returns the shorter, whose members
    /// must move singly. A member's list at least doubles with each such move, so it makes few.
    pub fn pass_to(self: Rc<Self>, heir: &Rc<Arena>) -> Option<Rc<Self>> {
        let mut own = heir.members.escapees.borrow_mut();
        if own.as_ref().is_some_and(|own| own.list.borrow().len() >= self.list.borrow().len()) {
            return Some(self);
        }
        self.arena.replace(heir.clone());
        own.replace(self)
    }
}

impl Membership {
    #[inline]
    pub fn list(&self) -> &List {
        match self {
            Self::Direct(arena) => &arena.members.direct,
            Self::Escaped(escapees) => &escapees.list,
        }
    }

    /// Returns the member's place in the list.
    #[inline]
    pub fn enlist(&self, address: usize) -> u32 {
        let mut list = self.list().borrow_mut();
        list.push(address);
        list.len() as u32 - 1
    }

    #[inline]
    pub fn with_arena<R>(&self, work: impl FnOnce(&Rc<Arena>) -> R) -> R {
        match self {
            Self::Direct(arena) => work(arena),
            Self::Escaped(escapees) => work(&escapees.arena.borrow()),
        }
    }
}
