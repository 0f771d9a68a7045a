//! Folds constant scales, those of a batch normalisation among them, into the weights of the product before them.
//!
//! A run of sums, products and quotients with constants that vary only by output channel is `y·scale + shift`. The
//! scale goes into the weights, and one addition is left.

use super::pattern::{Term, binary};
use super::weights::Survey;
use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{BinaryOp, DType, Graph, Node, Op, Result, Tensor, Var};

/// Weights without elements may claim any number of channels, which must not size a vector.
const MOST_CHANNELS: i64 = 1 << 20;

/// `product · scale + shift`, with an entry for each channel.
#[derive(Clone)]
struct Affine<'g> {
    product: Node<'g>,
    /// The product's axis of channels.
    axis: usize,
    scale: Vec<f64>,
    shift: Vec<f64>,
    steps: Vec<Node<'g>>,
}

pub(super) fn fold(graph: &Graph) -> Result<Graph> {
    let survey = Survey::of(graph);
    let mut found = std::collections::HashMap::new();
    for affine in graph.nodes().filter_map(|node| longest(node, &survey)) {
        found.extend(affine.steps.last().map(|last| (last.index(), affine.clone())));
    }
    replace_deferring(graph, |node| found.get(&node.index()), |new, _, affine| build(new, affine, &survey))
}

fn longest<'g>(product: Node<'g>, survey: &Survey<'g>) -> Option<Affine<'g>> {
    let axis = match product.op() {
        Op::Conv { .. } if survey.is_private(product.input(1)) => 1,
        _ => survey.matrix(product).map(|_| product.shape().rank() - 1)?,
    };
    let is_single = product.input(1).dtype() == DType::F32;
    let channels = product.shape()[axis].known().filter(|&n| is_single && n <= MOST_CHANNELS)? as usize;
    let mut affine =
        Affine { product, axis, scale: vec![1.0; channels], shift: vec![0.0; channels], steps: Vec::new() };
    while affine.extend(survey).is_some() {}
    // Beyond these bounds a weight might overflow or vanish where the result does not.
    let is_safe = |scale: &f64| *scale == 0.0 || (1e-12..1e12).contains(&scale.abs());
    let is_sound = affine.scale.iter().all(is_safe) && affine.shift.iter().all(|&shift| (shift as f32).is_finite());
    (is_sound && affine.scale.iter().any(|&scale| scale != 1.0)).then_some(affine)
}

impl<'g> Affine<'g> {
    /// Takes in the next step, if it is one.
    fn extend(&mut self, survey: &Survey<'g>) -> Option<()> {
        let last = self.steps.last().copied().unwrap_or(self.product);
        let step = survey.readers.only(last).filter(|step| step.ty() == last.ty())?;
        let ops = [BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Div];
        let (op, (a, b)) = ops.into_iter().find_map(|op| Some((op, binary(step, op)?)))?;
        let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul);
        let values = self.by_channel(if a.node() == Some(last) { b } else { commutes.then_some(a)? })?;
        for ((scale, shift), value) in self.scale.iter_mut().zip(&mut self.shift).zip(values) {
            (*scale, *shift) = match op {
                BinaryOp::Add => (*scale, *shift + value),
                BinaryOp::Sub => (*scale, *shift - value),
                BinaryOp::Mul => (*scale * value, *shift * value),
                _ => (*scale / value, *shift / value),
            };
        }
        self.steps.push(step);
        Some(())
    }

    /// The value of a constant for each channel, if it varies along no other axis.
    fn by_channel(&self, term: Term<'g>) -> Option<Vec<f64>> {
        let Term::Node(node) = term else { return Some(vec![term.number()?; self.scale.len()]) };
        let Op::Constant(tensor) = node.op() else { return None };
        let behind = self.product.shape().rank() - 1 - self.axis;
        let fits = tensor.len() == self.scale.len() && tensor.shape().iter().rev().nth(behind) == Some(&tensor.len());
        fits.then(|| tensor.scalars().map(|value| value.to_f64()).collect())
    }
}

fn build<'b>(new: &Rewriter<'b>, affine: &Affine<'_>, survey: &Survey<'_>) -> Result<Var<'b>> {
    let Affine { product, axis, scale, shift, steps } = affine;
    new.set_origins(&[&[*product], &steps[..]].concat());
    let along = |values: &[f64], axis: usize, rank: usize| -> Result<Var<'b>> {
        let shape: Vec<usize> = (axis..rank).map(|own| if own == axis { values.len() } else { 1 }).collect();
        Ok(new.builder().constant(Tensor::from_fn(DType::F32, shape, |i| values[i])?))
    };
    let rank = product.shape().rank();
    let scaled = match survey.matrix(*product) {
        Some(matrix) => matrix.multiply(new, *product, (new.var(matrix.stored) * along(scale, matrix.columns, 2))?)?,
        None => {
            let inputs = [new.var(product.input(0)), (new.var(product.input(1)) * along(scale, 0, rank))?];
            new.builder().mixed_precision_node(product.op().clone(), &inputs, product.ty().clone())?
        }
    };
    if shift.iter().all(|&shift| shift == 0.0) { Ok(scaled) } else { scaled + along(shift, *axis, rank) }
}
