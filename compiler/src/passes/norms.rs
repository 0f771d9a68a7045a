//! Recognises `d / √(mean(d·d) + ε)` as RMS normalisation, and as layer normalisation where `d = x − mean(x)`.
//!
//! That is the definition of [`Op::Norm`](ferrule_graph::Op::Norm), provided that both means run along one axis and keep
//! it, and that nothing is broadcast to a larger shape on the way. Inner values with other readers stay.

use ferrule_graph::rewrite::replace;
use ferrule_graph::{BinaryOp, Graph, Node, Result, UnaryOp};

use super::pattern::{Term, binary, commuted, mean, unary};

struct Norm<'g> {
    input: Node<'g>,
    axis: usize,
    centered: bool,
    epsilon: f64,
    /// The scale and the bias, where the formula has them woven in.
    affine: Option<[Node<'g>; 2]>,
    /// The nodes that spell it out.
    nodes: Vec<Node<'g>>,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    let find = |node| rms(node).map(centered).or_else(|| distributed(node)).filter(|norm| norm.input.ty() == node.ty());
    replace(graph, find, |new, node, norm| {
        new.set_origins(&[&norm.nodes[..], &[node]].concat());
        let x = new.var(norm.input);
        let axis = norm.axis as i64;
        let normalized =
            if norm.centered { x.layer_norm(axis, norm.epsilon)? } else { x.rms_norm(axis, norm.epsilon)? };
        norm.affine.map_or(Ok(normalized), |[scale, bias]| (normalized * new.var(scale))? + new.var(bias))
    })
}

fn rms<'g>(node: Node<'g>) -> Option<Norm<'g>> {
    let of = |input: Term<'g>, norm: &Norm<'g>| input.node() == Some(norm.input);
    let divided = binary(node, BinaryOp::Div).and_then(|(input, root)| deviation(root).filter(|norm| of(input, norm)));
    divided.or_else(|| {
        commuted(node, BinaryOp::Mul, |input, inverse| inverse_deviation(inverse).filter(|norm| of(input, norm)))
    })
}

/// `x·f + (bias − mean(x)·f)` with `f = scale / deviation`, as TensorFlow writes it.
fn distributed<'g>(node: Node<'g>) -> Option<Norm<'g>> {
    commuted(node, BinaryOp::Add, |scaled, shift| {
        let (bias, scaled_mean) = binary(shift.node()?, BinaryOp::Sub)?;
        commuted(scaled.node()?, BinaryOp::Mul, |x, factor| {
            let other = |a: Term<'g>, b: Term<'g>| b.node().filter(|_| a == factor);
            let average = commuted(scaled_mean.node()?, BinaryOp::Mul, other)?;
            let (norm, scale) = commuted(factor.node()?, BinaryOp::Mul, |a, b| inverse_deviation(a).zip(b.node()))?;
            let norm = Norm { affine: Some([scale, bias.node()?]), ..centered(norm) };
            (norm.centered && x.node()? == norm.input && norm.nodes[0] == average).then_some(norm)
        })
    })
}

/// The normalisation that multiplies by `term`.
fn inverse_deviation(term: Term<'_>) -> Option<Norm<'_>> {
    let node = term.node()?;
    match (binary(node, BinaryOp::Div), binary(node, BinaryOp::Pow)) {
        (Some((Term::Number(1.0), root)), _) => deviation(root),
        (_, Some((shifted, Term::Number(-0.5)))) => variance(shifted.node()?, node),
        _ => None,
    }
}

/// The normalisation that divides by `term`.
fn deviation(term: Term<'_>) -> Option<Norm<'_>> {
    let root = term.node()?;
    let half_power = || binary(root, BinaryOp::Pow).filter(|(_, power)| power.number() == Some(0.5))?.0.node();
    variance(unary(root, UnaryOp::Sqrt).or_else(half_power)?, root)
}

fn variance<'g>(shifted: Node<'g>, root: Node<'g>) -> Option<Norm<'g>> {
    let (variance, epsilon) = commuted(shifted, BinaryOp::Add, |a, b| a.node().zip(b.number()))?;
    let (square, axis) = mean(variance)?;
    let (input, again) = binary(square, BinaryOp::Mul)?;
    let nodes = vec![square, variance, shifted, root];
    (input == again).then_some(Norm { input: input.node()?, axis, centered: false, epsilon, affine: None, nodes })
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
    use ferrule_graph::{Builder, DType, ReduceOp, Tensor, Var, interpret};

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
