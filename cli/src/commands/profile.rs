//! `ferrule profile`.

use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ferrule_api::measure::{self, Breakdown, KernelTime};
use ferrule_api::tensor_core::replace_file;
use serde::Serialize;

use super::bench::{self, Bench, BenchJson, Measured};
use super::devices;
use super::inspect::{self, KernelJson};
use crate::json;
use crate::text::{self, milliseconds, ms, say};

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
    bench: bench::Flags,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let bench = Bench::new(&flags.bench)?;
    if let Some(path) = &flags.trace {
        bench.workload.model.check_output(path)?;
    }
    if !json {
        print_setting(&bench, flags)?;
    }
    let mut results = Vec::<Measured>::new();
    let mut breakdowns = Vec::new();
    for inputs in &bench.workload.input_sets {
        let measured = bench.measure(inputs)?;
        let breakdown = measure::breakdown(&bench.session, inputs)?;
        if json {
            json::print(&ProfileJson::new(&bench, &measured, &breakdown))?;
        } else {
            if results.is_empty() {
                text::section("Plan")?;
                inspect::print_partition(&bench.workload.model, &bench.session, &measured.timing.report)?;
            }
            print_timing(&measured)?;
            print_kernels(&breakdown, flags.top)?;
        }
        results.push(measured);
        breakdowns.push(breakdown);
    }
    let labels: Vec<String> = results.iter().map(|measured| text::named_shapes(&measured.input_shapes)).collect();
    if !json {
        text::section("Summary")?;
        bench.print_summary(&results)?;
        print_memory(&bench)?;
        for (label, breakdown) in labels.iter().zip(&breakdowns) {
            text::section(format_args!("Diagnosis for {label}"))?;
            text::table("<", breakdown.diagnosis.iter().map(|finding| [finding.clone()]))?;
        }
    }
    if let Some(path) = flags.trace.as_ref().filter(|_| crate::ranks::reports()) {
        let runs = labels.iter().zip(&breakdowns).map(|(label, breakdown)| (&**label, &breakdown.profile));
        replace_file(path, |out| Ok(out.write_all(measure::chrome_trace(runs).as_bytes())?))?;
    }
    Ok(())
}

fn print_setting(bench: &Bench<'_>, flags: &Flags) -> Result<()> {
    let backend = &bench.session.backends()[0];
    let model = &bench.workload.model;
    let [size, weights] = [model.file_bytes(), model.summary().weight_bytes].map(text::bytes);
    devices::describe(&backend.device(), backend.memory())?;
    text::section(format_args!("Model {}", flags.bench.model.model.display()))?;
    let rows = [
        ["size".into(), format!("{size}, with {weights} of weights")],
        ["load time".into(), format!("{} ms", ms(bench.load_time))],
    ];
    Ok(text::table("<<", rows)?)
}

fn print_timing(Measured { input_shapes, timing, .. }: &Measured) -> Result<()> {
    let [mean, min, max, sd] = [timing.mean, timing.min, timing.max, timing.deviation].map(ms);
    text::section(format_args!(
        "{} → {}",
        text::named_shapes(input_shapes),
        text::named_shapes(&timing.output_shapes)
    ))?;
    say!("  mean {mean} ms, min {min} ms, max {max} ms, standard deviation {sd} ms, {:.1} FPS", timing.fps());
    Ok(())
}

fn print_kernels(breakdown: &Breakdown, top: Option<usize>) -> Result<()> {
    let share = |time: Duration| format!("{:.1}%", 100.0 * time.div_duration_f64(breakdown.total));
    let mut kernels: Vec<(usize, &KernelTime)> = (1..).zip(&breakdown.kernels).collect();
    kernels.sort_by_key(|(_, kernel)| Reverse(kernel.time));
    let rows = kernels.iter().take(top.unwrap_or(usize::MAX)).map(|(step, timed)| {
        let [gflops, gbps] = [timed.gflops(), timed.gbps()].map(|rate| format!("{rate:.1}"));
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
    let [total, in_kernels, up, down] = [breakdown.total, in_kernels, breakdown.upload, breakdown.download].map(ms);
    say!("  Of a profiled run's {total} ms: kernels {in_kernels} ms; transfers {up} ms up and {down} ms down");
    Ok(())
}

fn print_memory(bench: &Bench<'_>) -> Result<()> {
    let row =
        |name: String, used, peak| [name, format!("{} in use, {} at the peak", text::bytes(used), text::bytes(peak))];
    let devices = bench.session.backends().iter().filter_map(|backend| {
        let memory = backend.memory();
        memory.used.is_some().then(|| row(backend.device().id, memory.used, memory.peak))
    });
    text::section("Memory afterwards")?;
    Ok(text::table("<<", devices.chain([row("process".into(), measure::resident_memory(), measure::peak_memory())]))?)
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
    fn new(bench: &Bench<'_>, measured: &Measured, breakdown: &'a Breakdown) -> Self {
        let kernel_times = breakdown.kernels.iter().map(|timed| KernelTimeJson {
            kernel: KernelJson::new(&timed.device, &timed.kernel),
            ms: milliseconds(timed.time),
            gflops: timed.gflops(),
            gbps: timed.gbps(),
        });
        Self {
            bench: bench.json(measured),
            kernel_times: kernel_times.collect(),
            profiled_ms: milliseconds(breakdown.total),
            upload_ms: milliseconds(breakdown.upload),
            download_ms: milliseconds(breakdown.download),
            device_memory_bytes: bench.session.backends()[0].memory().used,
            diagnosis: &breakdown.diagnosis,
        }
    }
}
