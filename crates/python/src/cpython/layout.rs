//! The fields of a code object, read in place and without the GIL.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::{iter, slice};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};

/// Mirrors `Layout` in frames.c.
#[repr(C)]
pub(super) struct Layout {
    pub file: Py<PyString>,
    pub function: Py<PyString>,
    pub slot_names: Py<PyTuple>,
    pub names: Py<PyTuple>,
    pub constants: Py<PyTuple>,
    pub slot_kinds: Py<PyBytes>,
    pub exception_table: Py<PyBytes>,
    line_table: Py<PyBytes>,
    pub slots: c_int,
    pub stack_size: c_int,
    pub flags: c_int,
    pub first_line: c_int,
    pub length: c_int,
}

unsafe extern "C" {
    /// The result borrows its objects from the code, and must not be used once that has gone.
    pub(super) fn ta_code_layout(code: *mut PyObject) -> ManuallyDrop<Layout>;
}

impl Layout {
    pub fn line_table(&self) -> &[u8] {
        let table = self.line_table.as_ptr();
        // SAFETY: the object is alive, and bytes never change.
        unsafe {
            slice::from_raw_parts(ffi::PyBytes_AS_STRING(table).cast(), ffi::Py_SIZE(table) as _)
        }
    }

    /// The line number of each code unit, or zero where the compiler gave it none. It takes one
    /// pass, where `PyCode_Addr2Line` starts from the top for each position.
    pub fn line_numbers(&self) -> Box<[u32]> {
        let (mut numbers, mut line) = (Vec::new(), i64::from(self.first_line));
        // Only the first byte of an entry sets bit 7. It holds the entry's form and its length.
        for entry in self.line_table().chunk_by(|_, next| next & 128 == 0) {
            let (form, units) = (entry[0] >> 3 & 15, usize::from(entry[0] & 7) + 1);
            line += match form {
                10..=12 => i64::from(form - 10),
                13 | 14 => signed_varint(&entry[1..]),
                _ => 0,
            };
            let number = if form == 15 { 0 } else { u32::try_from(line).unwrap_or(0) };
            numbers.extend(iter::repeat_n(number, units));
        }
        numbers.into()
    }
}

/// Groups of six bits, lowest first, of which all but the last set bit 6. Bit 0 is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let groups = bytes.split_inclusive(|byte| byte & 64 == 0).next().unwrap_or_default();
    let value = groups.iter().take(6).rfold(0, |n, byte| n << 6 | i64::from(byte & 63));
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
