//! `ferrule bench`, and the part of `profile` that is the same.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use ferrule_api::inputs::{self, Inputs};
use ferrule_api::measure::{self, Timing};
use ferrule_api::{Session, Shape, Stream};
use serde::Serialize;

use crate::download;
use crate::flags::ModelFlags;
use crate::json::{self, OrderedMap};
use crate::text::{self, milliseconds, ms, say};
use crate::workload::{Workload, note_fallbacks};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    #[command(flatten)]
    runs: RunFlags,
    #[cfg(feature = "llm")]
    #[command(flatten)]
    tokens: super::bench_tokens::TokenFlags,
}

#[derive(clap::Args)]
pub(crate) struct RunFlags {
    /// Runs before the timed ones
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(super) warmup: usize,
    /// Timed runs for each set of inputs
    #[arg(long, value_name = "N", default_value = "10")]
    pub(super) runs: NonZeroUsize,
    #[command(flatten)]
    pub(super) model: ModelFlags,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let model = &flags.runs.model;
    #[cfg(feature = "llm")]
    if flags.tokens.generate {
        return super::bench_tokens::execute(
            &download::language_model(&model.model)?,
            &flags.tokens,
            &model.device,
            json,
        );
    }
    let path = download::any_model(&model.model)?;
    #[cfg(feature = "llm")]
    if model.shape.is_empty() && ferrule_api::llm::Checkpoint::is_at(&path) {
        return super::bench_tokens::execute(&path, &flags.tokens, &model.device, json);
    }
    let bench = Bench::new(Workload::read(&path, model)?, &flags.runs)?;
    let mut results = Vec::new();
    for inputs in &bench.workload.input_sets {
        let measurement = bench.measure(inputs)?;
        note_fallbacks(&measurement.timing.report);
        if json {
            json::print(&bench.json(&measurement))?;
        }
        results.push(measurement);
    }
    if !json {
        let device = bench.session.backends()[0].device();
        say!("{} on {} ({}), loaded in {} ms", model.model.display(), device.id, device.name, ms(bench.load_time));
        bench.print_summary(&results)?;
        for Measurement { timing, .. } in results.iter().filter(|measurement| measurement.timing.transfers > 0) {
            let bytes = text::bytes(timing.transfer_bytes as u64);
            say!("Between devices: {} of {bytes} in all", text::count(timing.transfers, "transfer"));
        }
        say!("Peak memory of the process: {}", text::bytes(measure::peak_memory()));
    }
    Ok(())
}

/// A model that is loaded once, to be timed on each set of inputs.
pub(super) struct Bench<'a> {
    flags: &'a RunFlags,
    pub(super) workload: Workload,
    pub(super) session: Session,
    pub(super) load_time: Duration,
}

/// The result for one set of inputs.
pub(super) struct Measurement {
    pub(super) input_shapes: Vec<(String, Shape)>,
    pub(super) timing: Timing,
    /// With MPI, the peak memory of each rank.
    rank_memories: Option<Vec<u64>>,
}

/// The line of JSON for one set of inputs.
#[derive(Serialize)]
pub(super) struct BenchJson {
    device: String,
    device_name: String,
    load_ms: f64,
    first_run_ms: f64,
    runs: usize,
    median_ms: f64,
    mean_ms: f64,
    min_ms: f64,
    max_ms: f64,
    sd_ms: f64,
    fps: f64,
    input_shapes: OrderedMap<Vec<usize>>,
    output_shapes: OrderedMap<Vec<usize>>,
    nodes: usize,
    kernels: usize,
    dispatches: Option<usize>,
    splits: usize,
    transfers: usize,
    transfer_bytes: usize,
    cpu_only_ops: BTreeMap<String, usize>,
    peak_memory_bytes: Option<u64>,
    rank_peak_memory_bytes: Option<Vec<u64>>,
    peak_device_memory_bytes: Option<u64>,
    plan_memory_bytes: Option<PlanMemoryJson>,
}

