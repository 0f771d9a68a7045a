//! Sharding propagation: rewrites a graph so that it computes one rank's shard of its values.
//!
//! A sharding is propagated backwards from where it is wanted, with one [rule](rules) for each operation. Where no rule
//! applies, the value is replicated (computed in full on every rank) and then sliced. So every assignment of placements
//! gives the right result, and the choice affects only the speed.

mod data_parallel;
mod rewrite;
mod rules;
mod tensor_parallel;

use ferrule_runtime::compiler::passes::weights;
use ferrule_runtime::graph::{Graph, Node, Op, Shape, Size};

pub(crate) use data_parallel::{Batch, BatchSharding, shard_batch};
pub(crate) use rewrite::{ShardBuilder, TensorGroup, WeightShards};
pub(crate) use tensor_parallel::place_tensors;

/// The longest chain of views of a weight that still counts as a weight.
const MAX_VIEW_DEPTH: u8 = 16;

/// How a value is sharded: one axis is viewed as `[outer, units, inner]`, and each rank has a range of the units.
///
/// The units may be the rows of a batch, or attention heads. A fused QKV projection has an `outer` of 3, so that a rank
/// gets the same heads of the queries, the keys and the values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sharding {
    pub(crate) axis: usize,
    pub(crate) outer: Size,
    pub(crate) units: Size,
}

impl Sharding {
    fn new(axis: usize, units: impl Into<Size>) -> Self {
        Self { axis, outer: Size::ONE, units: units.into() }
    }

    fn with_axis(&self, axis: usize) -> Self {
        Self { axis, ..self.clone() }
    }

    /// The size of `inner`, or `None` if a value of this shape cannot be sharded in this way.
    fn inner(&self, shape: &[Size]) -> Option<Size> {
        if shape.iter().any(|size| *size == 0) {
            return None;
        }
        shape.get(self.axis)?.div_exact(&(&self.outer * &self.units))
    }

    fn fits(&self, shape: &[Size]) -> bool {
        self.inner(shape).is_some()
    }

    /// What a size or an offset along the axis becomes in a shard of `len` units.
    fn local_size(&self, size: &Size, len: &Size) -> Size {
        size.div_exact(&self.units).expect("a sharding is given only to values that it fits") * len
    }

    /// The shape of a shard of `len` units.
    fn local_shape(&self, full: &Shape<Size>, len: &Size) -> Shape<Size> {
        let mut shape = full.clone();
        shape[self.axis] = self.local_size(&full[self.axis], len);
        shape
    }
}

/// What each rank computes of a node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Placement {
    /// All of it.
    Replicated,
    /// One shard.
    Sharded(Sharding),
    /// A partial sum of a row-parallel matmul or convolution. The sharding is that of its first input, along K.
    Partial(Sharding),
}

/// For each input of a node, the sharding that the node needs it in, or `None` if it needs all of it.
type InputShardings = Vec<Option<Sharding>>;

impl Placement {
    /// What `node` needs of its inputs to run with this placement, or `None` if it cannot.
    fn input_shardings(&self, node: Node<'_>) -> Option<InputShardings> {
        match self {
            Self::Replicated => Some(vec![None; node.inputs().len()]),
            Self::Sharded(sharding) => rules::sharded(node, sharding),
            Self::Partial(sharding) => rules::partial(node, sharding),
        }
    }

    fn is_valid_for(&self, node: Node<'_>) -> bool {
        self.input_shardings(node).is_some()
    }

    /// The sharding of the node's result. A partial sum is all-reduced at once, so its result is not sharded.
    pub(crate) fn result_sharding(&self) -> Option<&Sharding> {
        if let Self::Sharded(sharding) = self { Some(sharding) } else { None }
    }
}

/// What the consumers of a node need of it.
#[derive(Clone, Debug, PartialEq)]
enum Demand {
    Nothing,
    Sharded(Sharding),
    Full,
}

impl Demand {
    /// Adds the need of one more consumer. Consumers that disagree need the full value.
    fn add(&mut self, needed: Option<Sharding>) {
        *self = match (&*self, needed) {
            (Self::Nothing, Some(sharding)) => Self::Sharded(sharding),
            (Self::Sharded(current), Some(sharding)) if *current == sharding => return,
            _ => Self::Full,
        };
    }
}

/// For each node, whether it is a weight or a view of one. These get no placement: each consumer takes the shard it
/// needs.
fn weights_and_views(graph: &Graph) -> Vec<bool> {
    // The number of views between a node and its weight.
    let mut depths: Vec<Option<u8>> = weights(graph).into_iter().map(|is_weight| is_weight.then_some(0)).collect();
    for view in graph.nodes().filter(|node| matches!(node.op(), Op::View(_))) {
        if depths[view.index()].is_none()
            && let Some(depth) = depths[view.input(0).index()]
            && depth < MAX_VIEW_DEPTH
        {
            depths[view.index()] = Some(depth + 1);
        }
    }
    depths.iter().map(Option::is_some).collect()
}
