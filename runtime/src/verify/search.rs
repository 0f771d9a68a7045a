//! From a model that goes wrong to the node, the part and the step of compiling that are at fault.
//!
//! Making every value an output would undo the very fusions that are in doubt. So the graph is cut off after ever
//! earlier nodes instead, by bisection, and only the values that cross the cut are compared. Then the start of the
//! graph is replaced by the interpreter's values in the same way.

use std::sync::Arc;

use ferrule_compiler::passes::{CANONICAL, PREPARING};
use ferrule_graph::{Graph, Node, Op, Tensor, Value, interpret};

use super::compare::Limits;
use super::discontinuities::Discontinuities;
use super::reference::{ReferenceValues, Reproducer};
use super::{Cause, Fault, Finding};
use crate::session::prepare;
use crate::tune::{Tune, Tunings};
use crate::{Backend, Options, Result, Session};

/// The most nodes that are taken out of a failing part one by one, to see whether it still fails.
const MAX_SINGLE_CUTS: usize = 64;

pub(super) struct Bisection<'a> {
    reference: ReferenceValues<'a>,
    limits: Limits,
    discontinuities: Discontinuities,
    backends: &'a [Arc<dyn Backend>],
    options: &'a Options,
}

/// A part of the graph.
#[derive(Clone)]
struct Trial {
    outputs: Vec<Value>,
    /// For each node, whether its readers get the interpreter's value.
    given: Vec<bool>,
}

/// The first output of a trial that differs, and how. An error is blamed on the last one.
type Difference = (Value, String);

impl<'a> Bisection<'a> {
    pub(super) fn new(
        reference: ReferenceValues<'a>,
        limits: Limits,
        backends: &'a [Arc<dyn Backend>],
        options: &'a Options,
    ) -> Result<Self> {
        Ok(Self { discontinuities: Discontinuities::find(&reference, &limits)?, reference, limits, backends, options })
    }

    pub(super) fn run(&self) -> Result<Finding> {
        let graph = self.reference.graph;
        let whole = self.ending_before(graph.len());
        let got = self.on_device(&self.part(&whole)?, self.options);
        if self.difference(&whole, &got).is_none() {
            let is_pinned = |value: &Value| self.discontinuities.pinned[value.index()];
            let mut values = whole.outputs.iter().zip(got.iter().flatten());
            let first = values.find(|(value, got)| is_pinned(value) && *got != self.reference.of(**value));
            let rounding = |(&value, _)| Finding::Rounding { first: graph.node(value).origins()[0].clone() };
            return Ok(first.map_or(Finding::Elusive, rounding));
        }
        let end = first_where(graph.len(), |end| self.fails(&self.ending_before(end)))?;
        let trial = self.ending_before(end);
        let Some((culprit, _)) = self.attempt(&trial, self.options)? else { return Ok(Finding::Elusive) };
        let trial = self.shrink(trial, culprit)?;
        let Some((culprit, difference)) = self.attempt(&trial, self.options)? else { return Ok(Finding::Elusive) };

        let part = self.part(&trial)?;
        let node = graph.node(culprit);
        let limit = self.limits.of(node, self.reference.of(culprit));
        let expected = trial.outputs.iter().map(|&value| self.reference.of(value).clone());
        Ok(Finding::Fault(Box::new(Fault {
            origins: node.origins().into(),
            node: node.to_string(),
            difference,
            cause: self.cause(&trial, &part)?,
            inputs: part.named_inputs(),
            expected: part.graph.outputs().map(|(name, _)| name.to_owned()).zip(expected).collect(),
            graph: part.graph,
            atol: limit.atol,
            rtol: limit.rtol,
        })))
    }

    fn is_computed(&self, node: Node<'_>) -> bool {
        self.reference.has(node) && *node.op() != Op::Input
    }

    /// The first `end` nodes, with each value that the rest of the graph takes from them, or that is pinned.
    fn ending_before(&self, end: usize) -> Trial {
        let graph = self.reference.graph;
        let mut leaves = self.discontinuities.pinned.clone();
        let is_outside = |node: &Node<'_>| node.index() >= end || matches!(node.op(), Op::BindDim(_));
        let read_outside = graph.nodes().filter(is_outside).flat_map(Node::inputs);
        for node in read_outside.chain(graph.outputs().map(|(_, node)| node)) {
            leaves[node.index()] = true;
        }
        let outputs = graph.nodes().take(end).filter(|&node| leaves[node.index()] && self.is_computed(node));
        Trial { outputs: outputs.map(Node::value).collect(), given: self.discontinuities.pinned.clone() }
    }

