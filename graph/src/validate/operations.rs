//! The rules of each primitive and composite, as [`Op`] states them.

use super::{Constraints, inputs};
use crate::error::ensure;
use crate::ir::MAX_LOOP_DEPTH;
use crate::{
    BinaryOp, DType, Error, Instr, Node, Op, Program, ReduceOp, Result, Size, Text, View, WeightFormat, Window, limits,
    shape,
};

pub(super) fn check(node: Node<'_>, constraints: &mut Constraints) -> Result<()> {
    let dtype = match node.op() {
        Op::Constant(tensor) => {
            let [] = inputs(node)?;
            constraints.same_shape(&tensor.shape().iter().map(Size::from).collect::<Vec<_>>(), node.shape())?;
            tensor.dtype()
        }
        Op::Map(program) => map(node, program, constraints)?,
        Op::View(view) => self::view(node, view, constraints)?,
        Op::Pad { before, .. } => pad(node, before, constraints)?,
        Op::Concat { axis } => concat(node, *axis, constraints)?,
        Op::Reduce { op, axes } => reduce(node, *op, axes, constraints)?,
        Op::Scan(op) => accumulated(*op, rows(node, constraints)?)?,
        Op::Sort { .. } => rows(node, constraints).map(|_| DType::I64)?,
        Op::Softmax | Op::Norm { .. } => float(rows(node, constraints)?)?,
        Op::GroupNorm { groups, .. } => {
            let channels = node.shape().get(1).and_then(Size::known).unwrap_or(0) as usize;
            ensure!(channels > 0 && channels.is_multiple_of(*groups), "its channels are not {groups} equal groups");
            float(rows(node, constraints)?)?
        }
        Op::Gather { axis } => {
            let [data, indices] = inputs(node)?;
            constraints.same_shape(&gathered(data, indices, *axis)?, node.shape())?;
            data.dtype()
        }
        Op::Scatter { axis, combine } => scatter(node, *axis, *combine, constraints)?,
        Op::MatMul => matmul(node, constraints)?,
        Op::Conv { windows, groups } => conv(node, windows, *groups, constraints)?,
        Op::Pool { windows, .. } => {
            let [x] = inputs(node)?;
            let spatial = window_outputs(x, windows, constraints)?;
            constraints.same_shape(&[&x.shape()[..2], &spatial].concat(), node.shape())?;
            accumulated(BinaryOp::Add, x.dtype())?
        }
        Op::QuantizedMatMul { format, experts, .. } => quantized_matmul(node, *format, *experts, constraints)?,
        Op::Attention { scores, has_key_bounds, has_slots, .. } => {
            attention(node, scores, *has_key_bounds, *has_slots, constraints)?
        }
        Op::Formula { program, tables } => formula(node, program, *tables, constraints)?,
        Op::Algorithm(algorithm) => super::algorithms::check(node, algorithm, constraints)?,
        Op::Text(op) => text(node, op, constraints)?,
        Op::Custom(operator) => {
            let ty = operator.result(&node.inputs().map(|input| input.ty().clone()).collect::<Vec<_>>())?;
            constraints.same_shape(&ty.shape, node.shape())?;
            ty.dtype
        }
        Op::Input | Op::BindDim(_) | Op::Control(_) | Op::TupleElement { .. } => node.dtype(),
    };
    ensure!(dtype == node.dtype(), "it gives {dtype}, not {}", node.dtype());
    Ok(())
}

// Each of the following checks the operands and the result's shape, and gives the type that the result must have.

fn map(node: Node<'_>, program: &Program, constraints: &mut Constraints) -> Result<DType> {
    for input in node.inputs() {
        constraints.broadcasts(input.shape(), node.shape())?;
    }
    let operands: Vec<DType> = node.inputs().map(Node::dtype).collect();
    let dtype = instrs(program, &operands, None, None, node.shape().rank())?;
    if node.dtypes().any(DType::is_storage) {
        let instrs: Vec<&Instr> = program.instrs().map(|(instr, _)| instr).collect();
        let is_cast = matches!(instrs[..], [Instr::Operand(0) | Instr::Const(_), Instr::Cast(_)]);
        ensure!(is_cast, "a map can only cast a storage type");
    }
    Ok(dtype)
}

