//! Quantising an ONNX model: calibration before, and a comparison with the original afterwards.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ferrule_api::inputs::Inputs;
pub use ferrule_api::onnx::Deviation;
use ferrule_api::onnx::Quantization;
use ferrule_api::{Backend, DType, Error, Model, Options, Result, Session, Tensor, onnx_error};

/// What an ONNX model becomes. See [`Quantization`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Weights of 4 bits.
    Weights4,
    /// Weights of 8 bits.
    Weights8,
    /// Weights and activations of 8 bits. An activation's range is the widest that it has for the given inputs.
    Int8,
}

/// The error that quantising has caused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// In each weight.
    pub weights: Vec<Deviation>,
    /// In each float output whose shape has stayed, over all the given inputs.
    pub outputs: Vec<Deviation>,
}

/// Writes `model` to `path` in a quantised form, and runs both on the `input_sets`.
pub fn quantize(
    model: &Model,
    target: Target,
    input_sets: &[Inputs],
    backends: &[Arc<dyn Backend>],
    options: &Options,
    path: &Path,
) -> Result<Report> {
    model.check_output(path)?;
    let onnx = model.onnx()?;
    let session = |model: Model| Session::new(model, backends.to_vec(), options.clone());
    let quantization = match target {
        Target::Weights4 => Quantization::Weights(4),
        Target::Weights8 => Quantization::Weights(8),
        Target::Int8 if input_sets.is_empty() => return Err(Error::Input("int8 needs inputs to calibrate on".into())),
        Target::Int8 => {
            let names = onnx.activations();
            if names.is_empty() {
                return Err(Error::Unsupported("the model has no convolution or product with f32 weights".into()));
            }
            let mut probe = model.clone();
            probe.select_outputs(&names)?;
            Quantization::Int8(ranges(&session(probe)?, input_sets)?)
        }
    };
    let weights = onnx.save_quantized(path, &quantization).map_err(onnx_error)?;
    if input_sets.is_empty() {
        return Ok(Report { weights, outputs: Vec::new() });
    }
    let outputs = compare(&session(model.clone())?, &session(Model::load(path)?)?, input_sets)?;
    Ok(Report { weights, outputs })
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.cast(DType::F32)?.to_vec()?)
}

fn ranges(session: &Session, input_sets: &[Inputs]) -> Result<BTreeMap<String, [f32; 2]>> {
    let mut ranges = BTreeMap::new();
    for inputs in input_sets {
        for (name, tensor) in session.run(inputs.clone())?.iter() {
            let [lowest, highest]: &mut [f32; 2] = ranges.entry(name.into()).or_default();
            for value in floats(tensor)? {
                *lowest = lowest.min(value);
                *highest = highest.max(if value.is_nan() { f32::INFINITY } else { value });
            }
        }
    }
    Ok(ranges)
}

fn compare(original: &Session, quantized: &Session, input_sets: &[Inputs]) -> Result<Vec<Deviation>> {
    let mut deviations = BTreeMap::new();
    for inputs in input_sets {
        let old_outputs = original.run(inputs.clone())?;
        let new_outputs = quantized.run(inputs.clone())?;
        for ((name, old), (_, new)) in old_outputs.iter().zip(new_outputs.iter()) {
            if old.dtype().is_float() && old.shape() == new.shape() {
                let deviation = deviations.entry(name.to_owned()).or_insert_with(|| Deviation::new(name));
                for (old, new) in floats(old)?.into_iter().zip(floats(new)?).filter(|(old, _)| old.is_finite()) {
                    deviation.add(old, new);
                }
            }
        }
    }
    Ok(deviations.into_values().collect())
}
