//! Merges the narrow groups of a convolution into wider ones with block-diagonal weights, which fill a tensor core.
//!
//! An input that is not finite then reaches the outputs of all the groups that its own was merged with.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{DType, Graph, Node, Op, Result, Tensor, Var};

use super::weights::weights;

/// Gives each group of a convolution in `F32` up to `width` input channels. A depthwise convolution stays as it is.
pub fn merge_groups(graph: &Graph, width: usize) -> Result<Graph> {
    let is_weight = weights(graph);
    let factor = |node: Node<'_>| {
        let Op::Conv { groups, .. } = *node.op() else { return None };
        let channels = node.input(1).shape()[1].known()? as usize;
        if channels < 2 || node.dtype() != DType::F32 || !is_weight[node.input(1).index()] {
            return None;
        }
        (2..=width / channels).rev().find(|&factor| groups.is_multiple_of(factor))
    };
    replace_deferring(graph, factor, |new, node, &factor| {
        let Op::Conv { windows, groups } = node.op() else { unreachable!("only a convolution has a factor") };
        let merged = block_diagonal(new.var(node.input(1)), groups / factor, factor)?;
        new.var(node.input(0)).conv(merged, windows, groups / factor)
    })
}

/// The weights for so many `groups`, each of which was `factor` groups before.
fn block_diagonal(weights: Var<'_>, groups: usize, factor: usize) -> Result<Var<'_>> {
    let g = weights.builder();
    let mut shape: Vec<usize> = weights.shape().iter().map(|size| size.known().unwrap_or(0) as usize).collect();
    let outputs = shape[0] / (groups * factor);
    let terms: usize = shape[1..].iter().product();
    let blocks = weights.reshape([groups, factor, outputs, terms])?;
    let zeros = g.constant(Tensor::zeros(weights.dtype(), [groups, 1, outputs, terms])?);
    let mut rows = Vec::new();
    for own in 0..factor {
        let mut row = vec![zeros; factor];
        row[own] = blocks.slice(1, own, 1, 1)?;
        rows.push(g.concat(&row, 3)?);
    }
    shape[1] *= factor;
    g.concat(&rows, 1)?.reshape(shape)
}