#[derive(Serialize)]
struct PlanMemoryJson {
    weights: usize,
    scratch: usize,
    live: usize,
}

impl<'a> Bench<'a> {
    pub(super) fn new(mut workload: Workload, flags: &'a RunFlags) -> Result<Self> {
        workload.fill_with_defaults()?;
        let (session, load_time) = workload.compile(&flags.model.device)?;
        let stream = Stream::new(&session, &workload.state)?;
        for set in &mut workload.input_sets {
            *set = inputs::with_initial_state(&stream, std::mem::take(set))?;
        }
        Ok(Self { flags, workload, session, load_time })
    }

    pub(super) fn stream(&self) -> Result<Stream> {
        crate::ranks::stream(&self.session, &self.workload.state)
    }

    pub(super) fn measure(&self, inputs: &Inputs) -> Result<Measurement> {
        let input_shapes = inputs.iter().map(|(name, tensor)| (name.clone(), tensor.shape().clone())).collect();
        let mut stream = self.stream()?;
        Ok(Measurement {
            input_shapes,
            timing: measure::time_steps(&mut stream, inputs, self.flags.warmup, self.flags.runs)?,
            rank_memories: crate::ranks::peak_memories()?,
        })
    }

    pub(super) fn json(&self, measurement: &Measurement) -> BenchJson {
        let Measurement { input_shapes, timing, rank_memories } = measurement;
        let backend = &self.session.backends()[0];
        let device = backend.device();
        BenchJson {
            device: device.id,
            device_name: device.name,
            load_ms: milliseconds(self.load_time),
            first_run_ms: milliseconds(timing.first_run),
            runs: timing.runs,
            median_ms: milliseconds(timing.median),
            mean_ms: milliseconds(timing.mean),
            min_ms: milliseconds(timing.min),
            max_ms: milliseconds(timing.max),
            sd_ms: milliseconds(timing.deviation),
            fps: timing.fps(),
            input_shapes: shapes_json(input_shapes),
            output_shapes: shapes_json(&timing.output_shapes),
            nodes: self.workload.model.summary().nodes,
            kernels: timing.report.kernels(),
            dispatches: timing.dispatches,
            splits: timing.report.splits.len(),
            transfers: timing.transfers,
            transfer_bytes: timing.transfer_bytes,
            cpu_only_ops: timing.report.fallback_operators(),
            peak_memory_bytes: measure::peak_memory(),
            rank_peak_memory_bytes: rank_memories.clone(),
            peak_device_memory_bytes: backend.memory().peak,
            plan_memory_bytes: timing.device_memory.map(|memory| PlanMemoryJson {
                weights: memory.weights,
                scratch: memory.scratch,
                live: memory.live,
            }),
        }
    }

    pub(super) fn print_summary(&self, results: &[Measurement]) -> Result<()> {
        say!("Milliseconds over {} runs, after {} warm-ups:", self.flags.runs, self.flags.warmup);
        let rows = results.iter().map(|Measurement { input_shapes, timing, .. }| {
            [
                first_shape(input_shapes),
                ms(timing.first_run),
                ms(timing.median),
                ms(timing.mean),
                ms(timing.min),
                ms(timing.max),
                ms(timing.deviation),
                format!("{:.1}", timing.fps()),
                first_shape(&timing.output_shapes),
            ]
        });
        let headings = ["input", "first run", "median", "mean", "min", "max", "sd", "FPS", "output"];
        Ok(text::headed_table("<>>>>>>><", headings, rows)?)
    }
}

fn shapes_json(shapes: &[(String, Shape)]) -> OrderedMap<Vec<usize>> {
    shapes.iter().map(|(name, shape)| (name, shape.to_vec())).collect()
}

fn first_shape(shapes: &[(String, Shape)]) -> String {
    match shapes {
        [] => "none".into(),
        [(_, shape)] => shape.to_string(),
        [(_, shape), others @ ..] => format!("{shape} and {} more", others.len()),
    }
}