fn formula(node: Node<'_>, program: &Program, tables: usize, constraints: &mut Constraints) -> Result<DType> {
    ensure!(tables <= node.inputs().len(), "it lacks some of its {tables} tables");
    let first = node.inputs().len() - tables;
    let dtypes: Vec<_> = node.inputs().map(Node::dtype).collect();
    for operand in node.inputs().take(first) {
        constraints.broadcasts(operand.shape(), node.shape())?;
    }
    for table in node.inputs().skip(first) {
        ensure!(table.shape().rank() == 1, "a table must be a vector, not {}", table.shape());
        constraints.at_most(1, &table.shape()[0])?;
    }
    let dtype = instrs(program, &dtypes[..first], Some(&dtypes[first..]), None, node.shape().rank())?;
    let counters = program.counters();
    let is_closed = |(instr, _): (&Instr, DType)| match instr {
        Instr::Sum { level, term, .. } => counters[term.index()] >> (level + 1) == 0,
        _ => true,
    };
    ensure!(
        counters[program.outputs()[0].index()] == 0 && program.instrs().all(is_closed),
        "a counter lies outside its sum"
    );
    Ok(dtype)
}

/// Checks the type of each instruction of a program that may index `rank` axes, and gives that of its result. Only a
/// formula has `tables`, and sums.
fn instrs(
    program: &Program,
    operands: &[DType],
    tables: Option<&[DType]>,
    produced: Option<DType>,
    rank: usize,
) -> Result<DType> {
    let may_loop = |level: usize| tables.is_some() && level < MAX_LOOP_DEPTH;
    for (position, (instr, dtype)) in program.instrs().enumerate() {
        let of = |reg| program.dtype(reg);
        let result = match *instr {
            Instr::Operand(input) => operands.get(input).copied(),
            Instr::Produced => produced,
            Instr::Const(_) | Instr::Cast(_) => Some(dtype),
            Instr::Index(axis) if axis < rank => Some(DType::I64),
            Instr::Size(_) => Some(DType::I64),
            Instr::Unary(op, a) => op.result(of(a)),
            Instr::Binary(op, a, b) if of(a) == of(b) => op.result(of(a)),
            Instr::Select(condition, a, b) if of(condition) == DType::Bool && of(a) == of(b) => Some(of(a)),
            Instr::Load { table, index } if of(index) == DType::I64 => tables.and_then(|all| all.get(table).copied()),
            Instr::Counter(level) if may_loop(level) => Some(DType::I64),
            Instr::Sum { level, term, .. } if may_loop(level) && !dtype.is_half() => BinaryOp::Add.result(of(term)),
            _ => None,
        };
        ensure!(result == Some(dtype), "step {position} cannot give {dtype}");
    }
    Ok(program.dtype(program.outputs()[0]))
}

fn attention(
    node: Node<'_>,
    scores: &Program,
    has_key_bounds: bool,
    has_slots: bool,
    constraints: &mut Constraints,
) -> Result<DType> {
    let is_sound = node.inputs().len() >= 3 && node.inputs().take(3).all(|input| input.dtype() == DType::F32);
    ensure!(is_sound, "it needs queries, keys and values of f32");
    let q = &node.input(0).shape()[..];
    let k = &node.input(1).shape()[..];
    let v = &node.input(2).shape()[..];
    let ([batch @ .., heads, queries, head_dim], [.., kv_heads, keys, _], [.., width]) = (q, k, v) else {
        return Err(Error::Invalid("it needs heads of matrices".into()));
    };
    if heads != kv_heads {
        let group_size = (heads / kv_heads).known().filter(|&group_size| group_size > 0);
        constraints.equal(
            kv_heads * group_size.ok_or_else(|| Error::Invalid(format!("{heads} heads cannot share {kv_heads}")))?,
            heads,
        )?;
    }
    let caches = if has_slots { &[Size::ONE] } else { batch };
    constraints.same_shape(k, &[caches, &shape![kv_heads, keys, head_dim]].concat())?;
    constraints.same_shape(v, &[caches, &shape![kv_heads, keys, width]].concat())?;
    constraints.same_shape(node.shape(), &[batch, &shape![heads, queries, width]].concat())?;
    let mut keys = keys;
    if has_slots {
        let slots = node.inputs().nth(3).filter(|slots| slots.dtype() == DType::I32);
        let slots = slots.ok_or_else(|| Error::Invalid("it needs i32 slots".into()))?;
        keys = size_of(slots, 1)?;
        constraints.same_shape(slots.shape(), &[batch, std::slice::from_ref(keys)].concat())?;
    }
    let all = [batch, &shape![heads, queries, keys]].concat();
    let first_operand = 3 + usize::from(has_slots);
    for operand in node.inputs().skip(first_operand) {
        constraints.broadcasts(operand.shape(), &all)?;
    }
    let mut operands: Vec<DType> = node.inputs().skip(first_operand).map(Node::dtype).collect();
    if has_key_bounds {
        let is_by_query = |bound: Node<'_>| bound.shape().last().is_none_or(|size| *size == 1);
        let is_sound = operands.ends_with(&[DType::I32; 2]) && node.inputs().rev().take(2).all(is_by_query);
        ensure!(is_sound, "it needs two i32 bounds for each query");
        operands.truncate(operands.len() - 2);
    }
    ensure!(instrs(scores, &operands, None, Some(DType::F32), 0)? == DType::F32, "its scores must be f32");
    Ok(DType::F32)
}

