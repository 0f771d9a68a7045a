//! Inputs from a tensor file or a picture.

use std::path::Path;

use super::{Inputs, Ports};
use crate::graph::{Dim, Port, Signature};
use crate::image::{self, Normalization};
use crate::tensor_core::{Layout, files};
use crate::{Error, Result, Tensor, onnx, onnx_error};

/// Reads the input `name` from an `.npy` or `.pb` file or a picture, which gets the input's channels, first or last.
///
/// With an empty name, the file's own names count, so that an `.npz` or `.safetensors` file gives several inputs.
/// A lone tensor also serves a model that has one input. A `.pb` file for a sequence holds all its items.
///
/// Floats of another width than the input's are converted with a warning in the log, and so are integers, since
/// NumPy saves 64 bits unless it is told otherwise. A value that is out of the new type's range is an error.
pub fn from_file(
    signature: &Signature,
    name: &str,
    path: impl AsRef<Path>,
    normalization: &Normalization,
) -> Result<Inputs> {
    let path = path.as_ref();
    let ports = Ports::of(signature);
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let mut tensors = match (extension.to_str().unwrap_or_default(), ports.get(name)) {
        (_, Err(unknown)) if !name.is_empty() => return Err(unknown),
        ("pb", Ok(port)) if port.sequence && !super::is_item(port, name) => {
            return onnx::read_value(path, port).map_err(onnx_error);
        }
        ("pb", _) => vec![onnx::read_tensor(path).map_err(onnx_error)?],
        ("npy" | "npz" | "safetensors", _) => files::read(path)?,
        (_, port) if image::is_picture(path) => vec![(String::new(), picture(port?, path, normalization)?)],
        _ => return Err(Error::file(path, "an input is an .npy, .npz, .safetensors or .pb file, or a picture")),
    };
    let is_input = |name: &str| ports.get(name).is_ok();
    match &mut tensors[..] {
        [(own, _)] if !name.is_empty() || !is_input(own) && is_input("") => *own = name.into(),
        _ if name.is_empty() => {}
        _ => tensors.retain(|(own, _)| own == name),
    }
    if tensors.is_empty() && !name.is_empty() {
        return Err(Error::file(path, format!("it has no tensor {name:?}")));
    }
    let fit =
        |(own, tensor): (String, Tensor)| Ok((ports.full_name(&own)?, converted(tensor, ports.get(&own)?, path)?));
    tensors.into_iter().map(fit).collect()
}

/// A tensor of another kind than the input's stays as it is, for the session to refuse.
fn converted(tensor: Tensor, port: &Port, path: &Path) -> Result<Tensor> {
    let given = tensor.dtype();
    let wanted = port.dtype.unwrap_or(tensor.dtype());
    let is_alike = given.is_float() && wanted.is_float() || given.is_integer() && wanted.is_integer();
    if given == wanted || !is_alike || wanted.is_storage() {
        return Ok(tensor);
    }
    let result = tensor.cast(wanted)?;
    let survives = |old: f64, new: f64| if given.is_float() { old.is_finite() == new.is_finite() } else { old == new };
    let lost = tensor.scalars().zip(result.scalars()).find(|(old, new)| !survives(old.to_f64(), new.to_f64()));
    if let Some((value, _)) = lost {
        let reason = format!("input {:?} takes {wanted}, which cannot hold the file's {given} {value}", port.name);
        return Err(Error::file(path, reason));
    }
    log::warn!("{}: converted from {given} to {wanted} for input {:?}", path.display(), port.name);
    Ok(result)
}

fn picture(port: &Port, path: &Path, normalization: &Normalization) -> Result<Tensor> {
    let (channels, order) = match port.shape.as_deref() {
        Some([_, Dim::Fixed(channels @ (1 | 3 | 4)), _, _]) => (*channels, [0, 1, 2, 3]),
        Some([_, _, _, Dim::Fixed(channels @ (1 | 3 | 4))]) => (*channels, [0, 2, 3, 1]),
        Some([_, Dim::Free(_), _, _]) | None => (3, [0, 1, 2, 3]),
        _ => {
            let reason = format!("a picture is [1, channels, height, width], but input {:?} is {port}", port.name);
            return Err(Error::file(path, reason));
        }
    };
    let planes = image::read(path, channels, normalization)?;
    let tensor = planes.select(&Layout::dense(planes.shape()).permute(&order))?;
    Ok(port.dtype.filter(|dtype| dtype.is_float()).map_or(Ok(tensor.clone()), |dtype| tensor.cast(dtype))?)
}
