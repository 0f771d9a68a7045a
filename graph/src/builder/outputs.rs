//! A graph's outputs, and the graph itself.

use std::collections::HashMap;

use super::broadcasts::OpenBroadcast;
use super::{Array, Builder, BuilderState, OpenGraph, Var};
use crate::error::ensure;
use crate::{Graph, Result, Value};

impl Builder {
    /// Makes `value`, a [`Var`] or an [`Array`], the next output.
    pub fn output<'v>(&self, name: &str, value: impl Into<Array<'v>>) -> Result<()> {
        let var = value.into().var()?;
        self.own(&[var])?;
        self.check_example()?;
        self.0.borrow_mut().graph.outputs.push((name.into(), var.value));
        Ok(())
    }

    /// Makes the values that have been [tapped](Var::tap) so far the next outputs, which they otherwise become at the end.
    pub fn output_taps(&self) {
        let BuilderState { graph, taps, .. } = &mut *self.0.borrow_mut();
        for (name, value) in taps.drain(..) {
            let mut names = [name.clone()].into_iter().chain((1..).map(|number| format!("{name}.{number}")));
            let unique = names.find(|name| graph.outputs.iter().all(|(taken, _)| taken != name));
            graph.outputs.extend(unique.map(|name| (name, value)));
        }
    }

    /// The graph, without the nodes that no output needs.
    pub fn finish(self) -> Graph {
        self.output_taps();
        let BuilderState { graph, open_broadcasts, .. } = self.0.into_inner();
        finished(graph, open_broadcasts)
    }

    /// The graph as it is now, with further `outputs`, and with the second of each pair of `replacements` wherever the
    /// first is read. The second must be older than the first, and have its type. The builder does not change.
    ///
    /// Training uses it for the same model with its dropout taken out.
    pub fn snapshot(&self, outputs: &[(&str, Var<'_>)], replacements: &[(Var<'_>, Var<'_>)]) -> Result<Graph> {
        let mut replaced: HashMap<Value, Value> = HashMap::new();
        for &(old, new) in replacements {
            self.own(&[old, new])?;
            ensure!(new.value <= old.value && new.ty() == old.ty(), "{new:?} cannot take the place of {old:?}");
            replaced.insert(old.value, replaced.get(&new.value).copied().unwrap_or(new.value));
        }
        let mut graph = self.0.borrow().graph.clone();
        for (name, var) in outputs {
            self.own(&[*var])?;
            graph.outputs.push(((*name).into(), var.value));
        }
        let operands = graph.nodes.iter_mut().flat_map(|node| &mut node.inputs);
        for value in operands.chain(graph.outputs.iter_mut().map(|(_, value)| value)) {
            *value = replaced.get(value).copied().unwrap_or(*value);
        }
        Ok(finished(graph, self.0.borrow().open_broadcasts.clone()))
    }
}

fn finished(graph: Graph, open_broadcasts: Option<Vec<OpenBroadcast>>) -> Graph {
    let graph = graph.with_results_in_place().pruned();
    match open_broadcasts {
        Some(broadcasts) => OpenGraph::new(graph, broadcasts).usual(),
        None => graph,
    }
}

impl Var<'_> {
    /// The same value, which also becomes an output called `name`, after all others. Use it to see a value inside a
    /// model. A name that is taken gets a number: `name.1`, `name.2`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, [2])?.array();
    /// g.output("y", (x * 2.0).tap("doubled").relu())?;
    /// let graph = g.finish();
    /// assert_eq!(graph.outputs().map(|(name, _)| name).collect::<Vec<_>>(), ["y", "doubled"]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("debug", "print", "inspect"))]
    pub fn tap(self, name: &str) -> Self {
        self.builder.0.borrow_mut().taps.push((name.into(), self.value));
        self
    }
}
