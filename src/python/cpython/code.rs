//! What is worked out once for each code object, and kept with it.

use std::cell::{Cell, OnceCell};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCode, PyString, PyTuple};

use super::bytecode::{self, Bytecode};
use super::with_block::Block;
use super::{Frame, Thread};
use crate::leaks::{Line, Lines};
use crate::python::cpython::gil::Gil;
use crate::python::host::host;

const CELL: u8 = 0x40;
const FREE: u8 = 0x80;

/// Mirrors `Layout` in frames.c. The code object keeps all of it alive.
#[repr(C)]
struct Layout {
    file: *mut PyObject,
    name: *mut PyObject,
    slot_names: *mut PyObject,
    names: *mut PyObject,
    constants: *mut PyObject,
    exception_table: *mut PyObject,
    slot_kinds: *const u8,
    slots: c_int,
    stack_size: c_int,
    flags: c_int,
    first_line: c_int,
    length: c_int,
}

unsafe extern "C" {
    fn ta_code_layout(code: *mut PyObject, layout: *mut Layout);
    fn ta_code_extra_index(free: unsafe extern "C" fn(*mut c_void)) -> isize;
    fn ta_code_extra(code: *mut PyObject, index: isize) -> *mut c_void;
    fn ta_code_set_extra(code: *mut PyObject, index: isize, extra: *mut c_void) -> c_int;
    fn ta_code_bytes(code: *mut PyObject) -> *mut PyObject;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// torch, this package and `contextlib`.
    Internal,
    /// Other installed packages, and the standard library.
    Library,
    User,
}

impl Origin {
    pub(crate) fn of(py: Python<'_>, file: &str) -> Self {
        let is_under = |paths: &[String]| paths.iter().any(|path| file.starts_with(path));
        match host(py) {
            host if is_under(&host.internal_paths) => Self::Internal,
            host if is_under(&host.library_paths) => Self::Library,
            _ => Self::User,
        }
    }
}

/// The part that a function may play in entering a context manager for its caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Enter,
    /// `ExitStack.enter_context` and its like.
    EnterOnStack,
    Other,
}

struct Notes {
    layout: Layout,
    origin: Origin,
    role: Role,
    file: &'static str,
    function: &'static str,
    lines: OnceCell<Box<[Cell<Option<&'static Line>>]>>,
    blocks: OnceCell<Vec<Block>>,
    depths: OnceCell<Vec<u32>>,
}

static EXTRA_INDEX: AtomicIsize = AtomicIsize::new(-1);
static LINES: Gil<Lines> = Gil::new(Lines::new());

pub(crate) fn prepare(py: Python<'_>) -> PyResult<()> {
    unsafe extern "C" fn free(notes: *mut c_void) {
        if !notes.is_null() {
            // SAFETY: `annotate` boxed it, and its code object is going.
            drop(unsafe { Box::from_raw(notes.cast::<Notes>()) });
        }
    }
    // SAFETY: the GIL is held.
    let index = unsafe { ta_code_extra_index(free) };
    if index < 0 {
        return Err(PyImportError::new_err("other extensions have taken every code-object slot"));
    }
    EXTRA_INDEX.store(index, Relaxed);
    bytecode::load_opcodes(py)
}

/// No method makes an object that the collector tracks, so all are safe inside `tp_alloc`.
#[derive(Clone, Copy)]
pub(crate) struct Code<'py> {
    py: Python<'py>,
    object: *mut PyObject,
    notes: &'py Notes,
}

impl<'py> Code<'py> {
    /// # Safety
    /// `object` must be a code object that outlives the result.
    #[inline]
    pub(super) unsafe fn of(py: Python<'py>, object: *mut PyObject) -> Option<Self> {
        // SAFETY: the extra slot holds null or our notes, which live as long as the code.
        let notes = unsafe {
            let known = ta_code_extra(object, EXTRA_INDEX.load(Relaxed)).cast::<Notes>();
            known.as_ref().or_else(|| annotate(py, object))?
        };
        Some(Self { py, object, notes })
    }

    pub(crate) fn origin(self) -> Origin {
        self.notes.origin
    }

    pub(crate) fn role(self) -> Role {
        self.notes.role
    }

    pub(crate) fn is_generator(self) -> bool {
        self.notes.layout.flags & (ffi::CO_GENERATOR | ffi::CO_ASYNC_GENERATOR) != 0
    }

    pub(crate) fn can_suspend(self) -> bool {
        self.is_generator() || self.notes.layout.flags & ffi::CO_COROUTINE != 0
    }

    pub(crate) fn is_function(self) -> bool {
        self.notes.layout.flags & ffi::CO_OPTIMIZED != 0
    }

    pub(crate) fn slots(self) -> usize {
        self.notes.layout.slots as usize
    }

