//! Splits a formula's outermost sums among threads, as split-K does for a matmul.
//!
//! Backends run a formula's elements in parallel, and each element's loops sequentially. A long sum for a few elements
//! would leave a device idle. So it gets a last axis of lanes, each of which sums a chunk of the terms, and a reduction
//! adds the lanes.

use super::Traced;
use crate::{BinaryOp, Builder, DType, Instr, Program, Reg, Result, Size, Var};

/// The threads that fill a large GPU.
const TARGET_THREADS: i64 = 1 << 17;

/// A sum with at most this many iterations is not split.
const MAX_UNSPLIT_ITERATIONS: i64 = 256;

/// The most iterations of one lane, if the outermost sum is long enough. It bounds the rounding error and a thread's
/// time.
const MAX_LANE_ITERATIONS: i64 = 1 << 14;

impl Builder {
    pub(super) fn split_sums<'g>(&'g self, mut traced: Traced<'g>) -> Result<Var<'g>> {
        let counters = traced.program.counters();
        for reg in traced.program.regs().filter(|reg| counters[reg.index()] == 0) {
            if let Some(total) = self.split_sum(&traced, reg)? {
                traced.program.replace(reg, Instr::Operand(traced.operands.len()));
                traced.operands.push(total);
            }
        }
        self.formula_node(&traced, traced.program.outputs()[0])
    }

    /// The value of `sum`, if it is one that is worth splitting.
    fn split_sum<'g>(&'g self, traced: &Traced<'g>, sum: Reg) -> Result<Option<Var<'g>>> {
        let Instr::Sum { level, count, term } = traced.program.instr(sum).clone() else { return Ok(None) };
        let iterations = traced.program.pruned(sum).0.loop_iterations();
        let count = count.max(0);
        let to_fill = Size::from(TARGET_THREADS) / Size::product(&traced.shape).max(1);
        let chunk = count.div_ceil(to_fill.max(iterations.div_ceil(MAX_LANE_ITERATIONS)).max(1)).max(1);
        let lanes = count.div_ceil(&chunk);
        if *iterations.bounds().end() <= MAX_UNSPLIT_ITERATIONS || lanes == 1 {
            return Ok(None);
        }

        let mut program = traced.program.clone();
        let dtype = traced.program.dtype(sum);
        let lane = program.push(Instr::Index(traced.shape.rank()), DType::I64);
        let length = program.push(Instr::Size(chunk.clone()), DType::I64);
        let iteration = program.push(Instr::Counter(level), DType::I64);
        let last = program.push(Instr::Size(count - 1), DType::I64);
        let first = program.push(Instr::Binary(BinaryOp::Mul, lane, length), DType::I64);
        let position = program.push(Instr::Binary(BinaryOp::Add, first, iteration), DType::I64);
        let exists = program.push(Instr::Binary(BinaryOp::LessOrEqual, position, last), DType::Bool);
        // The last lane's extra iterations repeat a real term, which is then masked out.
        let counter = program.push(Instr::Binary(BinaryOp::Min, position, last), DType::I64);
        let term = with_counter(&mut program, term, level, counter);
        let zero = program.push(Instr::Const(crate::Scalar::Int(0).cast(dtype)), dtype);
        let term = program.push(Instr::Select(exists, term, zero), dtype);
        let part = program.push(Instr::Sum { level, count: chunk, term }, dtype);

        let operands = traced.operands.iter().map(|operand| operand.unsqueeze(-1)).collect::<Result<_>>()?;
        let shape = traced.shape.iter().cloned().chain([lanes]).collect();
        let lanewise = Traced { program, operands, tables: traced.tables.clone(), shape, divides_by_zero: None };
        self.formula_node(&lanewise, part)?.sum(&[-1]).map(Some)
    }
}

/// Adds a copy of `term` in which `value` stands for the counter of `level`.
fn with_counter(program: &mut Program, term: Reg, level: usize, value: Reg) -> Reg {
    let counters = program.counters();
    let mut copies = Vec::new();
    for reg in program.regs().take(term.index() + 1) {
        copies.push(match program.instr(reg) {
            _ if counters[reg.index()] & 1 << level == 0 => reg,
            Instr::Counter(_) => value,
            instr => program.push(instr.renamed(&copies), program.dtype(reg)),
        });
    }
    copies[term.index()]
}
