//! The computing part of a program as a list of actions on block registers, and the allocation of those registers.

use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::graph::{DType, Instr, Loop, Program, Reg, Scalar, Statement};
use ferrule_runtime::{Error, Result};

use super::block_ops::{self, BlockOp};
use super::lanes::{self, BLOCK, LookUp};
use crate::binder::Binder;
use crate::frame::Frame;
use crate::view::View;

pub(super) enum Action {
    /// With the registers of its result and its operands.
    BlockOp(BlockOp, [usize; 4]),
    /// Sets a register to the counter of the innermost loop.
    Count(usize),
    LookUp {
        read: unsafe fn(&LookUp),
        table: View,
        /// The register of the indices, unless each is the counter.
        indices: Option<usize>,
        register: usize,
    },
    Loop {
        count: i64,
        /// The cost of one iteration on a block.
        work: usize,
        /// The register and the type of each sum.
        sums: Vec<(usize, DType)>,
        /// It ends with the operations that add the terms to the sums.
        body: Vec<Action>,
    },
}

/// Runs `actions` on `len` lanes.
///
/// # Safety
/// The registers are those that the actions were planned for, and meet the contract of [`BlockOp::run`].
pub(super) unsafe fn execute(actions: &[Action], frame: &Frame<'_>, registers: &[Address], len: usize, counter: i64) {
    let level = frame.context.engine.level();
    // SAFETY: by the caller's contract; tables are dense and not empty, and look-ups keep their indices inside.
    unsafe {
        for action in actions {
            match action {
                Action::BlockOp(step, uses) => step.run(uses.map(|register| registers[register]), len),
                Action::Count(register) => lanes::fill(level, registers[*register], counter.into(), DType::I64, len),
                Action::LookUp { read, table, indices, register } => read(&LookUp {
                    table: frame.start(table),
                    last: table.layout.shape()[0] as i64 - 1,
                    indices: indices.map(|indices| registers[indices]),
                    counter,
                    register: registers[*register],
                    len,
                }),
                Action::Loop { count, work, sums, body } => {
                    for &(sum, dtype) in sums {
                        lanes::fill(level, registers[sum], Scalar::Int(0), dtype, len);
                    }
                    for iteration in 0..*count {
                        if frame.context.poller.should_stop(iteration as usize, *work) {
                            break;
                        }
                        execute(body, frame, registers, len, iteration);
                    }
                }
            }
        }
    }
}

/// Gives each value a register. Only intermediate values share theirs, and never with one of their operands.
pub(super) struct RegisterAllocator<'a> {
    binder: Binder<'a>,
    program: &'a Program,
    /// The register of each value at this point of the program.
    pub(super) assigned: Vec<usize>,
    pub(super) count: usize,
    free: Vec<usize>,
}

impl<'a> RegisterAllocator<'a> {
    pub(super) fn new(binder: Binder<'a>, program: &'a Program) -> Self {
        let mut allocator =
            Self { binder, program, assigned: vec![0; program.instrs().len()], count: 0, free: Vec::new() };
        for reg in program.regs() {
            if !allocator.is_intermediate(reg) {
                allocator.assigned[reg.index()] = allocator.count;
                allocator.count += 1;
            }
        }
        allocator
    }

    fn is_intermediate(&self, reg: Reg) -> bool {
        let instr = self.program.instr(reg);
        (instr.reads().next().is_some() || matches!(instr, Instr::Counter(_))) && !self.program.outputs().contains(&reg)
    }

    fn define(&mut self, reg: Reg) -> usize {
        if self.is_intermediate(reg) {
            self.assigned[reg.index()] = self.free.pop().unwrap_or(self.count);
            self.count = self.count.max(self.assigned[reg.index()] + 1);
        }
        self.assigned[reg.index()]
    }

