//! Lets attention read a KV cache of `F16` or `BF16` where it lies, for a backend whose kernels widen as they load.
//!
//! Attention is defined in `F32`, so a graph widens its keys and values first. For a cache that would be a copy of all
//! of it in every step.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{Graph, Node, Op, Result};

use super::pattern::ViewChain;
use super::weights;

/// The result is for a backend's own schedule: in no other graph does attention read a narrower type than it gives.
pub fn read_half_caches(graph: &Graph) -> Result<Graph> {
    let is_weight = weights(graph);
    let find = |node| narrow_keys_and_values(node, &is_weight);
    replace_deferring(graph, find, |new, node, narrow| {
        let mut inputs = new.inputs(node);
        inputs[1] = new.var(narrow[0]);
        inputs[2] = new.var(narrow[1]);
        new.builder().mixed_precision_node(node.op().clone(), &inputs, node.ty().clone())
    })
}

fn narrow_keys_and_values<'g>(node: Node<'g>, is_weight: &[bool]) -> Option<[Node<'g>; 2]> {
    if !matches!(node.op(), Op::Attention { has_slots: false, .. }) {
        return None;
    }
    let keys = narrow_cache(node.input(1), is_weight)?;
    let values = narrow_cache(node.input(2), is_weight)?;
    if keys.dtype() == values.dtype() { Some([keys, values]) } else { None }
}

/// What `node` widens, if that is in memory anyway. The widening of any other value fuses with the kernel that makes it.
fn narrow_cache<'g>(node: Node<'g>, is_weight: &[bool]) -> Option<Node<'g>> {
    if !node.op().is_widening() || node.shape() != node.input(0).shape() {
        return None;
    }
    let source = ViewChain::of(node.input(0)).source;
    let is_stored = matches!(source.op(), Op::Input | Op::Concat { .. } | Op::Scatter { .. });
    if is_stored && !is_weight[source.index()] { Some(node.input(0)) } else { None }
}
