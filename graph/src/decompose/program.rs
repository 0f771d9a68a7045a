//! Scalar programs as one map for each instruction.

use crate::{Builder, Instr, Loop, Program, ReduceOp, Reg, Result, Size, Statement, Var, View};

/// Expands a scalar program into one map for each instruction. Each level of sums is an axis in front of the result's.
pub(super) struct ProgramExpander<'a, 'g> {
    g: &'g Builder,
    program: &'a Program,
    shape: &'a [Size],
    operands: &'a [Var<'g>],
    tables: &'a [Var<'g>],
    produced: Option<Var<'g>>,
    values: Vec<Option<Var<'g>>>,
}

impl<'a, 'g> ProgramExpander<'a, 'g> {
    pub(super) fn new(
        g: &'g Builder,
        program: &'a Program,
        shape: &'a [Size],
        operands: &'a [Var<'g>],
        tables: &'a [Var<'g>],
        produced: Option<Var<'g>>,
    ) -> Self {
        Self { g, program, shape, operands, tables, produced, values: vec![None; program.instrs().len()] }
    }

    pub(super) fn result(mut self) -> Result<Var<'g>> {
        self.block(&self.program.statements(), None)?;
        let result = self.value(self.program.outputs()[0]);
        let summed = result.rank().saturating_sub(self.shape.len());
        result.view(View::Reshape, result.shape()[summed..].into())?.broadcast_to(self.shape)
    }

    fn value(&self, reg: Reg) -> Var<'g> {
        self.values[reg.index()].expect("statements are in running order")
    }

    /// `0..len` along the axis that has `inner` after it.
    fn along(&self, len: &Size, inner: usize) -> Result<Var<'g>> {
        self.g.iota(len)?.reshape([vec![len.clone()], vec![Size::ONE; inner]].concat())
    }

    fn block(&mut self, statements: &[Statement], counter: Option<Var<'g>>) -> Result<()> {
        for statement in statements {
            match statement {
                Statement::Instr(reg) => self.values[reg.index()] = self.instr(*reg, counter)?,
                Statement::Loop(inner) => self.sums(inner)?,
            }
        }
        Ok(())
    }

    fn sums(&mut self, Loop { level, count, body, sums }: &Loop) -> Result<()> {
        let counter = self.along(&count.max(0), self.shape.len() + level)?;
        self.block(body, Some(counter))?;
        for &(sum, term) in sums {
            let term = self.value(term);
            let terms = term.broadcast_to(self.g.broadcast_shapes(&[term.shape(), counter.shape()])?)?;
            self.values[sum.index()] = Some(terms.reduce(ReduceOp::Sum, &[-(counter.rank() as i64)])?);
        }
        Ok(())
    }

    fn instr(&self, reg: Reg, counter: Option<Var<'g>>) -> Result<Option<Var<'g>>> {
        let g = self.g;
        let dtype = self.program.dtype(reg);
        let value = |reg| self.value(reg);
        Ok(Some(match *self.program.instr(reg) {
            Instr::Produced => return Ok(self.produced),
            Instr::Counter(_) | Instr::Sum { .. } => return Ok(counter),
            Instr::Operand(i) => self.operands[i],
            Instr::Const(value) => g.scalar(dtype, value)?,
            Instr::Index(axis) => self.along(&self.shape[axis], self.shape.len() - 1 - axis)?,
            Instr::Size(ref size) => g.size(size)?,
            Instr::Cast(a) => value(a).cast(dtype)?,
            Instr::Unary(op, a) => value(a).unary(op)?,
            Instr::Binary(op, a, b) => value(a).unchecked_binary(op, value(b))?,
            Instr::Select(test, a, b) => value(test).select(value(a), value(b))?,
            Instr::Load { table, index } => {
                self.tables[table].gather(0, value(index).clamp(0, self.tables[table].size(0)? - 1)?)?
            }
        }))
    }
}
