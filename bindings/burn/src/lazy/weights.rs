//! Finds the inputs of a graph that are worth turning into constants.
//!
//! A constant on the right of a matmul or a convolution is packed once rather than in every run, and small constants
//! let batch norms fold into weights. What flows into the left of the first matmuls is the data. It always stays an
//! input, even if a program passes the same tensor repeatedly, so the slow interpreter never constant-folds a matmul.

use ferrule_api::graph::{Graph, Node, Op, Size};

/// The largest number of elements for a tensor to count as small, like a bias or a scale.
const MAX_SMALL_ELEMENTS: i64 = 4096;

/// An input with several uses has the greatest of their roles.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InputRole {
    /// Nothing is gained by making it a constant.
    Other,
    Small,
    Weight,
    Data,
}

/// The name and the role of each input.
pub(super) fn roles(graph: &Graph) -> impl Iterator<Item = (&str, InputRole)> {
    let is_matmul_or_conv = |node: Node<'_>| matches!(node.op(), Op::MatMul | Op::Conv { .. });
    let mut follows_matmul = vec![false; graph.len()];
    for node in graph.nodes() {
        follows_matmul[node.index()] =
            is_matmul_or_conv(node) || node.inputs().any(|input| follows_matmul[input.index()]);
    }
    let mut roles = vec![InputRole::Other; graph.len()];
    for node in graph.nodes().rev() {
        for (side, input) in node.inputs().enumerate().filter(|(_, input)| !follows_matmul[input.index()]) {
            let role =
                if is_matmul_or_conv(node) { [InputRole::Data, InputRole::Weight][side] } else { roles[node.index()] };
            roles[input.index()] = roles[input.index()].max(role);
        }
    }
    graph.inputs().map(move |(name, input)| {
        let is_small = Size::product(input.shape()).known().is_some_and(|elements| elements <= MAX_SMALL_ELEMENTS);
        (name, roles[input.index()].max(if is_small { InputRole::Small } else { InputRole::Other }))
    })
}
