//! Recognises scaled dot-product attention, so that a backend can run it as one flash-attention kernel.
//!
//! The pattern is a matmul, maps over its scores, a softmax along the keys, and a second matmul. Reshapes that keep the
//! rows of the scores may stand anywhere between those. That covers heads that are merged with the batch, and the
//! heads of grouped-query attention (GQA) that are merged with the queries. The rewrite is sound only if nothing else
//! reads a value on the way, since those are no longer computed.

use ferrule_graph::rewrite::{Rewriter, replace};
use ferrule_graph::{
    BinaryOp, DType, Graph, Instr, Node, Op, Program, Result, Scalar, Shape, Size, UnaryOp, Var, View,
};

use super::pattern::{Readers, Term, binary, commuted, has_index, select, unary};

/// The most maps and reshapes between the first matmul and the softmax.
const MAX_STEPS: usize = 12;

/// The most tensors that those maps read beside the scores.
const MAX_OPERANDS: usize = 4;

/// The most maps between a broadcast and such a tensor that are run before the broadcast instead.
const MAX_MASK_DEPTH: usize = 5;

struct Attention<'g> {
    /// The first matmul, and what follows it up to the softmax.
    scores: Vec<Node<'g>>,
    softmax: Node<'g>,
    safe_softmax: bool,
    /// The shape of the scores, as `[…, heads, queries, keys]`.
    shape: Shape<Size>,
    /// The number of query heads that share one head of keys and values.
    group_size: Size,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    let readers = Readers::of(graph);
    replace(graph, |node| attention(node, &readers), |new, node, found| build(new, node, found, &readers))
}

fn attention<'g>(node: Node<'g>, readers: &Readers<'g>) -> Option<Attention<'g>> {
    if *node.op() != Op::MatMul || !is_f32_or_half(node.dtype()) {
        return None;
    }
    let mut softmax = node.input(0);
    let mut safe_softmax = false;
    let mut expected_readers = 1;
    while readers.count(softmax) == expected_readers && *softmax.op() != Op::Softmax {
        let before_nan_guard = without_nan_guard(softmax, readers);
        let is_cast = || softmax.op().name() == "Cast" && is_f32_or_half(softmax.dtype());
        if !(before_nan_guard.is_some() || keeps_rows(softmax) || is_cast()) {
            return None;
        }
        safe_softmax |= before_nan_guard.is_some();
        // A guard reads its input twice: to test it, and to select it.
        expected_readers = if before_nan_guard.is_some() { 2 } else { 1 };
        softmax = before_nan_guard.or(softmax.inputs().next())?;
    }
    if readers.count(softmax) != expected_readers || node.input(0) == node.input(1) {
        return None;
    }
    let scores = scores(softmax.input(0), readers, MAX_STEPS)?;

    let rows = |shape: &Shape<Size>| shape[shape.rank().saturating_sub(2)].clone();
    let mut with_operands = scores[1..].iter().filter(|step| step.inputs().len() > 1);
    // Strides can split an operand's axes, but seldom merge them.
    let shape = with_operands.clone().max_by_key(|step| step.shape().rank()).unwrap_or(&softmax).shape();
    let operands: usize = with_operands.clone().map(|step| step.inputs().len() - 1).sum();
    let is_f32_or_narrower = scores.iter().chain([&softmax]).all(|step| is_f32_or_half(step.dtype()));
    if !(is_f32_or_narrower && operands <= MAX_OPERANDS && with_operands.all(|step| rows(step.shape()) == rows(shape)))
    {
        return None;
    }

    let shape: Shape<Size> =
        std::iter::repeat_n(Size::ONE, 3usize.saturating_sub(shape.rank())).chain(shape.clone()).collect();
    let group_size =
        if rows(node.shape()) == rows(&shape) { 1 } else { rows(node.shape()).div_exact(&rows(&shape))?.known()? };
    let divides = group_size == 1
        || shape[shape.rank() - 3].known().is_some_and(|heads| group_size > 0 && heads % group_size == 0);
    let fits = divides && rows(scores[0].shape()) == rows(node.shape()) && rows(&shape) != 0;
    fits.then(|| Attention { scores, softmax, safe_softmax, shape, group_size: group_size.into() })
}

