//! Replaces each value of a storage type by its codes, one `U8` for each element, so no backend needs such types.
//!
//! Moving codes is moving elements. A cast from codes is a look-up in the table of their values. A cast to a float
//! format is a binary search for the step of [`Scalar::cast`] that the value lies on.

use ferrule_graph::rewrite::rewrite_on_codes;
use ferrule_graph::{DType, Graph, Instr, Node, Op, Result, Scalar, Tensor, Var};

/// The graph on [codes](Tensor::codes), which its inputs and outputs of storage types then are too.
pub fn lower_storage_types(graph: &Graph) -> Result<Graph> {
    rewrite_on_codes(graph, |new, node: Node<'_>| {
        if !node.dtypes().any(DType::is_storage) {
            return Ok(None);
        }
        let g = new.builder();
        let dtype = node.dtype();
        Ok(Some(match node.op() {
            Op::Constant(tensor) => g.constant(tensor.codes()?),
            Op::Map(program) => {
                // A cast is the only map that takes these types, and its first instruction is what it casts.
                let values = match program.instrs().next() {
                    Some((Instr::Const(value), _)) => {
                        return Ok(Some(g.full(code_type(dtype), node.shape(), code(*value, dtype)?)?));
                    }
                    Some((_, from)) if from.is_storage() => decode(new.var(node.input(0)), from)?,
                    _ => new.var(node.input(0)),
                };
                if dtype.is_storage() { encode(values, dtype)? } else { values.cast(dtype)? }
            }
            op => g.node(op.on_codes(dtype)?, &new.inputs(node), DType::U8, node.shape().clone())?,
        }))
    })
}

fn code_type(dtype: DType) -> DType {
    if dtype.is_storage() { DType::U8 } else { dtype }
}

fn code(value: Scalar, dtype: DType) -> Result<Scalar> {
    Ok(Tensor::from_fn(dtype, [1], |_| value)?.codes()?.at(0))
}

/// The values, in a type that holds them all.
fn decode(codes: Var<'_>, dtype: DType) -> Result<Var<'_>> {
    let all = Tensor::from_codes(dtype, &Tensor::vector((0..=u8::MAX).collect()))?;
    let table = all.cast(if dtype.is_float() { DType::F32 } else { DType::I32 })?;
    codes.builder().constant(table).gather(0, codes.cast(DType::I32)?)
}

fn encode(values: Var<'_>, dtype: DType) -> Result<Var<'_>> {
    if dtype.is_float() {
        return encode_float(values.cast(DType::F32)?, dtype);
    }
    let limited = if values.dtype().is_float() {
        values.cast(DType::I32)?.clamp(Scalar::lowest(dtype), Scalar::highest(dtype))?
    } else {
        values
    };
    limited.cast(DType::U8)?.and((1 << dtype.bits()) - 1)
}

fn encode_float(values: Var<'_>, dtype: DType) -> Result<Var<'_>> {
    let g = values.builder();
    let mut starts = steps(dtype);
    let count = starts.len().next_power_of_two();
    starts.resize(count, f32::NAN);
    let signed = |i: usize| if i < count { starts[i] } else { -starts[i - count] };
    let codes = g.constant(Tensor::from_fn(dtype, [2 * count], signed)?.codes()?);
    let starts = g.constant(Tensor::vector(starts));

    let mut step = g.full(DType::I32, values.shape(), 0)?;
    for bit in (0..count.ilog2()).rev() {
        let further = (step + (1 << bit))?;
        step = starts.gather(0, further)?.less_or_equal(values.abs())?.select(further, step)?;
    }
    let is_negative = values.less(0)?.or(values.recip()?.less(0))?;
    let found = codes.gather(0, is_negative.select((step + count as i64)?, step)?)?;
    values.is_nan()?.select(g.scalar(DType::U8, code(f64::NAN.into(), dtype)?)?, found)
}

/// The least `f32` of each range of magnitudes that `dtype` rounds alike, in ascending order.
fn steps(dtype: DType) -> Vec<f32> {
    let rounded = |bits: u32| Scalar::from(f32::from_bits(bits)).cast(dtype);
    let next = |&start: &u32| {
        let mut same = start;
        let mut other = f32::INFINITY.to_bits();
        while other - same > 1 {
            let middle = same.midpoint(other);
            (same, other) = if rounded(middle) == rounded(start) { (middle, other) } else { (same, middle) };
        }
        (rounded(other) != rounded(start)).then_some(other)
    };
    std::iter::successors(Some(0), next).map(f32::from_bits).collect()
}
