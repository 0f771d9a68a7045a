//! `ferrule devices`.

use anyhow::Result;
use ferrule_api::runtime::{DeviceInfo, DeviceKind, Memory};
use serde::Serialize;

use crate::json;
use crate::text::{self, say};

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

pub(crate) fn execute(json: bool) -> Result<()> {
    for device in ferrule_api::devices() {
        match device {
            Ok((device, memory)) if json => json::print(&DeviceJson {
                device: &device.id,
                name: &device.name,
                kind: kind(&device),
                features: &device.features,
                f16: device.f16,
                f64: device.f64,
                free_memory_bytes: memory.free,
                total_memory_bytes: memory.total,
            })?,
            Ok((device, memory)) => describe(&device, memory)?,
            Err(unavailable) if json => text::eprint_line(unavailable),
            Err(unavailable) => say!("{unavailable}"),
        }
    }
    Ok(())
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
