//! Predicting whether a split will pay, from the speeds of devices and links and without running the model.

mod cluster;
mod estimate;
mod measure;

use std::num::NonZeroUsize;
use std::time::Duration;

use ferrule_runtime::compiler::passes::{canonicalize, lower_storage_types};
use ferrule_runtime::graph::{Bindings, Example, Graph, Source, with_variant};
use ferrule_runtime::{Error, Result};

pub use cluster::{Cluster, DeviceSpeed, Link};
pub(crate) use measure::measure;

use crate::Mesh;

/// A split must be predicted to leave at most this share of one device's time, or it is not worth its risk.
const WORTHWHILE: f64 = 0.9;

/// What each way to split a model would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SplitEstimates {
    /// One device alone, and then each mesh of all devices that can run the model.
    pub estimates: Vec<CostEstimate>,
    /// The other meshes, each with the reason.
    pub rejected: Vec<(Mesh, String)>,
    /// The rows of the batch.
    pub rows: usize,
}

/// The prediction for one mesh.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CostEstimate {
    /// How the devices are arranged.
    pub mesh: Mesh,
    /// The micro-batches of each copy of the model.
    pub micro_batches: usize,
    /// The time of one call.
    pub latency: Duration,
    /// The bytes that devices hand to each other in a call, apart from its inputs and outputs.
    pub traffic_bytes: u64,
    /// The weights and working memory of each device.
    pub memory_bytes: Vec<u64>,
    /// Whether each device has that much.
    pub fits: bool,
}

impl SplitEstimates {
    /// The fastest that fits. That is one device unless a split is clearly faster.
    pub fn best(&self) -> &CostEstimate {
        let time = |own: &CostEstimate| own.latency.mul_f64(if own.mesh == Mesh::SINGLE { WORTHWHILE } else { 1.0 });
        let needs = |own: &CostEstimate| own.memory_bytes.iter().copied().max().filter(|_| !own.fits);
        self.estimates.iter().min_by_key(|own| (needs(own), time(own))).expect("one device is always estimated")
    }
}

/// Predicts a call of `model` on `inputs`, for each way to use `cluster`.
///
/// # Errors
/// If the model has branches, loops or sizes that depend on data, whose cost only a run could tell.
pub fn plan(
    model: &dyn Source,
    inputs: &Example,
    cluster: &Cluster,
    micro_batches: Option<NonZeroUsize>,
) -> Result<SplitEstimates> {
    let (graph, _, sizes) = with_variant(model, inputs, |graph, inputs| graph.bind(inputs))?;
    if let Some(node) = graph.nodes().find(|node| node.op().is_control_flow()) {
        return Err(Error::Unsupported(format!(
            "no time can be predicted: it depends on data in {}",
            node.origins()[0]
        )));
    }
    forecast(&lower_storage_types(&canonicalize(&graph)?)?, &sizes, cluster, micro_batches)
}

pub(crate) fn forecast(
    graph: &Graph,
    sizes: &Bindings,
    cluster: &Cluster,
    micro_batches: Option<NonZeroUsize>,
) -> Result<SplitEstimates> {
    let estimate = |mesh: Mesh| estimate::estimate(graph, sizes, mesh, cluster, micro_batches);
    let first_axis = graph.inputs().find_map(|(_, input)| input.shape().first());
    let rows = first_axis.map_or(Ok(1), |size| sizes.size(size))?;
    let mut forecast = SplitEstimates { estimates: vec![estimate(Mesh::SINGLE)?], rejected: Vec::new(), rows };
    for mesh in Mesh::all(cluster.devices.len()).filter(|&mesh| mesh != Mesh::SINGLE) {
        match estimate(mesh) {
            Ok(estimate) => forecast.estimates.push(estimate),
            Err(error) => forecast.rejected.push((mesh, error.to_string())),
        }
    }
    Ok(forecast)
}

/// The operations for each byte of weights at which a kind of device no longer waits for memory.
pub(crate) fn intensity(is_cpu: bool) -> f64 {
    if is_cpu { 16.0 } else { 128.0 }
}
