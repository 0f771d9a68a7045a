//! Pipelines whose stages the user gives.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ferrule_runtime::graph::{Builder, Graph, Var};
use ferrule_runtime::{Backend, Options, Result, Session};

use crate::cut::placed;
use crate::{Parallel, Strategy};

/// A session for stages that are a device and a graph each, without branches or loops.
///
/// An input of a stage is the latest earlier output of its name, or else an input of the session. The outputs that no
/// later stage reads are the session's. A source node `name` of stage 2 is called `stage 2/name`.
pub fn pipeline(stages: impl IntoIterator<Item = (Arc<dyn Backend>, Graph)>, options: Options) -> Result<Session> {
    let g = Builder::new();
    let mut devices = Vec::new();
    let mut read = HashSet::new();
    let mut made = Vec::<(String, Var<'_>)>::new();
    let mut positions = HashMap::<String, usize>::new();
    for (stage, (device, graph)) in stages.into_iter().enumerate() {
        let latest = |name: &str| positions.get(name).copied();
        read.extend(graph.inputs().filter_map(|(name, _)| latest(name)));
        let outputs = g.inline(&graph, &format!("stage {stage}/"), |name| Some(made[latest(name)?].1))?;
        positions.extend(graph.outputs().map(|(name, _)| name.into()).zip(made.len()..));
        made.extend(graph.outputs().map(|(name, _)| name.into()).zip(outputs));
        devices.push(vec![device]);
    }
    let unread = made.iter().enumerate().filter(|(position, _)| !read.contains(position));
    for (_, (name, var)) in unread {
        g.output(name, *var)?;
    }
    let mut backend = Parallel::new(devices, Strategy::Pipeline)?;
    backend.is_staged_by_hand = true;
    Session::new(g.finish(), [Arc::new(backend) as _], options)
}

/// The stage of each node, by the names of its source nodes.
pub(crate) fn stage_of(graph: &Graph) -> Vec<usize> {
    let stage = |name: &str| name.strip_prefix("stage ")?.split_once('/')?.0.parse().ok();
    placed(graph, |node| node.origins().iter().filter_map(|origin| stage(origin.name())).max().unwrap_or(0))
}
