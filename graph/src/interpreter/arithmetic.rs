//! The primitives that compute.

use std::cmp::Ordering;

use ferrule_tensor_core::{HostBuffer, Layout, limits};

use super::filled;
use crate::{BinaryOp, Bindings, DType, Instr, Program, ReduceOp, Result, Scalar, Shape, Tensor};

pub(super) fn map(program: &Program, inputs: &[Tensor], shape: Shape, bindings: &Bindings) -> Result<Tensor> {
    let output = program.outputs()[0];
    if let ([input], &Instr::Cast(a), 2) = (inputs, program.instr(output), program.instrs().len())
        && (program.instr(a), input.shape()) == (&Instr::Operand(0), &shape)
    {
        return Ok(input.cast(program.dtype(output))?);
    }
    if let Some(quick) = scale_f32(program, inputs, &shape).or_else(|| subtract_zero_point(program, inputs, &shape)) {
        return quick;
    }
    super::program::run(program, inputs, 0, shape, bindings)
}

/// The quick way for bytes minus their zero points as `I16`, of which a quantised model has tens of millions.
fn subtract_zero_point(program: &Program, inputs: &[Tensor], shape: &Shape) -> Option<Result<Tensor>> {
    let output = program.outputs()[0];
    let (&Instr::Binary(BinaryOp::Sub, a, b), [codes, zero]) = (program.instr(output), inputs) else { return None };
    let widens = |reg, i| matches!(*program.instr(reg), Instr::Cast(byte) if *program.instr(byte) == Instr::Operand(i));
    let are_int8 = inputs.iter().all(|input| matches!(input.dtype(), DType::I8 | DType::U8));
    if !(program.dtype(output) == DType::I16 && widens(a, 0) && widens(b, 1) && are_int8 && codes.shape() == shape) {
        return None;
    }
    // With its top bit flipped, a signed byte is an unsigned one that is 128 greater.
    let flip = if codes.dtype().is_signed() { 128 } else { 0 };
    let set = |((to, &code), &zero): ((&mut [u8; 2], &u8), &i16)| *to = (i16::from(code ^ flip) - zero).to_ne_bytes();
    let build = || {
        let (mut zeros, _charge) = limits::reserve(zero.len())?;
        zeros.extend(zero.scalars().map(|zero| zero.to_i64() as i16 + i16::from(flip)));
        let mut values = HostBuffer::zeroed(Tensor::bytes_needed(DType::I16, shape)?)?;
        let pairs = values.as_chunks_mut::<2>().0.iter_mut().zip(codes.bytes());
        if zeros.iter().all(|&zero| zero == zeros[0]) {
            let same = zeros.first().copied().unwrap_or_default();
            for pair in pairs {
                set((pair, &same));
            }
        } else {
            let spread = Layout::dense(zero.shape()).broadcast(shape);
            pairs.zip(spread.positions().map(|position| &zeros[position])).for_each(set);
        }
        Ok(Tensor::from_buffer(DType::I16, shape, values)?)
    };
    Some(build())
}

/// The quick way for a tensor of `F32` times factors along one axis, which is how weights take in their scales.
fn scale_f32(program: &Program, inputs: &[Tensor], shape: &Shape) -> Option<Result<Tensor>> {
    let (&Instr::Binary(BinaryOp::Mul, a, b), [tensor, ..], 3) =
        (program.instr(program.outputs()[0]), inputs, program.instrs().len())
    else {
        return None;
    };
    if !(tensor.dtype() == DType::F32 && tensor.shape() == shape && *program.instr(a) == Instr::Operand(0)) {
        return None;
    }
    let (factors, run): (Tensor, usize) = match (program.instr(b), inputs.get(1)) {
        (Instr::Const(value), _) => (Tensor::scalar(value.to_f64() as f32), tensor.len()),
        (Instr::Operand(1), Some(factors)) if factors.shape().first() == Some(&factors.len()) => {
            let run = shape[shape.rank() + 1 - factors.shape().rank()..].iter().product();
            (factors.clone(), run)
        }
        _ => return None,
    };
    Some(HostBuffer::zeroed(tensor.bytes().len()).map_err(Into::into).and_then(|mut result| {
        let factors = factors.values::<f32>()?;
        let to = result.as_chunks_mut::<4>().0;
        let from = tensor.bytes().as_chunks::<4>().0;
        let set = |((to, from), factor): ((&mut [u8; 4], &[u8; 4]), &f32)| {
            *to = (f32::from_ne_bytes(*from) * factor).to_ne_bytes()
        };
        let len = if run == 1 { factors.len() } else { run };
        for ((to, from), factor) in to.chunks_mut(len).zip(from.chunks(len)).zip(factors.iter().cycle()) {
            let pairs = to.iter_mut().zip(from);
            if run == 1 { pairs.zip(&*factors).for_each(set) } else { pairs.for_each(|pair| set((pair, factor))) }
        }
        Ok(Tensor::from_buffer(DType::F32, shape, result)?)
    }))
}

/// One step of a fold. Floats stay in `f64`.
pub(super) fn accumulate(op: BinaryOp, total: Scalar, value: Scalar, dtype: DType) -> Scalar {
    op.apply(total, value).cast(if dtype.is_float() { DType::F64 } else { dtype })
}

