//! The gradients of a matrix product.

use ferrule_runtime::graph::{Op, Result, Size, Var, View};

pub(super) fn matmul<'g>(
    a: Var<'g>,
    b: Var<'g>,
    gradient: Var<'g>,
    wanted: &[bool],
) -> Result<Vec<(Var<'g>, Var<'g>)>> {
    let left = || Ok((a, gradient.matmul(b.transpose(-1, -2)?)?));
    let right = || match shared_matrix(b) {
        Some(matrix) => Ok((matrix, of_shared(matrix, as_rows(a)?, as_rows(gradient)?)?)),
        None => Ok((b, a.transpose(-1, -2)?.matmul(gradient)?)),
    };
    wanted[0].then(left).into_iter().chain(wanted[1].then(right)).collect()
}

/// The one matrix that all products of a batch multiply by.
fn shared_matrix(b: Var<'_>) -> Option<Var<'_>> {
    let source = if b.op() == Op::View(View::Broadcast) { b.inputs()[0] } else { b };
    (source.rank() == 2 && b.shape().ends_with(&source.shape())).then_some(source)
}

fn as_rows(x: Var<'_>) -> Result<Var<'_>> {
    x.reshape([Size::product(&x.shape()[..x.rank() - 1]), x.size(-1)?])
}

/// One deep product for the whole batch, whose result lies in memory as the matrix does.
fn of_shared<'g>(matrix: Var<'g>, rows: Var<'g>, gradient: Var<'g>) -> Result<Var<'g>> {
    match matrix.op() {
        Op::View(View::Permute(_)) => gradient.transpose(0, 1)?.matmul(rows)?.transpose(0, 1),
        _ => rows.transpose(0, 1)?.matmul(gradient),
    }
}
