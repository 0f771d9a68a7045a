//! The definition of each composite in terms of primitives.

use crate::{
    BinaryOp, Builder, DType, Instr, Loop, Op, PoolOp, Program, ReduceOp, Reg, Result, Scalar, Size, Statement, Tensor,
    Type, Var, View, WeightFormat, Window, shape,
};

/// Builds a composite whose result is of the type `ty` from primitives, or a user's operator as it says. Gives `None`
/// for any other operation.
pub(crate) fn decompose<'g>(g: &'g Builder, op: &Op, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
    let result = match op {
        Op::Conv { windows, groups } => conv(inputs[0], inputs[1], windows, *groups, ty.dtype)?,
        Op::QuantizedMatMul { format, experts, .. } => {
            let weights = dequantized(*format, &inputs[op.weight_parts(inputs.len())])?;
            quantized_matmul(inputs[0].widened()?, weights, experts.zip(inputs.last().copied()))?
        }
        Op::Attention { has_slots: true, .. } => return Ok(None),
        Op::Pool { op, windows } => pool(inputs[0], *op, windows)?,
        Op::Attention { scores, safe_softmax, .. } => attention(inputs, scores, *safe_softmax, softmax)?,
        Op::Softmax => softmax(inputs[0].widened()?)?,
        Op::Norm { centered: false, epsilon } => rms_norm(inputs[0].widened()?, *epsilon)?,
        // Centring twice removes the rounding error of the first mean, which a row without variance would magnify.
        Op::Norm { centered: true, epsilon } => rms_norm(centered(centered(inputs[0].widened()?)?)?, *epsilon)?,
        Op::Formula { program, tables } => {
            let (operands, tables) = inputs.split_at(inputs.len() - tables);
            ProgramExpander::new(g, program, &ty.shape, operands, tables, None).result()?
        }
        Op::Custom(operator) => return operator.decomposed(inputs, ty),
        _ => return Ok(None),
    };
    result.cast(ty.dtype).map(Some)
}

/// Like [`decompose`], but in the plainest form, which keeps the composites that a composite is made of.
pub(crate) fn define<'g>(g: &'g Builder, op: &Op, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
    match op {
        Op::Attention { scores, safe_softmax, has_slots: false, .. } => {
            attention(inputs, scores, *safe_softmax, |x| x.softmax(-1)).map(Some)
        }
        Op::Norm { centered: true, epsilon } => {
            inputs[0].in_full_precision(|x| rms_norm(centered(x)?, *epsilon)).map(Some)
        }
        _ => decompose(g, op, inputs, ty),
    }
}

fn softmax(x: Var<'_>) -> Result<Var<'_>> {
    let powers = (x - x.reduce(ReduceOp::Max, &[-1]))?.exp()?;
    powers / powers.reduce(ReduceOp::Sum, &[-1])
}

fn centered(x: Var<'_>) -> Result<Var<'_>> {
    x - x.reduce(ReduceOp::Mean, &[-1])
}

fn rms_norm(x: Var<'_>, epsilon: Scalar) -> Result<Var<'_>> {
    x / ((x * x)?.reduce(ReduceOp::Mean, &[-1])? + epsilon)?.sqrt()
}

fn attention<'g>(
    inputs: &[Var<'g>],
    scores: &Program,
    safe_softmax: bool,
    softmax: fn(Var<'g>) -> Result<Var<'g>>,
) -> Result<Var<'g>> {
    // GQA: a group of query heads that share a KV head is one taller matrix.
    let grouped_matmul = |a: Var<'g>, b: Var<'g>| {
        let mut stacked = a.shape();
        let mut result = a.shape();
        let heads = a.rank() - 3;
        if a.size(-3)? != b.size(-3)? {
            stacked[heads + 1] = a.size(-3)? / b.size(-3)? * a.size(-2)?;
            stacked[heads] = b.size(-3)?;
        }
        result[heads + 2] = b.size(-1)?;
        a.view(View::Reshape, stacked)?.matmul(b)?.view(View::Reshape, result)
    };
    let raw_scores = grouped_matmul(inputs[0], inputs[1].transpose(-1, -2)?)?;
    let weights = softmax(
        ProgramExpander::new(raw_scores.builder(), scores, &raw_scores.shape(), &inputs[3..], &[], Some(raw_scores))
            .result()?,
    )?;
    let zero = weights.builder().scalar(weights.dtype(), 0)?;
    grouped_matmul(if safe_softmax { weights.is_nan()?.select(zero, weights)? } else { weights }, inputs[2])
}

/// Expands a scalar program into one map for each instruction. Each level of sums is an axis in front of the result's.
struct ProgramExpander<'a, 'g> {
    g: &'g Builder,
    program: &'a Program,
    shape: &'a [Size],
    operands: &'a [Var<'g>],
    tables: &'a [Var<'g>],
    produced: Option<Var<'g>>,
    values: Vec<Option<Var<'g>>>,
}

impl<'a, 'g> ProgramExpander<'a, 'g> {
    fn new(
        g: &'g Builder,
        program: &'a Program,
        shape: &'a [Size],
        operands: &'a [Var<'g>],
        tables: &'a [Var<'g>],
        produced: Option<Var<'g>>,
    ) -> Self {
        Self { g, program, shape, operands, tables, produced, values: vec![None; program.instrs().len()] }
    }

    fn result(mut self) -> Result<Var<'g>> {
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

