//! Recognises loops that cannot be empty, context managers that swallow no exception, and
//! generators that are used up at once.
//!
//! Not recognising one at worst keeps a tensor until its name is reused.

use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

use super::callees::{Callees, Kind};
use crate::cpython::bytecode::Instruction;
use crate::cpython::code::Code;

/// `before` is the code that leads up to a generator expression.
pub(super) fn generator_is_consumed(callees: Callees, before: &[Instruction]) -> bool {
    // The called function comes first, with a null before it or, from 3.13, after it.
    let [.., first, second] = before else { return false };
    let callee = match (first.name, second.name) {
        ("PUSH_NULL", _) => second,
        (_, "PUSH_NULL") => first,
        _ => return false,
    };
    callee.global_read().is_some_and(|name| callees.is(vec![name], Kind::Consumes))
}

/// `before` is the straight-line code that leads up to a `for` loop.
pub(super) fn loop_is_never_empty(callees: Callees, before: &[Instruction]) -> bool {
    let mut steps = before.iter().rev().filter(|it| !matches!(it.name, "PRECALL" | "PUSH_NULL"));
    let constant = |load: &Instruction| callees.code.constant(load.argument);
    let is_positive = |load: &Instruction| match load.name {
        "LOAD_SMALL_INT" => load.argument > 0,
        "LOAD_CONST" => constant(load)
            .is_some_and(|it| it.is_exact_instance_of::<PyInt>() && it.gt(0).unwrap_or(false)),
        _ => false,
    };
    let Some(last) = steps.nth(1) else { return false };
    match last.name {
        "BUILD_TUPLE" | "BUILD_LIST" => last.argument > 0,
        "LOAD_CONST" => {
            constant(last).is_some_and(|it| it.cast::<PyTuple>().is_ok_and(|it| !it.is_empty()))
        }
        "CALL" if last.argument == 1 => {
            steps.next().is_some_and(is_positive)
                && (steps.next().and_then(Instruction::global_read))
                    .is_some_and(|name| callees.is(vec![name], Kind::Range))
        }
        _ => false,
    }
}

/// `before` is the straight-line code that leads up to the body of a `with`.
pub(super) fn manager_never_suppresses(callees: Callees, before: &[Instruction]) -> bool {
    let code = callees.code;
    let Some(call) = manager_expression(code, before) else { return false };
    let mut steps = call.iter().filter(|it| it.name != "PUSH_NULL").peekable();
    let Some(first) = steps.next().and_then(Instruction::global_read) else { return false };
    let mut path = vec![first];
    while let Some(step) = steps.next_if(|it| matches!(it.name, "LOAD_ATTR" | "LOAD_METHOD")) {
        path.push(code.attribute_read_by(step));
    }
    // The callee and its `self` stay on the stack, unless the expression goes on after the call.
    let floor = code.depth_at(call[0].start) + 2;
    steps.peek().is_some()
        && steps.all(|it| code.depth_at(it.start) >= floor)
        && callees.is(path, Kind::NeverSuppresses)
}

fn manager_expression<'a>(code: Code, before: &'a [Instruction]) -> Option<&'a [Instruction]> {
    // From 3.14, the statement copies the manager and looks up its methods itself.
    let end = before.iter().rposition(|it| matches!(it.name, "BEFORE_WITH" | "COPY"))?;
    let base = code.depth_at(before[end].start).checked_sub(1)?;
    let start = before[..end].iter().rposition(|it| code.depth_at(it.start) <= base)?;
    Some(&before[start..end])
}
