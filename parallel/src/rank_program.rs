//! What one rank does for a stage: pieces of graph, with exchanges between them.

use std::collections::{HashMap, HashSet};

use ferrule_runtime::graph::{Bindings, Graph, Node, Size, Tensor, Value};
use ferrule_runtime::{Data, Result};

use crate::collective::Collectives;
use crate::cut::{cut, earliest};
use crate::shard::{Exchange, by_tensor};

/// `P` is a piece: a graph, or one that is compiled.
pub(crate) struct Routine<P> {
    inputs: Vec<Value>,
    pub(crate) steps: Vec<Step<P>>,
    outputs: Vec<Value>,
}

pub(crate) struct Step<P> {
    pub(crate) work: Work<P>,
    reads: Vec<Value>,
    writes: Vec<Value>,
    /// The values that no later step reads.
    frees: Vec<Value>,
}

pub(crate) enum Work<P> {
    /// With whether each of its outputs stays on the device.
    Compute(P, Vec<bool>),
    /// With the bytes of its result.
    Exchange(Exchange, Size),
}

impl Routine<Graph> {
    /// That of `rank`, among `ranks` that split `stage` by tensor.
    pub(crate) fn new(stage: &Graph, ranks: usize, rank: usize) -> Result<Self> {
        let (graph, exchanges) = if ranks == 1 { (stage.clone(), Vec::new()) } else { by_tensor(stage, ranks, rank)? };
        let mut inputs: Vec<_> = graph.inputs().map(|(_, node)| node.value()).collect();
        let results = inputs.split_off(stage.inputs().len());
        let leaving: Vec<_> = graph.outputs().map(|(_, node)| node.value()).collect();
        let (operands, outputs) = leaving.split_at(exchanges.len());
        let [leaves, lasts] = [&leaving, outputs].map(HashSet::<&Value>::from_iter);

        let after = |node: Node<'_>| results.binary_search(&node.value()).map_or(0, |exchange| exchange + 1);
        let parts = cut(&graph, &earliest(&graph, after), exchanges.len() + 1);
        let mut steps = Vec::new();
        let mut exchanges = exchanges.into_iter().zip(operands).zip(&results);
        let step = |work, reads, writes| Step { work, reads, writes, frees: Vec::new() };
        for part in parts {
            if part.outputs.iter().any(|output| part.inputs.binary_search(output).is_err()) {
                let keep = part.outputs.iter().map(|output| !leaves.contains(output)).collect();
                steps.push(step(Work::Compute(part.graph, keep), part.inputs, part.outputs));
            }
            steps.extend(exchanges.next().map(|((exchange, &operand), &result)| {
                let bytes = Size::product(graph.node(result).shape()) * graph.node(result).dtype().bytes();
                step(Work::Exchange(exchange, bytes), vec![operand], vec![result])
            }));
        }
        let reads = steps.iter().enumerate().flat_map(|(at, step)| step.reads.iter().map(move |&value| (value, at)));
        for (value, last) in HashMap::<Value, usize>::from_iter(reads) {
            steps[last].frees.extend((!lasts.contains(&value)).then_some(value));
        }
        Ok(Self { inputs, steps, outputs: outputs.to_vec() })
    }

    pub(crate) fn compile<P>(self, compile: impl Fn(&Graph) -> Result<P>) -> Result<Routine<P>> {
        let step = |Step { work, reads, writes, frees }| {
            let work = match work {
                Work::Compute(graph, keep) => Work::Compute(compile(&graph)?, keep),
                Work::Exchange(exchange, bytes) => Work::Exchange(exchange, bytes),
            };
            Ok(Step { work, reads, writes, frees })
        };
        let steps = self.steps.into_iter().map(step).collect::<Result<_>>()?;
        Ok(Routine { inputs: self.inputs, steps, outputs: self.outputs })
    }
}

impl<P> Routine<P> {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &P> {
        self.steps.iter().filter_map(|step| if let Work::Compute(piece, _) = &step.work { Some(piece) } else { None })
    }

    /// The stage's outputs, whole. `group` has the ranks of the stage.
    pub(crate) fn run(
        &self,
        inputs: Vec<Data>,
        sizes: &Bindings,
        group: &dyn Collectives,
        mut compute: impl FnMut(&P, &[Data], &[bool]) -> Result<Vec<Data>>,
    ) -> Result<Vec<Tensor>> {
        let mut values: HashMap<Value, Data> = self.inputs.iter().copied().zip(inputs).collect();
        for Step { work, reads, writes, frees } in &self.steps {
            let given: Vec<_> = reads.iter().map(|value| values[value].clone()).collect();
            let results = match work {
                Work::Compute(piece, keep) => compute(piece, &given, keep)?,
                Work::Exchange(exchange, _) => vec![run_exchange(exchange, &given[0].to_host()?, sizes, group)?.into()],
            };
            values.extend(writes.iter().copied().zip(results));
            for value in frees.iter() {
                drop(values.remove(value));
            }
        }
        self.outputs.iter().map(|value| values[value].to_host()).collect()
    }
}

fn run_exchange(exchange: &Exchange, own: &Tensor, sizes: &Bindings, group: &dyn Collectives) -> Result<Tensor> {
    let Exchange::Gather(shard, whole) = exchange else { return group.all_reduce(own) };
    let runs = sizes.size(&(Size::product(&whole[..shard.axis]) * &shard.outer))?;
    let joined = group.all_gather(&own.reshape([runs, own.len() / runs.max(1)])?, 1)?;
    Ok(joined.reshape(sizes.shape(whole)?)?)
}
