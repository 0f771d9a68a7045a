//! Pipelines whose stages the user gives.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferrule_runtime::graph::{Builder, Graph, Var};
use ferrule_runtime::{Backend, Options, Result, Session};

use crate::cut::assign_nodes;
use crate::{Parallel, Strategy};

/// A session that runs a pipeline of `stages`. Each is a device and a graph without branches or loops.
///
/// Stages are connected by name: an input reads the latest earlier output of the same name. If there is none, it
/// becomes an input of the session. Outputs that no later stage reads become the session's outputs. In errors and
/// reports, the node `name` of stage 2 is called `stage 2/name`.
pub fn pipeline(stages: impl IntoIterator<Item = (Arc<dyn Backend>, Graph)>, options: Options) -> Result<Session> {
    let g = Builder::new();
    let mut devices = Vec::new();
    let mut outputs: Vec<(String, Var<'_>)> = Vec::new();
    // Positions in `outputs`: of the latest with each name, and of those that a stage reads.
    let mut latest: HashMap<String, usize> = HashMap::new();
    let mut consumed = HashSet::new();
    for (stage, (device, graph)) in stages.into_iter().enumerate() {
        consumed.extend(graph.inputs().filter_map(|(name, _)| latest.get(name).copied()));
        let results = g.inline(&graph, &format!("stage {stage}/"), |name| Some(outputs[*latest.get(name)?].1))?;
        for ((name, _), result) in graph.outputs().zip(results) {
            latest.insert(name.into(), outputs.len());
            outputs.push((name.into(), result));
        }
        devices.push(vec![device]);
    }
    for (position, (name, var)) in outputs.iter().enumerate() {
        if !consumed.contains(&position) {
            g.output(name, *var)?;
        }
    }
    let mut backend = Parallel::new(devices, Strategy::Pipeline)?;
    backend.has_manual_stages = true;
    Session::new(g.finish(), [Arc::new(backend) as _], options)
}

/// The stage of each node, read from the prefix that [`pipeline`] gave its origins.
pub(crate) fn named_stages(graph: &Graph) -> Vec<usize> {
    assign_nodes(graph, |node| {
        node.origins().iter().filter_map(|origin| stage_in_name(origin.name())).max().unwrap_or(0)
    })
}

fn stage_in_name(name: &str) -> Option<usize> {
    let (number, _) = name.strip_prefix("stage ")?.split_once('/')?;
    number.parse().ok()
}