    pub(crate) fn slot_name(self, index: usize) -> &'static str {
        self.item(self.notes.layout.slot_names, index).map_or("", |name| intern(&name))
    }

    pub(crate) fn is_cell(self, slot: usize) -> bool {
        self.slot_kind(slot) & (CELL | FREE) != 0
    }

    pub(super) fn is_nonlocal(self, slot: usize) -> bool {
        self.slot_kind(slot) & FREE != 0
    }

    pub(crate) fn name(self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.item(self.notes.layout.names, index)
    }

    pub(super) fn name_text(self, index: usize) -> &'static str {
        self.name(index).map_or("", |name| intern(&name))
    }

    pub(super) fn nested(self, constant: usize) -> Option<Self> {
        let code = self.item(self.notes.layout.constants, constant)?.cast_into::<PyCode>().ok()?;
        // SAFETY: this code object keeps its constants alive.
        unsafe { Self::of(self.py, code.as_ptr()) }
    }

    #[inline]
    pub(crate) fn line(self, position: usize) -> &'static Line {
        let units = self.notes.layout.length as usize;
        let lines = self.notes.lines.get_or_init(|| vec![Cell::new(None); units + 1].into());
        let known = &lines[position.min(units)];
        known.get().unwrap_or_else(|| {
            // SAFETY: the code is alive.
            let number =
                unsafe { ffi::PyCode_Addr2Line(self.object.cast(), 2 * position as c_int) };
            known.set(Some(self.numbered(number)));
            self.numbered(number)
        })
    }

    pub(crate) fn blocks(self) -> &'py [Block] {
        self.notes.blocks.get_or_init(|| Block::all_in(&self.bytecode()))
    }

    /// How many values are on the stack as the instruction at `position` begins.
    pub(super) fn depth_at(self, position: usize) -> usize {
        let most = self.notes.layout.stack_size as usize;
        let depths = self.notes.depths.get_or_init(|| self.bytecode().depths());
        depths.get(position).map_or(most, |&depth| most.min(depth as usize))
    }

    pub(super) fn bytecode(self) -> Bytecode<'py> {
        // SAFETY: the code is alive. The first is a new reference, and the second is borrowed.
        let (code, table) = unsafe {
            let code = Bound::from_owned_ptr_or_err(self.py, ta_code_bytes(self.object));
            (code.ok(), Bound::from_borrowed_ptr(self.py, self.notes.layout.exception_table))
        };
        fn bytes<'a>(object: Option<&'a Bound<'_, PyAny>>) -> &'a [u8] {
            object.and_then(|object| object.cast::<PyBytes>().ok()).map_or(&[], |b| b.as_bytes())
        }
        Bytecode::decode(self.py, bytes(code.as_ref()), bytes(Some(&table)))
    }

    fn numbered(self, number: c_int) -> &'static Line {
        let number = if number > 0 { number } else { self.notes.layout.first_line };
        LINES.write(self.py).get(self.notes.file, number as u32, self.notes.function)
    }

    fn slot_kind(self, slot: usize) -> u8 {
        // SAFETY: there is a kind for each slot.
        if slot < self.slots() { unsafe { *self.notes.layout.slot_kinds.add(slot) } } else { FREE }
    }

    fn item(self, tuple: *mut PyObject, index: usize) -> Option<Bound<'py, PyAny>> {
        // SAFETY: callers pass one of the layout's tuples.
        let tuple = unsafe { Borrowed::from_ptr(self.py, tuple).cast_unchecked::<PyTuple>() };
        tuple.as_slice().get(index).cloned()
    }
}

#[cold]
unsafe fn annotate(py: Python<'_>, object: *mut PyObject) -> Option<&Notes> {
    // SAFETY: the caller passes a code object, and the shim fills every field.
    let (file, function, layout) = unsafe {
        let mut layout: Layout = std::mem::zeroed();
        ta_code_layout(object, &mut layout);
        let text = |string| intern(&Borrowed::from_ptr(py, string));
        (text(layout.file), text(layout.name), layout)
    };
    let origin = Origin::of(py, file);
    let role = match function {
        "__enter__" | "__aenter__" => Role::Enter,
        "enter_context" | "enter_async_context" => Role::EnterOnStack,
        _ => Role::Other,
    };
    let (lines, blocks, depths) = Default::default();
    let notes = Box::new(Notes { layout, origin, role, file, function, lines, blocks, depths });
    let notes = Box::into_raw(notes);
    // SAFETY: the code object takes the box over, or else we take it back.
    unsafe {
        if ta_code_set_extra(object, EXTRA_INDEX.load(Relaxed), notes.cast()) == 0 {
            return notes.as_ref();
        }
        ffi::PyErr_Clear();
        drop(Box::from_raw(notes));
    }
    None
}

fn intern(string: &Bound<'_, PyAny>) -> &'static str {
    // A path that is not UTF-8 makes an exception object on the way to its lossy form.
    let _paused = crate::python::cpython::gil::CollectorPaused::new(string.py());
    let text = string.cast::<PyString>().map(|string| string.to_string_lossy()).unwrap_or_default();
    LINES.write(string.py()).name(&text)
}

pub(crate) fn first_line(code: &Bound<'_, PyCode>) -> Option<&'static Line> {
    // SAFETY: the argument keeps the code alive.
    unsafe { Code::of(code.py(), code.as_ptr()) }.map(|code| code.numbered(0))
}

/// The innermost line that is the user's, or failing that a library's other than torch.
/// `trusted_file` counts as the user's even if it is installed.
#[inline]
pub(crate) fn user_line(py: Python<'_>, trusted_file: Option<&'static str>) -> &'static Line {
    let mut best: Option<(Frame, Code)> = None;
    for frame in Thread::attached(py).frames() {
        let Some(code) = frame.code(py) else { continue };
        let is_trusted = trusted_file.is_some_and(|file| std::ptr::eq(file, code.notes.file));
        if code.origin() == Origin::User || is_trusted {
            return code.line(frame.position());
        }
        if best.is_none_or(|(_, best)| best.origin() == Origin::Internal) {
            best = Some((frame, code));
        }
    }
    match best {
        Some((frame, code)) => code.line(frame.position()),
        None => LINES.write(py).get("<native code>", 0, ""),
    }
}

/// Every line of the stack, innermost first.
pub(crate) fn user_stack(py: Python<'_>) -> Box<[&'static Line]> {
    let line = |frame: Frame| Some(frame.code(py)?.line(frame.position()));
    Thread::attached(py).frames().filter_map(line).collect()
}
