//! Estimates the time and memory of each split from the speeds of devices and links, without running the model.

mod cluster;
mod estimate;
mod measure;
mod rank;

use std::num::NonZeroUsize;
use std::time::Duration;

use ferrule_runtime::compiler::passes::{canonicalize, lower_storage_types};
use ferrule_runtime::graph::{Bindings, Example, Graph, Source, with_variant};
use ferrule_runtime::{Error, Precision, Result};

pub use cluster::{Cluster, DeviceSpeed, Link};
pub(crate) use measure::measure;

use crate::Mesh;

/// A split is chosen only if it is predicted to take less than this fraction of one device's time, since estimates are
/// rough.
const MAX_TIME_RATIO: f64 = 0.9;

/// The cost estimates of all ways to split a model, from [`plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SplitEstimates {
    /// One device alone, and then each mesh of all devices that can run the model.
    pub estimates: Vec<CostEstimate>,
    /// The meshes that cannot run it, each with the reason.
    pub rejected: Vec<(Mesh, String)>,
    /// The batch size.
    pub rows: usize,
}

/// The predicted cost of one mesh.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CostEstimate {
    /// How the devices are arranged.
    pub mesh: Mesh,
    /// The number of micro-batches in each replica of the model.
    pub micro_batches: usize,
    /// The replicas for which the batch has no rows.
    pub idle_replicas: usize,
    /// The time of one call.
    pub latency: Duration,
    /// The bytes that devices send to each other in a call, apart from its inputs and outputs.
    pub traffic_bytes: u64,
    /// The weights, KV caches and working memory of each device.
    pub memory_bytes: Vec<u64>,
    /// Whether each device has that much.
    pub fits: bool,
}

impl SplitEstimates {
    /// The fastest mesh that fits in memory, which is one device unless a split is clearly faster. If none fits, the
    /// one that needs the least memory on any device. A mesh with idle replicas is never the best.
    pub fn best(&self) -> &CostEstimate {
        let rating = |estimate: &&CostEstimate| {
            let excessive_memory = if estimate.fits { None } else { estimate.memory_bytes.iter().copied().max() };
            let bias = if estimate.mesh == Mesh::SINGLE { MAX_TIME_RATIO } else { 1.0 };
            (excessive_memory, estimate.latency.mul_f64(bias))
        };
        let candidates = self.estimates.iter().filter(|estimate| estimate.idle_replicas == 0);
        candidates.min_by_key(rating).expect("one device is always estimated")
    }
}

/// Estimates the cost of running `model` on `inputs` at a `precision`, for each way to split it over `cluster`. A KV cache among
/// the inputs is taken to stay on the devices.
///
/// # Errors
/// If the model has branches, loops or sizes that depend on data, whose cost only a run could tell.
pub fn plan(
    model: &dyn Source,
    inputs: &Example,
    cluster: &Cluster,
    micro_batches: Option<NonZeroUsize>,
    precision: Precision,
) -> Result<SplitEstimates> {
    let (graph, _, sizes) = with_variant(model, inputs, |graph, inputs| graph.bind(inputs))?;
    if let Some(node) = graph.nodes().find(|node| node.op().is_control_flow()) {
        return Err(Error::Unsupported(format!(
            "no time can be predicted: it depends on data in {}",
            node.origins()[0]
        )));
    }
    estimate_splits(&lower_storage_types(&canonicalize(&graph)?)?, &sizes, cluster, micro_batches, precision)
}

/// Like [`plan`], for a graph that is already canonical.
pub(crate) fn estimate_splits(
    graph: &Graph,
    sizes: &Bindings,
    cluster: &Cluster,
    micro_batches: Option<NonZeroUsize>,
    precision: Precision,
) -> Result<SplitEstimates> {
    let estimate = |mesh: Mesh| estimate::estimate(graph, sizes, mesh, cluster, micro_batches, precision);
    let first_axis = graph.inputs().find_map(|(_, input)| input.shape().first());
    let rows = first_axis.map_or(Ok(1), |size| sizes.size(size))?;
    let mut splits = SplitEstimates { estimates: vec![estimate(Mesh::SINGLE)?], rejected: Vec::new(), rows };
    for mesh in Mesh::all(cluster.devices.len()).filter(|&mesh| mesh != Mesh::SINGLE) {
        match estimate(mesh) {
            Ok(estimate) => splits.estimates.push(estimate),
            Err(error) => splits.rejected.push((mesh, error.to_string())),
        }
    }
    Ok(splits)
}

/// The FLOPs for each byte of weights from which a kind of device is compute-bound rather than memory-bound.
pub(crate) fn min_arithmetic_intensity(is_cpu: bool) -> f64 {
    if is_cpu { 16.0 } else { 128.0 }
}
