//! Scalar programs, one element at a time.

use ferrule_tensor_core::{Layout, limits};

use super::arithmetic::accumulate;
use crate::error::ensure;
use crate::{BinaryOp, Bindings, Instr, Program, Result, Scalar, Shape, Statement, Tensor};

struct Evaluator<'a> {
    program: &'a Program,
    tables: &'a [Tensor],
    dense: Layout,
    /// The value of each constant and size, and the count of each sum.
    fixed: Vec<Scalar>,
    regs: Vec<Scalar>,
    operands: Vec<Scalar>,
    element: usize,
    /// Once the work is interrupted, no loop starts another iteration.
    progress: Result<(), limits::Stop>,
}

/// Runs `program` over `shape`. The last `tables` of the inputs are its tables.
pub(super) fn run(
    program: &Program,
    inputs: &[Tensor],
    tables: usize,
    shape: Shape,
    sizes: &Bindings,
) -> Result<Tensor> {
    let (inputs, tables) = inputs.split_at(inputs.len() - tables);
    ensure!(!tables.iter().any(Tensor::is_empty), "a table is empty");
    let views: Vec<_> = inputs.iter().map(|input| Layout::dense(input.shape()).broadcast(&shape)).collect();
    let mut positions: Vec<_> = views.iter().map(Layout::positions).collect();
    let fixed = |instr: &Instr| match instr {
        Instr::Const(value) => Ok(*value),
        Instr::Size(size) | Instr::Sum { count: size, .. } => sizes.value(size).map(Scalar::Int),
        _ => Ok(Scalar::Int(0)),
    };
    let fixed = program.instrs().map(|(instr, _)| fixed(instr)).collect::<Result<Vec<_>>>()?;
    let dense = Layout::dense(&shape);
    let operands = vec![Scalar::Int(0); inputs.len()];
    let mut machine =
        Evaluator { program, tables, dense, regs: fixed.clone(), fixed, operands, element: 0, progress: Ok(()) };
    let statements = program.statements();
    let output = program.outputs()[0];
    let result = Tensor::from_fn(program.dtype(output), &shape, |element| {
        for ((operand, input), positions) in machine.operands.iter_mut().zip(inputs).zip(&mut positions) {
            *operand = input.at(positions.next().unwrap_or_default());
        }
        machine.element = element;
        machine.block(&statements, 0);
        machine.regs[output.index()]
    })?;
    machine.progress?;
    Ok(result)
}

impl Evaluator<'_> {
    fn block(&mut self, statements: &[Statement], counter: i64) {
        for statement in statements {
            match statement {
                Statement::Instr(reg) => {
                    self.regs[reg.index()] =
                        self.instr(reg.index(), self.program.instr(*reg), counter).cast(self.program.dtype(*reg));
                }
                Statement::Loop(inner) => {
                    let dtypes: Vec<_> = inner.sums.iter().map(|(sum, _)| self.program.dtype(*sum)).collect();
                    let mut totals: Vec<_> = dtypes.iter().map(|&dtype| Scalar::Int(0).cast(dtype)).collect();
                    for iteration in 0..self.fixed[inner.sums[0].0.index()].to_i64() {
                        if iteration % 256 == 0 {
                            self.progress = self.progress.and_then(|()| limits::check());
                        }
                        if self.progress.is_err() {
                            return;
                        }
                        self.block(&inner.body, iteration);
                        for ((total, (_, term)), &dtype) in totals.iter_mut().zip(&inner.sums).zip(&dtypes) {
                            *total = accumulate(BinaryOp::Add, *total, self.regs[term.index()], dtype);
                        }
                    }
                    for ((total, (sum, _)), dtype) in totals.into_iter().zip(&inner.sums).zip(dtypes) {
                        self.regs[sum.index()] = total.cast(dtype);
                    }
                }
            }
        }
    }

    fn instr(&self, position: usize, instr: &Instr, counter: i64) -> Scalar {
        let Self { regs, dense, .. } = self;
        match *instr {
            Instr::Const(_) | Instr::Size(_) | Instr::Produced | Instr::Sum { .. } => self.fixed[position],
            Instr::Operand(i) => self.operands[i],
            Instr::Index(axis) => {
                Scalar::Int((self.element / dense.strides()[axis] as usize % dense.shape()[axis]) as i64)
            }
            Instr::Counter(_) => Scalar::Int(counter),
            Instr::Cast(a) => regs[a.index()],
            Instr::Unary(op, a) => op.apply(regs[a.index()]),
            Instr::Binary(op, a, b) => op.apply(regs[a.index()], regs[b.index()]),
            Instr::Select(test, a, b) => regs[if regs[test.index()].to_bool() { a } else { b }.index()],
            Instr::Load { table, index } => {
                let table = &self.tables[table];
                table.at(regs[index.index()].to_i64().clamp(0, table.len() as i64 - 1) as usize)
            }
        }
    }
}
