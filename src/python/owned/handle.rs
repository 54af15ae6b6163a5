//! The native half of `Owned`, `Resource` and their transfer tickets: one owner, one thread.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::budget::{Charge, Refusal};
use crate::leaks::Line;
use crate::python::cpython;
use crate::python::cpython::gil::{self, Gil, address, is_a};
use crate::python::host::{self, ArenaError, OutOfMemoryError, OwnershipError, WrongThreadError};
use crate::python::host::{host, line_tuple, presenter};
use crate::python::owned::payload::Held;
use crate::python::owned::threads;
use crate::python::reach::search::{Reach, search_all};
use crate::python::release::failures::Failures;
use crate::python::release::tombstone;
use crate::python::tracking::arena::GENERATION;
use crate::python::tracking::births::{self, BIRTHS};
use crate::python::tracking::current;
use crate::python::tracking::refusal;
use crate::scope::{Refused, Ticket};

struct State {
    ticket: Ticket<Held>,
    address: usize,
    serial: u64,
    /// As messages name it: `Resource 'socket'`.
    label: String,
    line: &'static Line,
    generation: u64,
    /// The address of the tensor, module or optimizer, for an `Owned`.
    value: Option<usize>,
    /// How it came to be spent, and where.
    end: OnceLock<(&'static str, &'static Line)>,
    /// The dry-run arena that would have closed it.
    rehearsed: OnceLock<&'static Line>,
}

/// The handles whose tickets are not spent, held weakly.
struct Open {
    by_serial: BTreeMap<u64, usize>,
    by_value: FxHashMap<usize, &'static Line>,
    serial: u64,
}

static OPEN: Gil<Open> = Gil::new(Open {
    by_serial: BTreeMap::new(),
    by_value: FxHashMap::with_hasher(FxBuildHasher),
    serial: 0,
});

#[pyclass(subclass, frozen, weakref, module = "torcharena._native")]
#[derive(Default)]
pub(crate) struct Handle(OnceLock<State>);

#[pymethods]
impl Handle {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self::default()
    }

    fn _own(slf: &Bound<'_, Self>, object: &Bound<'_, PyAny>, label: String) -> PyResult<()> {
        let (py, host) = (slf.py(), host(slf.py()));
        threads::catch_up(py)?;
        if ![&host.tensor, &host.module, &host.optimizer].iter().any(|class| is_a(object, class)) {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "obj must be a tensor, module or optimizer, not {kind}"
            )));
        }
        if tombstone::is_released(object) {
            let epitaph = tombstone::epitaph(py, address(object));
            return Err(host::presented(presenter(py).call_method1("released_error", (epitaph,))));
        }
        if let Some(line) = OPEN.read(py).by_value.get(&address(object)) {
            return Err(OwnershipError::new_err(format!(
                "the handle made at {line} already owns this object. Use its transfer() to pass it on."
            )));
        }
        Self::open(slf, Held::Value(object.clone().unbind()), label, None, true)
    }

    fn _hold(
        slf: &Bound<'_, Self>,
        address: Py<PyAny>,
        free: Py<PyAny>,
        nbytes: usize,
        label: String,
    ) -> PyResult<()> {
        let py = slf.py();
        threads::catch_up(py)?;
        let charge = current::with_current(|arena| {
            let budget = arena.map(|arena| &arena.ledger.budget);
            budget
                .map_or(Ok(()), |it| it.account().admit(nbytes))
                .map(|()| Charge::new(budget, nbytes))
        });
        match charge {
            Ok(charge) => {
                Self::open(slf, Held::Pointer { address, free, charge }, label, None, true)
            }
            Err(over) => {
                // The caller may have no other copy of the address.
                let message = refusal::explain(py, Refusal::OverLimit(over)).unwrap_or_default();
                free.call1(py, (address,))?;
                Err(OutOfMemoryError::new_err(format!("{message}\nThe {label} was freed.")))
            }
        }
    }

    /// The value or the address.
    fn _object(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        threads::catch_up(py)?;
        let state = self.state()?;
        if let Some(line) = state.rehearsed.get() {
            presenter(py).call_method1("warn_rehearsed_close", (&state.label, line_tuple(line)))?;
        }
        state.ticket.check().map_err(|refused| state.error(py, refused))?;
        let object = state.ticket.peek(|held| held.object().clone_ref(py));
        object.ok_or_else(|| state.error(py, Refused::Spent))
    }

    fn __enter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let (object, state) = (slf.get()._object(slf.py())?, slf.get().state()?);
        Ok(if state.value.is_some() { object } else { slf.clone().into_any().unbind() })
    }

    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let closed = self.close_from_anywhere(error.py());
        if error.is_none() {
            return closed;
        }
        let mut failures = Failures::default();
        failures.add(closed);
        failures.into_result(error.py(), Some(error))
    }

    /// Releases what the handle owns. A second call does nothing.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        threads::catch_up(py)?;
        self.close_here(py)
    }

    /// Moves what the handle owns into `to`, which is a ticket or is claiming one.
    fn _move_into(&self, to: &Bound<'_, Self>, is_claim: bool) -> PyResult<()> {
        let (py, state) = (to.py(), self.state()?);
        threads::catch_up(py)?;
        if is_claim && !self.is_open() {
            return Err(OwnershipError::new_err(format!(
                "this ticket for the {} was already used",
                state.label
            )));
        } else if !is_claim {
            state.ticket.check().map_err(|refused| state.error(py, refused))?;
        }
        if state.is_inherited() {
            return Err(OwnershipError::new_err(format!(
                "the {} belongs to the parent process",
                state.label
            )));
        }
        let Some(mut held) = state.ticket.forfeit() else {
            return Err(state.error(py, Refused::Spent));
        };
        state.retire(py, if is_claim { "claimed" } else { "transferred" });
        if let Held::Pointer { charge, .. } = &mut held {
            charge.leave_account();
        }
        Self::open(to, held, state.label.clone(), Some(state.line), is_claim)
    }

    /// The `__del__` of every handle.
    fn _abandon(&self, py: Python<'_>) -> PyResult<()> {
        let Some(state) = self.0.get().filter(|_| self.is_open()) else { return Ok(()) };
        if state.is_inherited() || state.rehearsed.get().is_some() && state.value.is_some() {
            state.give_up(py);
            return Ok(());
        }
        let (outcome, fate) = match state.value {
            Some(_) => {
                state.give_up(py);
                (Ok(()), "gave up ownership")
            }
            None if state.ticket.check().is_ok() => (self.close_here(py), "was freed"),
            None => match state.send_home(py) {
                true => (Ok(()), "will be freed by its thread"),
                false => (Ok(()), "leaks, because its thread has ended"),
            },
        };
        outcome.and(state.warn_unclosed(py, fate))
    }

    fn __repr__(&self) -> String {
        let Some(state) = self.0.get() else { return "<handle that owns nothing>".into() };
        let status = state.end.get().map_or("open", |end| end.0);
        format!("<{status} {} made at {}>", state.label, state.line)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let traverse = |held: &mut Held| {
            if let Held::Pointer { free, .. } = held {
                visit.call(&*free)?;
            }
            visit.call(held.object())
        };
        self.0.get().and_then(|state| state.ticket.peek(traverse)).unwrap_or(Ok(()))
    }
}

