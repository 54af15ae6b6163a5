//! The native half of `Owned`, `Shared`, `Resource` and `Ticket`.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use torcharena_core::budget::Charge;
use torcharena_core::leaks::Line;
use torcharena_core::os::generation::Generation;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_core::scope::{Lender, Loan, Owner, ThreadBound, Unavailable};

use super::custody::Custody;
use super::payload::Payload;
use super::{registry, threads};
use crate::arenas::{BIRTHS, record_birth};
use crate::cpython::{self, Gil, address};
use crate::host::{
    ArenaError, Fate, HandleEnd, OwnershipError, WrongThreadError, built_error, callbacks,
};

/// Empty until its `__init__` has run.
#[pyclass(subclass, frozen, weakref, module = "torcharena._native")]
#[derive(Default)]
pub struct Handle(OnceLock<State>);

struct State {
    payload: Custody,
    /// The address of the handle itself.
    address: usize,
    /// False for a `Resource` and its ticket.
    is_value: bool,
    serial: u64,
    /// As messages name it: `Resource 'socket'`.
    label: String,
    generation: Generation,
    history: Gil<History>,
}

#[derive(Clone)]
struct History {
    made: Line,
    ended: Option<(HandleEnd, Line)>,
    /// The dry-run arena that would have closed it.
    dry_run_close: Option<Line>,
}

impl Handle {
    /// Gives a new handle its payload, on this thread and in the current arena.
    pub(super) fn open(handle: &Bound<'_, Self>, payload: Payload, label: String) -> PyResult<()> {
        let py = handle.py();
        handle.get().check_is_new()?;
        let queue = threads::home_for(py, payload.charge().is_none())?;
        let payload = ThreadBound::new(payload, queue);
        Self::fill(handle, Custody::OneThread(payload), label, cpython::user_line(py, None), true);
        Ok(())
    }

    /// As [`Self::open`], for any thread.
    pub(super) fn open_shared(handle: &Bound<'_, Self>, payload: Payload) -> PyResult<()> {
        handle.get().check_is_new()?;
        let (payload, made) = (Lender::new(payload), cpython::user_line(handle.py(), None));
        Self::fill(handle, Custody::AnyThread(payload), "Shared handle".into(), made, true);
        Ok(())
    }

    pub(super) fn lend(&self, py: Python<'_>) -> PyResult<Loan<Payload>> {
        let state = self.state()?;
        state.lender()?.lend().ok_or_else(|| state.error(py, Unavailable::Spent))
    }

    /// The old payload is released now, or by its last borrower.
    pub(super) fn replace(&self, py: Python<'_>, payload: Payload) -> PyResult<()> {
        let state = self.state()?;
        state.payload.check(py).map_err(|reason| state.error(py, reason))?;
        let old = state.lender()?.replace(Lender::new(payload));
        old.and_then(Loan::end).map_or(Ok(()), Owner::release)
    }

    /// Moves the payload into `ticket`, from which any thread can claim it.
    pub fn transfer(&self, ticket: &Bound<'_, Self>) -> PyResult<()> {
        self.check_thread(ticket.py())?;
        let employer = threads::employer(ticket.py());
        self.move_into(ticket, HandleEnd::Transferred, |payload| payload.offer(employer.as_ref()))
    }

    /// Moves this ticket's payload into `handle`, on the calling thread.
    pub fn claim(&self, handle: &Bound<'_, Self>) -> PyResult<()> {
        if !self.is_open() {
            let label = &self.state()?.label;
            return Err(OwnershipError::new_err(format!(
                "this ticket for the {label} was already used"
            )));
        }
        let queue = threads::home_for(handle.py(), self.owns_a_value())?;
        self.move_into(handle, HandleEnd::Claimed, |payload| payload.claim(queue))
    }

    /// Fails if it has ended or is another thread's, and warns if a real run would have closed it.
    pub(super) fn check_is_usable(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        if let Some(arena) = &state.history(py).dry_run_close {
            callbacks(py).warn_dry_run_close(py, &state.label, arena.into())?;
        }
        state.payload.check(py).map_err(|reason| state.error(py, reason))
    }

    /// The value or the address.
    pub fn object(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.check_is_usable(py)?;
        let state = self.state()?;
        let object = state.payload.peek(|payload| payload.object().clone_ref(py));
        object.ok_or_else(|| state.error(py, Unavailable::Spent))
    }

