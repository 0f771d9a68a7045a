//! `ferrule inspect`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ferrule_api::graph::{Dim, Port, Source};
use ferrule_api::runtime::{KernelInfo, Report};
use ferrule_api::{Model, Session, inputs};
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::json;
use crate::text::{self, say};
use crate::workload::Workload;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Draw the graph for Graphviz instead; with --device, coloured by kernel and device
    #[arg(long)]
    dot: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(crate) fn execute(Flags { dot, model: flags }: &Flags, json: bool) -> Result<()> {
    let workload = Workload::load(flags)?;
    if *dot {
        return draw(workload, flags, json);
    }
    // The model is described even if it does not compile, since that is when a description helps most.
    let outcome = compile_if_asked(&workload, flags);
    let compiled = outcome.as_ref().ok().and_then(Option::as_ref);
    if json {
        json::print(&ModelJson::new(&workload.model, compiled.map(|(_, report)| report)))?;
    } else {
        print_model(&workload.model)?;
        if let Some((session, report)) = compiled {
            text::section("Plan")?;
            print_partition(&workload.model, session, report)?;
            print_kernels(report)?;
        }
    }
    outcome?;
    Ok(())
}

fn draw(mut workload: Workload, flags: &ModelFlags, json: bool) -> Result<()> {
    let compiled = compile_if_asked(&workload, flags)?;
    let graph = match workload.model.variants()?.into_iter().next() {
        Some(graph) if workload.input_sets.is_empty() => graph,
        _ => {
            workload.fill_with_defaults()?;
            workload.model.graph(Some(&workload.input_sets.swap_remove(0).into_iter().collect()))?
        }
    };
    let drawing = ferrule_tools::dot(&graph, compiled.as_ref().map(|(_, report)| report));
    if json {
        json::print(&DrawingJson { dot: drawing })?;
    } else {
        for line in drawing.lines() {
            say!("{line}");
        }
    }
    Ok(())
}

/// Compiles the model if the flags ask for a device.
///
/// The given inputs select the variant. Without any, random inputs do so if the model's graph depends on its inputs.
fn compile_if_asked(workload: &Workload, flags: &ModelFlags) -> Result<Option<(Session, Report)>> {
    if !flags.device.asks_for_a_device() {
        return Ok(None);
    }
    let (session, _) = workload.compile(&flags.device)?;
    if let Some(inputs) = workload.input_sets.first() {
        session.run(inputs.clone())?;
    } else if session.report().is_none() {
        session.run(inputs::random(&workload.model, &[], Vec::new())?)?;
    }
    let report = session.report().context("the model was not compiled")?;
    Ok(Some((session, report)))
}

fn print_model(model: &Model) -> Result<()> {
    let summary = model.summary();
    let signature = model.signature();
    let (defaults, inputs): (Vec<Port>, Vec<Port>) = signature.inputs.into_iter().partition(|port| port.optional);
    for (title, ports) in [("Inputs", inputs), ("Outputs", signature.outputs), ("Inputs with defaults", defaults)] {
        if !ports.is_empty() {
            say!("{title}");
            text::table("<<", ports.iter().map(|port| [port.name.clone(), port.to_string()]))?;
        }
    }
    let opsets: Vec<String> =
        summary.opsets.iter().map(|(domain, version)| format!("{domain} {version}").trim().into()).collect();
    say!("Model");
    let rows = [
        ["producer".into(), summary.producer.clone()],
        ["opset".into(), opsets.join(", ")],
        ["weights".into(), text::bytes(summary.weight_bytes)],
        ["nodes".into(), summary.nodes.to_string()],
        ["operators".into(), text::operators(&summary.operators)],
        [
            "unsupported".into(),
            if summary.unsupported.is_empty() { "nothing".into() } else { summary.unsupported.join(", ") },
        ],
    ];
    text::table("<<", rows.into_iter().filter(|[_, value]| !value.trim().is_empty()))?;
    if !summary.functions.is_empty() {
        say!("Module");
        let rows = [
            ["functions".into(), summary.functions.join(", ")],
            ["variants".into(), summary.variants.to_string()],
            ["tuning results".into(), summary.tunings.to_string()],
        ];
        text::table("<<", rows)?;
    }
    Ok(())
}

