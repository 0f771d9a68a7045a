//! `ferrule run`.

use std::path::PathBuf;

use anyhow::Result;
use ferrule_api::{Outputs, Stream, Tensor, inputs};
use serde_json::json;

use crate::flags::ModelFlags;
use crate::text::{self, say};
use crate::workload::{Workload, remark_on_fallbacks};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Write all outputs (.npz, .safetensors) or the only one (.npy, a picture) instead of a summary
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(crate) fn execute(Flags { output, model: flags }: &Flags, json: bool) -> Result<()> {
    if flags.data.len() > 1 && flags.stream.state.is_empty() || flags.shape.len() > 1 {
        crate::wrong_usage(
            "run takes one --shape (commas join those of several inputs), and several --data only with --state",
        );
    }
    let workload = Workload::load(flags)?;
    if let Some(path) = output {
        workload.model.check_output(path)?;
    }
    let (session, _) = workload.compile(&flags.device)?;
    let mut stream = Stream::new(&session, &flags.stream.state)?;
    let mut steps = workload.input_sets.into_iter();
    let first = stream.run(inputs::with_initial_state(&stream, steps.next().unwrap_or_default())?)?;
    let outputs = steps.try_fold(first, |_, inputs| stream.run(inputs))?.to_host()?;
    remark_on_fallbacks(&session.report().unwrap_or_default());
    let device = session.backends()[0].device().id;
    if let Some(path) = output.as_ref().filter(|_| crate::ranks::reports()) {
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

/// The least, the mean and the greatest of the elements that are not NaN, and how many are.
fn statistics(tensor: &Tensor) -> ([f64; 3], usize) {
    let numbers = tensor.scalars().map(|value| value.to_f64()).filter(|value| !value.is_nan());
    let min = numbers.clone().fold(f64::NAN, f64::min);
    let max = numbers.clone().fold(f64::NAN, f64::max);
    let count = numbers.clone().count();
    ([min, numbers.sum::<f64>() / count as f64, max], tensor.len() - count)
}

fn print_summary(outputs: &Outputs, device: &str) -> Result<()> {
    say!("ran on {device}");
    for (name, tensor) in outputs.iter() {
        say!("{name}: {tensor}");
        if tensor.len() > 1 {
            let (figures, nans) = statistics(tensor);
            let [min, mean, max] = figures.map(|figure| figure as f32);
            say!(
                "  min {min:?}, mean {mean:?}, max {max:?}{}",
                if nans > 0 { format!(", {nans} NaN") } else { "".into() }
            );
        }
    }
    Ok(())
}

fn print_json(outputs: &Outputs, device: &str) -> Result<()> {
    for (name, tensor) in outputs.iter() {
        let ([min, mean, max], nans) = statistics(tensor);
        text::json(json!({
            "name": name,
            "type": tensor.dtype().to_string(),
            "shape": **tensor.shape(),
            "min": min,
            "mean": mean,
            "max": max,
            "nans": nans,
            "device": device,
        }))?;
    }
    Ok(())
}
