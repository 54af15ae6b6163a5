//! What is worked out once for each code object, and kept with it.

use std::any::Any;
use std::cell::OnceCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::rc::Rc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCode, PyString};
use torcharena_core::leaks::{Line, Lines};
use torcharena_core::profile::Place;

use super::bytecode::{self, Instruction};
use super::gil::{CollectorPaused, Gil};
use super::layout::{Layout, ta_code_layout};

const CELL: u8 = 0x40;
const FREE: u8 = 0x80;

unsafe extern "C" {
    fn PyCode_GetCode(code: *mut PyObject) -> *mut PyObject;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// torch and the code that it generates, this package and `contextlib`.
    Internal,
    /// Other installed packages, and the standard library.
    Library,
    User,
}

/// Path prefixes, by which a file's [`Origin`] is known.
pub struct CodeFolders {
    pub internal: Vec<String>,
    pub library: Vec<String>,
}

static FOLDERS: OnceLock<CodeFolders> = OnceLock::new();

impl Origin {
    pub fn of(file: &str) -> Self {
        let is_under = |paths: &[String]| paths.iter().any(|path| file.starts_with(path));
        match FOLDERS.get() {
            Some(folders) if is_under(&folders.internal) => Self::Internal,
            _ if is_inductors(file) => Self::Internal,
            Some(folders) if is_under(&folders.library) => Self::Library,
            _ => Self::User,
        }
    }
}

/// Wherever its cache is, Inductor keeps the code with the key `cxy...` in `xy/cxy....py`.
fn is_inductors(file: &str) -> bool {
    let mut parts = file.strip_suffix(".py").unwrap_or_default().rsplit('/');
    let key = parts.next().filter(|key| key.len() == 52 && key.starts_with('c'));
    key.is_some_and(|key| key.get(1..3) == parts.next())
}

/// The part that a function may play in entering a context manager for its caller.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Enter,
    /// `ExitStack.enter_context` and its like.
    EnterOnStack,
    Other,
}

struct CodeInfo {
    layout: ManuallyDrop<Layout>,
    origin: Origin,
    role: Role,
    file: Rc<str>,
    function: Rc<str>,
    lazy: Lazy,
}

#[derive(Default)]
struct Lazy {
    lines: OnceCell<Box<[OnceCell<Line>]>>,
    line_numbers: OnceCell<Box<[u32]>>,
    analysis: OnceCell<Box<dyn Any>>,
    depths: OnceCell<Vec<u32>>,
}

static EXTRA_INDEX: AtomicIsize = AtomicIsize::new(-1);
// SAFETY: lines are copied and dropped only under the GIL.
static LINES: Gil<Lines> = unsafe { Gil::with_counts(Lines::new()) };

pub fn prepare(py: Python<'_>, folders: CodeFolders) -> PyResult<()> {
    unsafe extern "C" fn free(info: *mut c_void) {
        if !info.is_null() {
            // SAFETY: `annotate` boxed it, and its code object is going.
            drop(unsafe { Box::from_raw(info.cast::<CodeInfo>()) });
        }
    }
    // SAFETY: the GIL is held.
    let index = unsafe { ffi::PyUnstable_Eval_RequestCodeExtraIndex(free) };
    if index < 0 {
        return Err(PyImportError::new_err("other extensions have taken every code-object slot"));
    }
    EXTRA_INDEX.store(index, Relaxed);
    FOLDERS.get_or_init(|| folders);
    bytecode::load_opcodes(py)
}

/// No method makes an object that the collector tracks, so all are safe inside `tp_alloc`.
#[derive(Clone, Copy)]
pub struct Code<'py> {
    py: Python<'py>,
    object: *mut PyObject,
    info: &'py CodeInfo,
}

impl<'py> Code<'py> {
    /// # Safety
    /// `object` must be a code object that outlives the result.
    #[inline]
    pub(super) unsafe fn of(py: Python<'py>, object: *mut PyObject) -> Option<Self> {
        let mut known = ptr::null_mut();
        // SAFETY: the extra slot holds null or our info, which live as long as the code.
        let info = unsafe {
            ffi::PyUnstable_Code_GetExtra(object, EXTRA_INDEX.load(Relaxed), &mut known);
            known.cast::<CodeInfo>().as_ref().or_else(|| annotate(py, object))?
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

    pub fn origin(self) -> Origin {
        self.info.origin
    }

    pub fn role(self) -> Role {
        self.info.role
    }

    pub fn is_generator(self) -> bool {
        self.info.layout.flags & (ffi::CO_GENERATOR | ffi::CO_ASYNC_GENERATOR) != 0
    }

    pub fn is_async_generator(self) -> bool {
        self.info.layout.flags & ffi::CO_ASYNC_GENERATOR != 0
    }

    pub fn can_suspend(self) -> bool {
        self.is_generator() || self.info.layout.flags & ffi::CO_COROUTINE != 0
    }

    pub fn is_function(self) -> bool {
        self.info.layout.flags & ffi::CO_OPTIMIZED != 0
    }

    pub fn slots(self) -> usize {
        self.info.layout.slots as usize
    }

    pub fn slot_name(self, index: usize) -> Rc<str> {
        let names = self.info.layout.slot_names.bind(self.py).as_slice();
        names.get(index).map(text).unwrap_or_default()
    }

    pub fn is_cell(self, slot: usize) -> bool {
        self.slot_kind(slot) & (CELL | FREE) != 0
    }

    pub(super) fn is_nonlocal(self, slot: usize) -> bool {
        self.slot_kind(slot) & FREE != 0
    }

    pub fn name(self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.names().get(index).cloned()
    }

    pub(super) fn name_text(self, index: usize) -> Rc<str> {
        self.names().get(index).map(text).unwrap_or_default()
    }

    pub(super) fn names(self) -> &'py [Bound<'py, PyAny>] {
        self.info.layout.names.bind(self.py).as_slice()
    }

    pub(super) fn constant(self, index: usize) -> Option<Bound<'py, PyAny>> {
        self.info.layout.constants.bind(self.py).as_slice().get(index).cloned()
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
    pub fn line(self, position: usize) -> &'py Line {
        let units = self.info.layout.length as usize;
        let lines = self.info.lazy.lines.get_or_init(|| vec![OnceCell::new(); units + 1].into());
        lines[position.min(units)].get_or_init(|| self.numbered(self.line_number(position)))
    }

