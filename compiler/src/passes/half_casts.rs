//! Lets matmuls and norms in `F32` read `F16` or `BF16` operands directly, for a device whose kernels widen as they load.
//!
//! A half-precision operator that has several steps, such as a matmul and its bias, is built in `F32` so that it is
//! rounded only once. This takes the conversions in front of it away again.

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{DType, Graph, Node, Op, Result, Tensor, Var};

use super::pattern::ViewChain;

/// An operand in half precision.
enum HalfOperand<'g> {
    /// It is a view of the widening of this node.
    Widened(ViewChain<'g>, Node<'g>),
    /// It is a view of a constant whose values this narrow tensor holds exactly.
    Constant(ViewChain<'g>, Tensor),
    /// It is no float, or a part of quantised weights.
    Unchanged(Node<'g>),
}

/// The result is for a backend's own schedule: in no other graph do such nodes give a wider type than they read.
pub fn fold_half_casts(graph: &Graph) -> Result<Graph> {
    replace_deferring(graph, operands, |new, node, operands| {
        let inputs = operands.iter().map(|operand| operand.build(new)).collect::<Result<Vec<_>>>()?;
        new.builder().mixed_precision_node(node.op().clone(), &inputs, node.ty().clone())
    })
}

fn operands(node: Node<'_>) -> Option<Vec<HalfOperand<'_>>> {
    let takes_bf16 = matches!(node.op(), Op::MatMul | Op::Conv { .. } | Op::Norm { .. } | Op::GroupNorm { .. });
    if node.dtype() != DType::F32 || !(takes_bf16 || matches!(node.op(), Op::QuantizedMatMul { .. })) {
        return None;
    }
    let first = ViewChain::of(node.input(0)).source;
    let half = first.inputs().next().filter(|_| first.op().is_widening())?.dtype();
    if half != DType::F16 && !(half == DType::BF16 && takes_bf16) {
        return None;
    }
    let parts = node.op().weight_parts(node.inputs().len());
    let operand = |(position, input)| {
        if parts.contains(&position) { Some(HalfOperand::Unchanged(input)) } else { HalfOperand::of(input, half) }
    };
    node.inputs().enumerate().map(operand).collect()
}

impl<'g> HalfOperand<'g> {
    fn of(node: Node<'g>, half: DType) -> Option<Self> {
        if !node.dtype().is_float() {
            return Some(Self::Unchanged(node));
        }
        let view_chain = ViewChain::of(node);
        match view_chain.source.op() {
            Op::Constant(tensor) => {
                let narrow = tensor.cast(half).ok()?;
                (narrow.cast(DType::F32).ok()? == *tensor).then_some(Self::Constant(view_chain, narrow))
            }
            op if op.is_widening() => {
                let source = view_chain.source.input(0);
                (source.dtype() == half).then_some(Self::Widened(view_chain, source))
            }
            _ => None,
        }
    }

    fn build<'b>(&self, new: &Rewriter<'b>) -> Result<Var<'b>> {
        match self {
            Self::Widened(view_chain, source) => {
                view_chain.apply(new.var(*source).broadcast_to(view_chain.source.shape())?, 0)
            }
            Self::Constant(view_chain, narrow) => {
                view_chain.apply(new.once(view_chain.source, || Ok(new.builder().constant(narrow.clone())))?, 0)
            }
            Self::Unchanged(node) => Ok(new.var(*node)),
        }
    }
}
