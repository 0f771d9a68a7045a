//! Recognises rotary position embedding (RoPE): `x·cos + rotate_half(x)·sin`, where `rotate_half` makes each pair
//! `(a, b)` into `(−b, a)`.
//!
//! Exporters write `rotate_half` with slices and a concatenation, which cost kernels of their own. With the pairs on an
//! axis it is a flip, which is a view, so that the whole embedding becomes one map.

use ferrule_graph::rewrite::replace;
use ferrule_graph::{BinaryOp, Graph, Node, Op, Result, Size, UnaryOp, View};

use super::pattern::{commuted, unary};

struct Rope<'g> {
    input: Node<'g>,
    cos: Node<'g>,
    sin: Node<'g>,
    interleaved: bool,
    rotated: Node<'g>,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    replace(graph, rope, |new, node, rope| {
        new.set_origins(&[rope.rotated, node.input(0), node.input(1), node]);
        new.var(rope.input).rotary_elementwise(new.var(rope.cos), new.var(rope.sin), rope.interleaved)
    })
}

fn rope(node: Node<'_>) -> Option<Rope<'_>> {
    commuted(node, BinaryOp::Add, |straight, crossed| {
        commuted(crossed.node()?, BinaryOp::Mul, |rotated, sin| {
            let (rotated, sin) = rotated.node().zip(sin.node())?;
            let (input, interleaved) = rotate_half(rotated)?;
            let cos =
                commuted(straight.node()?, BinaryOp::Mul, |x, cos| cos.node().filter(|_| x.node() == Some(input)))?;
            let has_all_features = [cos, sin].iter().all(|table| table.shape().last() == input.shape().last());
            let fits = has_all_features && input.ty() == node.ty() && node.dtype().is_float();
            fits.then_some(Rope { input, cos, sin, interleaved, rotated })
        })
    })
}

/// The `x` that `node` is `rotate_half(x)` of, and whether its pairs are neighbours.
fn rotate_half(node: Node<'_>) -> Option<(Node<'_>, bool)> {
    let joined = under_reshape(node);
    let is_join = *joined.op() == Op::Concat { axis: joined.shape().rank().checked_sub(1)? };
    if !is_join || joined.inputs().len() != 2 {
        return None;
    }
    let second = under_reshape(unary(under_reshape(joined.input(0)), UnaryOp::Neg)?);
    let first = under_reshape(joined.input(1));

    let x = first.inputs().next()?;
    let interleaved = joined != node;
    let axis = x.shape().rank().checked_sub(1)?;
    let half = first.shape().last()?;
    let is_slice = |slice: Node<'_>, start: Size| {
        let op = Op::View(View::Slice { axis, start, step: if interleaved { 2 } else { 1 } });
        *slice.op() == op && slice.input(0) == x && slice.shape() == first.shape()
    };
    let part = [&first.shape()[..], if interleaved { &[Size::ONE] } else { &[] }].concat();
    let fits = joined.inputs().all(|input| input.shape()[..] == part) && x.shape() == node.shape();
    let second_start = if interleaved { Size::ONE } else { half.clone() };
    (fits && is_slice(first, Size::ZERO) && is_slice(second, second_start)).then_some((x, interleaved))
}

fn under_reshape(node: Node<'_>) -> Node<'_> {
    if *node.op() == Op::View(View::Reshape) { node.input(0) } else { node }
}
