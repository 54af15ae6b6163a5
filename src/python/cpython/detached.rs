//! Tells where the calling thread is without the GIL, as an allocator must.
//!
//! A thread's frames cannot change while it is in a native call, and they keep their code objects
//! alive. Nothing here touches a reference count, or reads what another thread may write.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::slice;
use std::sync::Arc;

use pyo3::ffi::PyObject;
use rustc_hash::FxHashMap;

use super::code::Origin;
use super::frame::Frame;
use super::line_table;
use crate::profile::Place;
use crate::sys::assert_layout;

/// A program that compiles code as it runs has no end of it.
const MOST_KNOWN: usize = 4096;

/// Mirrors `Text` in frames.c: the characters of a string or of bytes, each `width` bytes wide.
#[repr(C)]
struct Text {
    start: *const u8,
    bytes: usize,
    width: usize,
}

/// Mirrors `Identity` in frames.c.
#[repr(C)]
struct Identity {
    file: Text,
    function: Text,
    line_table: Text,
    first_line: c_int,
}

assert_layout!(Text, 24, start: 0, bytes: 8, width: 16);
assert_layout!(Identity, 80, file: 0, function: 24, line_table: 48, first_line: 72);

unsafe extern "C" {
    fn ta_code_identity(code: *mut PyObject, identity: *mut Identity);
}

/// What this thread has worked out about a code object. Nothing tells it when one is freed and its
/// address reused, so it keeps copies to compare.
struct Known {
    raw_file: Box<[u8]>,
    file: Arc<str>,
    origin: Origin,
    lines: Option<Lines>,
}

struct Lines {
    raw_function: Box<[u8]>,
    raw_table: Box<[u8]>,
    first_line: c_int,
    function: Arc<str>,
    numbers: Box<[u32]>,
    places: FxHashMap<u32, Place>,
}

thread_local! {
    static KNOWN: RefCell<FxHashMap<usize, Known>> = RefCell::default();
}

/// As `user_line` chooses, and with the line's origin. `None` if there are no frames.
pub(crate) fn user_place<'call>(
    frames: impl Iterator<Item = Frame<'call>>,
    trusted_file: &str,
) -> Option<(Place, Origin)> {
    let choose = |cache: &RefCell<FxHashMap<usize, Known>>| {
        let cache = &mut *cache.try_borrow_mut().ok()?;
        let mut best: Option<(Frame, Origin)> = None;
        for frame in frames {
            let known = Known::of(cache, frame, &Identity::of(frame));
            if known.origin == Origin::User || *known.file == *trusted_file {
                best = Some((frame, Origin::User));
                break;
            }
            if best.is_none_or(|(_, origin)| origin == Origin::Internal) {
                best = Some((frame, known.origin));
            }
        }
        let (frame, origin) = best?;
        let identity = Identity::of(frame);
        Some((Known::of(cache, frame, &identity).place(&identity, frame.position()), origin))
    };
    KNOWN.try_with(choose).ok()?
}

impl Known {
    fn of<'a>(
        cache: &'a mut FxHashMap<usize, Self>,
        frame: Frame,
        code: &Identity,
    ) -> &'a mut Self {
        if cache.len() >= MOST_KNOWN {
            cache.clear();
        }
        match cache.entry(frame.code_address()) {
            Entry::Occupied(it) if *it.get().raw_file == *code.file.raw() => it.into_mut(),
            entry => {
                let (raw_file, file) = (code.file.raw().into(), code.file.decode());
                let known = Self { raw_file, origin: Origin::of(&file), file, lines: None };
                entry.insert_entry(known).into_mut()
            }
        }
    }

    fn place(&mut self, code: &Identity, position: usize) -> Place {
        self.lines.take_if(|lines| {
            lines.first_line != code.first_line
                || *lines.raw_function != *code.function.raw()
                || *lines.raw_table != *code.line_table.raw()
        });
        let lines = self.lines.get_or_insert_with(|| Lines {
            raw_function: code.function.raw().into(),
            raw_table: code.line_table.raw().into(),
            first_line: code.first_line,
            function: code.function.decode(),
            numbers: line_table::decode(code.line_table.raw(), code.first_line),
            places: FxHashMap::default(),
        });
        let number = lines.numbers.get(position).copied().filter(|&number| number > 0);
        let number = number.unwrap_or(code.first_line as u32);
        let new = || Place::new(self.file.clone(), number, lines.function.clone());
        lines.places.entry(number).or_insert_with(new).clone()
    }
}

impl Identity {
    /// Valid while the frame is.
    fn of(frame: Frame) -> Self {
        // SAFETY: the frame keeps its code alive, and the shim fills every field.
        unsafe {
            let mut identity = std::mem::zeroed();
            ta_code_identity(frame.code_address() as *mut PyObject, &mut identity);
            identity
        }
    }
}

impl Text {
    fn raw(&self) -> &[u8] {
        // SAFETY: the code object keeps its strings alive, and they never change.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }

    /// As PyO3's `to_string_lossy`, which has a mark for each of a lone surrogate's three bytes.
    fn decode(&self) -> Arc<str> {
        let mut text = String::new();
        for unit in self.raw().chunks_exact(self.width) {
            let value = unit.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte));
            match char::from_u32(value) {
                Some(character) => text.push(character),
                None => text.extend([char::REPLACEMENT_CHARACTER; 3]),
            }
        }
        text.into()
    }
}
