//! What is worked out once for each code object, and kept with it.

use std::any::Any;
use std::cell::OnceCell;
use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCode, PyString, PyTuple};

use super::bytecode::{self, Bytecode};
use super::gil::{AnyThreadWithGil, CollectorPaused, Gil};
use super::line_table;
use crate::leaks::{Line, Lines};
use crate::sys::assert_layout;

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
    line_table: *mut PyObject,
}

assert_layout!(
    Layout, 88, file: 0, name: 8, slot_names: 16, names: 24, constants: 32, exception_table: 40,
    slot_kinds: 48, slots: 56, stack_size: 60, flags: 64, first_line: 68, length: 72, line_table: 80
);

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

/// Path prefixes, by which a file's [`Origin`] is known.
pub(crate) struct CodeFolders {
    pub(crate) internal: Vec<String>,
    pub(crate) library: Vec<String>,
}

static FOLDERS: OnceLock<CodeFolders> = OnceLock::new();

impl Origin {
    pub(crate) fn of(file: &str) -> Self {
        let is_under = |paths: &[String]| paths.iter().any(|path| file.starts_with(path));
        match FOLDERS.get() {
            Some(folders) if is_under(&folders.internal) => Self::Internal,
            Some(folders) if is_under(&folders.library) => Self::Library,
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

struct CodeInfo {
    layout: Layout,
    origin: Origin,
    role: Role,
    file: Rc<str>,
    function: Rc<str>,
    lines: OnceCell<Box<[OnceCell<Line>]>>,
    line_numbers: OnceCell<Box<[u32]>>,
    analysis: OnceCell<Box<dyn Any>>,
    depths: OnceCell<Vec<u32>>,
}

static EXTRA_INDEX: AtomicIsize = AtomicIsize::new(-1);
static LINES: Gil<Lines> = Gil::new(Lines::new());

// SAFETY: lines are copied and dropped only under the GIL.
unsafe impl AnyThreadWithGil for Lines {}

pub(crate) fn prepare(py: Python<'_>, folders: CodeFolders) -> PyResult<()> {
    unsafe extern "C" fn free(info: *mut c_void) {
        if !info.is_null() {
            // SAFETY: `annotate` boxed it, and its code object is going.
            drop(unsafe { Box::from_raw(info.cast::<CodeInfo>()) });
        }
    }
    // SAFETY: the GIL is held.
    let index = unsafe { ta_code_extra_index(free) };
    if index < 0 {
        return Err(PyImportError::new_err("other extensions have taken every code-object slot"));
    }
    EXTRA_INDEX.store(index, Relaxed);
    FOLDERS.get_or_init(|| folders);
    bytecode::load_opcodes(py)
}

/// No method makes an object that the collector tracks, so all are safe inside `tp_alloc`.
#[derive(Clone, Copy)]
pub(crate) struct Code<'py> {
    py: Python<'py>,
    object: *mut PyObject,
    info: &'py CodeInfo,
}

impl<'py> Code<'py> {
    /// # Safety
    /// `object` must be a code object that outlives the result.
    #[inline]
    pub(super) unsafe fn of(py: Python<'py>, object: *mut PyObject) -> Option<Self> {
        // SAFETY: the extra slot holds null or our info, which live as long as the code.
        let info = unsafe {
            let known = ta_code_extra(object, EXTRA_INDEX.load(Relaxed)).cast::<CodeInfo>();
            known.as_ref().or_else(|| annotate(py, object))?
        };
        Some(Self { py, object, info })
    }

    pub(super) fn py(self) -> Python<'py> {
        self.py
    }

    pub(super) fn address(self) -> usize {
        self.object as usize
    }

    pub(super) fn function(self) -> &'py str {
        &self.info.function
    }

    pub(crate) fn origin(self) -> Origin {
        self.info.origin
    }

    pub(crate) fn role(self) -> Role {
        self.info.role
    }

    pub(crate) fn is_generator(self) -> bool {
        self.info.layout.flags & (ffi::CO_GENERATOR | ffi::CO_ASYNC_GENERATOR) != 0
    }

    pub(crate) fn can_suspend(self) -> bool {
        self.is_generator() || self.info.layout.flags & ffi::CO_COROUTINE != 0
    }

    pub(crate) fn is_function(self) -> bool {
        self.info.layout.flags & ffi::CO_OPTIMIZED != 0
    }

    pub(crate) fn slots(self) -> usize {
        self.info.layout.slots as usize
    }

    pub(crate) fn slot_name(self, index: usize) -> Rc<str> {
        self.item(self.info.layout.slot_names, index).map(|name| text(&name)).unwrap_or_default()
    }

    pub(crate) fn is_cell(self, slot: usize) -> bool {
        self.slot_kind(slot) & (CELL | FREE) != 0
    }

    pub(super) fn is_nonlocal(self, slot: usize) -> bool {
        self.slot_kind(slot) & FREE != 0
    }

    pub(crate) fn name(self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.item(self.info.layout.names, index)
    }

    pub(super) fn name_text(self, index: usize) -> Rc<str> {
        self.name(index).map(|name| text(&name)).unwrap_or_default()
    }

    pub(super) fn names(self) -> usize {
        (0..).take_while(|&index| self.name(index).is_some()).count()
    }

    pub(super) fn constant(self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.item(self.info.layout.constants, index)
    }

