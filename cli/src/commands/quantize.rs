//! `ferrule quantize`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::text::{self, say};
use crate::workload::Workload;
use crate::{download, json};

/// How many of the worst tensors are listed.
const LISTED: usize = 5;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// For a checkpoint, a GGUF type such as Q8_0, Q4_0 or Q4_K_M. For an ONNX model: q4 or q8 for the weights, or int8 for
    /// the activations too, which are calibrated on --data
    #[arg(long, value_name = "TYPE")]
    to: String,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct QuantizedJson {
    file: String,
    bytes: u64,
    /// The norm of all weights' errors, over that of the weights.
    weight_error: f64,
    tensors: Vec<ErrorJson>,
    /// For the inputs that were given.
    outputs: Vec<ErrorJson>,
}

#[derive(Serialize)]
struct ErrorJson {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    relative_error: f64,
    /// The sums of the squares of the errors, and of the values.
    #[serde(skip)]
    sums: [f64; 2],
}

impl ErrorJson {
    fn new(name: String, type_name: String, sums: [f64; 2]) -> Self {
        Self { name, type_name, relative_error: relative_error(sums), sums }
    }
}

fn relative_error([squared_errors, squares]: [f64; 2]) -> f64 {
    (squared_errors / squares.max(f64::MIN_POSITIVE)).sqrt()
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let [mut tensors, outputs] = quantize(flags)?;
    let total = [0, 1].map(|index| tensors.iter().map(|tensor| tensor.sums[index]).sum());
    let weight_error = relative_error(total);
    let bytes = flags.output.metadata()?.len();
    let file = flags.output.display().to_string();
    if json {
        return Ok(json::print(&QuantizedJson { file, bytes, weight_error, tensors, outputs })?);
    }
    say!("wrote {file} ({}); the weights' relative error is {:.3}%", text::bytes(bytes), 100.0 * weight_error);
    tensors.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));
    tensors.truncate(LISTED);
    for (heading, errors) in [("worst weights", tensors), ("outputs", outputs)] {
        let row = |error: ErrorJson| [error.name, error.type_name, format!("{:.3}%", 100.0 * error.relative_error)];
        if !errors.is_empty() {
            text::headed_table("<<>", [heading, "type", "relative error"], errors.into_iter().map(row))?;
        }
    }
    Ok(())
}

/// The errors of the weights, and those of the outputs.
fn quantize(flags: &Flags) -> Result<[Vec<ErrorJson>; 2]> {
    #[cfg(feature = "llm")]
    if flags.output.extension().is_some_and(|extension| extension == "gguf") {
        return quantize_checkpoint(&download::language_model(&flags.model.model)?, flags);
    }
    let path = download::any_model(&flags.model.model)?;
    #[cfg(feature = "llm")]
    if ferrule_api::llm::Checkpoint::is_at(&path) {
        return quantize_checkpoint(&path, flags);
    }
    quantize_onnx(&path, flags)
}

#[cfg(feature = "llm")]
fn quantize_checkpoint(path: &Path, flags: &Flags) -> Result<[Vec<ErrorJson>; 2]> {
    use ferrule_api::llm::{self, Checkpoint, TensorError};

    let quantization = flags.to.parse()?;
    let is_other = path.is_file() && !Checkpoint::is_at(path);
    ensure!(!is_other, "{} is no GGUF file or safetensors checkpoint, so it cannot become GGUF", path.display());
    let bar = indicatif::ProgressBar::no_length();
    let errors = llm::quantize(&Checkpoint::open(path)?, quantization, &flags.output, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let described = |error: TensorError| {
        ErrorJson::new(error.name, error.tensor_type.to_string(), [error.squared_errors, error.squares])
    };
    Ok([errors?.into_iter().map(described).collect(), Vec::new()])
}

fn quantize_onnx(path: &Path, flags: &Flags) -> Result<[Vec<ErrorJson>; 2]> {
    use ferrule_tools::quantize::{Deviation, Target};

    let (target, type_name) = match flags.to.to_lowercase().as_str() {
        "q4" | "q4_0" | "int4" | "4" | "4bit" | "4-bit" => (Target::Weights4, "q4"),
        "q8" | "q8_0" | "8" | "8bit" | "8-bit" => (Target::Weights8, "q8"),
        "int8" | "i8" => (Target::Int8, "int8"),
        other => bail!("an ONNX model cannot become {other}, only q4, q8 or int8"),
    };
    let Workload { model, input_sets, .. } = Workload::read(path, &flags.model)?;
    let has_files = !flags.model.data.is_empty() || !flags.model.input.is_empty();
    ensure!(has_files || target != Target::Int8, "int8 is calibrated on real inputs: give some with --data");
    let device = &flags.model.device;
    let report = ferrule_tools::quantize::quantize(
        &model,
        target,
        &input_sets,
        &device.backends()?,
        &device.options(),
        &flags.output,
    )?;
    let described = |deviations: Vec<Deviation>, type_name: &str| {
        let each = |own: Deviation| ErrorJson::new(own.name, type_name.into(), [own.squared_errors, own.squares]);
        deviations.into_iter().map(each).collect()
    };
    Ok([described(report.weights, type_name), described(report.outputs, "")])
}
