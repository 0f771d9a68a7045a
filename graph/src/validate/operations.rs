//! The rules of each primitive and composite, as [`Op`] states them.

use super::{Facts, inputs};
use crate::error::ensure;
use crate::ir::DEEPEST_LOOP;
use crate::{BinaryOp, DType, Error, Instr, Node, Op, Program, ReduceOp, Result, Size, View, Window, limits, shape};

pub(super) fn check(node: Node<'_>, facts: &mut Facts) -> Result<()> {
    let dtype = match node.op() {
        Op::Constant(tensor) => {
            let [] = inputs(node)?;
            facts.same_shape(&tensor.shape().iter().map(Size::from).collect::<Vec<_>>(), node.shape())?;
            tensor.dtype()
        }
        Op::Map(program) => map(node, program, facts)?,
        Op::View(view) => self::view(node, view, facts)?,
        Op::Pad { before, .. } => pad(node, before, facts)?,
        Op::Concat { axis } => concat(node, *axis, facts)?,
        Op::Reduce { op, axes } => reduce(node, *op, axes, facts)?,
        Op::Scan(op) => folded(*op, rows(node, facts)?)?,
        Op::Sort { .. } => rows(node, facts).map(|_| DType::I64)?,
        Op::Softmax | Op::Norm { .. } => float(rows(node, facts)?)?,
        Op::Gather { axis } => {
            let [data, indices] = inputs(node)?;
            facts.same_shape(&gathered(data, indices, *axis)?, node.shape())?;
            data.dtype()
        }
        Op::Scatter { axis, combine } => scatter(node, *axis, *combine, facts)?,
        Op::MatMul => matmul(node, facts)?,
        Op::Conv { windows, groups } => conv(node, windows, *groups, facts)?,
        Op::Pool { windows, .. } => {
            let [x] = inputs(node)?;
            let spatial = window_outputs(x, windows, facts)?;
            facts.same_shape(&[&x.shape()[..2], &spatial].concat(), node.shape())?;
            folded(BinaryOp::Add, x.dtype())?
        }
        Op::QuantizedMatMul { bits, block } => quantized_matmul(node, *bits, *block, facts)?,
        Op::Attention { scores, .. } => attention(node, scores, facts)?,
        Op::Formula { program, tables } => formula(node, program, *tables, facts)?,
        Op::Custom(operator) => {
            let ty = operator.result(&node.inputs().map(|input| input.ty().clone()).collect::<Vec<_>>())?;
            facts.same_shape(&ty.shape, node.shape()).map(|()| ty.dtype)?
        }
        Op::Input | Op::BindDim(_) | Op::Control(_) | Op::TupleElement { .. } => node.dtype(),
    };
    ensure!(dtype == node.dtype(), "it gives {dtype}, not {}", node.dtype());
    Ok(())
}

// Each of the following checks the operands and the result's shape, and gives the type that the result must have.

fn map(node: Node<'_>, program: &Program, facts: &mut Facts) -> Result<DType> {
    for input in node.inputs() {
        facts.broadcasts(input.shape(), node.shape())?;
    }
    let operands: Vec<DType> = node.inputs().map(Node::dtype).collect();
    let dtype = steps(program, &operands, None, None, node.shape().rank())?;
    if node.dtypes().any(DType::is_storage) {
        let steps: Vec<&Instr> = program.instrs().map(|(instr, _)| instr).collect();
        let is_cast = matches!(steps[..], [Instr::Operand(0) | Instr::Const(_), Instr::Cast(_)]);
        ensure!(is_cast, "a map can only cast a storage type");
    }
    Ok(dtype)
}

fn formula(node: Node<'_>, program: &Program, tables: usize, facts: &mut Facts) -> Result<DType> {
    ensure!(tables <= node.inputs().len(), "it lacks some of its {tables} tables");
    let first = node.inputs().len() - tables;
    let dtypes: Vec<_> = node.inputs().map(Node::dtype).collect();
    for operand in node.inputs().take(first) {
        facts.broadcasts(operand.shape(), node.shape())?;
    }
    for table in node.inputs().skip(first) {
        ensure!(table.shape().rank() == 1, "a table must be a vector, not {}", table.shape());
        facts.at_most(1, &table.shape()[0])?;
    }
    let dtype = steps(program, &dtypes[..first], Some(&dtypes[first..]), None, node.shape().rank())?;
    let counters = program.counters();
    let is_closed = |(instr, _): (&Instr, DType)| !matches!(instr, Instr::Sum { level, term, .. } if counters[term.index()] >> (level + 1) != 0);
    ensure!(
        counters[program.outputs()[0].index()] == 0 && program.instrs().all(is_closed),
        "a counter lies outside its sum"
    );
    Ok(dtype)
}

