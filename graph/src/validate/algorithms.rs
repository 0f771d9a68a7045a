//! The rules of each [`Algorithm`].

use super::operations::{accumulated, float, replaced, size_of, window_output, window_outputs};
use super::{Constraints, inputs};
use crate::error::ensure;
use crate::{Algorithm, BinaryOp, Cell, DType, Node, Result, Size, limits, shape};

/// The most dimensions of a filter.
const MAX_FILTER_RANK: usize = 5;

/// Checks the operands and the result's shape, and gives the type that the result must have.
pub(super) fn check(node: Node<'_>, algorithm: &Algorithm, constraints: &mut Constraints) -> Result<DType> {
    match algorithm {
        Algorithm::TopK { .. } => {
            let [x] = inputs(node)?;
            let last = x.shape().rank().saturating_sub(1);
            let kept = size_of(node, last)?;
            constraints.at_most(kept, size_of(x, last)?)?;
            constraints.same_shape(&replaced(x, last, &shape![kept])?, node.shape())?;
            Ok(DType::I64)
        }
        Algorithm::Compact => {
            let [flags] = inputs(node)?;
            require(flags, DType::Bool, &shape![size_of(flags, 0)?], constraints)?;
            constraints.same_shape(&shape![size_of(node, 0)?], node.shape())?;
            constraints.at_most(size_of(node, 0)?, size_of(flags, 0)?)?;
            Ok(DType::I64)
        }
        Algorithm::FirstOccurrence => {
            let [rows] = inputs(node)?;
            constraints.same_shape(&shape![size_of(rows, 0)?, size_of(rows, 1)?], rows.shape())?;
            constraints.same_shape(&rows.shape()[..1], node.shape())?;
            Ok(DType::I64)
        }
        Algorithm::NonMaxSuppression => non_max_suppression(node, constraints),
        Algorithm::Determinant | Algorithm::Inverse => {
            let [x] = inputs(node)?;
            let rows = x.shape().rank().saturating_sub(2);
            constraints.equal(size_of(x, rows)?, size_of(x, rows + 1)?)?;
            let kept = if *algorithm == Algorithm::Inverse { rows + 2 } else { rows };
            constraints.same_shape(&x.shape()[..kept], node.shape())?;
            float(x.dtype())
        }
        Algorithm::LogSoftmax => {
            let [x] = inputs(node)?;
            size_of(x, 0)?;
            constraints.same_shape(x.shape(), node.shape())?;
            float(x.dtype())
        }
        Algorithm::Scan { op, axis } => {
            let [x] = inputs(node)?;
            size_of(x, *axis)?;
            constraints.same_shape(x.shape(), node.shape())?;
            accumulated(*op, x.dtype())
        }
        Algorithm::Pool { axis, window, .. } => {
            let [x] = inputs(node)?;
            let outputs = window_output(window, size_of(x, *axis)?, constraints)?;
            constraints.same_shape(&replaced(x, *axis, &[outputs])?, node.shape())?;
            accumulated(BinaryOp::Add, x.dtype())
        }
        Algorithm::ArgMaxPool { windows } => {
            let [x] = inputs(node)?;
            let spatial = window_outputs(x, windows, constraints)?;
            constraints.same_shape(&[&x.shape()[..2], &spatial].concat(), node.shape())?;
            accumulated(BinaryOp::Add, x.dtype()).map(|_| DType::I64)
        }
        Algorithm::GatherElements { axis } => {
            let [data, indices] = inputs(node)?;
            ensure!(matches!(indices.dtype(), DType::I64 | DType::I32), "its indices cannot be {}", indices.dtype());
            constraints.same_shape(&replaced(data, *axis, &shape![size_of(indices, *axis)?])?, indices.shape())?;
            constraints.same_shape(indices.shape(), node.shape())?;
            Ok(data.dtype())
        }
        Algorithm::Interpolate { axis, .. } => interpolate(node, *axis, constraints),
        Algorithm::Recurrent(cell) => recurrent(node, *cell, constraints),
        Algorithm::TreeEnsemble { combine, depth } => tree_ensemble(node, *combine, *depth, constraints),
    }
}

