//! Sources that hold a list of variants: one that collects them from a model, and one that has only what was stored.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::ensure;
use crate::ir::ControlKind;
use crate::passes::canonicalize;
use crate::source::example_input;
use crate::{
    Bindings, Control, Error, Example, Graph, Op, RandomState, Result, Signature, Source, Tensor, interpret_bound,
};

/// A model that keeps each variant that is asked of it, in canonical form. So do the bodies of its branches and loops.
///
/// Run a session on it, and its [`variants`](Source::variants) are all that those calls need.
pub struct Recorder {
    source: Arc<dyn Source>,
    has_general: bool,
    variants: Mutex<Vec<Graph>>,
}

impl Recorder {
    /// Starts with the variants that `source` has.
    pub fn new(source: Arc<dyn Source>) -> Result<Self> {
        let variants = source.variants()?.iter().map(recording).collect::<Result<Vec<_>>>()?;
        let has_general = !variants.is_empty() && source.graph(None).is_ok();
        Ok(Self { source, has_general, variants: Mutex::new(variants) })
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Graph>> {
        self.variants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Source for Recorder {
    fn signature(&self) -> Signature {
        self.source.signature()
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        let mut kept = self.kept();
        let Some(example) = example else { return general(&kept, self.has_general) };
        if let Some(graph) = kept.iter().find(|graph| holds(graph, example).is_ok()) {
            return Ok(graph.clone());
        }
        let graph = recording(&self.source.graph(Some(example))?)?;
        kept.push(graph.clone());
        Ok(graph)
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        Ok(self.kept().clone())
    }

    fn tunings(&self) -> BTreeMap<String, String> {
        self.source.tunings()
    }
}

/// The canonical form of `graph`, with a recorder in the place of each body.
fn recording(graph: &Graph) -> Result<Graph> {
    let mut graph = canonicalize(graph)?;
    let recorder = |body: &Arc<dyn Source>| Recorder::new(body.clone()).map(|body| Arc::new(body) as Arc<dyn Source>);
    for node in &mut graph.nodes {
        let Op::Control(control) = &mut node.op else { continue };
        *control = Control::new(match control.kind() {
            ControlKind::Branch([then, otherwise]) => ControlKind::Branch([recorder(then)?, recorder(otherwise)?]),
            ControlKind::Loop { body, carried, empty } => {
                ControlKind::Loop { body: recorder(body)?, carried: *carried, empty: empty.clone() }
            }
        });
    }
    Ok(graph)
}

/// A function of a module, or the body of a branch or a loop in one.
pub(super) struct Stored {
    pub(super) signature: Signature,
    pub(super) has_general: bool,
    pub(super) variants: Vec<Graph>,
}

impl Source for Stored {
    fn signature(&self) -> Signature {
        let is_random = self.variants.iter().any(|graph| graph.random_state_position().is_some());
        Signature { is_random, ..self.signature.clone() }
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        let Some(example) = example else { return general(&self.variants, self.has_general) };
        // Where the inputs leave one choice that the caller has not seen, a run checks the rest soon enough.
        let unseen = &self.variants[usize::from(self.has_general)..];
        let fitting: Vec<&Graph> = self.variants.iter().filter(|graph| bind(graph, example).is_ok()).collect();
        if let [only] = fitting[..]
            && unseen.iter().any(|graph| std::ptr::eq(graph, only))
        {
            return Ok(only.clone());
        }
        let mut reasons = Vec::new();
        for graph in &self.variants {
            match holds(graph, example) {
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

fn general(variants: &[Graph], has_general: bool) -> Result<Graph> {
    variants.first().filter(|_| has_general).cloned().ok_or(Error::NeedsExample)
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

/// Checks all that `graph` assumes. Sizes that depend on data are found with the interpreter, if a guard needs them.
fn holds(graph: &Graph, example: &Example) -> Result<()> {
    let (inputs, sizes) = bind(graph, example)?;
    if graph.guards.iter().any(|guard| guard.left.eval(&sizes).and(guard.right.eval(&sizes)).is_none()) {
        interpret_bound(&Graph { outputs: Vec::new(), ..graph.clone() }, &inputs, &sizes)?;
    }
    Ok(())
}
