//! Inputs from a tensor file or a picture.

use std::path::Path;

use super::Inputs;
use crate::graph::{Dim, Port, Signature};
use crate::image::{self, Normalization};
use crate::tensor_core::files;
use crate::{Error, Result, Tensor};

/// Reads the input `name` from an `.npy` or `.pb` file or a picture, which gets as many channels as the input has.
///
/// With an empty name, the file's own names count, so that an `.npz` or `.safetensors` file gives several inputs.
/// A lone tensor also serves a model that has one input. A `.pb` file for a sequence holds all its items.
pub fn from_file(signature: &Signature, name: &str, path: &Path, normalization: &Normalization) -> Result<Inputs> {
    if !name.is_empty() {
        super::port(signature, name)?;
    }
    let is_input = |name: &str| signature.inputs.iter().any(|port| port.name == name);
    let mut tensors = match path.extension().map(|extension| extension.to_ascii_lowercase()).unwrap_or_default() {
        extension if extension == "pb" => {
            if let Some(port) =
                super::port(signature, name).ok().filter(|port| port.sequence && !super::is_item(port, name))
            {
                return Ok(crate::onnx::read_value(path, port)?);
            }
            let (own, tensor) = crate::onnx::read_tensor(path)?;
            vec![(if is_input(&own) { own } else { String::new() }, tensor)]
        }
        extension if ["npy", "npz", "safetensors"].iter().any(|known| extension == *known) => files::read(path)?,
        _ if image::is_picture(path) => {
            vec![(String::new(), picture(super::port(signature, name)?, path, normalization)?)]
        }
        _ => return Err(Error::file(path, "an input is an .npy, .npz, .safetensors or .pb file, or a picture")),
    };
    if !name.is_empty() && tensors.len() != 1 {
        tensors.retain(|(own, _)| own == name);
        if tensors.is_empty() {
            return Err(Error::file(path, format!("it has no tensor {name:?}")));
        }
    }
    let named = |(own, tensor): (String, Tensor)| {
        Ok((super::full_name(signature, if name.is_empty() { &own } else { name })?, tensor))
    };
    tensors.into_iter().map(named).collect()
}

fn picture(port: &Port, path: &Path, normalization: &Normalization) -> Result<Tensor> {
    let channels = match port.shape.as_deref() {
        Some([_, Dim::Fixed(channels @ (1 | 3 | 4)), _, _]) => *channels,
        Some([_, Dim::Free(_), _, _]) | None => 3,
        _ => {
            let reason = format!("a picture is [1, channels, height, width], but input {:?} is {port}", port.name);
            return Err(Error::file(path, reason));
        }
    };
    let tensor = image::read(path, channels, normalization)?;
    Ok(port.dtype.filter(|dtype| dtype.is_float()).map_or(Ok(tensor.clone()), |dtype| tensor.cast(dtype))?)
}
