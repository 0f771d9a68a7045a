//! Tells attention which keys its mask hides, so that a kernel skips them: those after a query in causal attention,
//! those before a sliding window, padding, and the empty slots of a preallocated KV cache.
//!
//! Exporters compute masks in many ways, and often from the inputs. So the pass looks at no pattern. It runs the scores'
//! own program on a dot product of 0, and finds the first and the last key of each query whose score is not far below
//! the highest. Layers share their mask, and so this work. A query whose keys are all masked alike keeps them all.

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{BinaryOp, DType, Graph, Instr, Node, Op, Program, ReduceOp, Result, Scalar, Size, UnaryOp, Var};

/// A score this far below the highest has the weight 0, unless the dot products differ by as much. Masks add −∞ or the
/// lowest number of their type, which for `F16` is −65,504.
const MIN_MASK_GAP: f64 = 60_000.0;

/// With fewer keys, finding the bounds costs more than they save.
const MIN_KEYS: i64 = 256;

/// Positions are reduced as `F32`, and widened by this much to allow for its rounding.
const ROUNDING: f64 = 1.0 / (1 << 22) as f64;

/// The result is for a backend's own schedule, whose kernels know [`Op::Attention`]'s `has_key_bounds`.
pub fn add_key_bounds(graph: &Graph) -> Result<Graph> {
    replace_deferring(graph, mask_program, |new, node, mask| {
        let Op::Attention { scores, safe_softmax, .. } = node.op().clone() else { unreachable!("it has a mask") };
        let mut inputs = new.inputs(node);
        inputs.extend(bounds(new, node, mask)?);
        let op = Op::Attention { scores, safe_softmax, has_key_bounds: true, has_slots: false };
        new.builder().node(op, &inputs, node.dtype(), node.shape().clone())
    })
}

/// The size of `node` along the axis that has `later` axes after it.
fn size_from_end(node: Node<'_>, later: usize) -> Size {
    node.shape().iter().rev().nth(later).cloned().unwrap_or(Size::ONE)
}

/// The scores' program for a dot product of 0, if `node` is attention whose mask is the same for all heads.
fn mask_program(node: Node<'_>) -> Option<Program> {
    let Op::Attention { scores, has_key_bounds: false, has_slots: false, .. } = node.op() else { return None };
    let masks = || node.inputs().skip(3);
    let keys = size_from_end(node.input(1), 1);
    let is_decode = size_from_end(node, 1) == 1;
    let varies = |later: usize| masks().any(|mask| size_from_end(mask, later) != 1);
    if keys.known().is_some_and(|keys| keys < MIN_KEYS) || !varies(0) || !(varies(1) || is_decode) || varies(2) {
        return None;
    }
    let mut program = Program::default();
    let mut regs = Vec::new();
    // Whether each instruction depends on the dot product.
    let mut is_score: Vec<bool> = Vec::new();
    for (instr, dtype) in scores.instrs() {
        let reads_score = instr.reads().any(|reg| is_score[reg.index()]);
        if reads_score && !keeps_scale(scores, instr, &is_score) {
            return None;
        }
        is_score.push(reads_score || *instr == Instr::Produced);
        let own = if *instr == Instr::Produced { Instr::Const(Scalar::Float(0.0)) } else { instr.renamed(&regs) };
        regs.push(program.push(own, dtype));
    }
    program.push_output(regs[scores.outputs()[0].index()]);
    Some(program)
}

/// Whether an instruction that reads the dot product lets it move the score only moderately.
fn keeps_scale(program: &Program, instr: &Instr, is_score: &[bool]) -> bool {
    let is_moderate = |reg| matches!(program.instr(reg), Instr::Const(n) if (1e-3..1e3).contains(&n.to_f64().abs()));
    match *instr {
        Instr::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Min | BinaryOp::Max, ..) => true,
        Instr::Binary(BinaryOp::Mul, a, b) => is_moderate(a) || is_moderate(b),
        Instr::Binary(BinaryOp::Div, _, divisor) => is_moderate(divisor),
        Instr::Unary(UnaryOp::Tanh, _) | Instr::Cast(_) => true,
        Instr::Select(condition, ..) => !is_score[condition.index()],
        _ => false,
    }
}

fn bounds<'b>(new: &Rewriter<'b>, node: Node<'_>, mask: &Program) -> Result<[Var<'b>; 2]> {
    let g = new.builder();
    let operands = &new.inputs(node)[3..];
    let shape = g.broadcast_shapes(&operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>())?;
    let scores = g.node(Op::Map(mask.clone()), operands, DType::F32, shape)?;
    let is_hidden = scores.less(scores.reduce(ReduceOp::Max, &[-1])? - MIN_MASK_GAP)?;
    let positions = g.iota(scores.size(-1)?)?.cast(DType::F32)?;
    let extreme =
        |op: ReduceOp, hidden: f64| is_hidden.select(g.scalar(DType::F32, hidden)?, positions)?.reduce(op, &[-1]);
    let first = extreme(ReduceOp::Min, f64::INFINITY)?;
    let last = extreme(ReduceOp::Max, 0.0)?;
    let first = (first - (first * ROUNDING)?.floor())?;
    let end = ((last * (1.0 + ROUNDING))? + 1.0)?;
    Ok([first.cast(DType::I32)?, end.cast(DType::I32)?])
}
