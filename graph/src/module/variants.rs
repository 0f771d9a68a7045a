//! A stored function, which has only the variants that were recorded for it.

use std::collections::HashSet;

use crate::error::ensure;
use crate::evaluator::evaluate_quickly;
use crate::source::example_input;
use crate::{Bindings, Error, Example, Graph, RandomState, Result, Signature, Source, Tensor};

/// A function of a module, or the body of a branch or a loop in one.
pub(super) struct StoredFunction {
    pub(super) signature: Signature,
    pub(super) has_general: bool,
    pub(super) variants: Vec<Graph>,
}

impl Source for StoredFunction {
    fn signature(&self) -> Signature {
        let is_random = self.variants.iter().any(|graph| graph.random_state_position().is_some());
        Signature { is_random, ..self.signature.clone() }
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        let Some(example) = example else {
            return match self.variants.first() {
                Some(general) if self.has_general => Ok(general.clone()),
                _ => Err(Error::NeedsExample),
            };
        };
        // If the inputs fit only one variant, and it is not the general one that the caller has tried already, skip its
        // deferred guards here: the run checks them.
        let unseen = &self.variants[usize::from(self.has_general)..];
        let fitting: Vec<&Graph> = self.variants.iter().filter(|graph| bind(graph, example).is_ok()).collect();
        if let [only] = fitting[..]
            && unseen.iter().any(|graph| std::ptr::eq(graph, only))
        {
            return Ok(only.clone());
        }
        let mut reasons = Vec::new();
        for graph in &self.variants {
            match graph.check_example(example) {
                Ok(()) => return Ok(graph.clone()),
                Err(reason) => reasons.push(reason.to_string()),
            }
        }
        Err(Error::NoVariant { reasons })
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        Ok(self.variants.clone())
    }
}

/// Checks what `graph` assumes about its inputs, and gives those in order, with their sizes.
fn bind(graph: &Graph, example: &Example) -> Result<(Vec<Tensor>, Bindings)> {
    let given =
        |name: &str| example_input(example, name).ok_or_else(|| Error::Invalid(format!("needs input {name:?}")));
    let inputs = graph.inputs().map(|(name, _)| given(name)).collect::<Result<Vec<Tensor>>>()?;
    let taken: HashSet<&str> = graph.inputs().map(|(name, _)| name).collect();
    for name in example.keys().filter(|name| *name != RandomState::INPUT) {
        ensure!(taken.contains(name.as_str()), "does not take input {name:?}");
    }
    let sizes = graph.bind(&inputs)?;
    Ok((inputs, sizes))
}

impl Graph {
    /// Checks that all the graph's guards hold for the inputs `example`. Sizes that depend on data are computed with
    /// the thread's [evaluator](crate::Evaluator), if a guard needs them.
    pub fn check_example(&self, example: &Example) -> Result<()> {
        let (inputs, sizes) = bind(self, example)?;
        if self.guards.iter().any(|guard| guard.left.eval(&sizes).and(guard.right.eval(&sizes)).is_none()) {
            evaluate_quickly(&self.with_outputs([]), &inputs, &sizes)?;
        }
        Ok(())
    }
}