/// Checks the type of each step of a program that may index `rank` axes, and gives that of its result. Only a formula
/// has `tables`, and sums.
fn steps(
    program: &Program,
    operands: &[DType],
    tables: Option<&[DType]>,
    produced: Option<DType>,
    rank: usize,
) -> Result<DType> {
    for (position, (instr, dtype)) in program.instrs().enumerate() {
        let of = |reg| program.dtype(reg);
        let result = match *instr {
            Instr::Operand(input) => operands.get(input).copied(),
            Instr::Produced => produced,
            Instr::Const(_) | Instr::Cast(_) => Some(dtype),
            Instr::Index(axis) => (axis < rank).then_some(DType::I64),
            Instr::Size(_) => Some(DType::I64),
            Instr::Unary(op, a) => op.result(of(a)),
            Instr::Binary(op, a, b) => op.result(of(a)).filter(|_| of(a) == of(b)),
            Instr::Select(condition, a, b) => (of(condition) == DType::Bool && of(a) == of(b)).then(|| of(a)),
            Instr::Load { table, index } => {
                tables.and_then(|all| all.get(table).copied()).filter(|_| of(index) == DType::I64)
            }
            Instr::Counter(level) => tables.and(Some(DType::I64)).filter(|_| level < DEEPEST_LOOP),
            Instr::Sum { level, term, .. } => {
                tables.and(BinaryOp::Add.result(of(term))).filter(|_| level < DEEPEST_LOOP && !dtype.is_half())
            }
        };
        ensure!(result == Some(dtype), "step {position} cannot give {dtype}");
    }
    Ok(program.dtype(program.outputs()[0]))
}

fn attention(node: Node<'_>, scores: &Program, facts: &mut Facts) -> Result<DType> {
    let is_sound = node.inputs().len() >= 3 && node.inputs().take(3).all(|input| input.dtype() == DType::F32);
    ensure!(is_sound, "it needs queries, keys and values of f32");
    let [q, k, v] = [0, 1, 2].map(|position| &node.input(position).shape()[..]);
    let ([batch @ .., heads, queries, depth], [.., shared, keys, _], [.., width]) = (q, k, v) else {
        return Err(Error::Invalid("it needs heads of matrices".into()));
    };
    if heads != shared {
        let run = (heads / shared).known().filter(|&run| run > 0);
        facts.equal(
            shared * run.ok_or_else(|| Error::Invalid(format!("{heads} heads cannot share {shared}")))?,
            heads,
        )?;
    }
    facts.same_shape(k, &[batch, &shape![shared, keys, depth]].concat())?;
    facts.same_shape(v, &[batch, &shape![shared, keys, width]].concat())?;
    facts.same_shape(node.shape(), &[batch, &shape![heads, queries, width]].concat())?;
    let all = [batch, &shape![heads, queries, keys]].concat();
    for operand in node.inputs().skip(3) {
        facts.broadcasts(operand.shape(), &all)?;
    }
    let operands: Vec<DType> = node.inputs().skip(3).map(Node::dtype).collect();
    ensure!(steps(scores, &operands, None, Some(DType::F32), 0)? == DType::F32, "its scores must be f32");
    Ok(DType::F32)
}

fn view(node: Node<'_>, view: &View, facts: &mut Facts) -> Result<DType> {
    let [input] = inputs(node)?;
    let from = input.shape();
    let to = node.shape();
    match view {
        View::Reshape => facts.equal(Size::product(from), Size::product(to))?,
        View::Broadcast => facts.broadcasts(from, to)?,
        View::Permute(order) => {
            let is_permutation = order.len() == from.rank() && (0..order.len()).all(|axis| order.contains(&axis));
            ensure!(is_permutation, "{order:?} is no order of the axes of {from}");
            facts.same_shape(&order.iter().map(|&axis| from[axis].clone()).collect::<Vec<_>>(), to)?;
        }
        View::Slice { axis, start, step } => {
            let len = size_of(node, *axis)?;
            facts.same_shape(&replaced(input, *axis, std::slice::from_ref(len))?, to)?;
            ensure!(*step != 0, "its step is 0");
            let last = start + (len - 1) * *step;
            let (lowest, highest) = if *step > 0 { (start, &last) } else { (&last, start) };
            // An empty slice may start anywhere.
            for excess in [-lowest, highest + 1 - &from[*axis]] {
                if *excess.bounds().end() > 0 {
                    facts.at_most(excess.min(len), 0)?;
                }
            }
        }
    }
    Ok(input.dtype())
}