    /// Whether it is an `Owned`, or a ticket for one.
    pub fn owns_a_value(&self) -> bool {
        self.0.get().is_some_and(|state| state.is_value && state.payload.bound().is_some())
    }

    pub fn is_open(&self) -> bool {
        self.0.get().is_some_and(|state| state.payload.peek(|_| ()).is_some())
    }

    /// Whether this thread may close it. False for a `Shared`, which is no one thread's.
    pub(super) fn is_open_on_this_thread(&self) -> bool {
        self.0.get().and_then(|state| state.payload.bound()).is_some_and(|it| it.check().is_ok())
    }

    /// Higher for newer handles.
    pub(super) fn serial(&self) -> Option<u64> {
        self.0.get().map(|state| state.serial)
    }

    /// Fails as `close` would on this thread.
    pub(super) fn check_thread(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        match state.payload.check(py) {
            Err(Unavailable::WrongThread) => Err(state.error(py, Unavailable::WrongThread)),
            _ => Ok(()),
        }
    }

    /// Runs `work` on the charge of a `Resource`.
    pub fn with_charge<R>(&self, work: impl FnOnce(&Charge) -> R) -> Option<R> {
        self.0.get()?.payload.peek(|payload| payload.charge().map(work))?
    }

    /// Marks a handle that a real run would have closed, so that using it warns.
    pub fn mark_dry_run(&self, py: Python<'_>, arena: Line) {
        if let Some(state) = self.0.get() {
            state.history.write(py).dry_run_close.get_or_insert(arena);
        }
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        if state.generation.is_inherited() && !state.is_value {
            state.disown(py);
            return Ok(());
        }
        let taken = match state.payload.bound().filter(|_| state.payload.is_employers(py)) {
            None => state.payload.take(),
            // A value can be released anywhere, but a resource waits for its own thread.
            Some(bound) if state.is_value => {
                let here = threads::release_queue(py)?;
                let offered = bound.offer(threads::employer(py).as_ref());
                offered.and_then(|it| it.claim(here)?.take()).map(Some)
            }
            Some(_) => return state.send_to_its_thread(py),
        };
        match taken {
            Ok(owner) => {
                state.end(py, HandleEnd::Closed);
                owner.map_or(Ok(()), Owner::release)
            }
            Err(Unavailable::Spent) => Ok(()),
            Err(reason) => Err(state.error(py, reason)),
        }
    }

    /// For the end of a block, which a generator can reach on any thread.
    pub fn close_from_any_thread(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        if state.payload.check(py) != Err(Unavailable::WrongThread)
            || state.generation.is_inherited()
        {
            return self.close(py);
        }
        state.send_to_its_thread(py)
    }