fn require(input: Node<'_>, dtype: DType, shape: &[Size], constraints: &mut Constraints) -> Result<()> {
    ensure!(input.dtype() == dtype, "it needs {dtype} where it gets {}", input.ty());
    constraints.same_shape(input.shape(), shape)
}

fn non_max_suppression(node: Node<'_>, constraints: &mut Constraints) -> Result<DType> {
    let [boxes, scores, threshold] = inputs(node)?;
    let batch = size_of(node, 0)?;
    let classes = size_of(node, 1)?;
    let limit = size_of(node, 2)?;
    let count = size_of(boxes, 1)?;
    require(boxes, DType::F32, &shape![batch, count, 4], constraints)?;
    require(scores, DType::F32, &shape![batch, classes, count], constraints)?;
    require(threshold, DType::F32, &[], constraints)?;
    constraints.same_shape(&shape![batch, classes, limit], node.shape())?;
    constraints.at_most(count, i64::from(i32::MAX))?;
    Ok(DType::I32)
}

fn interpolate(node: Node<'_>, axis: usize, constraints: &mut Constraints) -> Result<DType> {
    let count = node.inputs().len();
    let is_sound = count % 2 == 1 && (1..=MAX_FILTER_RANK).contains(&(count / 2));
    ensure!(is_sound, "it needs data, and 1 to {MAX_FILTER_RANK} pairs of offsets and weights");
    let data = node.input(0);
    let points = size_of(node, axis)?;
    constraints.same_shape(&replaced(data, axis, &shape![points])?, node.shape())?;
    constraints.at_most(size_of(data, axis)?, i64::from(i32::MAX))?;
    constraints.at_most(points.min(1), size_of(data, axis)?)?;
    for first in (1..count).step_by(2) {
        let taps = size_of(node.input(first), 1)?;
        constraints.at_most(1, taps)?;
        require(node.input(first), DType::I32, &shape![points, taps], constraints)?;
        require(node.input(first + 1), data.dtype(), &shape![points, taps], constraints)?;
    }
    float(data.dtype())
}

fn recurrent(node: Node<'_>, cell: Cell, constraints: &mut Constraints) -> Result<DType> {
    let [projected, weights, bias, states, is_taken] = inputs(node)?;
    let layers = size_of(projected, 0)?;
    let time = size_of(projected, 1)?;
    let batch = size_of(projected, 2)?;
    let hidden = size_of(weights, 1)?;
    let width = hidden * cell.gates();
    require(projected, DType::F32, &shape![layers, time, batch, width], constraints)?;
    require(weights, DType::F32, &shape![layers, hidden, width], constraints)?;
    require(bias, DType::F32, &shape![layers, hidden], constraints)?;
    require(states, DType::F32, &shape![layers, cell.states(), batch, hidden], constraints)?;
    require(is_taken, DType::Bool, &shape![layers, time, batch], constraints)?;
    constraints.same_shape(&shape![layers, time + cell.states(), batch, hidden], node.shape())?;
    Ok(DType::F32)
}

fn tree_ensemble(node: Node<'_>, combine: BinaryOp, depth: usize, constraints: &mut Constraints) -> Result<DType> {
    let [features, nodes, thresholds, trees, values] = inputs(node)?;
    let dtype = float(features.dtype())?;
    ensure!(matches!(combine, BinaryOp::Add | BinaryOp::Min | BinaryOp::Max), "{combine:?} cannot combine trees");
    ensure!(depth <= limits::MAX_NODES, "its trees are too deep");
    let rows = size_of(node, 0)?;
    let targets = size_of(node, 1)?;
    let width = size_of(values, 1)?;
    require(features, dtype, &shape![rows, size_of(features, 1)?], constraints)?;
    require(nodes, DType::I32, &shape![size_of(nodes, 0)?, 4], constraints)?;
    require(thresholds, dtype, &nodes.shape()[..1], constraints)?;
    require(trees, DType::I32, &shape![size_of(trees, 0)?, 2], constraints)?;
    require(values, dtype, &shape![size_of(values, 0)?, width], constraints)?;
    for size in [size_of(features, 1)?, size_of(nodes, 0)?, size_of(trees, 0)?, size_of(values, 0)?, width] {
        constraints.at_most(1, size)?;
    }
    constraints.at_most(width, targets)?;
    constraints.same_shape(&shape![rows, targets], node.shape())?;
    Ok(dtype)
}
