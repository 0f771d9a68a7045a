//! A graph divided over a mesh. It depends on no device, so every rank works out the same.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use ferrule_runtime::graph::{Bindings, Graph, Size, Value};
use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::{Error, Result};

use crate::cut::{Part, cut};
use crate::mesh::Mesh;
use crate::shard::{Batch, Rows, by_rows};
use crate::stages::{flops, weight_bytes};

/// More micro-batches for each stage would shorten the idle start and end by little.
const MICRO_BATCHES_A_STAGE: usize = 4;

pub(crate) struct Division {
    pub(crate) mesh: Mesh,
    /// Absent if the mesh has no use for it.
    batch: Option<Batch>,
    pub(crate) stages: Vec<Stage>,
    /// For each output of the graph, its stage and its position among that one's outputs.
    pub(crate) outputs: Vec<(usize, usize)>,
    flops: Size,
    weight_bytes: f64,
}

pub(crate) struct Stage {
    pub(crate) inputs: Vec<Source>,
    /// For each output, the later stages that read it.
    pub(crate) readers: Vec<Vec<usize>>,
}

pub(crate) enum Source {
    /// The graph's input at this position, which every rank has.
    Input(usize),
    /// The next output of this stage that is meant for the reader.
    Stage(usize),
}

/// The rows of a call: for each copy of the model that has any, its micro-batches.
pub(crate) struct Portions {
    pub(crate) copies: Vec<Vec<Range<usize>>>,
    pub(crate) rows: usize,
    /// What the user should know about them.
    pub(crate) note: Option<String>,
}

impl Division {
    /// The division, and each stage's graph. `stage_of` gives the stage of each node of a graph.
    pub(crate) fn new(graph: &Graph, mesh: Mesh, stage_of: impl Fn(&Graph) -> Vec<usize>) -> (Self, Vec<Graph>) {
        let total = graph.nodes().map(flops);
        let weight_bytes = graph.nodes().map(weight_bytes).sum();
        let flops = total.fold(Size::ZERO, |sum, own| sum + own);
        let (batch, own) = (mesh.data * mesh.pipeline > 1).then(|| by_rows(graph)).unzip();
        let graph = own.as_ref().unwrap_or(graph);

        let stage_of = stage_of(graph);
        let parts = cut(graph, &stage_of, mesh.pipeline);
        let positions: HashMap<Value, usize> = graph.inputs().map(|(_, input)| input.value()).zip(0..).collect();
        let source = |value: &Value| match positions.get(value) {
            Some(&position) => Source::Input(position),
            None => Source::Stage(stage_of[value.index()]),
        };
        let readers = |value: &Value| {
            let is_sent = matches!(source(value), Source::Stage(_));
            (0..parts.len()).filter(|&stage| is_sent && parts[stage].inputs.binary_search(value).is_ok()).collect()
        };
        let stage = |Part { inputs, outputs, .. }: &Part| Stage {
            inputs: inputs.iter().map(source).collect(),
            readers: outputs.iter().map(readers).collect(),
        };
        let outputs = graph.outputs().map(|(_, node)| {
            let stage = stage_of[node.index()];
            (stage, parts[stage].outputs.partition_point(|&value| value < node.value()))
        });
        let stages = parts.iter().map(stage).collect();
        let outputs = outputs.collect();
        (Self { mesh, batch, stages, outputs, flops, weight_bytes }, parts.into_iter().map(|part| part.graph).collect())
    }

    /// How the stages' graphs take rows, unless they take only whole calls.
    pub(crate) fn rows(&self) -> Option<&Rows> {
        self.batch.as_ref()?.rows.as_ref().ok()
    }

    /// The sizes for a micro-batch.
    pub(crate) fn sizes(&self, call: &Bindings, rows: &Range<usize>) -> Result<Bindings> {
        self.rows().map_or(Ok(call.clone()), |own| own.bind(call, rows))
    }

    /// Shares out the rows of a call. Unless a number of micro-batches is `wanted`, each is large enough to do
    /// `intensity` operations for each byte of weights, since each reads all of those again.
    pub(crate) fn portions(&self, sizes: &Bindings, wanted: Option<NonZeroUsize>, intensity: f64) -> Result<Portions> {
        let Mesh { data, pipeline, .. } = self.mesh;
        let rows = self.batch.as_ref().map_or(Ok(1), |batch| sizes.size(&batch.size))?;
        let refusal = self.batch.as_ref().and_then(|batch| batch.rows.as_ref().err()).filter(|_| rows > 1);
        if let Some(reason) = refusal {
            // Light work, such as that between two sizes that depend on data, would gain nothing.
            if self.flops != 0 && (data > 1 || wanted.is_some_and(|count| count.get() > 1)) {
                return Err(Error::Unsupported(format!("the model cannot be split by rows: {reason}")));
            }
            let note = (data > 1 || self.flops != 0).then(|| format!("the batch stays whole: {reason}"));
            return Ok(Portions { copies: vec![vec![0..rows; 1]], rows, note });
        }
        let busy = data.min(rows).max(1);
        let flops = sizes.value(&self.flops).map_or(f64::MAX, |flops| flops as f64) / busy as f64;
        let worthwhile = if pipeline > 1 { (flops / (intensity * self.weight_bytes)) as usize } else { 1 };
        let count = wanted.map_or(worthwhile.min(MICRO_BATCHES_A_STAGE * pipeline), NonZeroUsize::get);
        let micro_batches = |copy: usize| {
            let own = split_range(rows, busy, copy);
            let count = count.min(own.len()).max(1);
            let parts = (0..count).map(|index| split_range(own.len(), count, index));
            parts.map(|part| own.start + part.start..own.start + part.end).collect()
        };
        let [used, all] = [busy, data].map(|copies| copies * self.mesh.devices() / data);
        let note = (busy < data).then(|| format!("a batch of {rows} uses {used} of the {all} devices"));
        Ok(Portions { copies: (0..busy).map(micro_batches).collect(), rows, note })
    }
}
