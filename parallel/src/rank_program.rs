//! What one rank runs for its pipeline stage: subgraphs, with the collectives of tensor parallelism between them.

use std::collections::{HashMap, HashSet};

use ferrule_runtime::graph::{Bindings, Graph, Size, Tensor, Value};
use ferrule_runtime::{Data, Result};

use crate::collective::Collectives;
use crate::cut::{assign_nodes, cut};
use crate::shard::{CollectiveOp, shard_tensors};
use crate::shares::Shares;

/// `G` is a subgraph, before or after it is compiled.
pub(crate) struct RankProgram<G> {
    inputs: Vec<Value>,
    pub(crate) steps: Vec<RankStep<G>>,
    outputs: Vec<Value>,
}

pub(crate) struct RankStep<G> {
    pub(crate) op: RankOp<G>,
    reads: Vec<Value>,
    writes: Vec<Value>,
    /// The values that no later step reads.
    frees: Vec<Value>,
}

pub(crate) enum RankOp<G> {
    Compute {
        subgraph: G,
        /// For each output, whether it stays on the device.
        keep: Vec<bool>,
    },
    Collective {
        op: CollectiveOp,
        result_bytes: Size,
    },
}

impl RankProgram<Graph> {
    /// The program of a rank that the mesh leaves out.
    pub(crate) fn idle() -> Self {
        Self { inputs: Vec::new(), steps: Vec::new(), outputs: Vec::new() }
    }

    /// The program of `rank`, which has one of the `shares` of those that run `stage` with tensor parallelism.
    pub(crate) fn new(stage: &Graph, shares: &Shares, rank: usize) -> Result<Self> {
        let (graph, collectives) =
            if shares.workers() == 1 { (stage.clone(), Vec::new()) } else { shard_tensors(stage, shares, rank)? };
        // The collectives' results follow the stage's inputs, and their operands precede its outputs.
        let mut inputs: Vec<_> = graph.inputs().map(|(_, node)| node.value()).collect();
        let results = inputs.split_off(stage.inputs().len());
        let mut operands: Vec<_> = graph.outputs().map(|(_, node)| node.value()).collect();
        let needed_on_host: HashSet<Value> = operands.iter().copied().collect();
        let outputs = operands.split_off(collectives.len());

        // Subgraph `k` runs before collective `k`, so whatever reads that one's result belongs to a later subgraph.
        let assignment = assign_nodes(&graph, |node| results.binary_search(&node.value()).map_or(0, |k| k + 1));
        let mut steps = Vec::new();
        for (k, subgraph) in cut(&graph, &assignment, collectives.len() + 1).into_iter().enumerate() {
            let computes_something = subgraph.outputs.iter().any(|value| subgraph.inputs.binary_search(value).is_err());
            if computes_something {
                let keep = subgraph.outputs.iter().map(|value| !needed_on_host.contains(value)).collect();
                let op = RankOp::Compute { subgraph: subgraph.graph, keep };
                steps.push(RankStep { op, reads: subgraph.inputs, writes: subgraph.outputs, frees: Vec::new() });
            }
            if let Some(collective) = collectives.get(k) {
                let result = graph.node(results[k]);
                let result_bytes = Size::product(result.shape()) * result.dtype().bytes();
                let op = RankOp::Collective { op: collective.clone(), result_bytes };
                steps.push(RankStep { op, reads: vec![operands[k]], writes: vec![results[k]], frees: Vec::new() });
            }
        }
        free_after_last_use(&mut steps, &outputs);
        Ok(Self { inputs, steps, outputs })
    }

    pub(crate) fn compile<G>(self, compile: impl Fn(&Graph) -> Result<G>) -> Result<RankProgram<G>> {
        let mut steps = Vec::new();
        for RankStep { op, reads, writes, frees } in self.steps {
            let op = match op {
                RankOp::Compute { subgraph, keep } => RankOp::Compute { subgraph: compile(&subgraph)?, keep },
                RankOp::Collective { op, result_bytes } => RankOp::Collective { op, result_bytes },
            };
            steps.push(RankStep { op, reads, writes, frees });
        }
        Ok(RankProgram { inputs: self.inputs, steps, outputs: self.outputs })
    }
}

fn free_after_last_use(steps: &mut [RankStep<Graph>], outputs: &[Value]) {
    let mut needed_later: HashSet<Value> = outputs.iter().copied().collect();
    for step in steps.iter_mut().rev() {
        for &value in &step.reads {
            if needed_later.insert(value) {
                step.frees.push(value);
            }
        }
    }
}

impl<G> RankProgram<G> {
    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &G> {
        self.steps.iter().filter_map(|step| match &step.op {
            RankOp::Compute { subgraph, .. } => Some(subgraph),
            RankOp::Collective { .. } => None,
        })
    }

    /// Computes the stage's outputs, which are not sharded. `tensor_group` has the ranks of this stage.
    pub(crate) fn run(
        &self,
        inputs: Vec<Data>,
        sizes: &Bindings,
        tensor_group: &dyn Collectives,
        mut compute: impl FnMut(&G, &[Data], &[bool]) -> Result<Vec<Data>>,
    ) -> Result<Vec<Tensor>> {
        let mut values: HashMap<Value, Data> = self.inputs.iter().copied().zip(inputs).collect();
        for step in &self.steps {
            let operands: Vec<_> = step.reads.iter().map(|value| values[value].clone()).collect();
            let results = match &step.op {
                RankOp::Compute { subgraph, keep } => compute(subgraph, &operands, keep)?,
                RankOp::Collective { op, .. } => {
                    vec![run_collective(op, &operands[0].to_host()?, sizes, tensor_group)?.into()]
                }
            };
            values.extend(step.writes.iter().copied().zip(results));
            for value in &step.frees {
                values.remove(value);
            }
        }
        self.outputs.iter().map(|value| values[value].to_host()).collect()
    }
}

fn run_collective(op: &CollectiveOp, local: &Tensor, sizes: &Bindings, group: &dyn Collectives) -> Result<Tensor> {
    match op {
        CollectiveOp::AllReduce => group.all_reduce(local),
        CollectiveOp::AllGather { sharding, shape } => {
            // Viewed as `[outer, rest]`, the shards lie side by side along the second axis.
            let outer = sizes.size(&(Size::product(&shape[..sharding.axis]) * &sharding.outer))?;
            let gathered = group.all_gather(&local.reshape([outer, local.len() / outer.max(1)])?, 1)?;
            Ok(gathered.reshape(sizes.shape(shape)?)?)
        }
    }
}