/// im2col, then one matmul for each group: `[out_channels, taps] × [taps, positions]`.
fn conv<'g>(x: Var<'g>, weights: Var<'g>, windows: &[Window], groups: usize, dtype: DType) -> Result<Var<'g>> {
    let unfolded = unfold(x, windows, Scalar::Int(0))?;
    let spatial = 0..windows.len();
    let taps_then_positions = spatial.clone().map(|i| 2 + 2 * i).chain(spatial.map(|i| 3 + 2 * i));
    let columns = unfolded.permute(&(0..2).chain(taps_then_positions).collect::<Vec<_>>())?;
    let positions = columns.shape()[2 + windows.len()..].to_vec();

    let batch = x.size(0)?;
    let out_channels = weights.size(0)?;
    let taps = Size::product(&weights.shape()[1..]);
    let columns = columns.reshape(shape![batch, groups, taps, Size::product(&positions)])?;
    let rows = weights.reshape(shape![groups, &out_channels / groups, taps])?;
    rows.matmul_as(columns, dtype)?.reshape([vec![batch, out_channels], positions].concat())
}

/// The weights that the `parts` of a format stand for, as `[n, k]`.
fn dequantized<'g>(format: WeightFormat, parts: &[Var<'g>]) -> Result<Var<'g>> {
    let codes = parts[0];
    let g = codes.builder();
    let outputs = codes.size(0)?;
    let blocks = codes.size(1)?;
    let weights = match format {
        WeightFormat::Floats => codes,
        WeightFormat::Blocks(format) => codes.decode_blocks(format)?,
        WeightFormat::Planar { bits, .. } => {
            let per_byte = |parameter: Var<'g>| parameter.widened()?.reshape(shape![outputs, blocks, 1, 1]);
            let scales = per_byte(parts[1])?;
            let zeros =
                parts.get(2).map_or_else(|| g.scalar(scales.dtype(), 1 << (bits - 1)), |&zeros| per_byte(zeros));
            let shifts = g.constant(Tensor::vector((0..8).step_by(bits).collect::<Vec<u8>>()));
            let codes = codes.unsqueeze(3)?.binary(BinaryOp::ShiftRight, shifts)?.and((1 << bits) - 1)?;
            ((codes.cast(scales.dtype())? - zeros)? * scales)?
        }
    };
    weights.reshape(shape![outputs, &blocks * format.block()])
}

fn quantized_matmul<'g>(x: Var<'g>, weights: Var<'g>, experts: Option<(usize, Var<'g>)>) -> Result<Var<'g>> {
    let weights = weights.cast(x.dtype())?;
    let Some((count, choices)) = experts else { return x.matmul(weights.transpose(0, 1)?) };
    let matrices = weights.reshape(shape![count, weights.size(0)? / count, weights.size(1)?])?;
    matrices.gather(0, choices)?.matmul(x.unsqueeze(-1)?)?.squeeze(&[-1])
}

fn pool<'g>(x: Var<'g>, op: PoolOp, windows: &[Window]) -> Result<Var<'g>> {
    let taps: Vec<i64> = (0..windows.len() as i64).map(|i| 2 + 2 * i).collect();
    match op {
        PoolOp::Max => unfold(x, windows, Scalar::lowest(x.dtype()))?.max(&taps),
        PoolOp::Sum => unfold(x, windows, Scalar::Int(0))?.sum(&taps),
    }
}

/// Replaces each spatial axis by two: the taps of a window, and the window's positions.
fn unfold<'g>(x: Var<'g>, windows: &[Window], fill_value: Scalar) -> Result<Var<'g>> {
    let g = x.builder();
    let mut padding = vec![(Size::ZERO, Size::ZERO); 2];
    padding.extend(windows.iter().map(|window| (window.before.clone(), window.after.clone())));
    let mut unfolded = x.pad(&padding, fill_value)?;
    for (i, window) in windows.iter().enumerate().rev() {
        let axis = i as i64 + 2;
        let taps = (g.iota(window.size)? * window.dilation as i64)?.unsqueeze(1)?;
        let starts = g.iota(window.outputs(&x.size(axis)?))? * g.size(window.stride)?;
        unfolded = unfolded.gather(axis, (taps + starts)?)?;
    }
    Ok(unfolded)
}