fn view(node: Node<'_>, view: &View, constraints: &mut Constraints) -> Result<DType> {
    let [input] = inputs(node)?;
    let from = input.shape();
    let to = node.shape();
    match view {
        View::Reshape => constraints.equal(Size::product(from), Size::product(to))?,
        View::Broadcast => constraints.broadcasts(from, to)?,
        View::Permute(order) => {
            let is_permutation = order.len() == from.rank() && (0..order.len()).all(|axis| order.contains(&axis));
            ensure!(is_permutation, "{order:?} is no order of the axes of {from}");
            constraints.same_shape(&order.iter().map(|&axis| from[axis].clone()).collect::<Vec<_>>(), to)?;
        }
        View::Slice { axis, start, step } => {
            let len = size_of(node, *axis)?;
            constraints.same_shape(&replaced(input, *axis, std::slice::from_ref(len))?, to)?;
            ensure!(*step != 0, "its step is 0");
            let last = start + (len - 1) * *step;
            let (lowest, highest) = if *step > 0 { (start, &last) } else { (&last, start) };
            // An empty slice may start anywhere.
            for excess in [-lowest, highest + 1 - &from[*axis]] {
                if *excess.bounds().end() > 0 {
                    constraints.at_most(excess.min(len), 0)?;
                }
            }
        }
    }
    Ok(input.dtype())
}

fn text(node: Node<'_>, op: &Text, constraints: &mut Constraints) -> Result<DType> {
    let count = 1 + usize::from(matches!(op, Text::Equal | Text::Join | Text::Find | Text::Split(_)));
    ensure!(node.inputs().len() == count, "it needs {count} inputs, not {}", node.inputs().len());
    let are_strings = node.inputs().all(|input| input.dtype() == DType::String);
    ensure!(are_strings || (*op == Text::Cast && node.dtype() == DType::String), "it needs strings");
    let mut shape = node.input(0).shape().to_vec();
    match op {
        Text::Equal | Text::Join => constraints.same_shape(node.input(1).shape(), &shape)?,
        Text::Split(_) => {
            constraints.same_shape(node.input(1).shape(), &[])?;
            shape.push(size_of(node, shape.len())?.clone());
        }
        _ => {}
    }
    constraints.same_shape(&shape, node.shape())?;
    Ok(op.result().unwrap_or(node.dtype()))
}

fn pad(node: Node<'_>, before: &[Size], constraints: &mut Constraints) -> Result<DType> {
    let [input] = inputs(node)?;
    ensure!([input.shape().rank(), node.shape().rank()] == [before.len(); 2], "it needs a start for each axis");
    for ((before, size), padded) in before.iter().zip(input.shape()).zip(node.shape()) {
        constraints.at_most(0, before)?;
        constraints.at_most(before + size, padded)?;
    }
    Ok(input.dtype())
}

fn concat(node: Node<'_>, axis: usize, constraints: &mut Constraints) -> Result<DType> {
    ensure!(node.inputs().len() > 0, "it has nothing to join");
    let whole = size_of(node, axis)?;
    let mut sum = Size::ZERO;
    for part in node.inputs() {
        ensure!(part.dtype() == node.dtype(), "it cannot join {}", part.dtype());
        constraints.same_shape(&replaced(part, axis, std::slice::from_ref(whole))?, node.shape())?;
        sum = sum + &part.shape()[axis];
    }
    constraints.equal(sum, whole)?;
    Ok(node.dtype())
}