    /// For a handle that nobody can close any more.
    pub fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        let Some(state) = self.0.get().filter(|_| self.is_open()) else { return Ok(()) };
        let would_be_closed = state.is_value && state.history(py).dry_run_close.is_some();
        if state.generation.is_inherited() || would_be_closed {
            state.disown(py);
            return Ok(());
        }
        let (outcome, fate) = match state.is_value {
            true => (Ok(()), state.disown(py)),
            false if self.is_open_on_this_thread() => (self.close(py), Fate::Freed),
            false => (state.send_to_its_thread(py), Fate::Queued),
        };
        let made = (&state.history(py).made).into();
        let warned = callbacks(py).warn_unclosed(py, &state.label, made, fate);
        // A warning needs imports, which fail once Python is shutting down.
        if cpython::is_shutting_down() { outcome } else { outcome.and(warned) }
    }

    pub fn describe(&self, py: Python<'_>) -> String {
        let Some(state) = self.0.get() else { return "<handle that owns nothing>".into() };
        let History { made, ended, .. } = state.history(py);
        let status = match ended {
            None => "open",
            Some((HandleEnd::Closed, _)) => "closed",
            Some((HandleEnd::Transferred, _)) => "transferred",
            Some((HandleEnd::Claimed, _)) => "claimed",
        };
        format!("<{status} {} made at {made}>", state.label)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.get().and_then(|state| state.payload.peek(|it| it.traverse(visit))).unwrap_or(Ok(()))
    }

    fn move_into(
        &self,
        to: &Bound<'_, Self>,
        how: HandleEnd,
        take: impl FnOnce(&ThreadBound<Payload>) -> Result<ThreadBound<Payload>, Unavailable>,
    ) -> PyResult<()> {
        let (py, state) = (to.py(), self.state()?);
        if self.is_open() && state.generation.is_inherited() {
            let label = &state.label;
            return Err(OwnershipError::new_err(format!(
                "the {label} belongs to the parent process"
            )));
        }
        to.get().check_is_new()?;
        let bound = state.payload.bound().ok_or_else(|| state.lacks("transfer"))?;
        let payload = take(bound).map_err(|reason| state.error(py, reason))?;
        state.end(py, how);
        let (label, made) = (state.label.clone(), state.history(py).made);
        Self::fill(to, Custody::OneThread(payload), label, made, how == HandleEnd::Claimed);
        Ok(())
    }

    fn fill(
        handle: &Bound<'_, Self>,
        payload: Custody,
        label: String,
        made: Line,
        joins_arena: bool,
    ) {
        handle.get().0.get_or_init(|| State {
            // SAFETY: `State::unlist` removes it, at the latest when the handle is dropped.
            serial: unsafe { registry::add(handle) },
            address: address(handle),
            generation: Generation::current(),
            // SAFETY: lines are copied and dropped only under the GIL.
            history: unsafe {
                Gil::with_counts(History { made, ended: None, dry_run_close: None })
            },
            is_value: payload.peek(|it| it.charge().is_none()) == Some(true),
            payload,
            label,
        });
        if joins_arena {
            // SAFETY: as above.
            unsafe { record_birth(handle.py(), address(handle), true) };
        }
    }

    fn check_is_new(&self) -> PyResult<()> {
        match self.0.get() {
            Some(_) => Err(OwnershipError::new_err("this handle has been initialised already")),
            None => Ok(()),
        }
    }

    fn state(&self) -> PyResult<&State> {
        self.0.get().ok_or_else(|| ArenaError::new_err("this handle's __init__ has not run"))
    }
}

impl State {
    fn history(&self, py: Python<'_>) -> History {
        self.history.read(py).clone()
    }

    fn lender(&self) -> PyResult<&Lender<Payload>> {
        let Custody::AnyThread(lender) = &self.payload else { return Err(self.lacks("borrow")) };
        Ok(lender)
    }

    fn lacks(&self, method: &str) -> PyErr {
        ArenaError::new_err(format!("a {} has no {method}()", self.label))
    }

    fn unlist(&self, py: Python<'_>) {
        registry::remove(py, self.serial);
        BIRTHS.write(py).remove(self.address);
    }

    fn end(&self, py: Python<'_>, how: HandleEnd) {
        self.history.write(py).ended.get_or_insert_with(|| (how, cpython::user_line(py, None)));
        if how == HandleEnd::Closed {
            BIRTHS.write(py).release(self.address);
        }
        self.unlist(py);
    }

    /// Lets go of the payload, and releases nothing.
    fn disown(&self, py: Python<'_>) -> Fate {
        self.end(py, HandleEnd::Closed);
        self.payload.abandon();
        Fate::Disowned
    }

    fn send_to_its_thread(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, HandleEnd::Closed);
        let owner = self.payload.bound().and_then(ThreadBound::send_to_its_thread);
        owner.map_or(Ok(()), Owner::release)
    }

    fn error(&self, py: Python<'_>, reason: Unavailable) -> PyErr {
        let (label, History { made, ended, .. }) = (&self.label, &self.history(py));
        match (reason, ended) {
            (Unavailable::Spent, Some((how, end))) => built_error(
                py,
                callbacks(py).closed_error(py, label, made.into(), *how, end.into()),
            ),
            _ => WrongThreadError::new_err(format!(
                "the {label} made at {made} belongs to another thread. \
                 Call transfer() on that thread, and claim() its ticket on this one."
            )),
        }
    }
}

impl Drop for Handle {
    /// Matters only where a subclass has replaced `__del__`. A `Resource` is then queued.
    fn drop(&mut self) {
        let Some(state) = self.0.get() else { return };
        let _parking = ParkOnExit::new();
        // SAFETY: Python objects are deallocated under the GIL.
        state.unlist(unsafe { Python::assume_attached() });
        if state.is_value || state.generation.is_inherited() {
            state.payload.abandon();
        }
    }
}
