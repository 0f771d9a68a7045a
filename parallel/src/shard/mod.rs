//! Graphs that compute a share of a value.
//!
//! A share is pushed backwards from where it is wanted, by one [rule](rules) for each operation. Where no rule holds,
//! the value is computed whole and cut. So any assignment of modes is right, and the choices bear only on speed.

mod data_parallel;
mod rewrite;
mod rules;
mod tensor_parallel;

use ferrule_runtime::compiler::passes::weights;
use ferrule_runtime::graph::{Graph, Node, Op, Shape, Size};

pub(crate) use data_parallel::{Batch, Rows, by_rows};
pub(crate) use rewrite::Exchange;
pub(crate) use tensor_parallel::by_tensor;

/// How a value is cut: its axis is taken as `[outer, units, inner]`, and each rank has a run of the units.
///
/// The units may be the rows of a batch, or heads. With an `outer` of 3, a rank has its heads of queries, keys and values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shard {
    pub(crate) axis: usize,
    pub(crate) outer: Size,
    units: Size,
}

impl Shard {
    fn new(axis: usize, units: impl Into<Size>) -> Self {
        Self { axis, outer: Size::ONE, units: units.into() }
    }

    fn at(&self, axis: usize) -> Self {
        Self { axis, ..self.clone() }
    }

    /// `None` if a value of this shape cannot be cut so.
    fn inner(&self, shape: &[Size]) -> Option<Size> {
        let is_empty = shape.iter().any(|size| *size == 0);
        shape.get(self.axis).filter(|_| !is_empty)?.div_exact(&(&self.outer * &self.units))
    }

    /// What is left of a size along its axis in a share of `len` units.
    fn scaled(&self, size: &Size, len: &Size) -> Size {
        size.div_exact(&self.units).expect("a shard is given only to values that it fits") * len
    }

    fn shape(&self, whole: &Shape<Size>, len: &Size) -> Shape<Size> {
        let mut shape = whole.clone();
        shape[self.axis] = self.scaled(&whole[self.axis], len);
        shape
    }
}

/// What a rank computes of a node.
#[derive(Clone, Debug, PartialEq)]
enum Mode {
    Whole,
    Share(Shard),
    /// A term of a product's sum: this shard is that of its first input, along the depth.
    Term(Shard),
}

/// What a node's readers want of it.
#[derive(Clone, Debug, PartialEq)]
enum Demand {
    Nothing,
    Share(Shard),
    Whole,
}

impl Demand {
    fn add(&mut self, wanted: Option<Shard>) {
        *self = match (&*self, wanted) {
            (Self::Nothing, Some(shard)) => Self::Share(shard),
            (Self::Share(own), Some(shard)) if *own == shard => return,
            _ => Self::Whole,
        };
    }
}

impl Mode {
    /// The share that `node` needs of each input, or none for all of it. `None` if the node cannot run so.
    fn needs(&self, node: Node<'_>) -> Option<Vec<Option<Shard>>> {
        match self {
            Self::Whole => Some(vec![None; node.inputs().len()]),
            Self::Share(shard) => rules::share(node, shard),
            Self::Term(shard) => rules::term(node, shard),
        }
    }
}

/// The most views of a weight that a share is followed through.
const MOST_VIEWS: u8 = 16;

/// For each node, whether it is a weight or a view of one. Each reader makes its own share of those.
fn fixed(graph: &Graph) -> Vec<bool> {
    let mut views: Vec<_> = weights(graph).into_iter().map(|is_weight| is_weight.then_some(0)).collect();
    for view in graph.nodes().filter(|node| matches!(node.op(), Op::View(_))) {
        let further = views[view.input(0).index()].filter(|&count| count < MOST_VIEWS).map(|count| count + 1);
        views[view.index()] = views[view.index()].or(further);
    }
    views.iter().map(Option::is_some).collect()
}

/// Whether a node does much work for each of its elements.
fn is_heavy(node: Node<'_>) -> bool {
    matches!(node.op(), Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. } | Op::Attention { .. })
}
