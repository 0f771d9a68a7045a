//! `ferrule inspect`.

use anyhow::{Context, Result};
use ferrule_api::graph::{Dim, Port, Source};
use ferrule_api::runtime::{KernelInfo, Report};
use ferrule_api::{Model, Session, inputs};
use serde_json::{Value, json};

use crate::flags::ModelFlags;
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
    // What the file says is shown even if the model does not compile: that is when it is most wanted.
    let compiled = flags.device.asks_for_a_device().then(|| compile(&workload, flags)).transpose();
    let compiled_ok = compiled.as_ref().ok().and_then(Option::as_ref);
    if json {
        let mut object = model_json(&workload.model);
        if let Some((_, report)) = compiled_ok {
            add_plan(&mut object, report);
        }
        text::json(object)?;
    } else {
        print_model(&workload.model)?;
        if let Some((session, report)) = compiled_ok {
            text::section("Plan")?;
            print_partition(&workload.model, session, report)?;
            print_kernels(report)?;
        }
    }
    compiled.map(drop)
}

fn draw(mut workload: Workload, flags: &ModelFlags, json: bool) -> Result<()> {
    let compiled = flags.device.asks_for_a_device().then(|| compile(&workload, flags)).transpose()?;
    let graph = match workload.model.variants()?.into_iter().next() {
        Some(graph) if workload.input_sets.is_empty() => graph,
        _ => {
            workload.fill_with_defaults()?;
            workload.model.graph(Some(&workload.input_sets.swap_remove(0).into_iter().collect()))?
        }
    };
    let drawing = ferrule_tools::dot(&graph, compiled.as_ref().map(|(_, report)| report));
    if json {
        text::json(json!({"dot": drawing}))?;
    } else {
        drawing.lines().try_for_each(text::report)?;
    }
    Ok(())
}

/// Inputs that were given choose the variant. Random ones do where the model has no general form.
fn compile(workload: &Workload, flags: &ModelFlags) -> Result<(Session, Report)> {
    let (session, _) = workload.compile(&flags.device)?;
    if let Some(inputs) = workload.input_sets.first() {
        session.run(inputs.clone())?;
    } else if session.report().is_none() {
        session.run(inputs::random(&workload.model, &[], Vec::new())?)?;
    }
    let report = session.report().context("the model was not compiled")?;
    Ok((session, report))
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

/// Which device runs what.
pub(super) fn print_partition(model: &Model, session: &Session, report: &Report) -> Result<()> {
    let backends: Vec<String> = session.backends().iter().map(|backend| backend.device().id).collect();
    let route: Vec<&str> = report.splits.iter().map(|split| &*split.device.id).collect();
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
    report.splits.iter().flat_map(|split| split.kernels.iter().map(|kernel| (&split.device.id, kernel)))
}

fn print_kernels(report: &Report) -> Result<()> {
    text::section("Kernels")?;
    let rows =
        kernels(report).map(|(device, kernel)| [device.clone(), kernel.name.clone(), text::nodes(&kernel.origins)]);
    Ok(text::headed_table("<<<", ["device", "kernel", "source nodes"], rows)?)
}

fn model_json(model: &Model) -> Value {
    let summary = model.summary();
    let signature = model.signature();
    json!({
        "inputs": signature.inputs.iter().map(port_json).collect::<Value>(),
        "outputs": signature.outputs.iter().map(port_json).collect::<Value>(),
        "opsets": summary.opsets,
        "weight_bytes": summary.weight_bytes,
        "nodes": summary.nodes,
        "operators": summary.operators,
        "unsupported": summary.unsupported,
        "module": (!summary.functions.is_empty()).then(|| {
            json!({"functions": summary.functions, "variants": summary.variants, "tunings": summary.tunings})
        }),
    })
}

fn port_json(port: &Port) -> Value {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Free(label) => json!(label),
    };
    json!({
        "name": port.name,
        "type": port.dtype.map(|dtype| dtype.to_string()),
        "shape": port.shape.as_ref().map(|shape| shape.iter().map(size).collect::<Value>()),
        "optional": port.optional,
        "sequence": port.sequence,
    })
}

pub(super) fn kernel_json(device: &str, kernel: &KernelInfo) -> Value {
    let nodes: Vec<&str> = kernel.origins.iter().map(|node| node.name()).collect();
    json!({"name": kernel.name, "device": device, "nodes": nodes})
}

fn add_plan(object: &mut Value, report: &Report) {
    object["kernels"] = json!(report.kernels());
    object["splits"] = json!(report.splits.len());
    object["cpu_only_ops"] = json!(report.fallback_operators());
    object["plan"] = kernels(report).map(|(device, kernel)| kernel_json(device, kernel)).collect();
}
