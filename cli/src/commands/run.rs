//! `ferrule run`.

use std::path::PathBuf;

use anyhow::Result;
use ferrule_api::{DType, Outputs, Tensor, inputs};
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::json;
use crate::text::{self, say};
use crate::workload::{Workload, note_fallbacks};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Write all outputs (.npz, .safetensors) or the only one (.npy, an image) instead of a summary
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(crate) fn execute(Flags { output, model: flags }: &Flags, json: bool) -> Result<()> {
    if flags.data.len() > 1 && flags.stream.state.is_empty() || flags.shape.len() > 1 {
        crate::usage_error(
            "run takes one --shape (commas join those of several inputs), and several --data only with --state",
        );
    }
    let workload = Workload::load(flags)?;
    if let Some(path) = output {
        workload.model.check_output(path)?;
    }
    let (session, _) = workload.compile(&flags.device)?;
    let mut stream = crate::ranks::stream(&session, &workload.state)?;
    let mut steps = workload.input_sets.into_iter();
    let mut outputs = stream.run(inputs::with_initial_state(&stream, steps.next().unwrap_or_default())?)?;
    for inputs in steps {
        outputs = stream.run(inputs)?;
    }
    if !crate::ranks::is_root() && workload.state.is_empty() {
        return Ok(());
    }
    let outputs = outputs.to_host()?;
    note_fallbacks(&session.report().unwrap_or_default());
    let device = session.backends()[0].device().id;
    if let Some(path) = output
        && crate::ranks::is_root()
    {
        ferrule_tools::write_outputs(path, &outputs, &flags.normalization()?)?;
    }
    match output {
        _ if json => print_json(&outputs, &device)?,
        Some(path) => {
            let shapes: Vec<_> = outputs.iter().map(|(name, tensor)| (name.into(), tensor.shape().clone())).collect();
            say!("ran on {device} and wrote {}: {}", path.display(), text::named_shapes(&shapes));
        }
        None => print_summary(&outputs, &device)?,
    }
    Ok(())
}

/// Describes the elements of a tensor that are not NaN, and counts those that are.
#[derive(Serialize)]
struct Statistics {
    min: f64,
    mean: f64,
    max: f64,
    nans: usize,
}

impl Statistics {
    fn of(tensor: &Tensor) -> Self {
        let numbers = tensor.scalars().map(|value| value.to_f64()).filter(|value| !value.is_nan());
        let count = numbers.clone().count();
        Self {
            min: numbers.clone().fold(f64::NAN, f64::min),
            mean: numbers.clone().sum::<f64>() / count as f64,
            max: numbers.fold(f64::NAN, f64::max),
            nans: tensor.len() - count,
        }
    }
}

fn print_summary(outputs: &Outputs, device: &str) -> Result<()> {
    say!("ran on {device}");
    for (name, tensor) in outputs.iter() {
        say!("{name}: {tensor:?}");
        if tensor.len() > 1 && tensor.dtype() != DType::String {
            let Statistics { min, mean, max, nans } = Statistics::of(tensor);
            let nans = if nans > 0 { format!(", {nans} NaN") } else { String::new() };
            say!("  min {:?}, mean {:?}, max {:?}{nans}", min as f32, mean as f32, max as f32);
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct OutputJson<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    dtype: String,
    shape: &'a [usize],
    #[serde(flatten)]
    statistics: Option<Statistics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    strings: Option<Vec<&'a str>>,
    device: &'a str,
}

fn print_json(outputs: &Outputs, device: &str) -> Result<()> {
    for (name, tensor) in outputs.iter() {
        let dtype = tensor.dtype().to_string();
        let strings = tensor.strings().ok().map(Iterator::collect);
        let statistics = strings.is_none().then(|| Statistics::of(tensor));
        json::print(&OutputJson { name, dtype, shape: tensor.shape(), statistics, strings, device })?;
    }
    Ok(())
}
