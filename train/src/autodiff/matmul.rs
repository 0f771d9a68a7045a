//! The VJP of a matmul.

use ferrule_runtime::graph::{Op, Result, Size, Var, View};

use super::Contribution;
use super::terms::Term;

pub(super) fn vjp<'g>(a: Var<'g>, b: Var<'g>, gradient: Var<'g>, needs_grad: &[bool]) -> Result<Vec<Contribution<'g>>> {
    // A backward loop stacks its gradients from the last step to the first. Reordering the narrower operand costs less.
    if let Some(reversed) = before_flip(gradient).filter(|_| a.rank() > 2 && shared_matrix(b).is_some()) {
        let flipped = a.flip(0)?;
        let restore = |(value, term): Contribution<'g>| match term {
            Term::Dense(gradient) if value == flipped => Ok((a, Term::Dense(gradient.flip(0)?))),
            term => Ok((value, term)),
        };
        return vjp(flipped, b, reversed, needs_grad)?.into_iter().map(restore).collect();
    }
    let mut contributions = Vec::new();
    if needs_grad[0] {
        contributions.push((a, Term::Dense(gradient.matmul(b.transpose(-1, -2)?)?)));
    }
    if needs_grad[1] {
        contributions.push(match shared_matrix(b) {
            Some(matrix) => (matrix, Term::Product { left: as_matrix(a)?, gradient: as_matrix(gradient)? }),
            None => (b, Term::Dense(a.transpose(-1, -2)?.matmul(gradient)?)),
        });
    }
    Ok(contributions)
}

/// The value of which `x` reverses the first axis, if it does.
fn before_flip(x: Var<'_>) -> Option<Var<'_>> {
    match x.op_and_input() {
        (Op::View(View::Slice { axis: 0, step: -1, .. }), Some(source)) if source.shape() == x.shape() => Some(source),
        _ => None,
    }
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