pub(super) fn reduce(op: ReduceOp, axes: &[usize], input: &Tensor, result: DType, shape: Shape) -> Result<Tensor> {
    let dense = Layout::dense(input.shape());
    let dtype = input.dtype();
    let kept: Vec<usize> = (0..shape.rank()).filter(|axis| !axes.contains(axis)).collect();
    let outer = dense.permute(&kept);
    let inner = dense.permute(axes);
    Ok(Tensor::from_fn(result, shape, |i| {
        let start = outer.position(i);
        let values = inner.positions().map(|position| input.at(start + position));
        let (combine, identity) = match op {
            ReduceOp::Sum | ReduceOp::Mean => (BinaryOp::Add, Scalar::Int(0)),
            ReduceOp::Product => (BinaryOp::Mul, Scalar::Int(1)),
            ReduceOp::Min => (BinaryOp::Min, Scalar::highest(dtype)),
            ReduceOp::Max => (BinaryOp::Max, Scalar::lowest(dtype)),
            ReduceOp::ArgMin => return first_extreme(values, Ordering::Less),
            ReduceOp::ArgMax => return first_extreme(values, Ordering::Greater),
        };
        let total = values.fold(identity.cast(dtype), |total, value| accumulate(combine, total, value, dtype));
        if op == ReduceOp::Mean { Scalar::Float(total.to_f64() / inner.shape().elements() as f64) } else { total }
    })?)
}

fn first_extreme(values: impl Iterator<Item = Scalar>, better: Ordering) -> Scalar {
    let beats = |new: Scalar, old: Scalar| !is_nan(old) && (is_nan(new) || order(new, old) == better);
    let best = values.enumerate().reduce(|old, new| if beats(new.1, old.1) { new } else { old });
    Scalar::Int(best.map_or(0, |(index, _)| index as i64))
}

fn is_nan(value: Scalar) -> bool {
    value.to_f64().is_nan()
}

/// The order of two scalars of one type, with NaN the greatest.
fn order(a: Scalar, b: Scalar) -> Ordering {
    let less = |a: Scalar, b: Scalar| BinaryOp::Less.apply(a, b).to_bool();
    is_nan(a).cmp(&is_nan(b)).then(less(b, a).cmp(&less(a, b)))
}

fn row_length(tensor: &Tensor) -> usize {
    tensor.shape().last().copied().unwrap_or(1)
}

pub(super) fn scan(op: BinaryOp, input: &Tensor) -> Result<Tensor> {
    let mut total = Scalar::Int(0);
    Ok(Tensor::from_fn(input.dtype(), input.shape(), |i| {
        let starts_row = i.is_multiple_of(row_length(input));
        total = if starts_row { input.at(i) } else { accumulate(op, total, input.at(i), input.dtype()) };
        total
    })?)
}

pub(super) fn sort(input: &Tensor, descending: bool) -> Result<Tensor> {
    let len = row_length(input);
    let (mut indices, _charge) = filled(0i64, input.len())?;
    for (row, indices) in indices.chunks_mut(len).enumerate() {
        limits::check()?;
        for (slot, index) in indices.iter_mut().zip(0..) {
            *slot = index;
        }
        let at = |index: &i64| input.at(row * len + *index as usize);
        let by_value = |a: &i64, b: &i64| if descending { order(at(b), at(a)) } else { order(at(a), at(b)) };
        indices.sort_unstable_by(|a, b| by_value(a, b).then(a.cmp(b)));
    }
    Ok(Tensor::from_fn(DType::I64, input.shape(), |i| indices[i])?)
}

pub(super) fn matmul(a: &Tensor, b: &Tensor, dtype: DType, shape: Shape) -> Result<Tensor> {
    if a.dtype().is_float() {
        naive_matmul(a, b, dtype, shape, Scalar::to_f64, |sum, x, y| sum + x * y)
    } else {
        naive_matmul(a, b, dtype, shape, Scalar::to_i64, |sum, x, y| sum.wrapping_add(x.wrapping_mul(y)))
    }
}

fn naive_matmul<T: Copy + Default + Into<Scalar>>(
    a: &Tensor,
    b: &Tensor,
    dtype: DType,
    shape: Shape,
    widen: impl Fn(Scalar) -> T,
    multiply_add: impl Fn(T, T, T) -> T,
) -> Result<Tensor> {
    let m = shape[shape.rank() - 2];
    let k = row_length(a);
    let n = shape[shape.rank() - 1];
    let (mut right, _charge) = filled(T::default(), k * n)?;
    let (mut sums, _charge) = filled(T::default(), shape.elements())?;
    for (batch, matrix) in sums.chunks_mut(m * n).enumerate() {
        for (i, value) in right.iter_mut().enumerate() {
            *value = widen(b.at(batch * k * n + i));
        }
        for (i, row) in matrix.chunks_mut(n).enumerate() {
            limits::check()?;
            for (p, right_row) in right.chunks(n).enumerate() {
                let x = widen(a.at((batch * m + i) * k + p));
                for (sum, &y) in row.iter_mut().zip(right_row) {
                    *sum = multiply_add(*sum, x, y);
                }
            }
        }
    }
    Ok(Tensor::from_fn(dtype, shape, |i| sums[i])?)
}
