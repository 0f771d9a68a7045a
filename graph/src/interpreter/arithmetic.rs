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

/// The fast path for int8 weights minus their zero points as `I16`. A quantised model has tens of millions of them.
fn subtract_zero_point(program: &Program, inputs: &[Tensor], shape: &Shape) -> Option<Result<Tensor>> {
    let output = program.outputs()[0];
    let (&Instr::Binary(BinaryOp::Sub, a, b), [codes, zero]) = (program.instr(output), inputs) else { return None };
    let widens = |reg, i| matches!(*program.instr(reg), Instr::Cast(byte) if *program.instr(byte) == Instr::Operand(i));
    let are_int8 = inputs.iter().all(|input| matches!(input.dtype(), DType::I8 | DType::U8));
    if program.dtype(output) != DType::I16 || !widens(a, 0) || !widens(b, 1) || !are_int8 || codes.shape() != shape {
        return None;
    }
    // With its top bit flipped, a signed byte is an unsigned one that is 128 greater.
    let flip = if codes.dtype().is_signed() { 128 } else { 0 };
    Some(subtract_per_element(codes, zero, flip, shape))
}

fn subtract_per_element(codes: &Tensor, zero: &Tensor, flip: u8, shape: &Shape) -> Result<Tensor> {
    let (mut zeros, _charge) = limits::reserve(zero.len())?;
    zeros.extend(zero.scalars().map(|zero| zero.to_i64() as i16 + i16::from(flip)));
    let mut values = HostBuffer::zeroed(Tensor::bytes_needed(DType::I16, shape)?)?;
    let pairs = values.as_chunks_mut::<2>().0.iter_mut().zip(codes.bytes());
    let difference = |code: u8, zero: i16| (i16::from(code ^ flip) - zero).to_ne_bytes();
    if zeros.iter().all(|&zero| zero == zeros[0]) {
        let zero = zeros.first().copied().unwrap_or_default();
        for (to, &code) in pairs {
            *to = difference(code, zero);
        }
    } else {
        let broadcast = Layout::dense(zero.shape()).broadcast(shape);
        for ((to, &code), position) in pairs.zip(broadcast.positions()) {
            *to = difference(code, zeros[position]);
        }
    }
    Ok(Tensor::from_buffer(DType::I16, shape, values)?)
}

/// The fast path for `F32` times factors along one axis, which is how scales are folded into weights.
fn scale_f32(program: &Program, inputs: &[Tensor], shape: &Shape) -> Option<Result<Tensor>> {
    let (&Instr::Binary(BinaryOp::Mul, a, b), [tensor, ..], 3) =
        (program.instr(program.outputs()[0]), inputs, program.instrs().len())
    else {
        return None;
    };
    if tensor.dtype() != DType::F32 || tensor.shape() != shape || *program.instr(a) != Instr::Operand(0) {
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
    Some(scale_runs(tensor, &factors, run))
}

/// Multiplies each `run` of consecutive elements by the next of `factors`, cyclically.
fn scale_runs(tensor: &Tensor, factors: &Tensor, run: usize) -> Result<Tensor> {
    let mut result = HostBuffer::zeroed(tensor.bytes().len())?;
    let factors = factors.values::<f32>()?;
    let to = result.as_chunks_mut::<4>().0;
    let from = tensor.bytes().as_chunks::<4>().0;
    let scaled = |from: &[u8; 4], factor: f32| (f32::from_ne_bytes(*from) * factor).to_ne_bytes();
    let len = if run == 1 { factors.len() } else { run };
    for ((to, from), &factor) in to.chunks_mut(len).zip(from.chunks(len)).zip(factors.iter().cycle()) {
        let pairs = to.iter_mut().zip(from);
        if run == 1 {
            for ((to, from), &factor) in pairs.zip(&*factors) {
                *to = scaled(from, factor);
            }
        } else {
            for (to, from) in pairs {
                *to = scaled(from, factor);
            }
        }
    }
    Ok(Tensor::from_buffer(DType::F32, tensor.shape(), result)?)
}

/// One step of a reduction. Floats stay in `f64`.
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
