//! Discontinuities, or steps: the places where a rounding error in a float becomes a large difference, with no device at fault.
//!
//! A rounding, a cast to an integer or a comparison may give anything that it gives for an operand within the
//! tolerance. That *band* is carried through the maps that follow, up to the cast that ends a quantisation, so that
//! they still fuse. What comes after them is *pinned* to the interpreter's value, and so is the operand of a sort.

use std::collections::HashMap;

use ferrule_graph::{Algorithm, BinaryOp, Instr, Node, Op, ReduceOp, Tensor, UnaryOp, Value, interpret};

use super::compare::Limits;
use super::reference::ReferenceValues;
use crate::Result;

pub(super) struct Discontinuities {
    /// For each node, whether its readers get the interpreter's value.
    pub(super) pinned: Vec<bool>,
    pub(super) bands: HashMap<Value, [Tensor; 2]>,
}

/// A step and the maps that follow it, each the only reader of the one before.
struct StepChain {
    operand: Value,
    nodes: Vec<Value>,
}

impl Discontinuities {
    pub(super) fn find(reference: &ReferenceValues<'_>, limits: &Limits) -> Result<Self> {
        let graph = reference.graph;
        let mut reads = vec![0; graph.len()];
        let all_reads = graph.nodes().flat_map(Node::inputs).chain(graph.outputs().map(|(_, node)| node));
        for node in all_reads {
            reads[node.index()] += 1;
        }

        let mut pinned = vec![false; graph.len()];
        let mut is_inexact = vec![false; graph.len()];
        // By their last node.
        let mut chains: HashMap<Value, StepChain> = HashMap::new();
        for node in graph.nodes().filter(|&node| reference.has(node)) {
            let inexact = node.inputs().find(|input| is_inexact[input.index()]);
            let is_open = |input: &Node<'_>| {
                chains.contains_key(&input.value()) && reads[input.index()] == 1 && input.dtype().is_float()
            };
            let chain = match (node.op(), inexact) {
                (Op::Map(_), None) => node.inputs().find(is_open).and_then(|input| chains.remove(&input.value())),
                (Op::Map(_), Some(operand)) if is_step(node) => {
                    Some(StepChain { operand: operand.value(), nodes: Vec::new() })
                }
                (Op::Sort { .. } | Op::Reduce { op: ReduceOp::ArgMin | ReduceOp::ArgMax, .. }, Some(operand)) => {
                    pinned[operand.index()] = true;
                    None
                }
                (Op::Algorithm(algorithm), Some(_)) if decides(algorithm) => {
                    for operand in node.inputs().filter(|input| is_inexact[input.index()]) {
                        pinned[operand.index()] = true;
                    }
                    None
                }
                _ => None,
            };
            let only_moves =
                matches!(node.op(), Op::Input | Op::View(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Gather { .. });
            is_inexact[node.index()] = chain.is_none() && node.dtype().is_float() && (inexact.is_some() || !only_moves);
            if let Some(mut chain) = chain {
                chain.nodes.push(node.value());
                chains.insert(node.value(), chain);
            }
        }
        let mut bands = HashMap::new();
        for (last, chain) in chains {
            pinned[last.index()] = true;
            let below = chain.shifted(-1.0, reference, limits)?;
            let above = chain.shifted(1.0, reference, limits)?;
            bands.extend(chain.nodes.into_iter().zip(below.into_iter().zip(above).map(<[_; 2]>::from)));
        }
        Ok(Self { pinned, bands })
    }
}

/// Whether its result jumps where one value passes another.
fn decides(algorithm: &Algorithm) -> bool {
    use Algorithm::{ArgMaxPool, FirstOccurrence, NonMaxSuppression, TopK, TreeEnsemble};
    matches!(algorithm, TopK { .. } | FirstOccurrence | NonMaxSuppression | ArgMaxPool { .. } | TreeEnsemble { .. })
}

impl StepChain {
    /// The chain's values with its operand moved by `direction` times its tolerance.
    fn shifted(&self, direction: f64, reference: &ReferenceValues<'_>, limits: &Limits) -> Result<Vec<Tensor>> {
        let operand = reference.of(self.operand);
        let limit = limits.of(reference.graph.node(self.operand), operand);
        let shifted = Tensor::from_fn(operand.dtype(), operand.shape(), |index| match operand.at(index).to_f64() {
            value if value.is_finite() => value + direction * limit.around(value),
            value => value,
        })?;
        let mut part = reference.part(&self.nodes, |node| !self.nodes.contains(&node.value()))?;
        if let Some(position) = part.given.iter().position(|&value| value == self.operand) {
            part.inputs[position] = shifted;
        }
        Ok(interpret(&part.graph, &part.inputs)?)
    }
}

fn is_step(node: Node<'_>) -> bool {
    let Op::Map(program) = node.op() else { return false };
    program.instrs().any(|(instr, dtype)| match *instr {
        Instr::Unary(UnaryOp::Round | UnaryOp::Floor | UnaryOp::Ceil, _) => true,
        Instr::Binary(BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessOrEqual | BinaryOp::Rem, operand, _) => {
            program.dtype(operand).is_float()
        }
        Instr::Cast(operand) => program.dtype(operand).is_float() && (!dtype.is_float() || dtype.is_storage()),
        _ => false,
    })
}