fn is_f32_or_half(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.is_half()
}

fn keeps_rows(node: Node<'_>) -> bool {
    *node.op() == Op::View(View::Reshape) && node.shape().last() == node.input(0).shape().last()
}

/// `x`, if `node` is `is_nan(x) ? 0 : x`.
fn without_nan_guard<'g>(node: Node<'g>, readers: &Readers<'g>) -> Option<Node<'g>> {
    let [Term::Node(test), Term::Number(0.0), Term::Node(x)] = select(node)? else { return None };
    (unary(test, UnaryOp::IsNan) == Some(x) && readers.count(test) == 1 && x.ty() == node.ty()).then_some(x)
}

/// The path from a matmul to `node`.
fn scores<'g>(node: Node<'g>, readers: &Readers<'g>, steps: usize) -> Option<Vec<Node<'g>>> {
    let follows = |input: Node<'g>| scores(input, readers, steps.checked_sub(1)?);
    let mut path = match node.op() {
        _ if readers.count(node) != 1 => return None,
        Op::MatMul => Vec::new(),
        Op::Map(program) if !has_index(program) => {
            node.inputs().filter(|input| input.shape() == node.shape()).find_map(follows)?
        }
        _ if keeps_rows(node) => follows(node.input(0))?,
        _ => return None,
    };
    path.push(node);
    Some(path)
}

fn build<'b>(new: &Rewriter<'b>, node: Node<'_>, found: &Attention<'_>, readers: &Readers<'_>) -> Result<Var<'b>> {
    let Attention { scores, softmax, safe_softmax, shape, group_size } = found;
    new.set_origins(&[&scores[..], &[*softmax, node]].concat());
    let (queries, query_scale) = unscaled(new, scores[0].input(0), readers, MAX_STEPS)?;
    let (keys, key_scale) = unscaled(new, scores[0].input(1), readers, MAX_STEPS)?;
    let (program, operands) = score_program(new, scores, shape, query_scale * key_scale)?;

    let [batch @ .., heads, rows, columns] = &shape[..] else { unreachable!("the scores have three axes or more") };
    let by_heads = |x: Var<'b>, heads: Size, rows: &Size| {
        x.apply_view(View::Reshape, [batch, &[heads, rows.clone(), x.size(-1)?]].concat().into())
    };
    let keys = by_heads(transposed(keys)?, heads / group_size, columns)?;
    let values = if node.input(1).op().is_widening() { node.input(1).input(0) } else { node.input(1) };
    let values = by_heads(new.var(values), heads / group_size, columns)?;
    let (keys, values) = keys.without_repeated_heads(values)?;

    let inputs = [by_heads(queries, heads.clone(), rows)?, keys, values].map(|x| x.cast(DType::F32));
    let inputs = inputs.into_iter().chain(operands.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?;
    let result_shape = [batch, &[heads.clone(), rows.clone(), values.size(-1)?]].concat();
    let op = Op::Attention { scores: program, safe_softmax: *safe_softmax, has_key_bounds: false, has_slots: false };
    let result = new.builder().node(op, &inputs, DType::F32, result_shape.into())?;
    result.cast(node.dtype())?.apply_view(View::Reshape, node.shape().clone())
}

