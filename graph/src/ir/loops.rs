//! The loops of a scalar program.
//!
//! In a [`Program`] a sum is an expression like any other, and nothing says when an instruction runs. This module
//! schedules it: each instruction is hoisted to the outermost loop that its operands allow (loop-invariant code
//! motion), and independent sums over one range share a loop (loop fusion).

use std::collections::BTreeSet;

use crate::{Instr, Program, Reg, Size};

/// How deep sums can be nested.
pub(crate) const MAX_LOOP_DEPTH: usize = 16;

/// One statement of a scheduled [`Program`]: see [`Program::statements`]. An instruction may appear in several loops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// An instruction other than a sum.
    Instr(Reg),
    /// A loop.
    Loop(Loop),
}

/// A loop that computes some [sums](Instr::Sum).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loop {
    /// The level of its [`Counter`](Instr::Counter).
    pub level: usize,
    /// The number of iterations.
    pub count: Size,
    /// The statements of one iteration.
    pub body: Vec<Statement>,
    /// Each sum, which starts at zero, with the term that is added to it after each iteration.
    pub sums: Vec<(Reg, Reg)>,
}

impl Program {
    /// Whether any instruction is a sum.
    pub fn has_loops(&self) -> bool {
        self.instrs().any(|(instr, _)| matches!(instr, Instr::Sum { .. }))
    }

    /// For each instruction, the loop counters that it depends on, as a mask: bit `l` is set for the counter of level
    /// `l`. An instruction with the mask 0 is invariant in every loop.
    pub fn counters(&self) -> Vec<u32> {
        let mut counters: Vec<u32> = Vec::with_capacity(self.instrs().len());
        for (instr, _) in self.instrs() {
            let read = instr.reads().fold(0, |all, read| all | counters[read.index()]);
            counters.push(match *instr {
                Instr::Counter(level) => 1 << level,
                Instr::Sum { level, .. } => read & !(1 << level),
                _ => read,
            });
        }
        counters
    }

    /// The program as nested loops and instructions, in execution order. A backend that runs formulas generates its
    /// code from this.
    pub fn statements(&self) -> Vec<Statement> {
        if self.instrs().all(|(instr, _)| !matches!(instr, Instr::Sum { .. } | Instr::Counter(_))) {
            return self.regs().map(Statement::Instr).collect();
        }
        let depths: Vec<_> = self.counters().into_iter().map(u32::checked_ilog2).collect();
        let mut scheduler = LoopScheduler { program: self, depths, needs: Vec::new() };
        for (instr, _) in self.instrs() {
            scheduler.needs.push(match *instr {
                Instr::Sum { level, term, .. } => scheduler.reach(&[term], Some(level as u32)).1,
                _ => instr.reads().collect(),
            });
        }
        scheduler.block(self.outputs(), None)
    }

    /// The total number of iterations that all loops make for one element, nested ones included. It is 0 without loops.
    pub fn loop_iterations(&self) -> Size {
        fn iterations(block: &[Statement]) -> Size {
            block.iter().fold(Size::ZERO, |all, statement| match statement {
                Statement::Loop(inner) => all + inner.count.max(0) * (iterations(&inner.body) + 1),
                Statement::Instr(_) => all,
            })
        }
        iterations(&self.statements())
    }
}

struct LoopScheduler<'p> {
    program: &'p Program,
    /// For each instruction, the level of the innermost counter that it depends on.
    depths: Vec<Option<u32>>,
    /// What must be computed before each instruction. For a sum, that is all that its loop reads from outside.
    needs: Vec<Vec<Reg>>,
}

impl LoopScheduler<'_> {
    /// What `roots` need: the instructions at `depth` in order, and the shallower ones that those read.
    fn reach(&self, roots: &[Reg], depth: Option<u32>) -> (Vec<Reg>, Vec<Reg>) {
        let mut seen = BTreeSet::new();
        let mut pending = roots.to_vec();
        let is_inside = |reg: &Reg| self.depths[reg.index()] >= depth;
        while let Some(reg) = pending.pop() {
            if seen.insert(reg) && is_inside(&reg) {
                pending.extend(&self.needs[reg.index()]);
            }
        }
        seen.into_iter().partition(is_inside)
    }

    /// Instructions are ordered in stages: first those that wait for no sum, then the sums that can start, and so on.
    fn block(&self, roots: &[Reg], depth: Option<u32>) -> Vec<Statement> {
        let mut regs = self.reach(roots, depth).0;
        let mut stages = vec![0; self.depths.len()];
        let is_sum = |reg: &Reg| matches!(self.program.instr(*reg), Instr::Sum { .. });
        for reg in &regs {
            let own = self.needs[reg.index()].iter().filter(|need| self.depths[need.index()] == depth);
            stages[reg.index()] = own.map(|need| stages[need.index()] + usize::from(is_sum(need))).max().unwrap_or(0);
        }
        regs.sort_by_key(|reg| (stages[reg.index()], is_sum(reg)));
        let mut block = Vec::new();
        for stage in regs.chunk_by(|a, b| stages[a.index()] == stages[b.index()]) {
            let mut loops: Vec<Loop> = Vec::new();
            for &reg in stage {
                let Instr::Sum { level, count, term } = self.program.instr(reg) else {
                    block.push(Statement::Instr(reg));
                    continue;
                };
                match loops.iter_mut().find(|other| other.level == *level && other.count == *count) {
                    Some(other) => other.sums.push((reg, *term)),
                    None => loops.push(Loop {
                        level: *level,
                        count: count.clone(),
                        body: Vec::new(),
                        sums: vec![(reg, *term)],
                    }),
                }
            }
            for own in loops {
                let terms: Vec<_> = own.sums.iter().map(|(_, term)| *term).collect();
                block.push(Statement::Loop(Loop { body: self.block(&terms, Some(own.level as u32)), ..own }));
            }
        }
        block
    }
}
