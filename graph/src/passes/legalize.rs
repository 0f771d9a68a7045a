//! Rewrites the nodes that a backend lacks into ones that it has.
//!
//! Two rewrites are tried, and neither loses accuracy: half-precision work is done in `F32` between casts, and a
//! composite is replaced by its definition.

use super::rewrite::rewrite;
use crate::decompose::decompose;
use crate::{Builder, DType, Graph, Node, Op, Result, Type, Var};

/// The ways to build a node from others, best first.
const REWRITES: [Rewrite; 2] = [in_f32, decomposed];

type Rewrite = for<'b> fn(Node<'_>, &[Var<'b>]) -> Result<Option<Var<'b>>>;

/// Whether a backend runs a node.
type Supports<'a> = &'a dyn Fn(Node<'_>) -> bool;

/// Rewrites each node for the first of `backends` that runs it, as it is or rewritten. A node that none of them
/// can run stays.
pub fn legalize(graph: &Graph, backends: &[&dyn Fn(Node<'_>) -> bool]) -> Result<Graph> {
    rewrite(graph, |new, node| {
        if node.inputs().len() == 0 {
            return Ok(None);
        }
        for &supports in backends {
            if supports(node) {
                break;
            }
            if let Some(rewrite) = REWRITES.into_iter().find(|&rewrite| makes_legal(rewrite, graph, node, supports)) {
                return rewrite(node, &new.inputs(node));
            }
        }
        Ok(None)
    })
}

/// Tries a rewrite on a graph of its own.
fn makes_legal(rewrite: Rewrite, graph: &Graph, node: Node<'_>, supports: Supports<'_>) -> bool {
    let trial = || -> Result<bool> {
        let g = Builder::like(graph);
        let inputs = node.inputs().enumerate().map(|(i, input)| g.input(&i.to_string(), input.dtype(), input.shape()));
        let Some(result) = rewrite(node, &inputs.collect::<Result<Vec<_>>>()?)? else { return Ok(false) };
        g.output("result", result)?;
        Ok(g.finish().nodes().all(|node| matches!(node.op(), Op::Input | Op::Constant(_)) || supports(node)))
    };
    trial().unwrap_or(false)
}

fn in_f32<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    if matches!(node.op(), Op::Map(_) | Op::View(_)) || !node.dtypes().any(DType::is_half) {
        return Ok(None);
    }
    let wide = |dtype: DType| if dtype.is_half() { DType::F32 } else { dtype };
    let widened = inputs.iter().map(|input| input.cast_under_views(wide(input.dtype()))).collect::<Result<Vec<_>>>()?;
    let ty = Type::new(wide(node.dtype()), node.shape());
    inputs[0].builder().push(node.op().clone(), &widened, ty)?.cast(node.dtype()).map(Some)
}

fn decomposed<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    decompose(node.op(), inputs)
}
