//! Rewrites the nodes that a backend lacks into ones that it has.
//!
//! Two rewrites are tried, and neither loses accuracy: narrow operands are widened (half precision to `F32`, those
//! of an integer matmul to `I32`), and a composite is replaced by its decomposition. Its parts are then rewritten in turn.

use std::cell::Cell;

use ferrule_graph::rewrite::rewrite_deferring;
use ferrule_graph::{Builder, DType, Graph, Node, Op, Result, Var};

use super::hoist::hoist_maps;

/// The ways to build a node from others, best first.
const REWRITES: [Rewrite; 2] = [widened, decomposed];

type Rewrite = for<'b> fn(Node<'_>, &[Var<'b>]) -> Result<Option<Var<'b>>>;

/// Whether a backend runs a node.
type Supports<'a> = &'a dyn Fn(Node<'_>) -> bool;

/// How deep decompositions may be nested.
const MAX_DEPTH: usize = 6;

/// Rewrites each node for the first of `backends` that runs it, as it is or rewritten. A node that none of them
/// can run stays.
pub fn legalize(graph: &Graph, backends: &[&dyn Fn(Node<'_>) -> bool]) -> Result<Graph> {
    let (mut graph, rounds) = legalize_once(graph, backends)?;
    for _ in 1..rounds {
        graph = legalize_once(&graph, backends)?.0;
    }
    // The maps that follow a decomposition, such as a bias, can join its last kernel.
    if rounds > 0 { hoist_maps(&graph) } else { Ok(graph) }
}

/// Also gives the number of rounds, this one included, that the nodes need.
fn legalize_once(graph: &Graph, backends: &[Supports<'_>]) -> Result<(Graph, usize)> {
    let rounds = Cell::new(0);
    // Large weights are widened later, one at a time, as a backend packs them.
    let rewritten = rewrite_deferring(graph, |new, node| {
        for &supports in backends {
            if is_legal(node, supports) {
                break;
            }
            if let Some((rewrite, needed)) = best_rewrite(graph, node, supports, MAX_DEPTH) {
                rounds.set(rounds.get().max(needed));
                return rewrite(node, &new.inputs(node));
            }
        }
        Ok(None)
    })?;
    Ok((rewritten, rounds.get()))
}

fn is_legal(node: Node<'_>, supports: Supports<'_>) -> bool {
    matches!(node.op(), Op::Input | Op::Constant(_)) || node.op().is_control_flow() || supports(node)
}

/// The first rewrite that makes a node legal within `depth` rounds, and how many it takes.
fn best_rewrite(graph: &Graph, node: Node<'_>, supports: Supports<'_>, depth: usize) -> Option<(Rewrite, usize)> {
    let depth = depth.checked_sub(1)?;
    REWRITES.into_iter().find_map(|rewrite| {
        let parts = tried(rewrite, graph, node).ok()??;
        let mut rounds = 0;
        for part in parts.nodes().filter(|&part| !is_legal(part, supports)) {
            rounds = rounds.max(best_rewrite(&parts, part, supports, depth)?.1);
        }
        Some((rewrite, rounds + 1))
    })
}

/// What a rewrite builds, as a graph of its own.
fn tried(rewrite: Rewrite, graph: &Graph, node: Node<'_>) -> Result<Option<Graph>> {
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
    let inputs = node.inputs().enumerate().map(stand_in).collect::<Result<Vec<_>>>()?;
    if inputs.is_empty() {
        return Ok(None);
    }
    let Some(result) = rewrite(node, &inputs)? else { return Ok(None) };
    g.output("result", result)?;
    Ok(Some(g.finish()))
}

fn copy_stored<'b>(g: &'b Builder, node: Node<'_>) -> Result<Var<'b>> {
    let inputs = node.inputs().map(|input| copy_stored(g, input)).collect::<Result<Vec<_>>>()?;
    g.node(node.op().clone(), &inputs, node.dtype(), node.shape().clone())
}

fn widened<'b>(node: Node<'_>, inputs: &[Var<'b>]) -> Result<Option<Var<'b>>> {
    let Some((inputs, dtype)) = wide_operands(node, inputs)? else { return Ok(None) };
    inputs[0].builder().node(node.op().clone(), &inputs, dtype, node.shape().clone())?.cast(node.dtype()).map(Some)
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