    pub(super) fn nested(self, constant: usize) -> Option<Self> {
        let code = self.constant(constant)?.cast_into::<PyCode>().ok()?;
        // SAFETY: this code object keeps its constants alive.
        unsafe { Self::of(self.py, code.as_ptr()) }
    }

    pub(super) fn file(self) -> &'py str {
        &self.info.file
    }

    #[inline]
    pub(crate) fn line(self, position: usize) -> &'py Line {
        let units = self.info.layout.length as usize;
        let lines = self.info.lines.get_or_init(|| vec![OnceCell::new(); units + 1].into());
        lines[position.min(units)].get_or_init(|| self.numbered(self.line_number(position)))
    }

    /// Zero for an instruction that belongs to no line.
    pub(super) fn line_number(self, position: usize) -> u32 {
        let numbers = self.info.line_numbers.get_or_init(|| {
            // SAFETY: the code keeps its table alive.
            let table = unsafe { Borrowed::from_ptr(self.py, self.info.layout.line_table) };
            line_table::decode(bytes(Some(&table)), self.info.layout.first_line)
        });
        numbers.get(position).copied().unwrap_or(0)
    }

    /// Keeps what a higher module works out about the code. There is room for one type.
    #[inline]
    pub(super) fn analysis<T: Any>(self, analyse: impl FnOnce() -> T) -> Option<&'py T> {
        self.info.analysis.get_or_init(|| Box::new(analyse())).downcast_ref()
    }

    /// How many values are on the stack as the instruction at `position` begins.
    pub(super) fn depth_at(self, position: usize) -> usize {
        let most = self.info.layout.stack_size as usize;
        let depths = self.info.depths.get_or_init(|| self.bytecode().depths());
        depths.get(position).map_or(most, |&depth| most.min(depth as usize))
    }

    pub(super) fn bytecode(self) -> Bytecode<'py> {
        // SAFETY: the code is alive. The first is a new reference, and the second is borrowed.
        let (code, table) = unsafe {
            let code = Bound::from_owned_ptr_or_err(self.py, ta_code_bytes(self.object));
            (code.ok(), Bound::from_borrowed_ptr(self.py, self.info.layout.exception_table))
        };
        Bytecode::decode(self.py, bytes(code.as_ref()), bytes(Some(&table)))
    }

    fn numbered(self, number: u32) -> Line {
        let number = if number > 0 { number } else { self.info.layout.first_line as u32 };
        LINES.write(self.py).get(&self.info.file, number, &self.info.function)
    }

    fn slot_kind(self, slot: usize) -> u8 {
        // SAFETY: there is a kind for each slot.
        if slot < self.slots() { unsafe { *self.info.layout.slot_kinds.add(slot) } } else { FREE }
    }

    fn item(self, tuple: *mut PyObject, index: usize) -> Option<Bound<'py, PyAny>> {
        // SAFETY: callers pass one of the layout's tuples.
        let tuple = unsafe { Borrowed::from_ptr(self.py, tuple).cast_unchecked::<PyTuple>() };
        tuple.as_slice().get(index).cloned()
    }
}

#[cold]
unsafe fn annotate(py: Python<'_>, object: *mut PyObject) -> Option<&CodeInfo> {
    // SAFETY: the caller passes a code object, and the shim fills every field.
    let (file, function, layout) = unsafe {
        let mut layout: Layout = std::mem::zeroed();
        ta_code_layout(object, &mut layout);
        let text = |string| text(&Borrowed::from_ptr(py, string));
        (text(layout.file), text(layout.name), layout)
    };
    let origin = Origin::of(&file);
    let role = match &*function {
        "__enter__" | "__aenter__" => Role::Enter,
        "enter_context" | "enter_async_context" => Role::EnterOnStack,
        _ => Role::Other,
    };
    let (lines, line_numbers, analysis, depths) = Default::default();
    let info = Box::new(CodeInfo {
        layout,
        origin,
        role,
        file,
        function,
        lines,
        line_numbers,
        analysis,
        depths,
    });
    let info = Box::into_raw(info);
    // SAFETY: the code object takes the box over, or else we take it back.
    unsafe {
        if ta_code_set_extra(object, EXTRA_INDEX.load(Relaxed), info.cast()) == 0 {
            return info.as_ref();
        }
        ffi::PyErr_Clear();
        drop(Box::from_raw(info));
    }
    None
}

fn bytes<'a>(object: Option<&'a Bound<'_, PyAny>>) -> &'a [u8] {
    object.and_then(|object| object.cast::<PyBytes>().ok()).map_or(&[], |bytes| bytes.as_bytes())
}

fn text(string: &Bound<'_, PyAny>) -> Rc<str> {
    // A path that is not UTF-8 makes an exception object on the way to its lossy form.
    let _paused = CollectorPaused::new(string.py());
    string.cast::<PyString>().map(|string| string.to_string_lossy()).unwrap_or_default().into()
}

pub(crate) fn first_line(code: &Bound<'_, PyCode>) -> Option<Line> {
    // SAFETY: the argument keeps the code alive.
    unsafe { Code::of(code.py(), code.as_ptr()) }.map(|code| code.numbered(0))
}

/// Stands in where no Python code is running.
pub(super) fn native_line(py: Python<'_>) -> Line {
    LINES.write(py).get(&"<native code>".into(), 0, &"".into())
}