/// Prints how the model is partitioned over the devices.
pub(super) fn print_partition(model: &Model, session: &Session, report: &Report) -> Result<()> {
    let backends: Vec<String> = session.backends().iter().map(|backend| backend.device().id).collect();
    let route: Vec<&str> = report.splits.iter().map(|partition| &*partition.device.id).collect();
    let rows = [
        ["backends".into(), backends.join(", then ")],
        ["nodes".into(), model.summary().nodes.to_string()],
        ["kernels".into(), report.kernels().to_string()],
        ["splits".into(), format!("{} ({})", route.len(), route.join(" → "))],
        [format!("operators on {}", backends[0]), text::operators(&report.primary_operators())],
        ["CPU-only operators".into(), text::operators(&report.fallback_operators())],
    ];
    Ok(text::table("<<", rows)?)
}

fn kernels(report: &Report) -> impl Iterator<Item = (&String, &KernelInfo)> {
    report.splits.iter().flat_map(|partition| partition.kernels.iter().map(|kernel| (&partition.device.id, kernel)))
}

fn print_kernels(report: &Report) -> Result<()> {
    text::section("Kernels")?;
    let rows =
        kernels(report).map(|(device, kernel)| [device.clone(), kernel.name.clone(), text::nodes(&kernel.origins)]);
    Ok(text::headed_table("<<<", ["device", "kernel", "source nodes"], rows)?)
}

#[derive(Serialize)]
struct DrawingJson {
    dot: String,
}

#[derive(Serialize)]
struct ModelJson<'a> {
    inputs: Vec<PortJson>,
    outputs: Vec<PortJson>,
    opsets: &'a BTreeMap<String, i64>,
    weight_bytes: u64,
    nodes: usize,
    operators: &'a BTreeMap<String, usize>,
    unsupported: &'a [String],
    module: Option<ModuleJson<'a>>,
    /// Its keys are absent unless the model was compiled.
    #[serde(flatten)]
    plan: Option<PlanJson<'a>>,
}

#[derive(Serialize)]
struct ModuleJson<'a> {
    functions: &'a [String],
    variants: usize,
    tunings: usize,
}

#[derive(Serialize)]
struct PlanJson<'a> {
    kernels: usize,
    splits: usize,
    cpu_only_ops: BTreeMap<String, usize>,
    plan: Vec<KernelJson<'a>>,
}

#[derive(Serialize)]
pub(super) struct KernelJson<'a> {
    name: &'a str,
    device: &'a str,
    nodes: Vec<&'a str>,
}

#[derive(Serialize)]
struct PortJson {
    name: String,
    #[serde(rename = "type")]
    dtype: Option<String>,
    shape: Option<Vec<DimJson>>,
    optional: bool,
    sequence: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum DimJson {
    Size(usize),
    Label(String),
}

impl<'a> ModelJson<'a> {
    fn new(model: &'a Model, report: Option<&'a Report>) -> Self {
        let summary = model.summary();
        let signature = model.signature();
        let module = ModuleJson { functions: &summary.functions, variants: summary.variants, tunings: summary.tunings };
        Self {
            inputs: signature.inputs.iter().map(PortJson::new).collect(),
            outputs: signature.outputs.iter().map(PortJson::new).collect(),
            opsets: &summary.opsets,
            weight_bytes: summary.weight_bytes,
            nodes: summary.nodes,
            operators: &summary.operators,
            unsupported: &summary.unsupported,
            module: if summary.functions.is_empty() { None } else { Some(module) },
            plan: report.map(PlanJson::new),
        }
    }
}

impl<'a> PlanJson<'a> {
    fn new(report: &'a Report) -> Self {
        Self {
            kernels: report.kernels(),
            splits: report.splits.len(),
            cpu_only_ops: report.fallback_operators(),
            plan: kernels(report).map(|(device, kernel)| KernelJson::new(device, kernel)).collect(),
        }
    }
}

impl<'a> KernelJson<'a> {
    pub(super) fn new(device: &'a str, kernel: &'a KernelInfo) -> Self {
        Self { name: &kernel.name, device, nodes: kernel.origins.iter().map(|node| node.name()).collect() }
    }
}

impl PortJson {
    fn new(port: &Port) -> Self {
        let dim = |dim: &Dim| match dim {
            Dim::Fixed(size) => DimJson::Size(*size),
            Dim::Free(label) => DimJson::Label(label.clone()),
        };
        Self {
            name: port.name.clone(),
            dtype: port.dtype.map(|dtype| dtype.to_string()),
            shape: port.shape.as_ref().map(|shape| shape.iter().map(dim).collect()),
            optional: port.optional,
            sequence: port.sequence,
        }
    }
}