fn reduce(node: Node<'_>, op: ReduceOp, axes: &[usize], constraints: &mut Constraints) -> Result<DType> {
    let [input] = inputs(node)?;
    let mut shape = input.shape().clone();
    let are_axes = axes.is_sorted_by(|a, b| a < b) && axes.last().is_some_and(|&last| last < shape.rank());
    ensure!(are_axes, "{axes:?} are not ascending axes of {shape}");
    for &axis in axes {
        shape[axis] = Size::ONE;
    }
    constraints.same_shape(&shape, node.shape())?;
    match op {
        ReduceOp::Sum | ReduceOp::Product => accumulated(BinaryOp::Add, input.dtype()),
        ReduceOp::Mean => float(input.dtype()),
        ReduceOp::Min | ReduceOp::Max => Ok(input.dtype()),
        ReduceOp::ArgMin | ReduceOp::ArgMax => {
            ensure!(axes.len() == 1, "it needs one axis");
            constraints.at_most(1, &input.shape()[axes[0]])?;
            Ok(DType::I64)
        }
    }
}

/// For an operation along the last axis that keeps the shape. Gives the input's type.
fn rows(node: Node<'_>, constraints: &mut Constraints) -> Result<DType> {
    let [input] = inputs(node)?;
    size_of(input, 0)?;
    constraints.same_shape(input.shape(), node.shape())?;
    Ok(input.dtype())
}

fn scatter(node: Node<'_>, axis: usize, combine: Option<BinaryOp>, constraints: &mut Constraints) -> Result<DType> {
    let [data, indices, updates] = inputs(node)?;
    ensure!(indices.shape().rank() == 1, "its indices must have one axis");
    ensure!(updates.dtype() == data.dtype(), "it cannot put {} into {}", updates.dtype(), data.dtype());
    constraints.same_shape(&gathered(data, indices, axis)?, updates.shape())?;
    constraints.same_shape(data.shape(), node.shape())?;
    combine.map_or(Ok(data.dtype()), |op| accumulated(op, data.dtype()))
}

fn matmul(node: Node<'_>, constraints: &mut Constraints) -> Result<DType> {
    let [a, b] = inputs(node)?;
    let ([batch @ .., rows, columns], Some(k)) = (&node.shape()[..], a.shape().last()) else {
        return Err(Error::Invalid("it needs matrices".into()));
    };
    constraints.same_shape(a.shape(), &[batch, &shape![rows, k]].concat())?;
    constraints.same_shape(b.shape(), &[batch, &shape![k, columns]].concat())?;
    matmul_dtype(node, a, b)
}

fn conv(node: Node<'_>, windows: &[Window], groups: usize, constraints: &mut Constraints) -> Result<DType> {
    let [x, weights] = inputs(node)?;
    let spatial = window_outputs(x, windows, constraints)?;
    let out_channels = size_of(weights, 0)?;
    ensure!((1..1 << 31).contains(&groups), "it cannot have {groups} groups");
    let taps: Vec<Size> = windows.iter().map(|window| window.size.into()).collect();
    constraints.equal(size_of(weights, 1)? * groups, &x.shape()[1])?;
    constraints.same_shape(&weights.shape()[2..], &taps)?;
    constraints.equal(out_channels / groups * groups, out_channels)?;
    constraints.same_shape(&[&shape![x.shape()[0], out_channels][..], &spatial].concat(), node.shape())?;
    matmul_dtype(node, x, weights)
}

