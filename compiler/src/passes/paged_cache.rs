//! Lets attention read a paged KV cache where it lies.
//!
//! A graph gathers each sequence's keys and values from a pool of slots, and attends to those. That would copy the whole
//! cache in every step. This pass hands attention the pools and the table of slots instead (PagedAttention; Kwon et al.,
//! 2023). The table still goes through one look-up, so that a slot which does not exist stays an error.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{DType, Graph, Node, Op, Result, View};

use super::weights;

/// Rows that are gathered from a pool of `[heads, slots, features]` by a table of `[batch, keys]`.
#[derive(Clone, Copy)]
struct Gathered<'g> {
    pool: Node<'g>,
    table: Node<'g>,
}

/// The result is for a backend's own schedule, whose kernels know [`Op::Attention`]'s `has_slots`.
pub fn read_paged_caches(graph: &Graph) -> Result<Graph> {
    let is_weight = weights(graph);
    let find = |node| keys_and_values(node).filter(|both| both.iter().all(|own| !is_weight[own.pool.index()]));
    replace_deferring(graph, find, |new, node, [keys, values]| {
        let Op::Attention { scores, safe_softmax, has_key_bounds, .. } = node.op().clone() else {
            unreachable!("it has keys")
        };
        let g = new.builder();
        let mut inputs = new.inputs(node);
        inputs[1] = new.var(keys.pool).unsqueeze(0)?;
        inputs[2] = new.var(values.pool).unsqueeze(0)?;
        inputs.insert(3, g.iota(&keys.pool.shape()[1])?.cast(DType::I32)?.gather(0, new.var(keys.table))?);
        let op = Op::Attention { scores, safe_softmax, has_key_bounds, has_slots: true };
        g.mixed_precision_node(op, &inputs, node.ty().clone())
    })
}

fn keys_and_values(node: Node<'_>) -> Option<[Gathered<'_>; 2]> {
    if !matches!(node.op(), Op::Attention { has_slots: false, .. }) {
        return None;
    }
    let keys = gathered(node.input(1))?;
    let values = gathered(node.input(2))?;
    let is_alike = keys.pool.dtype() == values.pool.dtype() && keys.pool.shape()[1] == values.pool.shape()[1];
    if is_alike && keys.table == values.table { Some([keys, values]) } else { None }
}

fn gathered(rows: Node<'_>) -> Option<Gathered<'_>> {
    let is_widened = rows.op().is_widening() && rows.shape() == rows.input(0).shape();
    let view = if is_widened { rows.input(0) } else { rows };
    let gather = view.inputs().next().filter(|source| *source.op() == Op::Gather { axis: 1 })?;
    let [heads, batch, keys, features] = &gather.shape()[..] else { return None };
    let swaps_heads_and_batch = match view.op() {
        Op::View(View::Permute(order)) => order[..] == [1, 0, 2, 3],
        Op::View(View::Reshape) => {
            (*heads == 1 || *batch == 1) && view.shape().iter().eq([batch, heads, keys, features])
        }
        _ => false,
    };
    let found = Gathered { pool: gather.input(0), table: gather.input(1) };
    if swaps_heads_and_batch && found.table.shape().rank() == 2 { Some(found) } else { None }
}
