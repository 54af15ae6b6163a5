//! The lists in which an arena has its members.

use std::cell::RefCell;
use std::rc::Rc;

/// The addresses of objects, which it holds weakly.
pub type List = RefCell<Vec<usize>>;

/// The live tensors and handles of one arena.
pub struct Members<Arena> {
    /// Born in it, adopted, or sent to it by `escape`.
    pub direct: List,
    pub escapees: RefCell<Option<Rc<Escapees<Arena>>>>,
}

/// What the ends of inner blocks left to an arena. When that closes, the whole list changes hands.
pub struct Escapees<Arena> {
    pub arena: RefCell<Rc<Arena>>,
    pub list: List,
}

impl<Arena> Members<Arena> {
    pub fn new() -> Self {
        Self { direct: List::default(), escapees: RefCell::new(None) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.direct.borrow().is_empty()
            && self.escapees.borrow().as_ref().is_none_or(|it| it.list.borrow().is_empty())
    }

    pub fn addresses(&self) -> Vec<usize> {
        let mut all = self.direct.borrow().clone();
        self.escapees.borrow().as_ref().inspect(|it| all.extend(&*it.list.borrow()));
        all
    }
}