fn pad(node: Node<'_>, before: &[Size], facts: &mut Facts) -> Result<DType> {
    let [input] = inputs(node)?;
    ensure!([input.shape().rank(), node.shape().rank()] == [before.len(); 2], "it needs a start for each axis");
    for ((before, size), padded) in before.iter().zip(input.shape()).zip(node.shape()) {
        facts.at_most(0, before)?;
        facts.at_most(before + size, padded)?;
    }
    Ok(input.dtype())
}

fn concat(node: Node<'_>, axis: usize, facts: &mut Facts) -> Result<DType> {
    ensure!(node.inputs().len() > 0, "it has nothing to join");
    let whole = size_of(node, axis)?;
    let mut sum = Size::ZERO;
    for part in node.inputs() {
        ensure!(part.dtype() == node.dtype(), "it cannot join {}", part.dtype());
        facts.same_shape(&replaced(part, axis, std::slice::from_ref(whole))?, node.shape())?;
        sum = sum + &part.shape()[axis];
    }
    facts.equal(sum, whole).map(|()| node.dtype())
}

fn reduce(node: Node<'_>, op: ReduceOp, axes: &[usize], facts: &mut Facts) -> Result<DType> {
    let [input] = inputs(node)?;
    let mut shape = input.shape().clone();
    let are_axes = axes.is_sorted_by(|a, b| a < b) && axes.last().is_some_and(|&last| last < shape.rank());
    ensure!(are_axes, "{axes:?} are not ascending axes of {shape}");
    for &axis in axes.iter() {
        shape[axis] = Size::ONE;
    }
    facts.same_shape(&shape, node.shape())?;
    match op {
        ReduceOp::Sum | ReduceOp::Product => folded(BinaryOp::Add, input.dtype()),
        ReduceOp::Mean => float(input.dtype()),
        ReduceOp::Min | ReduceOp::Max => Ok(input.dtype()),
        ReduceOp::ArgMin | ReduceOp::ArgMax => {
            ensure!(axes.len() == 1, "it needs one axis");
            facts.at_most(1, &input.shape()[axes[0]]).map(|()| DType::I64)
        }
    }
}

/// For an operation along the last axis that keeps the shape. Gives the input's type.
fn rows(node: Node<'_>, facts: &mut Facts) -> Result<DType> {
    let [input] = inputs(node)?;
    size_of(input, 0)?;
    facts.same_shape(input.shape(), node.shape()).map(|()| input.dtype())
}

fn scatter(node: Node<'_>, axis: usize, combine: Option<BinaryOp>, facts: &mut Facts) -> Result<DType> {
    let [data, indices, updates] = inputs(node)?;
    ensure!(indices.shape().rank() == 1, "its indices must have one axis");
    ensure!(updates.dtype() == data.dtype(), "it cannot put {} into {}", updates.dtype(), data.dtype());
    facts.same_shape(&gathered(data, indices, axis)?, updates.shape())?;
    facts.same_shape(data.shape(), node.shape())?;
    combine.map_or(Ok(data.dtype()), |op| folded(op, data.dtype()))
}

fn matmul(node: Node<'_>, facts: &mut Facts) -> Result<DType> {
    let [a, b] = inputs(node)?;
    let ([batch @ .., rows, columns], Some(depth)) = (&node.shape()[..], a.shape().last()) else {
        return Err(Error::Invalid("it needs matrices".into()));
    };
    facts.same_shape(a.shape(), &[batch, &shape![rows, depth]].concat())?;
    facts.same_shape(b.shape(), &[batch, &shape![depth, columns]].concat())?;
    product(node, a, b)
}

