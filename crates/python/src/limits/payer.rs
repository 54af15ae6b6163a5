//! The one place that decides who pays for an allocation.
//!
//! Every budget in the code's cover pays, and one account: that of the code's own arena, or else of
//! the innermost arena in its cover. Threads, tasks, executor jobs and backward passes all get
//! their cover from here. The allocator asks without the GIL.

use std::sync::Arc;

use pyo3::prelude::*;
use torcharena_core::budget::{Account, AccountId, Cover, LimitedArena, Link, Payer};
use torcharena_torch::loan::{Lending, Loan};

use super::covers::{self, Inheritance};
use crate::arenas::{Arena, Purpose, current, loans};
use crate::cpython::ThisThread;

/// What applies to the code that this thread is running.
struct Charges<'a> {
    payer: Payer<'a>,
    /// The innermost arena with a limit that has the payer's account in it, or is it.
    limited: Option<&'a Arc<LimitedArena>>,
}

/// Runs `work` on who pays for what is allocated here. It must not run Python code.
#[inline]
pub fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R {
    with_charges(|charges| work(charges.payer))
}

/// As [`with_payer`], for an arena that is about to open inside that account and those limits.
#[inline]
pub fn with_enclosing<R>(
    work: impl FnOnce(Option<&Account>, Option<&Arc<LimitedArena>>) -> R,
) -> R {
    with_charges(|charges| work(charges.payer.account, charges.limited))
}

/// What a thread or a job that is started here inherits, as a value for the context's variable.
/// `None` if that is nothing.
#[pyfunction]
pub fn inheritance() -> Option<Inheritance> {
    let cover = with_charges(|charges| charges.cover());
    (cover.arenas.is_some() || cover.budgets.is_some()).then(|| Inheritance::of(cover))
}

/// Has autograd's threads pay as this one does, until `loans::end`.
pub fn lend(py: Python<'_>) -> Lending {
    let lend = |charges: Charges| Lending::begin(charges.payer.account.cloned(), charges.cover());
    loans::begin(py, || with_charges(lend), current::arena(py), current::thread_id())
}

/// Names an arena or a budget whose limit applies here, as a message starts.
pub fn describe(account: AccountId) -> Option<String> {
    let whole_program = || current::whole_program().filter(|it| it.account().id() == account);
    with_charges(|charges| charges.cover().describe(account).map(String::from))
        .or_else(|| Some(whole_program()?.describe()))
}

#[inline(always)]
fn with_charges<R>(work: impl FnOnce(Charges<'_>) -> R) -> R {
    let mut joined = None;
    let needs_cover = |own: &Arena| covers::any_budget_is_open() || own.limit_around().is_none();
    work(match current::own_arena(None) {
        Some(own) if !covers::any_is_open() || !needs_cover(own) => Charges::of(own),
        None if !current::any_is_open() && !covers::any_is_open() => Charges::NONE,
        // SAFETY: `work` runs no Python code, and cannot keep the result.
        own => unsafe { Charges::inherited(own.map(|own| &**own), &mut joined) },
    })
}

impl<'a> Charges<'a> {
    const NONE: Self = Self { payer: Payer { account: None, shared: None }, limited: None };

    #[inline(always)]
    fn of(arena: &'a Arena) -> Self {
        match arena.options.purpose {
            Purpose::Unscoped => Self::NONE,
            _ => Self { payer: (&arena.ledger.budget).into(), limited: arena.limited.as_ref() },
        }
    }

    /// # Safety
    /// The result must not be used once this thread has run Python code, or returned to libtorch.
    #[inline(never)]
    unsafe fn inherited(own: Option<&'a Arena>, joined: &'a mut Option<Cover>) -> Self {
        // SAFETY: passed on from the caller.
        let loan = unsafe { Loan::current() };
        let lent = loan.map(|loan| &loan.cover);
        let cover = match covers::any_is_open() && !current::is_exiting() {
            // SAFETY: as above.
            true => ThisThread::with(|thread| unsafe { covers::current(thread, lent, joined) }),
            false => None,
        };
        let cover = cover.unwrap_or(lent);
        let limited = cover.and_then(|cover| cover.arenas.as_ref()?.innermost_open());
        let covered = limited.map(|arena| &arena.value.account);
        let paying = |account| Self { payer: Payer { account, shared: None }, limited };
        let mut charges = match (own, loan) {
            // A generator's arena that has no limit does not take work out of its consumer's.
            (Some(own), _) if covered.is_some() && own.is_outside_limits() => paying(covered),
            (Some(own), _) => Self::of(own),
            (None, Some(loan)) => paying(loan.account.as_ref()),
            (None, None) => paying(covered.or_else(|| Some(current::whole_program()?.account()))),
        };
        charges.payer.shared = cover.and_then(|cover| cover.budgets.as_ref()?.innermost_open());
        charges
    }

    fn cover(&self) -> Cover {
        let arenas = self.limited.and_then(Link::innermost_open).cloned();
        Cover { arenas, budgets: self.payer.shared.cloned() }
    }
}
