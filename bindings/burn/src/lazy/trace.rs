//! Pending operations in topological order, with a cache key that depends only on their structure.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_api::graph::{self, Builder, Graph, Origin, Var};
use ferrule_api::runtime::Data;
use ferrule_api::{Result, Tensor};

use super::fingerprint::{Fingerprint, Fingerprinter};
use super::tensor::{LazyNode, NodeState};

pub(super) struct TraceStep {
    pub(super) node: Arc<LazyNode>,
    /// What the node was when it was traced. Another thread may have computed it since.
    pub(super) state: NodeState,
    inputs: Vec<usize>,
    /// The number of times that later steps read it.
    readers: usize,
    is_output: bool,
}

impl TraceStep {
    /// The value, unless it is pending.
    pub(super) fn data(&self) -> Result<Option<Data>> {
        Ok(match &self.state {
            NodeState::Scalar(value) => Some(Tensor::from_fn(self.node.dtype, &self.node.shape, |_| *value)?.into()),
            NodeState::Ready(data) => Some(data.clone()),
            NodeState::Pending(_) => None,
        })
    }

    /// Whether anything outside the trace refers to the node: the user's program, or another pending operation.
    pub(super) fn has_outside_reference(&self) -> bool {
        Arc::strong_count(&self.node) > self.readers + 1
    }
}

/// Each step comes after its inputs. The inputs and outputs of the trace's graph are named after their steps'
/// positions.
pub(super) struct Trace {
    pub(super) steps: Vec<TraceStep>,
    /// The output that is wanted on the host.
    pub(super) target: Option<usize>,
}

impl Trace {
    /// The operations that `roots` and `target` depend on. Its outputs are the target, and whatever may be read later.
    pub(super) fn new(roots: impl Iterator<Item = Arc<LazyNode>>, target: Option<&Arc<LazyNode>>) -> Self {
        let mut trace = Self { steps: Vec::new(), target: None };
        let mut positions = HashMap::new();
        for root in roots.chain(target.cloned()) {
            trace.visit(root, &mut positions);
        }
        trace.target = target.map(|target| positions[&Arc::as_ptr(target)]);
        for position in (0..trace.steps.len()).rev() {
            let step = &mut trace.steps[position];
            let is_wanted = std::mem::take(&mut step.is_output) || step.has_outside_reference();
            match &step.state {
                // A view is cheap to compute again, so its source is stored instead.
                NodeState::Pending(op) if op.view_depth > 0 && trace.target != Some(position) => {
                    let source = step.inputs[0];
                    trace.steps[source].is_output |= is_wanted;
                }
                NodeState::Pending(_) => step.is_output = is_wanted,
                _ => {}
            }
        }
        trace
    }

    fn visit(&mut self, root: Arc<LazyNode>, positions: &mut HashMap<*const LazyNode, usize>) {
        let mut stack = vec![root];
        while let Some(node) = stack.pop() {
            if positions.contains_key(&Arc::as_ptr(&node)) {
                continue;
            }
            let state = node.state();
            let inputs = if let NodeState::Pending(op) = &state { &op.inputs[..] } else { &[] };
            let position = |input: &Arc<LazyNode>| positions.get(&Arc::as_ptr(input)).copied();
            let Some(inputs) = inputs.iter().map(position).collect::<Option<Vec<_>>>() else {
                stack.push(node);
                stack.extend(inputs.iter().rev().filter(|input| position(input).is_none()).cloned());
                continue;
            };
            for &input in &inputs {
                self.steps[input].readers += 1;
            }
            positions.insert(Arc::as_ptr(&node), self.steps.len());
            self.steps.push(TraceStep { node, state, inputs, readers: 0, is_output: false });
        }
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = (usize, &TraceStep)> {
        self.steps.iter().enumerate().filter(|(_, step)| step.is_output)
    }

    /// A hash of everything but the values of tensors and scalars.
    pub(super) fn key(&self) -> Fingerprint {
        let mut key = Fingerprinter::new();
        for TraceStep { state, inputs, is_output, .. } in &self.steps {
            key.add(std::mem::discriminant(state));
            if let NodeState::Pending(op) = state {
                key.add((op.key, inputs, is_output));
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
                NodeState::Pending(op) => {
                    let origin = Origin::new(&*name, op.name);
                    g.set_origin(origin.clone());
                    let inputs: Vec<_> = step.inputs.iter().map(|&input| vars[input]).collect();
                    (op.lower)(&inputs).map_err(|error: graph::Error| error.at(&origin))?
                }
                _ => match step.data()? {
                    Some(data) if is_constant(position) => g.constant(data.to_host()?),
                    _ => g.input(&name, step.node.dtype, &step.node.shape)?,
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
