//! Guards on sizes that depend on data.

use std::collections::HashMap;

use crate::size::Guard;
use crate::{Bindings, Graph, Op, Result, Size};

/// The guards that [`Graph::bind`] cannot check, because a [control-flow node](Op::is_control_flow) binds one of their
/// symbols while the graph runs. An executor calls [`check`](Self::check) after each such node.
pub struct DeferredGuards(HashMap<usize, Vec<Guard>>);

impl DeferredGuards {
    /// Collects the deferred guards of `graph`.
    pub fn new(graph: &Graph) -> Self {
        let deferred_symbols = graph.nodes().flat_map(|node| symbols(bound_by(node.op())));
        let mut guards: HashMap<usize, Vec<Guard>> = deferred_symbols.map(|symbol| (symbol, Vec::new())).collect();
        if guards.is_empty() {
            return Self(guards);
        }
        for guard in &graph.guards {
            for symbol in symbols([&guard.left, &guard.right]) {
                guards.entry(symbol).and_modify(|own| own.push(guard.clone()));
            }
        }
        Self(guards)
    }

    /// Checks the guards on the symbols that a node with `op` has just bound. A guard that still has an unbound symbol
    /// passes.
    pub fn check(&self, op: &Op, bindings: &Bindings) -> Result<()> {
        for symbol in symbols(bound_by(op)) {
            for guard in self.0.get(&symbol).into_iter().flatten() {
                guard.check(bindings)?;
            }
        }
        Ok(())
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
