//! The user's line that started this thread, or the job that it is running.

use std::cell::RefCell;

use torcharena_core::profile::Place;

thread_local! {
    static STARTER: RefCell<Option<Place>> = const { RefCell::new(None) };
}

/// Work on this thread that has no line of the user's goes to `place`. Returns the former one.
pub fn replace_starter(place: Option<Place>) -> Option<Place> {
    STARTER.try_with(|starter| starter.replace(place)).ok()?
}

pub(super) fn starter() -> Option<Place> {
    STARTER.try_with(|starter| starter.try_borrow().ok()?.clone()).ok()?
}