    /// Drops outputs, then the start of the graph, then single nodes, as long as the trial fails.
    fn shrink(&self, mut trial: Trial, culprit: Value) -> Result<Trial> {
        // The last node may be right itself, and yet spoil a kernel that it joins.
        let mut with_last: Vec<_> = [culprit].into_iter().chain(trial.outputs.last().copied()).collect();
        with_last.dedup();
        for outputs in [vec![culprit], with_last] {
            let fewer = Trial { outputs, ..trial.clone() };
            if self.fails(&fewer)? {
                trial = fewer;
                break;
            }
        }
        let starting_at = |start: usize| {
            let mut later = trial.clone();
            later.given[..start].fill(true);
            later
        };
        let len = self.reference.graph.len();
        let too_late = first_where(len + 1, |start| Ok(!self.fails(&starting_at(start))?))?;
        let mut trial = starting_at(too_late - 1);

        let mut is_inside = vec![false; len];
        let mut cuts = 0;
        for node in self.reference.graph.nodes().rev() {
            let index = node.index();
            let is_output = trial.outputs.contains(&node.value());
            if is_inside[index] && !trial.given[index] && self.is_computed(node) && cuts < MAX_SINGLE_CUTS {
                cuts += 1;
                trial.given[index] = true;
                trial.given[index] = self.fails(&trial)?;
            }
            if is_output || is_inside[index] && !(trial.given[index] && self.reference.has(node)) {
                for input in node.inputs() {
                    is_inside[input.index()] = true;
                }
            }
        }
        Ok(trial)
    }

    fn cause(&self, trial: &Trial, part: &Reproducer) -> Result<Cause> {
        let mut blamed = None;
        let mut observe = |pass: &str, result: &ferrule_graph::Result<Graph>| {
            let is_right = |graph: &Graph| self.difference(trial, &self.interpreted(trial, part, graph)).is_none();
            if blamed.is_none() && !result.as_ref().is_ok_and(is_right) {
                blamed = Some(pass.to_owned());
            }
        };
        let mut graph = prepare(&part.graph, CANONICAL, self.backends, self.options, &mut observe);
        if self.options.fuse {
            for pass in PREPARING {
                graph = graph.and_then(|graph| (pass.run)(&graph));
                observe(pass.name, &graph);
            }
        }
        let untuned = Options { tune: Tune::Off, tunings: Tunings::default(), ..self.options.clone() };
        Ok(match blamed {
            Some(pass) => Cause::Pass(pass),
            None if self.attempt(trial, &untuned)?.is_none() => Cause::Tuning,
            None if self.attempt(trial, &Options { fuse: false, ..untuned })?.is_none() => Cause::Fusion,
            None => Cause::Kernel,
        })
    }

    /// The interpreter's outputs for a later form of a part, in which storage types may have become their codes.
    fn interpreted(&self, trial: &Trial, part: &Reproducer, graph: &Graph) -> Result<Vec<Tensor>> {
        let inputs = graph
            .inputs()
            .zip(&part.inputs)
            .map(|((_, node), input)| if node.dtype() == input.dtype() { Ok(input.clone()) } else { input.codes() });
        let outputs = interpret(graph, &inputs.collect::<Result<Vec<_>, _>>()?)?;
        let restore = |(output, &value): (Tensor, &Value)| match self.reference.of(value).dtype() {
            dtype if dtype == output.dtype() => Ok(output),
            dtype => Ok(Tensor::from_codes(dtype, &output)?),
        };
        outputs.into_iter().zip(&trial.outputs).map(restore).collect()
    }

    fn part(&self, trial: &Trial) -> Result<Reproducer> {
        self.reference.part(&trial.outputs, |node| trial.given[node.index()])
    }

    fn on_device(&self, part: &Reproducer, options: &Options) -> Result<Vec<Tensor>> {
        let session = Session::new(part.graph.clone(), self.backends.to_vec(), options.clone())?;
        Ok(session.run(part.named_inputs())?.into_vec())
    }

    fn attempt(&self, trial: &Trial, options: &Options) -> Result<Option<Difference>> {
        let part = self.part(trial)?;
        let difference = self.difference(trial, &self.on_device(&part, options));
        log::debug!("a part of {} nodes {}", part.graph.len(), if difference.is_some() { "differs" } else { "agrees" });
        Ok(difference)
    }

    fn fails(&self, trial: &Trial) -> Result<bool> {
        Ok(self.attempt(trial, self.options)?.is_some())
    }

    fn difference(&self, trial: &Trial, got: &Result<Vec<Tensor>>) -> Option<Difference> {
        let got = match got {
            Ok(got) => got,
            Err(error) => return Some((*trial.outputs.last()?, error.to_string())),
        };
        trial.outputs.iter().zip(got).find_map(|(&value, got)| {
            let expected = self.reference.of(value);
            let limit = self.limits.of(self.reference.graph.node(value), expected);
            Some((value, limit.compare(got, expected, self.discontinuities.bands.get(&value)).difference?))
        })
    }
}

/// A number in `1..=last` for which `test` holds, while it does not for the one before. Neither end is tested: it is
/// taken to be false for 0 and true for `last`.
fn first_where(last: usize, test: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let mut no = 0;
    let mut yes = last;
    while yes - no > 1 {
        let middle = no.midpoint(yes);
        if test(middle)? {
            yes = middle;
        } else {
            no = middle;
        }
    }
    Ok(yes)
}
