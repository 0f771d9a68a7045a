//! Folds constant scales, those of a batch normalisation among them, into the weights of the matmul or convolution before them.
//!
//! A run of sums, products and quotients with constants that vary only by output channel is `y·scale + shift`. The
//! scale goes into the weights, and one addition is left.

use std::collections::HashMap;

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{BinaryOp, DType, Graph, Node, Op, Result, Tensor, Var};

use super::pattern::{Term, binary};
use super::weights::WeightAnalysis;

/// Weights without elements may claim any number of channels, which must not size a vector.
const MAX_CHANNELS: i64 = 1 << 20;

/// `producer · scale + shift`, with an entry for each channel.
struct Affine<'g> {
    producer: Node<'g>,
    /// The producer's axis of output channels.
    axis: usize,
    scale: Vec<f64>,
    shift: Vec<f64>,
    steps: Vec<Node<'g>>,
}

pub(super) fn fold(graph: &Graph) -> Result<Graph> {
    let analysis = WeightAnalysis::of(graph);
    let mut found = HashMap::new();
    for affine in graph.nodes().filter_map(|node| longest_affine(node, &analysis)) {
        if let Some(last) = affine.steps.last() {
            found.insert(last.index(), affine);
        }
    }
    replace_deferring(graph, |node| found.get(&node.index()), |new, _, affine| build(new, affine, &analysis))
}

fn longest_affine<'g>(producer: Node<'g>, analysis: &WeightAnalysis<'g>) -> Option<Affine<'g>> {
    let axis = match producer.op() {
        Op::Conv { .. } if analysis.is_exclusive(producer.input(1)) => 1,
        _ => analysis.matrix(producer).map(|_| producer.shape().rank() - 1)?,
    };
    let is_f32 = producer.input(1).dtype() == DType::F32;
    let channels = producer.shape()[axis].known()?;
    if !is_f32 || channels > MAX_CHANNELS {
        return None;
    }
    let channels = channels as usize;
    let mut affine =
        Affine { producer, axis, scale: vec![1.0; channels], shift: vec![0.0; channels], steps: Vec::new() };
    while affine.extend(analysis).is_some() {}
    // Beyond these bounds a weight might overflow or vanish where the result does not.
    let is_safe = |scale: &f64| *scale == 0.0 || (1e-12..1e12).contains(&scale.abs());
    let is_sound = affine.scale.iter().all(is_safe) && affine.shift.iter().all(|&shift| (shift as f32).is_finite());
    (is_sound && affine.scale.iter().any(|&scale| scale != 1.0)).then_some(affine)
}

impl<'g> Affine<'g> {
    /// Takes in the next step, if it is one.
    fn extend(&mut self, analysis: &WeightAnalysis<'g>) -> Option<()> {
        let last = self.steps.last().copied().unwrap_or(self.producer);
        let step = analysis.readers.only(last).filter(|step| step.ty() == last.ty())?;
        let ops = [BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Div];
        let (op, (a, b)) = ops.into_iter().find_map(|op| Some((op, binary(step, op)?)))?;
        let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul);
        let constant = if a.node() == Some(last) {
            b
        } else if commutes {
            a
        } else {
            return None;
        };
        let values = self.by_channel(constant)?;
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
        let behind = self.producer.shape().rank() - 1 - self.axis;
        let fits = tensor.len() == self.scale.len() && tensor.shape().iter().rev().nth(behind) == Some(&tensor.len());
        fits.then(|| tensor.scalars().map(|value| value.to_f64()).collect())
    }
}

fn build<'b>(new: &Rewriter<'b>, affine: &Affine<'_>, analysis: &WeightAnalysis<'_>) -> Result<Var<'b>> {
    let Affine { producer, axis, scale, shift, steps } = affine;
    new.set_origins(&[&[*producer], &steps[..]].concat());
    let along = |values: &[f64], axis: usize, rank: usize| -> Result<Var<'b>> {
        let shape: Vec<usize> = (axis..rank).map(|own| if own == axis { values.len() } else { 1 }).collect();
        Ok(new.builder().constant(Tensor::from_fn(DType::F32, shape, |i| values[i])?))
    };
    let rank = producer.shape().rank();
    let scaled = match analysis.matrix(*producer) {
        Some(matrix) => matrix.multiply(new, *producer, (new.var(matrix.stored) * along(scale, matrix.columns, 2))?)?,
        None => {
            let inputs = [new.var(producer.input(0)), (new.var(producer.input(1)) * along(scale, 0, rank))?];
            new.builder().mixed_precision_node(producer.op().clone(), &inputs, producer.ty().clone())?
        }
    };
    if shift.iter().all(|&shift| shift == 0.0) { Ok(scaled) } else { scaled + along(shift, *axis, rank) }
}
