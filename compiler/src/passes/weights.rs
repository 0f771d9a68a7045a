//! Which nodes are weights, and how a matmul holds its own.

use ferrule_graph::rewrite::Rewriter;
use ferrule_graph::{Graph, Node, Op, Result, Var, View};

use super::pattern::Readers;

/// The most steps from a constant to a weight. It bounds every walk from a weight to what it is made of.
const MAX_DEPTH: u8 = 32;

/// For each node, whether it is a constant, or is made of such by a few views, maps, joins and paddings that repeat no weight.
///
/// The passes that rework weights leave those maps and joins in the graph, so that a backend
/// can compute, pack and free one at a time.
pub fn weights(graph: &Graph) -> Vec<bool> {
    let mut depths: Vec<Option<u8>> = Vec::with_capacity(graph.len());
    for node in graph.nodes() {
        let keeps_size = || match node.op() {
            Op::Map(_) => node.inputs().any(|input| input.shape() == node.shape()),
            Op::View(view) => *view != View::Broadcast,
            Op::Pad { .. } => is_small_pad(node),
            op => matches!(op, Op::Constant(_) | Op::Concat { .. }),
        };
        let depth = node.inputs().try_fold(0, |depth, input| Some(depth.max(depths[input.index()]? + 1)));
        depths.push(depth.filter(|&depth| depth <= MAX_DEPTH && keeps_size() && node.is_static()));
    }
    depths.iter().map(Option::is_some).collect()
}

/// Whether a padding at most doubles its input.
fn is_small_pad(node: Node<'_>) -> bool {
    node.ty().elements().zip(node.input(0).ty().elements()).is_some_and(|(padded, own)| padded / 2 <= own)
}

/// A graph with what the passes over its weights ask about it.
pub(super) struct WeightAnalysis<'g> {
    pub(super) readers: Readers<'g>,
    is_weight: Vec<bool>,
}

/// The right-hand matrix of a matmul, as it is stored.
#[derive(Clone, Copy)]
pub(super) struct WeightMatrix<'g> {
    pub(super) stored: Node<'g>,
    /// Its axis that the matmul's columns run along.
    pub(super) columns: usize,
}

impl<'g> WeightAnalysis<'g> {
    pub(super) fn of(graph: &'g Graph) -> Self {
        Self { readers: Readers::of(graph), is_weight: weights(graph) }
    }

    pub(super) fn is_weight(&self, node: Node<'_>) -> bool {
        self.is_weight[node.index()]
    }

    /// Whether `node` is a weight with one reader, so that reworking it leaves no second copy.
    pub(super) fn is_exclusive(&self, node: Node<'_>) -> bool {
        let is_view = matches!(node.op(), Op::View(_));
        self.is_weight(node) && self.readers.count(node) == 1 && (!is_view || self.is_exclusive(node.input(0)))
    }

    /// The one exclusive matrix by which a `MatMul` multiplies.
    pub(super) fn matrix(&self, matmul: Node<'g>) -> Option<WeightMatrix<'g>> {
        if *matmul.op() != Op::MatMul {
            return None;
        }
        let right = matmul.input(1);
        let matrix = if *right.op() == Op::View(View::Broadcast) { right.input(0) } else { right };
        let is_whole = right.shape().ends_with(matrix.shape()) && matrix.shape().rank() == 2;
        if !is_whole || self.readers.count(right) != 1 || !self.is_exclusive(matrix) {
            return None;
        }
        Some(match matrix.op() {
            Op::View(View::Permute(_)) => WeightMatrix { stored: matrix.input(0), columns: 0 },
            _ => WeightMatrix { stored: matrix, columns: 1 },
        })
    }
}

impl WeightMatrix<'_> {
    /// `matmul` with another matrix, which is stored as this one is.
    pub(super) fn multiply<'b>(self, new: &Rewriter<'b>, matmul: Node<'_>, stored: Var<'b>) -> Result<Var<'b>> {
        new.var(matmul.input(0)).matmul_as(stored.transpose(self.columns as i64, 1)?, matmul.dtype())
    }
}
