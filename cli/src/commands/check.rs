//! `ferrule check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferrule_tools::check::{self, CheckOptions, Status};
use serde::Serialize;

use crate::flags::{DeviceFlags, StreamFlags, parse_tolerance};
use crate::json;
use crate::text::{self, say};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A case (model.onnx or model.ferrule, and test_data_set_N), or a folder of cases
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// The absolute tolerance of each element [default: that of the case's data.json, else 1e-7]
    #[arg(long, value_parser = parse_tolerance)]
    atol: Option<f64>,
    /// The relative tolerance of each element [default: that of data.json, else 1e-3]
    #[arg(long, value_parser = parse_tolerance)]
    rtol: Option<f64>,
    /// The relative tolerance of each output's norm [default: that of data.json, else none]
    #[arg(long, value_parser = parse_tolerance)]
    l2: Option<f64>,
    #[command(flatten)]
    stream: StreamFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct CaseJson<'a> {
    case: &'a str,
    status: String,
    message: &'a str,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let backends = flags.device.backends()?;
    let mut options = CheckOptions::default();
    options.session = flags.device.exact_options();
    options.state = flags.stream.state.clone();
    options.tolerance.atol = flags.atol;
    options.tolerance.rtol = flags.rtol;
    options.l2 = flags.l2;

    let mut statuses = Vec::new();
    for case in flags.folders.iter().flat_map(check::cases) {
        let result = check::run(&case, &backends, &options);
        let case = &result.case;
        let status = result.status;
        let message = &result.message;
        if json {
            json::print(&CaseJson { case, status: status.to_string(), message })?;
        } else {
            say!("{status:12} {case}{}{message}", if message.is_empty() { "" } else { ": " });
        }
        if !result.fallbacks.is_empty() {
            text::eprint_line(format_args!("note: {case} fell back for {}", text::operators(&result.fallbacks)));
        }
        statuses.push(status);
    }
    let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
    let passed = count(Status::Pass);
    let wrong = count(Status::Wrong);
    let unsupported = count(Status::Unsupported);
    let errors = count(Status::Error);
    let summary = format!("{passed} of {} cases pass on {}", statuses.len(), backends[0].device().id);
    ensure!(passed == statuses.len(), "{summary} (wrong: {wrong}, unsupported: {unsupported}, error: {errors})");
    if !json {
        say!("{summary}");
    }
    Ok(())
}
