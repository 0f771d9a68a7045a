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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, DType, ReduceOp, Tensor, Var, interpret};

    /// Takes the mean and the variance along these axes, and divides `scaled` by the deviation.
    fn spelled_out([center, spread]: [i64; 2], scaled: for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>) -> Result<Graph> {
        let g = Builder::new();
        let x = g.input("x", DType::F64, [4, 4])?;
        let difference = (x - x.reduce(ReduceOp::Mean, &[center]))?;
        let deviation = (1e-3 + difference.pow(2)?.reduce(ReduceOp::Mean, &[spread])?)?.sqrt()?;
        g.output("divided", (scaled(x, difference) / deviation)?)?;
        g.output("multiplied", (deviation.recip()? * scaled(x, difference))?)?;
        Ok(g.finish())
    }

    #[test]
    fn only_the_definition_matches() -> Result<()> {
        let cases = [
            (spelled_out([1, 1], |_, difference| difference)?, vec!["LayerNorm"]),
            (spelled_out([0, 0], |_, difference| difference)?, vec!["LayerNorm"]),
            (spelled_out([0, 1], |_, difference| difference)?, vec!["RmsNorm"]),
            (spelled_out([1, 1], |x, _| x)?, vec![]),
        ];
        let x = [Tensor::from_fn(DType::F64, [4, 4], |i| (i as f64).powi(2).sin())?];
        for (graph, expected) in cases {
            let recognized = recognize(&graph)?;
            let composites = recognized.nodes().filter(|node| node.op().is_composite());
            assert_eq!(composites.map(|node| node.op().name()).collect::<Vec<_>>(), expected, "{recognized}");
            for (got, wanted) in interpret(&recognized, &x)?.iter().zip(interpret(&graph, &x)?) {
                assert!(got.scalars().zip(wanted.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-12));
            }
        }
        Ok(())
    }
}
