//! Validates a graph that no builder made, such as one from a file.
//!
//! Types, ranks and axes are checked at once. A relation between sizes is proved or refuted if possible; otherwise it
//! becomes a guard, unless the graph has it already. So nothing runs on sizes that do not fit, whatever a file says.

mod algorithms;
mod control_flow;
mod operations;

use std::collections::HashSet;

use crate::error::ensure;
use crate::size::{Guard, Relation};
use crate::{Error, Graph, Node, Op, Origin, Result, Size, limits};

pub(crate) fn validate(mut graph: Graph) -> Result<Graph> {
    let assumed = graph.guards.iter().map(|guard| (guard.left.clone(), guard.relation, guard.right.clone()));
    let mut constraints = Constraints { known: assumed.collect(), guards: Vec::new(), origin: None };
    let given = graph.inputs.iter().flat_map(|input| &input.declared).filter_map(Size::as_symbol);
    let mut symbols = Symbols { bound: given.map(|symbol| symbol.id).collect(), deferred_symbols: Vec::new() };
    for node in graph.nodes() {
        constraints.origin = Some(node.origins()[0].clone());
        let checked = symbols.visit(node).and_then(|()| check(&graph, node, &mut constraints));
        checked.map_err(|error| Error::Invalid(format!("%{} ({}): {error}", node.index(), node.op().name())))?;
    }
    ensure!(graph.outputs().all(|(_, node)| has_value(node)), "an output has no value");
    graph.guards.extend(constraints.guards);
    graph.deferred_symbols.extend(symbols.deferred_symbols);
    Ok(graph)
}

/// Checks one primitive or composite, and returns the guards that it needs.
pub(crate) fn requirements(node: Node<'_>) -> Result<Vec<Guard>> {
    let mut constraints = Constraints { known: HashSet::new(), guards: Vec::new(), origin: None };
    operations::check(node, &mut constraints)?;
    Ok(constraints.guards)
}

fn has_value(node: Node<'_>) -> bool {
    !matches!(node.op(), Op::BindDim(_) | Op::Control(_))
}

fn check(graph: &Graph, node: Node<'_>, constraints: &mut Constraints) -> Result<()> {
    let op = node.op();
    let shape = node.shape();
    ensure!(matches!(op, Op::TupleElement { .. }) || node.inputs().all(has_value), "an input has no value");
    limits::check_shape(shape)?;
    for size in shape {
        constraints.at_most(0, size)?;
    }
    if let Some(dtype) = node.dtypes().find(|&dtype| !op.takes(dtype)) {
        return Err(Error::Invalid(format!("it cannot take {dtype}")));
    }
    if *op == Op::Input {
        ensure!(node.inputs().len() == 0, "an input reads nothing");
        return graph.input_at(node.value()).map_or(Ok(()), |input| constraints.same_shape(&input.declared, shape));
    }
    if op.is_control_flow() {
        control_flow::check(graph, node, constraints)
    } else {
        operations::check(node, constraints)
    }
}

/// The inputs of a node that must have `N`.
fn inputs<const N: usize>(node: Node<'_>) -> Result<[Node<'_>; N]> {
    ensure!(node.inputs().len() == N, "it needs {N} inputs, not {}", node.inputs().len());
    Ok(std::array::from_fn(|index| node.input(index)))
}

/// The symbols that have a value when the next node runs, by id.
struct Symbols {
    bound: HashSet<usize>,
    /// Those of them that control-flow nodes have bound.
    deferred_symbols: Vec<usize>,
}

impl Symbols {
    fn visit(&mut self, node: Node<'_>) -> Result<()> {
        let newly_bound = match node.op() {
            Op::BindDim(size) => std::slice::from_ref(size),
            Op::TupleElement { shape, .. } => shape,
            _ => &[],
        };
        let ids = newly_bound.iter().filter_map(Size::as_symbol).map(|symbol| symbol.id);
        self.deferred_symbols.extend(ids.filter(|&id| self.bound.insert(id)));
        let mut op = node.op().clone();
        let used = op.sizes_mut().into_iter().map(|size| &*size).chain(node.shape()).chain(newly_bound);
        for symbol in used.filter(|size| size.known().is_none()).flat_map(Size::symbols) {
            ensure!(self.bound.contains(&symbol.id), "nothing gives the size {:?}", symbol.name);
        }
        Ok(())
    }
}

/// What must hold between sizes.
struct Constraints {
    /// Proved, or guarded.
    known: HashSet<(Size, Relation, Size)>,
    /// The guards that the graph lacked.
    guards: Vec<Guard>,
    /// The origin of the node that is being checked.
    origin: Option<Origin>,
}

impl Constraints {
    fn require(&mut self, left: Size, relation: Relation, right: Size) -> Result<()> {
        let is_plain = left == right || left.known().zip(right.known()).is_some_and(|(a, b)| relation.holds(a, b));
        if is_plain || !self.known.insert((left.clone(), relation, right.clone())) {
            return Ok(());
        }
        match relation.decided(&left, &right) {
            Some(true) => {}
            Some(false) => return Err(Error::Invalid(format!("it needs {left} {relation} {right}"))),
            None => self.guards.push(Guard { left, relation, right, origin: self.origin.clone() }),
        }
        Ok(())
    }

    fn equal(&mut self, a: impl Into<Size>, b: impl Into<Size>) -> Result<()> {
        self.require(a.into(), Relation::Equal, b.into())
    }

    fn at_most(&mut self, a: impl Into<Size>, b: impl Into<Size>) -> Result<()> {
        self.require(a.into(), Relation::AtMost, b.into())
    }

    fn same_shape(&mut self, a: &[Size], b: &[Size]) -> Result<()> {
        ensure!(a.len() == b.len(), "the shapes {a:?} and {b:?} must be equal");
        for (a, b) in a.iter().zip(b) {
            self.equal(a, b)?;
        }
        Ok(())
    }

    fn broadcasts(&mut self, from: &[Size], to: &[Size]) -> Result<()> {
        ensure!(from.len() <= to.len(), "{from:?} cannot be broadcast to {to:?}");
        for (own, size) in from.iter().rev().zip(to.iter().rev()) {
            if *own != 1 {
                self.equal(own, size)?;
            }
        }
        Ok(())
    }
}
