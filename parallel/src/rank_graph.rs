//! The graph of one rank: it receives from earlier stages, computes its shard of its stage, and sends to later stages.

use ferrule_runtime::graph::{Builder, Graph, Result};

use crate::channel::Channel;
use crate::links::RankLinks;
use crate::mesh::Coordinates;
use crate::shard::{ShardBuilder, TensorGroup, WeightShards};
use crate::sharding_plan::{ShardingPlan, StageGraph, StageInput};

/// Its inputs are a token, and then the stage's [inputs from the call](crate::sharding_plan::Stage::call_inputs). Its outputs are
/// the stage's [outputs to the call](crate::sharding_plan::Stage::call_outputs), and then a token.
pub(crate) fn rank_graph(
    plan: &ShardingPlan,
    StageGraph { graph, placements }: &StageGraph,
    at: Coordinates,
    links: &RankLinks,
    weights: WeightShards,
) -> Result<Graph> {
    let stage = &plan.stages[at.stage];
    let peer = |stage: usize| plan.mesh.rank(Coordinates { stage, ..at });
    let g = Builder::rebuilding(graph);
    let channel = Channel::new(&g, plan.mesh.rank(at), links)?;
    let shares = plan.tensor_shares(at);
    let first_rank = plan.mesh.rank(Coordinates { shard: 0, ..at });
    let group = TensorGroup { channel: &channel, first_rank, shard: at.shard, shares: &shares, weights };
    let mut shards = ShardBuilder::in_group(&g, graph, placements, group);

    let mut expected = Vec::new();
    let mut from_stages = Vec::new();
    for ((name, input), source) in graph.inputs().zip(&stage.inputs) {
        match *source {
            StageInput::Call(_) => shards.declare_input(name, input)?,
            StageInput::Stage(earlier) => {
                expected.push((input.ty().clone(), peer(earlier)));
                from_stages.push(input);
            }
        }
    }
    for (input, value) in from_stages.into_iter().zip(channel.exchange(&[], &expected)?) {
        shards.set_input(input, value);
    }
    shards.build_nodes(graph)?;

    let outputs: Vec<_> = graph.outputs().map(|(_, node)| node).collect();
    let mut sent = Vec::new();
    for (&output, consumers) in outputs.iter().zip(&stage.consumers) {
        for &later in consumers {
            sent.push((shards.get(output, None)?, peer(later)));
        }
    }
    channel.exchange(&sent, &[])?;
    for (position, port) in &stage.call_outputs {
        g.output(&format!("output {}", port.position), shards.get(outputs[*position], port.sharding.clone())?)?;
    }
    channel.finish()?;
    drop(shards);
    Ok(g.finish())
}
