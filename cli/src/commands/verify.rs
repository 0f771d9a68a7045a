//! `ferrule verify`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ferrule_api::verify::{self, Comparison, Fault, Finding, Tolerance, Verification};
use serde::Serialize;

use crate::flags::{ModelFlags, parse_tolerance};
use crate::json::{self, OrderedMap};
use crate::text::{self, say};
use crate::workload::{Workload, note_fallbacks};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// A new or empty folder for the failing part, as a case for `ferrule check` [default: failing-case-N]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The absolute tolerance of each element [default: 0]
    #[arg(long, value_parser = parse_tolerance)]
    atol: Option<f64>,
    /// The tolerance relative to an element's size plus its tensor's RMS [default: by type, 2e-4 for f32]
    #[arg(long, value_parser = parse_tolerance)]
    rtol: Option<f64>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(crate) fn execute(Flags { output, atol, rtol, model: flags }: &Flags, json: bool) -> Result<()> {
    if !flags.stream.state.is_empty() {
        crate::usage_error("verify checks single runs, so it takes no --state");
    }
    if let Some(folder) = output {
        let is_free = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, "{}: --output must be a new or empty folder", folder.display());
    }
    let mut workload = Workload::load(flags)?;
    workload.fill_with_defaults()?;
    let backends = flags.device.backends()?;
    let options = flags.device.exact_options();
    let mut tolerance = Tolerance::default();
    tolerance.atol = *atol;
    tolerance.rtol = *rtol;
    let model = Arc::new(workload.model);
    let device = backends[0].device().id;

    for inputs in &workload.input_sets {
        let result = verify::verify(model.clone(), inputs, &backends, &options, tolerance)?;
        note_fallbacks(&result.report);
        let fault = if let Finding::Fault(fault) = &result.finding { Some(&**fault) } else { None };
        let folder = output.clone().unwrap_or_else(unused_folder);
        // The finding is shown even if its case cannot be written.
        let mut case = None;
        let mut written = Ok(());
        if let Some(fault) = fault
            && crate::ranks::is_root()
        {
            written = ferrule_tools::check::write_case(fault, &folder);
            if written.is_ok() {
                case = Some(&*folder);
            }
        }
        if json {
            json::print(&VerificationJson::new(&result, fault, case, &device))?;
        } else {
            print(&result, case, &device)?;
        }
        written?;
        match (fault, &result.finding) {
            (Some(fault), _) => bail!("{device} differs from the reference interpreter at {}", fault.origins[0]),
            (_, Finding::Agrees | Finding::Rounding { .. }) => {}
            _ => bail!("{device} differs from the reference interpreter"),
        }
    }
    Ok(())
}

fn unused_folder() -> PathBuf {
    let mut names = (1..=u32::MAX).map(|number| PathBuf::from(format!("failing-case-{number}")));
    names.find(|path| !path.exists()).unwrap_or_default()
}

fn print(result: &Verification, case: Option<&Path>, device: &str) -> Result<()> {
    let row = |(name, output): &(String, Comparison)| {
        [name.clone(), format!("{:.1e}", output.error), output.difference.clone().unwrap_or("agrees".into())]
    };
    match &result.failure {
        Some(failure) => say!("{device} fails where the interpreter does not: {failure}"),
        None => text::headed_table("<><", ["output", "error", "verdict"], result.outputs.iter().map(row))?,
    }
    match &result.finding {
        Finding::Agrees => say!("{device} agrees with the reference interpreter"),
        Finding::Rounding { first } => say!(
            "{device} agrees with the reference interpreter step by step. The outputs differ because values close to \
             a rounding step fall on its other side, first in {first}"
        ),
        Finding::Fault(fault) => {
            say!("The first node that differs is {}", fault.origins[0]);
            let mut rows = vec![
                ["operation".into(), fault.node.clone()],
                ["difference".into(), fault.difference.clone()],
                ["introduced by".into(), fault.cause.to_string()],
                ["smallest failing part".into(), text::nodes(&fault.source_nodes())],
            ];
            if let Some(case) = case {
                rows.push(["to run it alone".into(), format!("ferrule check {} --device {device}", case.display())]);
            }
            text::table("<<", rows)?;
        }
        _ => say!("No part of the model goes wrong by itself, so the fault may depend on timing or on memory"),
    }
    Ok(())
}

#[derive(Serialize)]
struct VerificationJson<'a> {
    device: &'a str,
    status: &'a str,
    outputs: OrderedMap<ComparisonJson<'a>>,
    failure: Option<&'a str>,
    node: Option<&'a str>,
    operator: Option<&'a str>,
    difference: Option<&'a str>,
    cause: Option<String>,
    case: Option<String>,
}

#[derive(Serialize)]
struct ComparisonJson<'a> {
    error: f64,
    difference: Option<&'a str>,
}

impl<'a> VerificationJson<'a> {
    fn new(result: &'a Verification, fault: Option<&'a Fault>, case: Option<&Path>, device: &'a str) -> Self {
        let (status, node) = match &result.finding {
            Finding::Agrees => ("pass", None),
            Finding::Rounding { first } => ("rounding", Some(first)),
            _ => ("wrong", fault.map(|fault| &fault.origins[0])),
        };
        let outputs = result.outputs.iter().map(|(name, output)| {
            (name, ComparisonJson { error: output.error, difference: output.difference.as_deref() })
        });
        Self {
            device,
            status,
            outputs: outputs.collect(),
            failure: result.failure.as_deref(),
            node: node.map(|node| node.name()),
            operator: node.map(|node| node.operator()),
            difference: fault.map(|fault| fault.difference.as_str()),
            cause: fault.map(|fault| fault.cause.to_string()),
            case: case.map(|case| case.to_string_lossy().into()),
        }
    }
}
