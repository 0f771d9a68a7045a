//! Which inputs of a graph would be worth making constants.
//!
//! A constant on the right of a product is packed once and not in every run, and small constants let batch norms fold
//! into weights. What flows into the left of the first products is the data. It always stays an input, even where a
//! program passes the same again and again, so no product is ever folded away by the slow interpreter.

use ferrule_api::graph::{Graph, Node, Op, Size};

/// The most elements of a bias, a scale or the like.
const SMALL: i64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Nothing is gained by knowing it.
    Other,
    Small,
    Weight,
    Data,
}

/// The name and the role of each input.
pub(super) fn roles(graph: &Graph) -> impl Iterator<Item = (&str, Role)> {
    let is_product = |node: Node<'_>| matches!(node.op(), Op::MatMul | Op::Conv { .. });
    let mut follows_product = vec![false; graph.len()];
    for node in graph.nodes() {
        follows_product[node.index()] = is_product(node) || node.inputs().any(|input| follows_product[input.index()]);
    }
    let mut roles = vec![Role::Other; graph.len()];
    for node in graph.nodes().collect::<Vec<_>>().into_iter().rev() {
        for (side, input) in node.inputs().enumerate().filter(|(_, input)| !follows_product[input.index()]) {
            let role = if is_product(node) { [Role::Data, Role::Weight][side] } else { roles[node.index()] };
            roles[input.index()] = roles[input.index()].max(role);
        }
    }
    graph.inputs().map(move |(name, input)| {
        let is_small = Size::product(input.shape()).known().is_some_and(|elements| elements <= SMALL);
        (name, roles[input.index()].max(if is_small { Role::Small } else { Role::Other }))
    })
}
