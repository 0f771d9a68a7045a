//! Tree ensembles as formulas: every row walks down every tree in lockstep.

use crate::{BinaryOp, DType, ReduceOp, Result, Scalar, Type, Var, shape};

/// The most steps that one formula takes.
const STEPS: usize = 16;

pub(super) fn ensemble<'g>(inputs: &[Var<'g>], combine: BinaryOp, depth: usize, ty: &Type) -> Result<Var<'g>> {
    let g = inputs[0].builder();
    let nodes = inputs[1];
    let trees = inputs[3];
    let values = inputs[4].widened()?;
    let rows = &ty.shape[0];
    let targets = &ty.shape[1];
    let width = values.size(1)?;
    let node_at = |indices: Var<'g>| indices.cast(DType::I64)?.clamp(0, nodes.size(0)? - 1);
    let mut reached = node_at(trees.i((.., 0))?)?.broadcast_to(shape![rows, trees.size(0)?])?;
    for done in (0..depth).step_by(STEPS) {
        reached = descend(reached, inputs, STEPS.min(depth - done))?;
    }
    let leaves = nodes.i((.., 3))?.gather(0, reached)?.cast(DType::I64)?.clamp(0, values.size(0)? - 1)?;
    let terms = values.gather(0, leaves)?;
    let (reduction, identity) = match combine {
        BinaryOp::Min => (ReduceOp::Min, Scalar::Float(f64::INFINITY)),
        BinaryOp::Max => (ReduceOp::Max, Scalar::Float(f64::NEG_INFINITY)),
        _ => (ReduceOp::Sum, Scalar::Int(0)),
    };
    if width == *targets {
        return terms.reduce(reduction, &[1])?.squeeze(&[1]);
    }
    let firsts = trees.i((.., 1..2))?.cast(DType::I64)?.clamp(0, targets - &width)?;
    let columns = (firsts + g.iota(width))?.flatten(0, 1)?;
    g.full(terms.dtype(), &ty.shape, identity)?.scatter(1, columns, terms.flatten(1, 2)?, Some(combine))
}

/// The nodes, `[rows, trees]`, that lie so many `steps` below those that have been `reached`.
fn descend<'g>(reached: Var<'g>, inputs: &[Var<'g>], steps: usize) -> Result<Var<'g>> {
    let columns = inputs[0].size(1)?;
    let features = inputs[0].flatten(0, 1)?;
    let fields = inputs[1].flatten(0, 1)?;
    reached.builder().formula_over(reached.shape(), |f| {
        let thresholds = f.table(inputs[2]);
        let mut node = f.each(reached);
        for _ in 0..steps {
            let test = f.table(fields).at(node * 4).cast(DType::I64).maximum(0);
            let column = test.binary(BinaryOp::ShiftRight, 1).minimum(&columns - 1);
            let x = f.table(features).at(f.index(0) * columns.clone() + column);
            let is_greater = x.greater(thresholds.at(node)).or(x.is_nan().and(test.and(1).equal(1)));
            let next = f.table(fields).at(node * 4 + 1 + is_greater.cast(DType::I64));
            node = next.cast(DType::I64).maximum(0).minimum(thresholds.len() - 1);
        }
        node
    })
}
