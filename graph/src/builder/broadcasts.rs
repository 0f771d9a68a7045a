//! Broadcasts of free sizes, in a graph that no source can build again.
//!
//! When `[n]` meets `[m]`, the two may be equal, or either may be 1. Kernels and passes need to know which. So the builder
//! leaves the question open: it names the result by a new symbol, and stretches both operands to that. Finishing then
//! copies the graph for the usual case, that they are equal. That graph keeps the open one, and copies it again for a
//! call in which they are not.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Assumptions, Builder, Var};
use crate::error::ensure;
use crate::size::{Guard, Relation};
use crate::{Example, Graph, Op, Origin, Result, Shape, Size, Type, View};

#[derive(Clone, Debug)]
pub(super) struct OpenBroadcast {
    sizes: [Size; 2],
    /// A symbol that nothing binds, unless one of the sizes is known.
    result: Size,
    origin: Option<Origin>,
}

/// A graph in which a [`View::Broadcast`] may stretch an axis whose size is 1 only in some calls.
#[derive(Debug)]
pub(crate) struct OpenGraph {
    pub(crate) graph: Graph,
    broadcasts: Vec<OpenBroadcast>,
}

impl Builder {
    /// Whether `size` differs from `other`, and a call may or may not make it 1.
    pub(super) fn may_stretch(&self, size: &Size, other: &Size) -> bool {
        let state = self.0.borrow();
        let is_deferred =
            || Size::symbols_in([size, other]).iter().any(|symbol| state.graph.deferred_symbols.contains(&symbol.id));
        state.assumptions == Assumptions::Broadcasting
            && size != other
            && Relation::Equal.decided(size, &Size::ONE).is_none()
            && !is_deferred()
    }

    /// The size that `a` and `b` broadcast to, whichever of them turns out to be 1.
    pub(super) fn open_broadcast(&self, a: Size, b: Size) -> Size {
        let result = match [&a, &b].into_iter().find(|size| size.known().is_some()) {
            Some(known) => known.clone(),
            None => self.symbol(&format!("{a}|{b}").chars().take(64).collect::<String>()),
        };
        let state = &mut *self.0.borrow_mut();
        let broadcast = OpenBroadcast { sizes: [a, b], result: result.clone(), origin: state.origins.first().cloned() };
        state.open_broadcasts.get_or_insert_default().push(broadcast);
        result
    }
}

impl Var<'_> {
    /// Stretches the axes that a call may make 1 to their sizes in `target`, which it is about to be broadcast to.
    pub(super) fn stretched(self, target: &[Size]) -> Result<Self> {
        let g = self.builder;
        if g.0.borrow().assumptions != Assumptions::Broadcasting {
            return Ok(self);
        }
        let mut shape = self.shape();
        for (size, target) in shape.iter_mut().rev().zip(target.iter().rev()) {
            let target = g.simplify(target);
            let is_open = || {
                let state = g.0.borrow();
                state.open_broadcasts.iter().flatten().any(|open| open.result == target && open.sizes.contains(size))
            };
            if target != 1 && (g.may_stretch(size, &target) || (*size != 1 && is_open())) {
                *size = target;
            }
        }
        if shape != self.shape() {
            g.0.borrow_mut().open_broadcasts.get_or_insert_default();
        }
        self.view(View::Broadcast, shape)
    }
}

impl OpenGraph {
    pub(super) fn new(graph: Graph, broadcasts: Vec<OpenBroadcast>) -> Arc<Self> {
        Arc::new(Self { graph, broadcasts })
    }

    /// The graph for the usual case. If that contradicts itself, one that holds for no call.
    pub(super) fn usual(self: Arc<Self>) -> Graph {
        let graph = self.copy(Builder::assuming(Assumptions::Usual)).unwrap_or_else(|_| {
            let never = Guard { left: Size::ZERO, relation: Relation::Equal, right: Size::ONE, origin: None };
            Graph { guards: vec![never], ..self.graph.clone() }
        });
        Graph { open: Some(self), ..graph }
    }

    /// The graph for the sizes of `example`.
    pub(crate) fn for_example(&self, example: &Example) -> Result<Graph> {
        self.copy(Builder::for_example(example))
    }

    fn copy(&self, g: Builder) -> Result<Graph> {
        let graph = &self.graph;
        g.0.borrow_mut().graph.symbols = graph.symbols;
        g.0.borrow_mut().graph.deferred_symbols = graph.deferred_symbols.clone();
        // Control flow is copied, and not run: its guards are the open graph's own.
        let mut copies = HashMap::new();
        for input in &graph.inputs {
            let node = graph.node(input.value);
            g.set_origins(node.origins());
            copies.insert(input.value, g.input(&input.name, node.dtype(), &input.declared)?);
        }
        let mut results: HashMap<usize, Size> = HashMap::new();
        for OpenBroadcast { sizes, result, origin } in &self.broadcasts {
            g.set_origins(origin.as_slice());
            let shapes = sizes.clone().map(|size| Shape::from([size.substitute(&|own| results.get(&own.id).cloned())]));
            let common = g.broadcast_shapes(&shapes).map_err(|error| origin.iter().fold(error, |e, own| e.at(own)))?;
            if let Some(symbol) = result.as_symbol() {
                results.insert(symbol.id, common[0].clone());
            }
        }
        let own = |size: &Size| size.substitute(&|symbol| results.get(&symbol.id).cloned());
        for Guard { left, relation, right, origin } in &graph.guards {
            g.set_origins(origin.as_slice());
            let holds = match relation {
                Relation::Equal => g.assume_equal(own(left), own(right)),
                _ => g.answer(&g.simplify(&own(left)), *relation, &g.simplify(&own(right))),
            };
            ensure!(holds, "the graph needs {left} {relation} {right}");
        }
        for node in graph.nodes().filter(|node| *node.op() != Op::Input) {
            g.set_origins(node.origins());
            let inputs: Vec<Var<'_>> = node.inputs().map(|input| copies[&input.value()]).collect();
            let shape: Shape<Size> = node.shape().iter().map(own).collect();
            let mut op = node.op().clone();
            for size in op.sizes_mut() {
                *size = own(size);
            }
            let copy = match op {
                Op::Constant(tensor) => Ok(g.constant(tensor)),
                Op::View(View::Broadcast) => inputs[0].broadcast_to(shape),
                Op::View(view) => inputs[0].view(view, shape),
                op => g.push(op, &inputs, Type::new(node.dtype(), shape)),
            };
            copies.insert(node.value(), copy.map_err(|error| error.at(&node.origins()[0]))?);
        }
        for (name, node) in graph.outputs() {
            g.output(name, copies[&node.value()])?;
        }
        Ok(g.finish())
    }
}
