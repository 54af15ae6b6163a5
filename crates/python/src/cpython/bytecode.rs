//! Decodes bytecode. Opcodes are known by name, so their numbers may change between versions.

use std::sync::OnceLock;

use pyo3::ffi::PyCompile_OpcodeStackEffectWithJump as stack_effect;
use pyo3::prelude::*;

struct Opcode {
    name: String,
    jumps: bool,
}

static OPCODES: OnceLock<Vec<Opcode>> = OnceLock::new();

pub(super) fn load_opcodes(py: Python<'_>) -> PyResult<()> {
    let module = py.import("opcode")?;
    let names: Vec<String> = module.getattr("opname")?.extract()?;
    let jumps: Vec<usize> = module.getattr("hasjrel")?.extract()?;
    let opcode = |(number, name)| Opcode { name, jumps: jumps.contains(&number) };
    OPCODES.get_or_init(|| names.into_iter().enumerate().map(opcode).collect());
    Ok(())
}

#[derive(Default)]
pub(super) struct Instruction {
    /// In code units, from its first `EXTENDED_ARG` to the end of its caches.
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) name: &'static str,
    pub(super) argument: usize,
    opcode: u8,
    /// The index of the instruction that it may jump to.
    pub(super) jump: Option<usize>,
    /// The index of the instruction that handles its exceptions.
    pub(super) handler: Option<usize>,
    handler_depth: usize,
}

impl Instruction {
    pub(super) fn falls_through(&self) -> bool {
        !matches!(
            self.name,
            "JUMP_FORWARD"
                | "JUMP_BACKWARD"
                | "JUMP_BACKWARD_NO_INTERRUPT"
                | "RETURN_VALUE"
                | "RETURN_CONST"
                | "RAISE_VARARGS"
                | "RERAISE"
        )
    }
}

pub(super) fn decode(code: &[u8], handlers: &[u8]) -> Vec<Instruction> {
    let opcodes = OPCODES.get().map_or(&[][..], Vec::as_slice);
    let mut all: Vec<Instruction> = Vec::new();
    let (mut start, mut argument) = (0, 0);
    for (position, unit) in code.chunks_exact(2).enumerate() {
        let name = opcodes.get(unit[0] as usize).map_or("", |opcode| &opcode.name);
        argument = argument << 8 | unit[1] as usize;
        let end = position + 1;
        match (name, all.last_mut()) {
            ("EXTENDED_ARG", _) => continue,
            ("CACHE", Some(last)) => last.end = end,
            _ => {
                let opcode = unit[0];
                all.push(Instruction { start, end, name, argument, opcode, ..Default::default() });
            }
        }
        (start, argument) = (end, 0);
    }
    for index in 0..all.len() {
        let Instruction { end, argument, name, opcode, .. } = all[index];
        if opcodes.get(opcode as usize).is_some_and(|opcode| opcode.jumps) {
            let backward = name.contains("BACKWARD") || name == "END_ASYNC_FOR";
            let target = if backward { end.saturating_sub(argument) } else { end + argument };
            // END_ASYNC_FOR names an instruction for tracers, and does not go there.
            all[index].jump = at(&all, target).filter(|_| name != "END_ASYNC_FOR");
        }
    }
    read_handlers(&mut all, handlers);
    all
}

/// The depth of the value stack before each code unit's instruction.
pub(super) fn depths(all: &[Instruction]) -> Vec<u32> {
    let mut before: Vec<Option<i64>> = vec![None; all.len()];
    let mut work = vec![(0, 0)];
    while let Some((index, depth)) = work.pop() {
        let Some(instruction) = all.get(index).filter(|_| before[index].is_none()) else {
            continue;
        };
        before[index] = Some(depth);
        let (opcode, argument) = (instruction.opcode.into(), instruction.argument as i32);
        let after = |jump| match instruction.name {
            // A generator starts with the value sent to it, which not every version counts.
            "RETURN_GENERATOR" => depth + 1,
            // PRECALL is charged for the arguments, but they stay until CALL.
            "PRECALL" => depth,
            "CALL" if index > 0 && all[index - 1].name == "PRECALL" => {
                depth - i64::from(argument) - 1
            }
            // SAFETY: it only computes, and has an answer for any numbers.
            _ => depth + i64::from(unsafe { stack_effect(opcode, argument, jump) }),
        };
        work.extend(instruction.handler.map(|to| (to, instruction.handler_depth as i64)));
        work.extend(instruction.jump.map(|to| (to, after(1))));
        work.extend(instruction.falls_through().then(|| (index + 1, after(0))));
    }
    let units = |(instruction, depth): (&Instruction, Option<i64>)| {
        let depth = depth.and_then(|depth| u32::try_from(depth).ok()).unwrap_or(u32::MAX);
        std::iter::repeat_n(depth, instruction.end - instruction.start)
    };
    all.iter().zip(before).flat_map(units).collect()
}

fn at(all: &[Instruction], position: usize) -> Option<usize> {
    let index = all.partition_point(|instruction| instruction.end <= position);
    (index < all.len()).then_some(index)
}

/// Each entry is four numbers in groups of six bits, of which all but the last set bit 6.
fn read_handlers(all: &mut [Instruction], table: &[u8]) {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |n, byte| n << 6 | (byte & 63) as usize);
    let numbers: Vec<_> = table.split_inclusive(|byte| byte & 64 == 0).map(number).collect();
    for entry in numbers.chunks_exact(4) {
        let (Some(first), handler) = (at(all, entry[0]), at(all, entry[2])) else { continue };
        let covered = |instruction: &&mut Instruction| instruction.start < entry[0] + entry[1];
        for instruction in all[first..].iter_mut().take_while(covered) {
            instruction.handler = handler;
            instruction.handler_depth = (entry[3] >> 1) + (entry[3] & 1) + 1;
        }
    }
}