impl Handle {
    fn open(
        slf: &Bound<'_, Self>,
        held: Held,
        label: String,
        line: Option<&'static Line>,
        joins_arena: bool,
    ) -> PyResult<()> {
        let (py, address) = (slf.py(), address(slf));
        if slf.get().0.get().is_some() {
            return Err(OwnershipError::new_err("this handle has been initialised already"));
        }
        let (home, line) =
            (threads::home(py)?, line.unwrap_or_else(|| cpython::user_line(py, None)));
        let value = matches!(held, Held::Value(_)).then(|| held.object().as_ptr() as usize);
        let mut open = OPEN.write(py);
        open.serial += 1;
        let (serial, generation) = (open.serial, GENERATION.load(Relaxed));
        open.by_serial.insert(serial, address);
        open.by_value.extend(value.map(|value| (value, line)));
        let (ticket, end, rehearsed) = (Ticket::new(held, home), OnceLock::new(), OnceLock::new());
        slf.get().0.get_or_init(|| State {
            ticket,
            address,
            serial,
            label,
            line,
            generation,
            value,
            end,
            rehearsed,
        });
        if joins_arena {
            // SAFETY: `State::unlist` removes the record, at the latest when the handle is dropped.
            unsafe { births::record(py, address, true) };
        }
        Ok(())
    }

    fn state(&self) -> PyResult<&State> {
        self.0.get().ok_or_else(|| ArenaError::new_err("this handle's __init__ has not run"))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.get().is_some_and(|state| state.ticket.check() != Err(Refused::Spent))
    }

    /// Fails as `close` would on this thread.
    pub(crate) fn check_thread(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        match state.ticket.check() {
            Err(Refused::WrongThread) => Err(state.error(py, Refused::WrongThread)),
            _ => Ok(()),
        }
    }

    /// Runs `work` on the charge of a `Resource`.
    pub(crate) fn with_charge<R>(&self, work: impl FnOnce(&mut Charge) -> R) -> Option<R> {
        self.0.get()?.ticket.peek(|held| match held {
            Held::Pointer { charge, .. } => Some(work(charge)),
            Held::Value(_) => None,
        })?
    }

    pub(crate) fn rehearse_close(&self, line: &'static Line) {
        self.0.get().map(|state| state.rehearsed.get_or_init(|| line));
    }

