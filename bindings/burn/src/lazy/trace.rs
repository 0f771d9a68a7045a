//! Pending work as a list, with a key that is the same wherever the structure is.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_api::graph::{self, Builder, Graph, Origin, Var};
use ferrule_api::runtime::Data;
use ferrule_api::{Result, Tensor};

use super::fingerprint::{Fingerprint, Fingerprinter};
use super::tensor::{Node, State};

pub(super) struct Step {
    pub(super) node: Arc<Node>,
    /// What the node was when it was traced. Another thread may have computed it since.
    pub(super) state: State,
    inputs: Vec<usize>,
    /// The number of times that later steps read it.
    readers: usize,
    is_output: bool,
}

impl Step {
    /// The value, unless it is pending.
    pub(super) fn data(&self) -> Result<Option<Data>> {
        Ok(match &self.state {
            State::Number(value) => Some(Tensor::from_fn(self.node.dtype, &self.node.shape, |_| *value)?.into()),
            State::Ready(data) => Some(data.clone()),
            State::Pending(_) => None,
        })
    }

    /// Whether anything beside the trace refers to it: the program, or work that is not in the trace.
    pub(super) fn is_held(&self) -> bool {
        Arc::strong_count(&self.node) > self.readers + 1
    }
}

/// Steps come after their inputs. In its graphs, an input or an output is named after its step's position.
pub(super) struct Trace {
    pub(super) steps: Vec<Step>,
    /// The output that is wanted on the host.
    pub(super) target: Option<usize>,
}

impl Trace {
    /// The work behind `roots` and `target`. Its outputs are the target, and whatever may be read later.
    pub(super) fn new(roots: impl Iterator<Item = Arc<Node>>, target: Option<&Arc<Node>>) -> Self {
        let mut trace = Self { steps: Vec::new(), target: None };
        let mut positions = HashMap::new();
        for root in roots.chain(target.cloned()) {
            trace.visit(root, &mut positions);
        }
        trace.target = target.map(|target| positions[&Arc::as_ptr(target)]);
        for position in (0..trace.steps.len()).rev() {
            let step = &mut trace.steps[position];
            let is_wanted = std::mem::take(&mut step.is_output) || step.is_held();
            match &step.state {
                State::Pending(work) if work.views > 0 && trace.target != Some(position) => {
                    let source = step.inputs[0];
                    trace.steps[source].is_output |= is_wanted;
                }
                State::Pending(_) => step.is_output = is_wanted,
                _ => {}
            }
        }
        trace
    }

    fn visit(&mut self, root: Arc<Node>, positions: &mut HashMap<*const Node, usize>) {
        let mut stack = vec![root];
        while let Some(node) = stack.pop() {
            if positions.contains_key(&Arc::as_ptr(&node)) {
                continue;
            }
            let state = node.state();
            let inputs = if let State::Pending(work) = &state { &work.inputs[..] } else { &[] };
            let position = |input: &Arc<Node>| positions.get(&Arc::as_ptr(input)).copied();
            let Some(inputs) = inputs.iter().map(position).collect::<Option<Vec<_>>>() else {
                stack.push(node);
                stack.extend(inputs.iter().rev().filter(|input| position(input).is_none()).cloned());
                continue;
            };
            for &input in inputs.iter() {
                self.steps[input].readers += 1;
            }
            positions.insert(Arc::as_ptr(&node), self.steps.len());
            self.steps.push(Step { node, state, inputs, readers: 0, is_output: false });
        }
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = (usize, &Step)> {
        self.steps.iter().enumerate().filter(|(_, step)| step.is_output)
    }

    /// Covers all but the values of tensors and numbers.
    pub(super) fn key(&self) -> Fingerprint {
        let mut key = Fingerprinter::new();
        for Step { state, inputs, is_output, .. } in &self.steps {
            key.add(std::mem::discriminant(state));
            if let State::Pending(work) = state {
                key.add((work.key, inputs, is_output));
            }
        }
        key.fingerprint()
    }

    /// The graph in which the values of some steps are constants, and the others inputs.
    pub(super) fn graph(&self, is_constant: impl Fn(usize) -> bool) -> Result<Graph> {
        let g = Builder::new();
        let mut vars: Vec<Var<'_>> = Vec::new();
        for (position, step) in self.steps.iter().enumerate() {
            let name = position.to_string();
            let var = match &step.state {
                State::Pending(work) => {
                    let origin = Origin::new(&*name, work.name);
                    g.set_origin(origin.clone());
                    let inputs: Vec<_> = step.inputs.iter().map(|&input| vars[input]).collect();
                    (work.lower)(&inputs).map_err(|error: graph::Error| error.at(&origin))?
                }
                _ => match step.data()?.filter(|_| is_constant(position)) {
                    Some(data) => g.constant(data.to_host()?),
                    None => g.input(&name, step.node.dtype, &step.node.shape)?,
                },
            };
            if step.is_output {
                g.output(&name, var)?;
            }
            vars.push(var);
        }
        Ok(g.finish())
    }
}