/// The maps of `scores` as one program in `F32` that starts with a scale, and its operands, which broadcast to `shape`.
fn score_program<'b>(
    new: &Rewriter<'b>,
    scores: &[Node<'_>],
    shape: &Shape<Size>,
    scale: f64,
) -> Result<(Program, Vec<Var<'b>>)> {
    let mut program = Program::default();
    let mut operands = Vec::new();
    let mut score = program.push(Instr::Produced, DType::F32);
    if scale != 1.0 {
        let scale = program.push(Instr::Const(Scalar::Float(scale).cast(DType::F32)), DType::F32);
        score = program.push(Instr::Binary(BinaryOp::Mul, score, scale), DType::F32);
    }
    for (&previous, step) in scores.iter().zip(&scores[1..]) {
        let Op::Map(map) = step.op() else { continue };
        let mut regs = Vec::new();
        for input in step.inputs() {
            if input == previous {
                regs.push(score);
                continue;
            }
            let mut operand = before_broadcasts(new, input, MAX_MASK_DEPTH)?;
            if input.dtype().is_half() {
                operand = operand.cast(DType::F32)?;
            }
            if let Some(value) = only_value(operand) {
                regs.push(program.push(Instr::Const(value), operand.dtype()));
                continue;
            }
            if !shape.ends_with(step.shape()) {
                operand = operand.apply_view(View::Broadcast, step.shape().clone())?;
                operand = operand.apply_view(View::Reshape, shape.clone())?;
            }
            operands.push(operand);
            regs.push(program.push(Instr::Operand(operands.len() - 1), operand.dtype()));
        }
        score = program.inline(&map.in_single_precision(), &regs)[0];
    }
    program.push_output(score);
    Ok((program, operands))
}

/// A tensor that broadcasts to the value of `node`. Exporters expand a padding mask to all queries before they turn it
/// into a bias, and this takes those steps in the other order.
fn before_broadcasts<'b>(new: &Rewriter<'b>, node: Node<'_>, depth: usize) -> Result<Var<'b>> {
    match node.op() {
        Op::View(View::Broadcast) => before_broadcasts(new, node.input(0), depth),
        Op::Map(program) if depth > 0 && node.inputs().len() <= 3 && !has_index(program) => {
            let inputs = node.inputs().map(|input| before_broadcasts(new, input, depth - 1));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let mut shape = node.shape().clone();
            for (back, size) in shape.iter_mut().rev().enumerate() {
                if inputs.iter().all(|input| input.shape().iter().rev().nth(back).is_none_or(|own| *own == 1)) {
                    *size = Size::ONE;
                }
            }
            new.builder().node(node.op().clone(), &inputs, node.dtype(), shape)
        }
        _ => Ok(new.var(node)),
    }
}

/// The value of all elements of a constant, if they are equal.
fn only_value(x: Var<'_>) -> Option<Scalar> {
    let (Op::Constant(tensor), _) = x.op_and_input() else { return None };
    let first = tensor.scalars().next()?;
    tensor.scalars().all(|value| value == first).then_some(first)
}

/// The value of `node` as a tensor, maybe in half precision, times a number, which is found through at most so many `views`.
fn unscaled<'b>(new: &Rewriter<'b>, node: Node<'_>, readers: &Readers<'_>, views: usize) -> Result<(Var<'b>, f64)> {
    let times = commuted(node, BinaryOp::Mul, |x, factor| x.node().zip(factor.number()));
    let over = binary(node, BinaryOp::Div).and_then(|(x, divisor)| Some((x.node()?, divisor.number()?.recip())));
    let is_moderate = |factor: f64| (1e-4..1e4).contains(&factor.abs());
    match (times.or(over), node.op()) {
        _ if readers.count(node) != 1 => {}
        (_, op) if op.is_widening() && views > 0 => return unscaled(new, node.input(0), readers, views - 1),
        (Some((x, factor)), _) if x.ty() == node.ty() && is_moderate(factor) => return Ok((new.var(x), factor)),
        (_, Op::View(view)) if views > 0 => {
            let (source, factor) = unscaled(new, node.input(0), readers, views - 1)?;
            return Ok((source.apply_view(view.clone(), node.shape().clone())?, factor));
        }
        _ => {}
    }
    Ok((new.var(node), 1.0))
}

/// Swaps the last two axes, under a reshape of the others so that it meets the transposition that it undoes.
fn transposed(x: Var<'_>) -> Result<Var<'_>> {
    let matrix = |x: Var<'_>| x.size(-2).ok().zip(x.size(-1).ok());
    match x.op_and_input() {
        (Op::View(View::Reshape), Some(source)) if matrix(source) == matrix(x) => source.transpose(-1, -2),
        _ => x.transpose(-1, -2),
    }
}
