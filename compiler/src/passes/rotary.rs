//! Recognises the rotary embedding `x·cos + turn(x)·sin`, where `turn` makes each pair `(a, b)` into `(−b, a)`.
//!
//! Exporters write `turn` with slices and a concatenation, which cost kernels of their own. With the pairs on an axis
//! it is a flip, which is a view, so that the whole embedding becomes one map.

use super::pattern::{commuted, unary};
use ferrule_graph::rewrite::replace;
use ferrule_graph::{BinaryOp, Graph, Node, Op, Result, Size, UnaryOp, View};

struct Rotary<'g> {
    input: Node<'g>,
    cos: Node<'g>,
    sin: Node<'g>,
    interleaved: bool,
    turned: Node<'g>,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    replace(graph, rotary, |new, node, rotary| {
        new.set_origins(&[rotary.turned, node.input(0), node.input(1), node]);
        new.var(rotary.input).rotary_elementwise(new.var(rotary.cos), new.var(rotary.sin), rotary.interleaved)
    })
}

fn rotary(node: Node<'_>) -> Option<Rotary<'_>> {
    commuted(node, BinaryOp::Add, |straight, crossed| {
        commuted(crossed.node()?, BinaryOp::Mul, |turned, sin| {
            let (turned, sin) = turned.node().zip(sin.node())?;
            let (input, interleaved) = turn(turned)?;
            let cos =
                commuted(straight.node()?, BinaryOp::Mul, |x, cos| cos.node().filter(|_| x.node() == Some(input)))?;
            let has_all_features = [cos, sin].iter().all(|table| table.shape().last() == input.shape().last());
            let fits = has_all_features && input.ty() == node.ty() && node.dtype().is_float();
            fits.then_some(Rotary { input, cos, sin, interleaved, turned })
        })
    })
}

/// The `x` that `node` is `turn(x)` of, and whether its pairs are neighbours.
fn turn(node: Node<'_>) -> Option<(Node<'_>, bool)> {
    let joined = under_reshape(node);
    let is_join = *joined.op() == Op::Concat { axis: joined.shape().rank().checked_sub(1)? };
    if !(is_join && joined.inputs().len() == 2) {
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
