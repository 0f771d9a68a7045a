//! Lets products and norms in `F32` read halves as they are stored, for a device whose kernels widen as they load.
//!
//! An operator on halves that has several steps, such as a product and its bias, is built in `F32` so that it is
//! rounded only once. This takes the conversions in front of it away again.

use super::pattern::Arranged;
use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{DType, Graph, Node, Op, Result, Tensor, Var};

/// An operand in `F16`.
enum Half<'g> {
    /// It is arranged from the widening of this node.
    Widened(Arranged<'g>, Node<'g>),
    /// It is arranged from a constant whose values these halves hold exactly.
    Constant(Arranged<'g>, Tensor),
    /// It is no float.
    Unchanged(Node<'g>),
}

/// The result is for a backend's own schedule: in no other graph do such nodes give a wider type than they read.
pub fn fold_half_casts(graph: &Graph) -> Result<Graph> {
    replace_deferring(graph, operands, |new, node, operands| {
        let inputs = operands.iter().map(|operand| operand.build(new)).collect::<Result<Vec<_>>>()?;
        new.builder().mixed_precision_node(node.op().clone(), &inputs, node.ty().clone())
    })
}

fn operands(node: Node<'_>) -> Option<Vec<Half<'_>>> {
    let converts = matches!(node.op(), Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. } | Op::Norm { .. });
    let is_widened = |input: Node<'_>| Arranged::of(input).source.op().is_widening();
    if !converts || node.dtype() != DType::F32 || !is_widened(node.input(0)) {
        return None;
    }
    node.inputs().map(Half::of).collect()
}

impl<'g> Half<'g> {
    fn of(node: Node<'g>) -> Option<Self> {
        if !node.dtype().is_float() {
            return Some(Self::Unchanged(node));
        }
        let arranged = Arranged::of(node);
        match arranged.source.op() {
            Op::Constant(tensor) => {
                let halves = tensor.cast(DType::F16).ok()?;
                (halves.cast(DType::F32).ok()? == *tensor).then_some(Self::Constant(arranged, halves))
            }
            op if op.is_widening() => {
                let source = arranged.source.input(0);
                (source.dtype() == DType::F16).then_some(Self::Widened(arranged, source))
            }
            _ => None,
        }
    }

    fn build<'b>(&self, new: &Rewriter<'b>) -> Result<Var<'b>> {
        match self {
            Self::Widened(arranged, source) => {
                arranged.apply(new.var(*source).broadcast_to(arranged.source.shape())?, 0)
            }
            Self::Constant(arranged, halves) => {
                arranged.apply(new.once(arranged.source, || Ok(new.builder().constant(halves.clone())))?, 0)
            }
            Self::Unchanged(node) => Ok(new.var(*node)),
        }
    }
}
