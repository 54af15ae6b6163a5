//! The two ways in which a handle holds its payload.

use pyo3::prelude::*;
use torcharena_core::scope::{Lender, Loan, Owner, ThreadBound, Unavailable};

use super::payload::Payload;
use super::threads;

pub(super) enum Custody {
    /// `Owned`, `Resource` and `Ticket`.
    OneThread(ThreadBound<Payload>),
    /// `Shared`.
    AnyThread(Lender<Payload>),
}

impl Custody {
    /// Whether this thread may use the payload, and close the handle.
    pub(super) fn check(&self, py: Python<'_>) -> Result<(), Unavailable> {
        match self {
            Self::OneThread(bound) => bound.check().or_else(|reason| match reason {
                Unavailable::WrongThread if self.is_employers(py) => Ok(()),
                _ => Err(reason),
            }),
            Self::AnyThread(lender) => lender.lend().map(drop).ok_or(Unavailable::Spent),
        }
    }

    /// Whether this is one of autograd's threads, working for the handle's own.
    pub(super) fn is_employers(&self, py: Python<'_>) -> bool {
        self.bound().is_some_and(|bound| {
            bound.check() == Err(Unavailable::WrongThread)
                && threads::employer(py).is_some_and(|queue| bound.belongs_to(&queue))
        })
    }

    /// `look` must run no Python code.
    pub(super) fn peek<R>(&self, look: impl FnOnce(&Payload) -> R) -> Option<R> {
        match self {
            Self::OneThread(bound) => bound.peek(look),
            Self::AnyThread(lender) => lender.lend().as_deref().map(look),
        }
    }

    /// Gives the owner token, unless a borrower is left to get it later.
    pub(super) fn take(&self) -> Result<Option<Owner<Payload>>, Unavailable> {
        match self {
            Self::OneThread(bound) => bound.take().map(Some),
            Self::AnyThread(lender) => lender.take().map(Loan::end).ok_or(Unavailable::Spent),
        }
    }

    /// Lets go of the payload, and releases nothing.
    pub(super) fn abandon(&self) {
        match self {
            Self::OneThread(bound) => drop(bound.abandon()),
            Self::AnyThread(lender) => drop(lender.take()),
        }
    }

    pub(super) fn bound(&self) -> Option<&ThreadBound<Payload>> {
        match self {
            Self::OneThread(bound) => Some(bound),
            Self::AnyThread(_) => None,
        }
    }
}
