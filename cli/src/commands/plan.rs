//! `ferrule plan`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use ferrule_api::parallel::{self, Cluster, CostEstimate, DeviceSpeed, Link, Mesh, SplitEstimates, Strategy};
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::json;
use crate::text::{self, milliseconds, ms, say};
use crate::workload::Workload;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Predict for the devices that this TOML file describes, instead of measuring those of --device
    #[arg(long, value_name = "FILE", conflicts_with_all = ["device", "mpi"])]
    cluster: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(crate) fn execute(Flags { cluster, model: flags }: &Flags, json: bool) -> Result<()> {
    let mut workload = Workload::load(flags)?;
    workload.fill_with_defaults()?;
    let cluster = match cluster {
        Some(path) => read(path).map_err(|error| anyhow!("{}: {error}", path.display()))?,
        None => flags.device.parallel(Strategy::Auto)?.measure()?,
    };
    if !json {
        print_cluster(&cluster)?;
    }
    for inputs in &workload.input_sets {
        let example = inputs.iter().cloned().collect();
        let predicted = parallel::plan(
            &workload.model,
            &example,
            &cluster,
            flags.device.micro_batches,
            workload.options.precision,
        )?;
        if json {
            print_json(&predicted, &cluster)?;
        } else {
            let shapes: Vec<_> = inputs.iter().map(|(name, tensor)| (name.clone(), tensor.shape().clone())).collect();
            text::section(format_args!("Predicted for {}:", text::named_shapes(&shapes)))?;
            print_estimates(&predicted)?;
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<Cluster> {
    Ok(fs::read_to_string(path)?.parse()?)
}

fn print_cluster(cluster: &Cluster) -> Result<()> {
    let link = |Link { gbps, latency_us, .. }: Link| format!("{gbps:.1} GB/s after {latency_us:.0} µs");
    let count = text::count(cluster.devices.len(), "device");
    let device = &cluster.alone;
    if !cluster.is_measured {
        say!("A prediction from a description, with nothing measured: {count}, {} in a node", cluster.devices_per_node);
        say!("  each: {} GFLOP/s, {} GB/s, {} GiB {}", device.gflops, device.gbps, device.memory_gib, device.name);
        say!("  links: {} inside a node, {} between nodes", link(cluster.inside), link(cluster.between));
        return Ok(());
    }
    say!("Measured on {count}, all working at once:");
    let row = |rank: String, speed: &DeviceSpeed| {
        [rank, format!("{:.0}", speed.gflops), format!("{:.0}", speed.gbps), speed.name.clone()]
    };
    let mut rows: Vec<_> =
        cluster.devices.iter().enumerate().map(|(rank, speed)| row(rank.to_string(), speed)).collect();
    rows.push(row("0 alone".into(), device));
    text::headed_table("<>><", ["rank", "GFLOP/s", "GB/s", "device"], rows)?;
    say!("  link: {}", link(cluster.inside));
    Ok(())
}

fn rows_per_second(predicted: &SplitEstimates, estimate: &CostEstimate) -> f64 {
    predicted.rows as f64 / estimate.latency.as_secs_f64()
}

/// From the least that a device needs to the most.
fn memory_range(bytes: &[u64]) -> String {
    let least = text::bytes(bytes.iter().min().copied());
    let most = text::bytes(bytes.iter().max().copied());
    if least == most { most } else { format!("{least} to {most}") }
}

fn print_estimates(predicted: &SplitEstimates) -> Result<()> {
    let speedup = |estimate: &CostEstimate| predicted.estimates[0].latency.div_duration_f64(estimate.latency);
    let row = |estimate: &CostEstimate| {
        let memory = memory_range(&estimate.memory_bytes) + if estimate.fits { "" } else { " (too much)" };
        let rate = format!("{:.1}", rows_per_second(predicted, estimate));
        let speed = format!("{:.2}×", speedup(estimate));
        let traffic = text::bytes(estimate.traffic_bytes);
        [
            estimate.mesh.to_string(),
            ms(estimate.latency),
            rate,
            speed,
            estimate.micro_batches.to_string(),
            traffic,
            memory,
        ]
    };
    let headings = ["split", "ms a call", "rows/s", "speed", "micro-batches", "traffic", "memory of each device"];
    text::headed_table("<>>>>><", headings, predicted.estimates.iter().map(row))?;
    for same in predicted.rejected.chunk_by(|a, b| a.1 == b.1) {
        say!("  not {}: {}", text::abridged(same.iter().map(|(mesh, _)| mesh.to_string()), 2), same[0].1);
    }
    match predicted.best() {
        best if !best.fits => say!("No split fits in memory. The closest is {}.", best.mesh),
        best if best.mesh == Mesh::SINGLE => say!("One device is better: no split is clearly faster."),
        best => say!("The best is --split {}, at {:.2}× the speed of one device.", best.mesh, speedup(best)),
    }
    Ok(())
}

#[derive(Serialize)]
struct EstimateJson<'a> {
    strategy: &'a str,
    split: String,
    devices: usize,
    micro_batches: usize,
    latency_ms: f64,
    rows_per_second: f64,
    traffic_bytes: u64,
    memory_bytes: &'a [u64],
    fits: bool,
    best: bool,
    measured_speeds: bool,
}

fn print_json(predicted: &SplitEstimates, cluster: &Cluster) -> Result<()> {
    for estimate in &predicted.estimates {
        let strategy = match (estimate.mesh.data, estimate.mesh.pipeline, estimate.mesh.tensor) {
            (1, 1, 1) => "single",
            (_, 1, 1) => "data",
            (1, _, 1) => "pipeline",
            (1, 1, _) => "tensor",
            _ => "mesh",
        };
        json::print(&EstimateJson {
            strategy,
            split: estimate.mesh.to_string(),
            devices: estimate.mesh.devices(),
            micro_batches: estimate.micro_batches,
            latency_ms: milliseconds(estimate.latency),
            rows_per_second: rows_per_second(predicted, estimate),
            traffic_bytes: estimate.traffic_bytes,
            memory_bytes: &estimate.memory_bytes,
            fits: estimate.fits,
            best: estimate.mesh == predicted.best().mesh,
            measured_speeds: cluster.is_measured,
        })?;
    }
    for (mesh, reason) in &predicted.rejected {
        text::eprint_line(format_args!("note: not {mesh}: {reason}"));
    }
    Ok(())
}
