//! Tells where the calling thread is without the GIL, as an allocator must.
//!
//! A thread's frames cannot change while it is in a native call, and they keep their code objects
//! alive. Nothing here touches a reference count, or reads what another thread may write.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::ffi::c_int;
use std::slice;
use std::sync::Arc;

use pyo3::types::PyString;
use pyo3::{Py, ffi};
use rustc_hash::FxHashMap;
use torcharena_core::profile::{Place, Source};
use torcharena_core::thresholds::MOST_KNOWN_CODE;

use super::code::Origin;
use super::frame::{Frame, ThisThread};
use super::layout::{Layout, ta_code_layout};
use super::starter::starter;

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

/// By the code's address.
type Cache = FxHashMap<usize, Known>;

thread_local! {
    static KNOWN: RefCell<Cache> = RefCell::default();
}

pub struct Located {
    /// As `user_line` chooses.
    pub place: Place,
    pub origin: Origin,
    /// The innermost line of a library other than torch that the user's `place` has led to.
    pub library_place: Option<Place>,
}

impl Located {
    pub fn source(self) -> Source {
        Source { place: Some(self.place), library_place: self.library_place, ..Source::default() }
    }
}

/// `None` if there are no frames.
pub fn locate(thread: ThisThread, trusted_file: &str) -> Option<Located> {
    // SAFETY: a frame keeps its code alive.
    let layout = |frame: Frame| unsafe { ta_code_layout(frame.code_address() as _) };
    let choose = |cache: &RefCell<Cache>| {
        let cache = &mut *cache.try_borrow_mut().ok()?;
        let (mut user, mut library, mut internal) = (None, None, None);
        for frame in thread.frames() {
            let known = Known::of(cache, frame, &layout(frame));
            if known.origin == Origin::User || *known.file == *trusted_file {
                user = Some(frame);
                break;
            }
            match known.origin {
                Origin::Library => library = library.or(Some(frame)),
                _ => internal = Some(frame),
            }
        }
        let mut place = |frame: Frame| {
            let code = layout(frame);
            Known::of(cache, frame, &code).place(&code, frame.position())
        };
        let (place, origin, library_place) =
            match (user.map(&mut place).or_else(starter), library.map(&mut place)) {
                (Some(user), library) => (user, Origin::User, library),
                (None, Some(library)) => (library, Origin::Library, None),
                (None, None) => (place(internal?), Origin::Internal, None),
            };
        Some(Located { place, origin, library_place })
    };
    KNOWN.try_with(choose).ok()?
}

impl Known {
    fn of<'a>(cache: &'a mut Cache, frame: Frame, code: &Layout) -> &'a mut Self {
        if cache.len() >= MOST_KNOWN_CODE {
            cache.clear();
        }
        match cache.entry(frame.code_address()) {
            Entry::Occupied(old) if *old.get().raw_file == *raw(&code.file) => old.into_mut(),
            entry => {
                let (raw_file, file) = (raw(&code.file).into(), decode(&code.file));
                let known = Self { raw_file, origin: Origin::of(&file), file, lines: None };
                entry.insert_entry(known).into_mut()
            }
        }
    }

    fn place(&mut self, code: &Layout, position: usize) -> Place {
        self.lines.take_if(|lines| {
            lines.first_line != code.first_line
                || *lines.raw_function != *raw(&code.function)
                || *lines.raw_table != *code.line_table()
        });
        let lines = self.lines.get_or_insert_with(|| Lines {
            raw_function: raw(&code.function).into(),
            raw_table: code.line_table().into(),
            first_line: code.first_line,
            function: decode(&code.function),
            numbers: code.line_numbers(),
            places: FxHashMap::default(),
        });
        let number = lines.numbers.get(position).copied().filter(|&number| number > 0);
        let number = number.unwrap_or(code.first_line as u32);
        let new = || Place::new(self.file.clone(), number, lines.function.clone());
        lines.places.entry(number).or_insert_with(new).clone()
    }
}

/// How many bytes each of a string's characters takes.
fn width(string: &Py<PyString>) -> usize {
    // SAFETY: the string is alive, and its kind never changes.
    unsafe { ffi::PyUnicode_KIND(string.as_ptr()) as usize }
}

fn raw(string: &Py<PyString>) -> &[u8] {
    // SAFETY: as above, and nor do its characters.
    unsafe {
        let bytes = ffi::PyUnicode_GET_LENGTH(string.as_ptr()) as usize * width(string);
        slice::from_raw_parts(ffi::PyUnicode_DATA(string.as_ptr()).cast(), bytes)
    }
}

/// As PyO3's `to_string_lossy`, which has a mark for each of a lone surrogate's three bytes.
fn decode(string: &Py<PyString>) -> Arc<str> {
    let mut text = String::new();
    for unit in raw(string).chunks_exact(width(string)) {
        let value = unit.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte));
        match char::from_u32(value) {
            Some(character) => text.push(character),
            None => text.extend([char::REPLACEMENT_CHARACTER; 3]),
        }
    }
    text.into()
}
