//! Widens the rows that a lookup picks, and not its whole table.
//!
//! A cast is elementwise, so `gather(cast(table), ids) = cast(gather(table, ids))`. An embedding table in half precision
//! then stays as small in memory as it is in its file.

use ferrule_graph::rewrite::replace_deferring;
use ferrule_graph::{Graph, Node, Op, Result};

pub(super) fn widen_afterwards(graph: &Graph) -> Result<Graph> {
    replace_deferring(graph, narrow_table, |new, node, &table| {
        let inputs = [new.var(table), new.var(node.input(1))];
        new.builder().node(node.op().clone(), &inputs, table.dtype(), node.shape().clone())?.cast(node.dtype())
    })
}

/// The constant, if `node` gathers from its widening.
fn narrow_table(node: Node<'_>) -> Option<Node<'_>> {
    if !matches!(node.op(), Op::Gather { .. }) || !node.input(0).op().is_widening() {
        return None;
    }
    let table = node.input(0).input(0);
    let is_whole = matches!(table.op(), Op::Constant(_)) && table.shape() == node.input(0).shape();
    if is_whole { Some(table) } else { None }
}
