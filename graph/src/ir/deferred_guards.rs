//! Checking what a graph assumes about the sizes that depend on data.

use std::collections::HashMap;

use crate::size::Guard;
use crate::{Bindings, Graph, Op, Result, Size};

/// A graph's guards, under each symbol of theirs that [structure](Op::is_control_flow) binds.
pub struct DeferredGuards(HashMap<usize, Vec<Guard>>);

impl DeferredGuards {
    /// Those of `graph`.
    pub fn new(graph: &Graph) -> Self {
        let deferred_symbols = graph.nodes().flat_map(|node| symbols(bound_by(node.op())));
        let mut guards: HashMap<usize, Vec<Guard>> = deferred_symbols.map(|symbol| (symbol, Vec::new())).collect();
        let relevant = if guards.is_empty() { &[] } else { &graph.guards[..] };
        for guard in relevant {
            for symbol in symbols([&guard.left, &guard.right]) {
                guards.entry(symbol).and_modify(|own| own.push(guard.clone()));
            }
        }
        Self(guards)
    }

    /// Checks those that the node with `op`, which has just run, may have settled.
    pub fn check(&self, op: &Op, bindings: &Bindings) -> Result<()> {
        let mut guards = symbols(bound_by(op)).into_iter().filter_map(|symbol| self.0.get(&symbol)).flatten();
        guards.try_for_each(|guard| guard.check(bindings))
    }
}

fn bound_by(op: &Op) -> &[Size] {
    match op {
        Op::BindDim(symbol) => std::slice::from_ref(symbol),
        Op::TupleElement { shape, .. } => shape,
        _ => &[],
    }
}

fn symbols<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Vec<usize> {
    Size::symbols_in(sizes).into_iter().map(|symbol| symbol.id).collect()
}