    /// The actions of a block, after each run of which the terms are added to their `sums`.
    pub(super) fn block(&mut self, statements: &[Statement], sums: &[(Reg, Reg)]) -> Result<Vec<Action>> {
        let mut last_use = vec![None; self.assigned.len()];
        for (position, statement) in statements.iter().enumerate() {
            self.visit_reads(statement, &mut |read| last_use[read.index()] = Some(position));
        }
        for (_, term) in sums {
            last_use[term.index()] = Some(statements.len());
        }
        let mut actions = Vec::new();
        let mut live = Vec::new();
        for (position, statement) in statements.iter().enumerate() {
            match statement {
                Statement::Instr(reg) => {
                    if let Some(action) = self.action(*reg, last_use[reg.index()].is_some())? {
                        actions.push(action);
                    }
                    live.push(*reg);
                }
                Statement::Loop(inner) => {
                    actions.push(self.loop_action(inner)?);
                    live.extend(inner.sums.iter().map(|(sum, _)| *sum));
                }
            }
            self.release(live.extract_if(.., |reg| last_use[reg.index()] <= Some(position)).collect());
        }
        for (sum, term) in sums {
            let total = self.assigned[sum.index()];
            let term = self.assigned[term.index()];
            let step = block_ops::accumulate(self.program.dtype(*sum), self.binder.engine.level());
            actions.push(Action::BlockOp(step.ok_or_else(|| self.unsupported(*sum))?, [total, term, term, term]));
        }
        self.release(live);
        Ok(actions)
    }

    fn release(&mut self, regs: Vec<Reg>) {
        for reg in regs {
            if self.is_intermediate(reg) {
                self.free.push(self.assigned[reg.index()]);
            }
        }
    }

    fn visit_reads(&self, statement: &Statement, visit: &mut dyn FnMut(Reg)) {
        match statement {
            Statement::Instr(reg) if self.is_read_by_counter(*reg) => {}
            Statement::Instr(reg) => {
                for read in self.program.instr(*reg).reads() {
                    visit(read);
                }
            }
            Statement::Loop(inner) => {
                for statement in &inner.body {
                    self.visit_reads(statement, visit);
                }
                for (_, term) in &inner.sums {
                    visit(*term);
                }
            }
        }
    }

    /// Whether it is a look-up that gives every lane the same element.
    fn is_read_by_counter(&self, reg: Reg) -> bool {
        matches!(*self.program.instr(reg), Instr::Load { index, .. } if matches!(self.program.instr(index), Instr::Counter(_)))
    }

    fn loop_action(&mut self, inner: &Loop) -> Result<Action> {
        let sums = inner.sums.iter().map(|&(sum, _)| (self.define(sum), self.program.dtype(sum))).collect();
        let count = self.binder.sizes.value(&inner.count)?;
        let body = self.block(&inner.body, &inner.sums)?;
        let cost = |action: &Action| match *action {
            Action::Loop { count, work, .. } => work.saturating_mul(count.max(1) as usize),
            _ => BLOCK / 2,
        };
        Ok(Action::Loop { count, work: body.iter().map(cost).fold(0, usize::saturating_add), sums, body })
    }

    fn action(&mut self, reg: Reg, is_read: bool) -> Result<Option<Action>> {
        let instr = self.program.instr(reg);
        let dtype = self.program.dtype(reg);
        let level = self.binder.engine.level();
        let register = self.define(reg);
        Ok(match *instr {
            Instr::Counter(_) if is_read => Some(Action::Count(register)),
            Instr::Counter(_) => None,
            Instr::Load { table, index } => Some(Action::LookUp {
                read: lanes::look_up(dtype, level),
                table: self.binder.table(table)?,
                indices: if self.is_read_by_counter(reg) { None } else { Some(self.assigned[index.index()]) },
                register,
            }),
            _ if instr.reads().next().is_none() => None,
            _ => {
                let mut registers = [register; 4];
                for (slot, read) in registers[1..].iter_mut().zip(instr.reads()) {
                    *slot = self.assigned[read.index()];
                }
                let step = block_ops::select(self.program, instr, dtype, level);
                Some(Action::BlockOp(step.ok_or_else(|| self.unsupported(reg))?, registers))
            }
        })
    }

    fn unsupported(&self, reg: Reg) -> Error {
        Error::Unsupported(format!(
            "the CPU cannot compute {:?} as {}",
            self.program.instr(reg),
            self.program.dtype(reg)
        ))
    }
}
