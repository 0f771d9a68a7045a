//! Recognises `d / √(mean(d·d) + ε)` as RMS normalisation, and as layer normalisation where `d = x − mean(x)`.
//!
//! That is the definition of [`Op::Norm`](crate::Op::Norm), provided that both means run along one axis and keep
//! it, and that nothing is broadcast to a larger shape on the way. Inner values with other readers stay.

use super::pattern::{Term, binary, commuted, mean, unary};
use super::rewrite::rewrite;
use crate::{BinaryOp, Graph, Node, Result, UnaryOp};

struct Norm<'g> {
    input: Node<'g>,
    axis: usize,
    centered: bool,
    epsilon: f64,
    /// The nodes that spell it out.
    nodes: Vec<Node<'g>>,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |new, node| {
        let Some(norm) = rms(node).map(centered).filter(|norm| norm.input.ty() == node.ty()) else { return Ok(None) };
        new.stand_for(&norm.nodes);
        new.var(norm.input).norm(norm.axis as i64, norm.centered, norm.epsilon).map(Some)
    })
}

fn rms(node: Node<'_>) -> Option<Norm<'_>> {
    let divided = binary(node, BinaryOp::Div).and_then(|(input, root)| scaled_by_root(node, input, root));
    divided.or_else(|| {
        commuted(node, BinaryOp::Mul, |input, inverse| {
            let (one, root) = binary(inverse.node()?, BinaryOp::Div)?;
            scaled_by_root(node, input, root).filter(|_| one.number() == Some(1.0))
        })
    })
}

fn scaled_by_root<'g>(node: Node<'g>, input: Term<'g>, root: Term<'g>) -> Option<Norm<'g>> {
    let root = root.node()?;
    let shifted = unary(root, UnaryOp::Sqrt)?;
    let (variance, epsilon) = commuted(shifted, BinaryOp::Add, |a, b| a.node().zip(b.number()))?;
    let (square, axis) = mean(variance)?;
    let nodes = vec![square, variance, shifted, root, node];
    let norm = Norm { input: input.node()?, axis, centered: false, epsilon, nodes };
    (binary(square, BinaryOp::Mul)? == (input, input)).then_some(norm)
}

fn centered(norm: Norm<'_>) -> Norm<'_> {
    let difference = binary(norm.input, BinaryOp::Sub).and_then(|(x, average)| x.node().zip(average.node()));
    match difference {
        Some((x, average)) if mean(average) == Some((x, norm.axis)) => {
            Norm { input: x, centered: true, nodes: [vec![average, norm.input], norm.nodes].concat(), ..norm }
        }
        _ => norm,
    }
}
