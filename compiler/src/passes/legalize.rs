//! Rewrites the nodes that a backend lacks into ones that it has.
//!
//! Two rewrites are tried, and neither loses accuracy: narrow operands are widened (half precision to `F32`, those
//! of an integer matmul to `I32`), and a composite is replaced by its definition.

use ferrule_graph::rewrite::rewrite_deferring;
use ferrule_graph::{Builder, DType, Graph, Node, Op, Result, Type, Var};

/// The ways to build a node from others, best first.
const REWRITES: [Rewrite; 3] = [widened, decomposed, widened_and_decomposed];

type Rewrite = for<'b> fn(Node<'_>, &[Var<'b>]) -> Result<Option<Var<'b>>>;

/// Whether a backend runs a node.
type Supports<'a> = &'a dyn Fn(Node<'_>) -> bool;

/// Rewrites each node for the first of `backends` that runs it, as it is or rewritten. A node that none of them
/// can run stays.
pub fn legalize(graph: &Graph, backends: &[&dyn Fn(Node<'_>) -> bool]) -> Result<Graph> {
    // Large weights are widened later, one at a time, as a backend packs them.
    rewrite_deferring(graph, |new, node| {
        if node.inputs().len() == 0 || node.op().is_control_flow() {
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
        let g = Builder::with_symbols_of(graph);
        // A kernel for quantised weights needs to see that they are stored.
        let stored = if node.has_panels() { node.op().weight_parts(node.inputs().len()) } else { 0..0 };
        let stand_in = |(position, input): (usize, Node<'_>)| {
            if stored.contains(&position) {
                copy_stored(&g, input)
            } else {
                g.input(&position.to_string(), input.dtype(), input.shape())
            }
        };
        let inputs = node.inputs().enumerate().map(stand_in);
        let Some(result) = rewrite(node, &inputs.collect::<Result<Vec<_>>>()?)? else { return Ok(false) };
        g.output("result", result)?;
        Ok(g.finish().nodes().all(|node| matches!(node.op(), Op::Input | Op::Constant(_)) || supports(node)))
    };
    trial().unwrap_or(false)
}

fn copy_stored<'b>(g: &'b Builder, node: Node<'_>) -> Result<Var<'b>> {
    let inputs = node.inputs().map(|input| copy_stored(g, input)).collect::<Result<Vec<_>>>()?;
    g.node(node.op().clone(), &inputs, node.dtype(), node.shape().clone())
}

fn widened<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    let Some((inputs, dtype)) = wide_operands(node, inputs)? else { return Ok(None) };
    inputs[0].builder().node(node.op().clone(), &inputs, dtype, node.shape().clone())?.cast(node.dtype()).map(Some)
}

fn widened_and_decomposed<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    let Some((inputs, dtype)) = wide_operands(node, inputs)? else { return Ok(None) };
    let result = inputs[0].builder().decompose(node.op(), &inputs, &Type::new(dtype, node.shape()))?;
    result.map(|result| result.cast(node.dtype())).transpose()
}

/// The inputs cast to wider types, and the type of the result then, if any of them is narrow.
fn wide_operands<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<(Vec<Var<'b>>, DType)>> {
    let is_matmul_or_conv = matches!(node.op(), Op::MatMul | Op::Conv { .. });
    let wide = |dtype: DType| match dtype {
        DType::I16 if is_matmul_or_conv => DType::I32,
        _ if dtype.is_half() => DType::F32,
        _ => dtype,
    };
    if matches!(node.op(), Op::Map(_) | Op::View(_) | Op::Formula { .. } | Op::Custom(_))
        || node.dtypes().all(|dtype| wide(dtype) == dtype)
    {
        return Ok(None);
    }
    let inputs = inputs.iter().map(|input| input.cast_before_broadcast(wide(input.dtype()))).collect::<Result<_>>()?;
    Ok(Some((inputs, wide(node.dtype()))))
}

fn decomposed<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    inputs[0].builder().decompose(node.op(), inputs, node.ty())
}
