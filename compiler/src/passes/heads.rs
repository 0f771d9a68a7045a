//! Pads attention's heads with zeros, for kernels that read them in vectors.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{Graph, Node, Op, Result, Size};

/// Gives each attention head sizes that are multiples of `multiple`.
pub fn pad_heads(graph: &Graph, multiple: usize) -> Result<Graph> {
    let missing = |node: Node<'_>| {
        let size = node.shape().last()?.known()? as usize;
        Some(size.next_multiple_of(multiple) - size)
    };
    let find = |node: Node<'_>| {
        if !matches!(node.op(), Op::Attention { .. }) {
            return None;
        }
        let keys = missing(node.input(1))?;
        let values = missing(node.input(2))?;
        (keys + values > 0).then_some([keys, keys, values])
    };
    replace_deferring(graph, find, |new, node, missing| {
        let last = node.shape().rank() - 1;
        let mut inputs = new.inputs(node);
        for (input, &missing) in inputs.iter_mut().zip(missing) {
            let mut padding = vec![(Size::ZERO, Size::ZERO); last + 1];
            padding[last].1 = missing.into();
            *input = input.pad(&padding, 0)?;
        }
        let mut shape = node.shape().clone();
        shape[last] = inputs[2].size(-1)?;
        new.builder().node(node.op().clone(), &inputs, node.dtype(), shape)?.slice(-1, 0, &node.shape()[last], 1)
    })
}
