//! `ferrule profile`.

use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ferrule_api::measure::{self, Breakdown, KernelTime};
use ferrule_api::tensor_core::replace_file;
use serde::Serialize;

use super::bench::{self, Bench, BenchJson, Measurement};
use super::devices;
use super::inspect::{self, KernelJson};
use crate::json;
use crate::text::{self, milliseconds, ms, say};
use crate::workload::Workload;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Write a trace for Chrome or Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// List only the N slowest kernels [default: all]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    #[command(flatten)]
    bench: bench::RunFlags,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let bench = Bench::new(Workload::load(&flags.bench.model)?, &flags.bench)?;
    if let Some(path) = &flags.trace {
        bench.workload.model.check_output(path)?;
    }
    if !json {
        print_device_and_model(&bench, flags)?;
    }
    let mut results = Vec::<Measurement>::new();
    let mut breakdowns = Vec::new();
    for inputs in &bench.workload.input_sets {
        let measurement = bench.measure(inputs)?;
        let breakdown = measure::breakdown_of_steps(&mut bench.stream()?, inputs)?;
        if json {
            json::print(&ProfileJson::new(&bench, &measurement, &breakdown))?;
        } else {
            if results.is_empty() {
                text::section("Plan")?;
                inspect::print_partition(&bench.workload.model, &bench.session, &measurement.timing.report)?;
            }
            print_timing(&measurement)?;
            print_kernels(&breakdown, flags.top)?;
        }
        results.push(measurement);
        breakdowns.push(breakdown);
    }
    let labels: Vec<String> = results.iter().map(|measurement| text::named_shapes(&measurement.input_shapes)).collect();
    if !json {
        text::section("Summary")?;
        bench.print_summary(&results)?;
        print_memory(&bench)?;
        for (label, breakdown) in labels.iter().zip(&breakdowns) {
            text::section(format_args!("Diagnosis for {label}"))?;
            text::table("<", breakdown.diagnosis.iter().map(|finding| [finding.clone()]))?;
        }
    }
    if let Some(path) = &flags.trace
        && crate::ranks::is_root()
    {
        let runs = labels.iter().zip(&breakdowns).map(|(label, breakdown)| (&**label, &breakdown.profile));
        replace_file(path, |out| Ok(out.write_all(measure::chrome_trace(runs).as_bytes())?))?;
    }
    Ok(())
}

fn print_device_and_model(bench: &Bench<'_>, flags: &Flags) -> Result<()> {
    let backend = &bench.session.backends()[0];
    let model = &bench.workload.model;
    let size = text::bytes(model.file_bytes());
    let weights = text::bytes(model.summary().weight_bytes);
    devices::describe(&backend.device(), backend.memory())?;
    text::section(format_args!("Model {}", flags.bench.model.model.display()))?;
    let rows = [
        ["size".into(), format!("{size}, with {weights} of weights")],
        ["load time".into(), format!("{} ms", ms(bench.load_time))],
    ];
    Ok(text::table("<<", rows)?)
}

fn print_timing(Measurement { input_shapes, timing, .. }: &Measurement) -> Result<()> {
    text::section(format_args!(
        "{} → {}",
        text::named_shapes(input_shapes),
        text::named_shapes(&timing.output_shapes)
    ))?;
    say!(
        "  mean {} ms, min {} ms, max {} ms, standard deviation {} ms, {:.1} FPS",
        ms(timing.mean),
        ms(timing.min),
        ms(timing.max),
        ms(timing.deviation),
        timing.fps()
    );
    Ok(())
}

fn print_kernels(breakdown: &Breakdown, top: Option<usize>) -> Result<()> {
    let share = |time: Duration| format!("{:.1}%", 100.0 * time.div_duration_f64(breakdown.total));
    let mut kernels: Vec<(usize, &KernelTime)> = (1..).zip(&breakdown.kernels).collect();
    kernels.sort_by_key(|(_, kernel)| Reverse(kernel.time));
    let rows = kernels.iter().take(top.unwrap_or(usize::MAX)).map(|(step, timed)| {
        let gflops = format!("{:.1}", timed.gflops());
        let gbps = format!("{:.1}", timed.gbps());
        let name = timed.kernel.name.clone();
        let nodes = text::nodes(&timed.kernel.origins);
        [step.to_string(), ms(timed.time), share(timed.time), gflops, gbps, timed.device.clone(), name, nodes]
    });
    text::headed_table(
        ">>>>><<<",
        ["step", "ms", "share", "GFLOP/s", "GB/s", "device", "kernel", "source nodes"],
        rows,
    )?;
    let in_kernels = breakdown.kernels.iter().map(|kernel| kernel.time).sum();
    say!(
        "  Of a profiled run's {} ms: kernels {} ms; transfers {} ms up and {} ms down",
        ms(breakdown.total),
        ms(in_kernels),
        ms(breakdown.upload),
        ms(breakdown.download)
    );
    Ok(())
}

fn print_memory(bench: &Bench<'_>) -> Result<()> {
    let row =
        |name: String, used, peak| [name, format!("{} in use, {} at the peak", text::bytes(used), text::bytes(peak))];
    let mut rows = Vec::new();
    for backend in bench.session.backends() {
        let memory = backend.memory();
        if memory.used.is_some() {
            rows.push(row(backend.device().id, memory.used, memory.peak));
        }
    }
    rows.push(row("process".into(), measure::resident_memory(), measure::peak_memory()));
    text::section("Memory afterwards")?;
    Ok(text::table("<<", rows)?)
}

#[derive(Serialize)]
struct ProfileJson<'a> {
    #[serde(flatten)]
    bench: BenchJson,
    kernel_times: Vec<KernelTimeJson<'a>>,
    profiled_ms: f64,
    upload_ms: f64,
    download_ms: f64,
    device_memory_bytes: Option<u64>,
    diagnosis: &'a [String],
}

#[derive(Serialize)]
struct KernelTimeJson<'a> {
    #[serde(flatten)]
    kernel: KernelJson<'a>,
    ms: f64,
    gflops: f64,
    gbps: f64,
}

impl<'a> ProfileJson<'a> {
    fn new(bench: &Bench<'_>, measurement: &Measurement, breakdown: &'a Breakdown) -> Self {
        let kernel_times = breakdown.kernels.iter().map(|timed| KernelTimeJson {
            kernel: KernelJson::new(&timed.device, &timed.kernel),
            ms: milliseconds(timed.time),
            gflops: timed.gflops(),
            gbps: timed.gbps(),
        });
        Self {
            bench: bench.json(measurement),
            kernel_times: kernel_times.collect(),
            profiled_ms: milliseconds(breakdown.total),
            upload_ms: milliseconds(breakdown.upload),
            download_ms: milliseconds(breakdown.download),
            device_memory_bytes: bench.session.backends()[0].memory().used,
            diagnosis: &breakdown.diagnosis,
        }
    }
}