fn quantized_matmul(
    node: Node<'_>,
    format: WeightFormat,
    experts: Option<usize>,
    constraints: &mut Constraints,
) -> Result<DType> {
    let parts: Vec<Node<'_>> = node.op().weight_parts(node.inputs().len()).map(|part| node.input(part)).collect();
    let counts = if matches!(format, WeightFormat::Planar { .. }) { 2..=3 } else { 1..=1 };
    ensure!(counts.contains(&parts.len()), "weights in {format:?} cannot have {} parts", parts.len());
    let x = node.input(0);
    let rows = size_of(parts[0], 0)?;
    let blocks = size_of(parts[0], 1)?;
    let bytes = match format {
        WeightFormat::Floats => None,
        WeightFormat::Blocks(format) => Some(format.bytes),
        WeightFormat::Planar { bits, block } => {
            let is_sound = [2, 4, 8].contains(&bits) && (1..1 << 31).contains(&block) && (block * bits) % 8 == 0;
            ensure!(is_sound, "it cannot have blocks of {block} codes of {bits} bits");
            Some(block * bits / 8)
        }
    };
    if let Some(bytes) = bytes {
        ensure!(parts[0].dtype() == DType::U8, "its codes must be u8");
        constraints.same_shape(parts[0].shape(), &shape![rows, blocks, bytes])?;
    }
    for floats in &parts[usize::from(bytes.is_some())..] {
        float(floats.dtype())?;
        constraints.same_shape(floats.shape(), &shape![rows, blocks])?;
    }
    ensure!(parts.len() < 3 || parts[1].dtype() == parts[2].dtype(), "its scales and zero points differ in type");
    let last = x.shape().rank().saturating_sub(1);
    constraints.equal(size_of(x, last)?, blocks * format.block())?;
    let mut outputs = rows.clone();
    if let Some(count) = experts {
        let choices = node.input(node.inputs().len() - 1);
        ensure!((1..1 << 31).contains(&count) && choices.dtype() == DType::I32, "it needs experts, chosen by i32");
        constraints.same_shape(choices.shape(), &x.shape()[..last])?;
        outputs = rows / count;
        constraints.equal(&outputs * count, rows)?;
    }
    constraints.same_shape(&replaced(x, last, &[outputs])?, node.shape())?;
    float(x.dtype())
}

fn matmul_dtype(node: Node<'_>, a: Node<'_>, b: Node<'_>) -> Result<DType> {
    ensure!(a.dtype() == b.dtype(), "it cannot multiply {} by {}", a.dtype(), b.dtype());
    let widens = (a.dtype(), node.dtype()) == (DType::I16, DType::I32);
    if widens { Ok(DType::I32) } else { accumulated(BinaryOp::Add, a.dtype()) }
}

pub(super) fn accumulated(op: BinaryOp, dtype: DType) -> Result<DType> {
    let accumulates = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
    ensure!(accumulates && op.result(dtype).is_some(), "{op:?} cannot accumulate {dtype}");
    Ok(dtype)
}

pub(super) fn float(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), "it needs floats, not {dtype}");
    Ok(dtype)
}

// Shapes.

pub(super) fn size_of(node: Node<'_>, axis: usize) -> Result<&Size> {
    node.shape().get(axis).ok_or_else(|| Error::Invalid(format!("there is no axis {axis} in {}", node.shape())))
}

/// The shape of `node` with `sizes` in the place of one axis.
pub(super) fn replaced(node: Node<'_>, axis: usize, sizes: &[Size]) -> Result<Vec<Size>> {
    size_of(node, axis)?;
    Ok([&node.shape()[..axis], sizes, &node.shape()[axis + 1..]].concat())
}

fn gathered(data: Node<'_>, indices: Node<'_>, axis: usize) -> Result<Vec<Size>> {
    ensure!(matches!(indices.dtype(), DType::I64 | DType::I32), "its indices cannot be {}", indices.dtype());
    replaced(data, axis, indices.shape())
}

pub(super) fn window_outputs(x: Node<'_>, windows: &[Window], constraints: &mut Constraints) -> Result<Vec<Size>> {
    ensure!(windows.len() >= 2 && x.shape().rank() == windows.len() + 2, "its windows do not fit {}", x.shape());
    limits::check_padded(x.shape(), windows)?;
    windows.iter().zip(&x.shape()[2..]).map(|(window, size)| window_output(window, size, constraints)).collect()
}

pub(super) fn window_output(window: &Window, size: &Size, constraints: &mut Constraints) -> Result<Size> {
    let is_sound = [window.size, window.stride, window.dilation].iter().all(|n| (1..1 << 31).contains(n));
    ensure!(is_sound, "the window {window} is not valid");
    constraints.at_most(0, &window.before)?;
    constraints.at_most(0, &window.after)?;
    constraints.at_most(window.extent(), size + &window.before + &window.after)?;
    Ok(window.outputs(size))
}
