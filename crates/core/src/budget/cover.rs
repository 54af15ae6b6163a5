//! The limits that a piece of work is under, in a form that the work which it starts can inherit.

use std::sync::Arc;

use super::account::Account;
use super::chain::Link;
use super::refusal::AccountId;
use super::shared::Entry;

#[derive(Clone, Default)]
pub struct Cover {
    pub arenas: Option<Arc<LimitedArena>>,
    pub budgets: Option<Arc<Entry>>,
}

/// An arena with a limit, inside those whose accounts are around its own.
pub type LimitedArena = Link<Arc<Named>>;

pub struct Named {
    pub account: Account,
    /// As a message starts.
    pub description: String,
}

impl Cover {
    /// Names the arena or the budget that has this account.
    pub fn describe(&self, account: AccountId) -> Option<&str> {
        let arenas = self.arenas.iter().flat_map(Link::links).map(|link| &link.value);
        let budgets = self.budgets.iter().flat_map(Link::links).map(|link| &link.value);
        let arenas = arenas.map(|arena| (arena.account.id(), &arena.description));
        let mut all = arenas.chain(budgets.map(|budget| (budget.id, &budget.description)));
        all.find(|(id, _)| *id == account).map(|(_, description)| description.as_str())
    }
}

impl LimitedArena {
    pub fn close(&self) {
        self.mark_closed();
    }
}
