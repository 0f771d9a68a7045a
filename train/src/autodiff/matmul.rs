//! The VJP of a matmul.

use ferrule_runtime::graph::{Op, Result, Size, Var, View};

use super::Contribution;

pub(super) fn vjp<'g>(a: Var<'g>, b: Var<'g>, gradient: Var<'g>, needs_grad: &[bool]) -> Result<Vec<Contribution<'g>>> {
    let mut contributions = Vec::new();
    if needs_grad[0] {
        contributions.push((a, gradient.matmul(b.transpose(-1, -2)?)?));
    }
    if needs_grad[1] {
        contributions.push(match shared_matrix(b) {
            Some(matrix) => (matrix, shared_matrix_gradient(matrix, as_matrix(a)?, as_matrix(gradient)?)?),
            None => (b, a.transpose(-1, -2)?.matmul(gradient)?),
        });
    }
    Ok(contributions)
}

/// The matrix behind `b`, if every matmul of the batch multiplies by the same one.
fn shared_matrix(b: Var<'_>) -> Option<Var<'_>> {
    let source = if b.op() == Op::View(View::Broadcast) { b.inputs()[0] } else { b };
    if source.rank() == 2 && b.shape().ends_with(&source.shape()) { Some(source) } else { None }
}

/// Merges all axes but the last.
fn as_matrix(x: Var<'_>) -> Result<Var<'_>> {
    x.reshape([Size::product(&x.shape()[..x.rank() - 1]), x.size(-1)?])
}

/// One matmul whose K covers the whole batch. Its result has the same memory layout as `matrix`.
fn shared_matrix_gradient<'g>(matrix: Var<'g>, a: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    match matrix.op() {
        Op::View(View::Permute(_)) => gradient.transpose(0, 1)?.matmul(a)?.transpose(0, 1),
        _ => a.transpose(0, 1)?.matmul(gradient),
    }
}