fn conv(node: Node<'_>, windows: &[Window], groups: usize, facts: &mut Facts) -> Result<DType> {
    let [x, weights] = inputs(node)?;
    let spatial = window_outputs(x, windows, facts)?;
    let filters = size_of(weights, 0)?;
    ensure!((1..1 << 31).contains(&groups), "it cannot have {groups} groups");
    let taps: Vec<Size> = windows.iter().map(|window| window.size.into()).collect();
    facts.equal(size_of(weights, 1)? * groups, &x.shape()[1])?;
    facts.same_shape(&weights.shape()[2..], &taps)?;
    facts.equal(filters / groups * groups, filters)?;
    facts.same_shape(&[&shape![x.shape()[0], filters][..], &spatial].concat(), node.shape())?;
    product(node, x, weights)
}

fn quantized_matmul(node: Node<'_>, bits: usize, block: usize, facts: &mut Facts) -> Result<DType> {
    ensure!(matches!(node.inputs().len(), 3 | 4), "it needs 3 or 4 inputs");
    let is_sound = [2, 4, 8].contains(&bits) && (1..1 << 31).contains(&block) && (block * bits).is_multiple_of(8);
    ensure!(is_sound, "it cannot have blocks of {block} codes of {bits} bits");
    let x = node.input(0);
    let codes = node.input(1);
    let outputs = size_of(codes, 0)?;
    let blocks = size_of(codes, 1)?;
    let last = x.shape().rank().saturating_sub(1);
    ensure!(codes.dtype() == DType::U8, "its codes must be u8");
    facts.same_shape(codes.shape(), &shape![outputs, blocks, block * bits / 8])?;
    for parameter in node.inputs().skip(2) {
        ensure!(parameter.dtype() == x.dtype(), "its scales and zeros must be {}", x.dtype());
        facts.same_shape(parameter.shape(), &codes.shape()[..2])?;
    }
    facts.equal(size_of(x, last)?, blocks * block)?;
    facts.same_shape(&replaced(x, last, std::slice::from_ref(outputs))?, node.shape())?;
    float(x.dtype())
}

fn product(node: Node<'_>, a: Node<'_>, b: Node<'_>) -> Result<DType> {
    ensure!(a.dtype() == b.dtype(), "it cannot multiply {} by {}", a.dtype(), b.dtype());
    let widens = (a.dtype(), node.dtype()) == (DType::I16, DType::I32);
    if widens { Ok(DType::I32) } else { folded(BinaryOp::Add, a.dtype()) }
}

fn folded(op: BinaryOp, dtype: DType) -> Result<DType> {
    let folds = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
    op.result(dtype).filter(|_| folds).ok_or_else(|| Error::Invalid(format!("{op:?} cannot accumulate {dtype}")))
}

fn float(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), "it needs floats, not {dtype}");
    Ok(dtype)
}

// Shapes.

fn size_of(node: Node<'_>, axis: usize) -> Result<&Size> {
    node.shape().get(axis).ok_or_else(|| Error::Invalid(format!("there is no axis {axis} in {}", node.shape())))
}

/// The shape of `node` with `sizes` in the place of one axis.
fn replaced(node: Node<'_>, axis: usize, sizes: &[Size]) -> Result<Vec<Size>> {
    size_of(node, axis).map(|_| [&node.shape()[..axis], sizes, &node.shape()[axis + 1..]].concat())
}

fn gathered(data: Node<'_>, indices: Node<'_>, axis: usize) -> Result<Vec<Size>> {
    ensure!(matches!(indices.dtype(), DType::I64 | DType::I32), "its indices cannot be {}", indices.dtype());
    replaced(data, axis, indices.shape())
}

fn window_outputs(x: Node<'_>, windows: &[Window], facts: &mut Facts) -> Result<Vec<Size>> {
    ensure!(windows.len() >= 2 && x.shape().rank() == windows.len() + 2, "its windows do not fit {}", x.shape());
    let outputs = |(window, size): (&Window, &Size)| {
        let is_sound = [window.size, window.stride, window.dilation].iter().all(|n| (1..1 << 31).contains(n));
        ensure!(is_sound, "the window {window} is not valid");
        facts.at_most(0, &window.before)?;
        facts.at_most(0, &window.after)?;
        facts.at_most(window.extent(), size + &window.before + &window.after)?;
        Ok(window.outputs(size))
    };
    limits::check_padded(x.shape(), windows)?;
    windows.iter().zip(&x.shape()[2..]).map(outputs).collect()
}