    /// Zero for an instruction that belongs to no line.
    pub(super) fn line_number(self, position: usize) -> u32 {
        let numbers = self.info.lazy.line_numbers.get_or_init(|| self.info.layout.line_numbers());
        numbers.get(position).copied().unwrap_or(0)
    }

    /// Keeps what a higher module works out about the code. There is room for one type.
    #[inline]
    pub(super) fn analysis<T: Any>(self, analyse: impl FnOnce() -> T) -> Option<&'py T> {
        self.info.lazy.analysis.get_or_init(|| Box::new(analyse())).downcast_ref()
    }

    /// How many values are on the stack as the instruction at `position` begins.
    pub(super) fn depth_at(self, position: usize) -> usize {
        let most = self.info.layout.stack_size as usize;
        let depths = self.info.lazy.depths.get_or_init(|| bytecode::depths(&self.bytecode()));
        depths.get(position).map_or(most, |&depth| most.min(depth as usize))
    }

    pub(super) fn bytecode(self) -> Vec<Instruction> {
        // SAFETY: the code is alive, and the result is a new reference.
        let code = unsafe { Bound::from_owned_ptr_or_err(self.py, PyCode_GetCode(self.object)) };
        let Ok(Ok(code)) = code.map(Bound::cast_into::<PyBytes>) else { return Vec::new() };
        bytecode::decode(code.as_bytes(), self.info.layout.exception_table.as_bytes(self.py))
    }

    fn numbered(self, number: u32) -> Line {
        let number = if number > 0 { number } else { self.info.layout.first_line as u32 };
        LINES.write(self.py).get(&self.info.file, number, &self.info.function)
    }

    fn slot_kind(self, slot: usize) -> u8 {
        self.info.layout.slot_kinds.as_bytes(self.py).get(slot).copied().unwrap_or(FREE)
    }
}

#[cold]
unsafe fn annotate(py: Python<'_>, object: *mut PyObject) -> Option<&CodeInfo> {
    // SAFETY: the caller passes a code object, and the layout is freed with it.
    let layout = unsafe { ta_code_layout(object) };
    let (file, function) = (text(layout.file.bind(py)), text(layout.function.bind(py)));
    let origin = Origin::of(&file);
    let role = match &*function {
        "__enter__" | "__aenter__" => Role::Enter,
        "enter_context" | "enter_async_context" => Role::EnterOnStack,
        _ => Role::Other,
    };
    let info = CodeInfo { layout, origin, role, file, function, lazy: Lazy::default() };
    let info = Box::into_raw(Box::new(info));
    // SAFETY: the code object takes the box over, or else we take it back.
    unsafe {
        if ffi::PyUnstable_Code_SetExtra(object, EXTRA_INDEX.load(Relaxed), info.cast()) == 0 {
            return info.as_ref();
        }
        ffi::PyErr_Clear();
        drop(Box::from_raw(info));
    }
    None
}

fn text(string: &Bound<'_, PyAny>) -> Rc<str> {
    // A path that is not UTF-8 makes an exception object on the way to its lossy form.
    let _paused = CollectorPaused::new(string.py());
    string.cast::<PyString>().map(|string| string.to_string_lossy()).unwrap_or_default().into()
}

pub fn first_line(code: &Bound<'_, PyCode>) -> Option<Line> {
    // SAFETY: the argument keeps the code alive.
    unsafe { Code::of(code.py(), code.as_ptr()) }.map(|code| code.numbered(0))
}

pub(super) fn line_at(py: Python<'_>, place: &Place) -> Line {
    LINES.write(py).get(&(*place.file).into(), place.number, &(*place.function).into())
}

/// Stands in where no Python code is running.
pub(super) fn native_line(py: Python<'_>) -> Line {
    LINES.write(py).get(&"<native code>".into(), 0, &"".into())
}
