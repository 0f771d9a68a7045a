//! `ferrule devices`.

use std::env::consts::{ARCH, OS};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use ferrule_api::Backend;
use ferrule_api::runtime::suite::Suite;
use ferrule_api::runtime::{DeviceInfo, DeviceKind, Memory};
use serde::Serialize;

use crate::json;
use crate::text::{self, say};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Test devices against the reference interpreter, and print a report to send with a bug
    #[arg(long)]
    pub(crate) check: bool,
    /// The device to test [default: each real GPU, or else the CPU]
    #[arg(long, requires = "check")]
    pub(crate) device: Option<String>,
    /// The families of tests, separated by commas [default: all]
    #[arg(long, requires = "check", value_delimiter = ',', value_parser = PossibleValuesParser::new(Suite::families()))]
    pub(crate) only: Vec<String>,
}

#[derive(Serialize)]
struct FamilyJson<'a> {
    device: &'a str,
    family: &'a str,
    seconds: f64,
    failures: Vec<&'a str>,
}

#[derive(Serialize)]
struct DeviceJson<'a> {
    device: &'a str,
    name: &'a str,
    kind: &'a str,
    features: &'a [String],
    f16: bool,
    f64: bool,
    free_memory_bytes: Option<u64>,
    total_memory_bytes: Option<u64>,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    if flags.check {
        return check(flags, json);
    }
    for device in ferrule_api::devices() {
        match device {
            Ok((device, memory)) => print(&device, memory, json)?,
            Err(unavailable) if json => text::eprint_line(unavailable),
            Err(unavailable) => say!("{unavailable}"),
        }
    }
    Ok(())
}

fn print(device: &DeviceInfo, memory: Memory, json: bool) -> Result<()> {
    if !json {
        return describe(device, memory);
    }
    json::print(&DeviceJson {
        device: &device.id,
        name: &device.name,
        kind: kind(device),
        features: &device.features,
        f16: device.f16,
        f64: device.f64,
        free_memory_bytes: memory.free,
        total_memory_bytes: memory.total,
    })?;
    Ok(())
}

fn check(flags: &Flags, json: bool) -> Result<()> {
    if !json {
        say!("ferrule {} on {OS} ({ARCH})", env!("CARGO_PKG_VERSION"));
    }
    let mut problems = Vec::new();
    for name in flags.device.clone().map_or_else(devices_to_check, |name| vec![name]) {
        match ferrule_api::backends(&name, None) {
            Ok(backends) => problems.extend(check_device(&backends[0], &flags.only, json)?),
            Err(error) => problems.push(error.to_string()),
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    Ok(())
}

fn devices_to_check() -> Vec<String> {
    let devices = ferrule_api::devices().into_iter().flatten().map(|(device, _)| device);
    let gpus = devices.filter(|device| matches!(device.kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu));
    let names: Vec<String> = gpus.map(|gpu| gpu.id).collect();
    if names.is_empty() { vec!["cpu".into()] } else { names }
}

/// Prints the result of each family as it ends. Says which have failed, if any have.
fn check_device(backend: &Arc<dyn Backend>, only: &[String], json: bool) -> Result<Option<String>> {
    let device = backend.device();
    print(&device, backend.memory(), json)?;
    let mut failed = Vec::new();
    for family in Suite::families().filter(|family| only.is_empty() || only.iter().any(|name| name == family)) {
        let started = Instant::now();
        let suite = Suite::new(backend.clone());
        // Some cases assert, and the report goes on after those too.
        let outcome = thread::Builder::new().spawn(move || suite.run(family))?.join();
        let failures = outcome.unwrap_or_else(|_| Err("an assertion failed".into())).err().unwrap_or_default();
        let seconds = started.elapsed().as_secs_f64();
        if json {
            json::print(&FamilyJson { device: &device.id, family, seconds, failures: failures.lines().collect() })?;
        } else {
            say!("  {family:14} {:6} {seconds:6.1} s", if failures.is_empty() { "ok" } else { "FAILED" });
            for failure in failures.lines() {
                say!("    {failure}");
            }
        }
        if !failures.is_empty() {
            failed.push(family);
        }
    }
    Ok(if failed.is_empty() { None } else { Some(format!("{} fails {}", device.id, failed.join(", "))) })
}

fn kind(device: &DeviceInfo) -> &'static str {
    match device.kind {
        DeviceKind::Cpu => "CPU",
        DeviceKind::DiscreteGpu => "discrete GPU",
        DeviceKind::IntegratedGpu => "integrated GPU",
        DeviceKind::SoftwareGpu => "software GPU",
        _ => "other",
    }
}

pub(super) fn describe(device: &DeviceInfo, memory: Memory) -> Result<()> {
    let yes_or_no = |has| if has { "yes" } else { "no" };
    say!("{}: {} ({})", device.id, device.name, kind(device));
    let rows = [
        ["memory".into(), format!("{} free of {} total", text::bytes(memory.free), text::bytes(memory.total))],
        ["features".into(), device.features.join(", ")],
        ["types".into(), format!("f16: {}, f64: {}", yes_or_no(device.f16), yes_or_no(device.f64))],
    ];
    Ok(text::table("<<", rows.into_iter().filter(|[_, value]| !value.is_empty()))?)
}