    fn close_here(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        if state.is_inherited() && state.value.is_none() {
            state.give_up(py);
            return Ok(());
        }
        match state.ticket.redeem() {
            Ok(owner) => {
                state.retire(py, "closed");
                owner.release()
            }
            Err(Refused::Spent) => Ok(()),
            Err(refused) => Err(state.error(py, refused)),
        }
    }

    /// For the end of a block, which a generator can reach on any thread.
    pub(crate) fn close_from_anywhere(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state()?;
        match state.ticket.check() {
            Err(Refused::WrongThread) if !state.is_inherited() => match state.send_home(py) {
                true => Ok(()),
                false => state.warn_unclosed(py, "leaks, because its thread has ended"),
            },
            _ => self.close_here(py),
        }
    }
}

impl State {
    fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    fn unlist(&self, py: Python<'_>) {
        let mut open = OPEN.write(py);
        if open.by_serial.remove(&self.serial).is_some() {
            self.value.map(|value| open.by_value.remove(&value));
        }
        BIRTHS.write(py).remove(self.address);
    }

    fn retire(&self, py: Python<'_>, how: &'static str) {
        self.end.get_or_init(|| (how, cpython::user_line(py, None)));
        if how == "closed" {
            BIRTHS.write(py).release(self.address);
        }
        self.unlist(py);
    }

    fn give_up(&self, py: Python<'_>) {
        let held = self.ticket.forfeit();
        self.retire(py, "closed");
        drop(held);
    }

    /// Says whether the thread is still there to release it.
    fn send_home(&self, py: Python<'_>) -> bool {
        self.retire(py, "closed");
        self.ticket.send_home().is_ok()
    }

    fn warn_unclosed(&self, py: Python<'_>, fate: &str) -> PyResult<()> {
        presenter(py)
            .call_method1("warn_unclosed", (&self.label, line_tuple(self.line), fate))
            .map(drop)
    }

    fn error(&self, py: Python<'_>, refused: Refused) -> PyErr {
        let Self { label, line, .. } = self;
        match (refused, self.end.get()) {
            (Refused::Spent, Some(&(how, end))) => {
                let arguments = (label, line_tuple(line), how, line_tuple(end));
                host::presented(presenter(py).call_method1("closed_error", arguments))
            }
            _ => WrongThreadError::new_err(format!(
                "the {label} made at {line} belongs to another thread. \
                 Call transfer() on that thread, and claim() its ticket on this one."
            )),
        }
    }
}

impl Drop for Handle {
    /// Matters only where a subclass has replaced `__del__`. The ticket then queues a `Resource`.
    fn drop(&mut self) {
        let Some(state) = self.0.get() else { return };
        // SAFETY: Python objects are deallocated under the GIL.
        state.unlist(unsafe { Python::assume_attached() });
        if state.value.is_some() || state.is_inherited() {
            drop(state.ticket.forfeit());
        }
    }
}

/// Oldest first.
fn open_handles(py: Python<'_>) -> Vec<Bound<'_, Handle>> {
    // SAFETY: a handle is unlisted before it is freed.
    let revive = |&address: &usize| unsafe { gil::revive(py, address) }?.cast_into().ok();
    OPEN.read(py).by_serial.values().filter_map(revive).collect()
}

pub(crate) fn is_owned(object: &Bound<'_, PyAny>) -> bool {
    OPEN.read(object.py()).by_value.contains_key(&address(object))
}

/// The addresses of the tensors that open handles own.
pub(crate) fn claims(py: Python<'_>) -> FxHashSet<usize> {
    if OPEN.read(py).by_value.is_empty() {
        return FxHashSet::default();
    }
    let value = |handle: &Bound<'_, Handle>| {
        let state = handle.get().0.get().filter(|state| state.value.is_some())?;
        state.ticket.peek(|held| held.object().bind(py).clone())
    };
    let values: Vec<_> = open_handles(py).iter().filter_map(value).collect();
    search_all(py, values, Reach::Strict).tensors.iter().map(address).collect()
}

/// Newest first, and none stops another.
pub(crate) fn close_all(handles: &[Bound<'_, Handle>], failures: &mut Failures) {
    let mut handles: Vec<_> = handles.iter().collect();
    handles.sort_by_key(|handle| std::cmp::Reverse(handle.get().0.get().map(|state| state.serial)));
    for handle in handles {
        failures.add(handle.get().close_from_anywhere(handle.py()));
    }
}

/// Frees this thread's open resources while the interpreter is still whole, newest first.
pub(crate) fn abandon_at_exit(py: Python<'_>) {
    for handle in open_handles(py).iter().rev() {
        let is_ours = handle.get().0.get().is_some_and(|state| state.ticket.check().is_ok());
        if is_ours && let Err(error) = handle.get()._abandon(py) {
            error.write_unraisable(py, Some(handle));
        }
    }
}
