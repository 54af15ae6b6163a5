//! Decodes bytecode. Opcodes are known by name, so their numbers may change between versions.

use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

unsafe extern "C" {
    safe fn ta_stack_effect(opcode: c_int, argument: c_int, jump: bool) -> c_int;
}

struct Opcode {
    name: String,
    jumps: bool,
}

static OPCODES: PyOnceLock<Vec<Opcode>> = PyOnceLock::new();

pub(super) fn load_opcodes(py: Python<'_>) -> PyResult<()> {
    let module = py.import("opcode")?;
    let names: Vec<String> = module.getattr("opname")?.extract()?;
    let jumps: Vec<usize> = module.getattr("hasjrel")?.extract()?;
    let opcode = |(number, name)| Opcode { name, jumps: jumps.contains(&number) };
    OPCODES.get_or_init(py, || names.into_iter().enumerate().map(opcode).collect());
    Ok(())
}

pub(super) struct Instruction<'py> {
    /// In code units, from its first `EXTENDED_ARG` to the end of its caches.
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) name: &'py str,
    pub(super) argument: usize,
    opcode: u8,
    /// The index of the instruction that it may jump to.
    pub(super) jump: Option<usize>,
    /// The index of the instruction that handles its exceptions.
    pub(super) handler: Option<usize>,
    handler_depth: usize,
}

impl Instruction<'_> {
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

pub(super) struct Bytecode<'py>(pub(super) Vec<Instruction<'py>>);

impl<'py> Bytecode<'py> {
    pub(super) fn decode(py: Python<'py>, code: &[u8], exception_table: &[u8]) -> Self {
        let opcodes = OPCODES.get(py).map_or(&[][..], Vec::as_slice);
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
                    let (opcode, jump, handler, handler_depth) = (unit[0], None, None, 0);
                    all.push(Instruction {
                        start,
                        end,
                        name,
                        argument,
                        opcode,
                        jump,
                        handler,
                        handler_depth,
                    });
                }
            }
            (start, argument) = (end, 0);
        }
        let mut bytecode = Self(all);
        for index in 0..bytecode.0.len() {
            let Instruction { end, argument, name, opcode, .. } = bytecode.0[index];
            if opcodes.get(opcode as usize).is_some_and(|opcode| opcode.jumps) {
                let backward = name.contains("BACKWARD") || name == "END_ASYNC_FOR";
                let target = if backward { end.saturating_sub(argument) } else { end + argument };
                // END_ASYNC_FOR names an instruction for tracers, and does not go there.
                bytecode.0[index].jump = bytecode.at(target).filter(|_| name != "END_ASYNC_FOR");
            }
        }
        bytecode.read_handlers(exception_table);
        bytecode
    }

    /// The depth of the value stack before each code unit's instruction.
    pub(super) fn depths(&self) -> Vec<u32> {
        let mut before: Vec<Option<i64>> = vec![None; self.0.len()];
        let mut work = vec![(0, 0)];
        while let Some((index, depth)) = work.pop() {
            let Some(instruction) = self.0.get(index).filter(|_| before[index].is_none()) else {
                continue;
            };
            before[index] = Some(depth);
            let after = |jump| match instruction.name {
                // A generator starts with the value sent to it, which not every version counts.
                "RETURN_GENERATOR" => depth + 1,
                // PRECALL is charged for the arguments, but they stay until CALL.
                "PRECALL" => depth,
                "CALL" if index > 0 && self.0[index - 1].name == "PRECALL" => {
                    depth - instruction.argument as i64 - 1
                }
                _ => {
                    let (opcode, argument) = (instruction.opcode, instruction.argument);
                    depth + i64::from(ta_stack_effect(opcode.into(), argument as c_int, jump))
                }
            };
            work.extend(instruction.handler.map(|to| (to, instruction.handler_depth as i64)));
            work.extend(instruction.jump.map(|to| (to, after(true))));
            work.extend(instruction.falls_through().then(|| (index + 1, after(false))));
        }
        let units = |(instruction, depth): (&Instruction, Option<i64>)| {
            let depth = depth.and_then(|depth| u32::try_from(depth).ok()).unwrap_or(u32::MAX);
            std::iter::repeat_n(depth, instruction.end - instruction.start)
        };
        self.0.iter().zip(before).flat_map(units).collect()
    }

    fn at(&self, position: usize) -> Option<usize> {
        let index = self.0.partition_point(|instruction| instruction.end <= position);
        (index < self.0.len()).then_some(index)
    }

    /// Each entry is four numbers in groups of six bits, of which all but the last set bit 6.
    fn read_handlers(&mut self, table: &[u8]) {
        let number = |bytes: &[u8]| bytes.iter().fold(0, |n, byte| n << 6 | (byte & 63) as usize);
        let numbers: Vec<_> = table.split_inclusive(|byte| byte & 64 == 0).map(number).collect();
        for entry in numbers.chunks_exact(4) {
            let (Some(first), handler) = (self.at(entry[0]), self.at(entry[2])) else { continue };
            let covered = |instruction: &&mut Instruction| instruction.start < entry[0] + entry[1];
            for instruction in self.0[first..].iter_mut().take_while(covered) {
                instruction.handler = handler;
                instruction.handler_depth = (entry[3] >> 1) + (entry[3] & 1) + 1;
            }
        }
    }
}
