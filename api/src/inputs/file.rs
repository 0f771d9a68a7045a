//! Inputs from a tensor file or an image.

use std::path::Path;

use super::{Inputs, Ports};
use crate::graph::{Dim, Port, Signature};
use crate::image::{self, Normalization};
use crate::tensor_core::{Layout, files};
use crate::{DType, Error, Result, Tensor, onnx, onnx_error};

const CHANNELS_FIRST: [usize; 4] = [0, 1, 2, 3];
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Reads the input `name` from an `.npy` or `.pb` file or an image, which gets the input's channels, first or last.
/// Its samples are floats from 0 to 1 before `normalization`, or for an input of `U8` its bytes.
///
/// With an empty name, the file's own names count, so that an `.npz` or `.safetensors` file gives several inputs.
/// A file's only tensor is used for a model's only input, whatever its name. A `.pb` file for a sequence holds all its
/// items.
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
        (_, port) if image::is_image(path) => vec![(String::new(), read_image(port?, path, normalization)?)],
        _ => return Err(Error::file(path, "an input is an .npy, .npz, .safetensors or .pb file, or an image")),
    };
    if let [(stored_name, _)] = &mut tensors[..] {
        let serves_the_only_input = ports.get(stored_name).is_err() && ports.get("").is_ok();
        if !name.is_empty() || serves_the_only_input {
            *stored_name = name.into();
        }
    } else if !name.is_empty() {
        tensors.retain(|(stored_name, _)| stored_name == name);
        if tensors.is_empty() {
            return Err(Error::file(path, format!("it has no tensor {name:?}")));
        }
    }
    let mut inputs = Inputs::new();
    for (name, tensor) in tensors {
        inputs.push((ports.full_name(&name)?, convert(tensor, ports.get(&name)?, path)?));
    }
    Ok(inputs)
}

/// Casts floats or integers to the input's width. Any other mismatch is left for the session to reject.
fn convert(tensor: Tensor, port: &Port, path: &Path) -> Result<Tensor> {
    let given = tensor.dtype();
    let wanted = port.dtype.unwrap_or(tensor.dtype());
    let is_same_kind = given.is_float() && wanted.is_float() || given.is_integer() && wanted.is_integer();
    if given == wanted || !is_same_kind || wanted.is_storage() {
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

fn read_image(port: &Port, path: &Path, normalization: &Normalization) -> Result<Tensor> {
    let (channels, order) = match port.shape.as_deref() {
        Some([_, Dim::Fixed(channels @ (1 | 3 | 4)), _, _] | [Dim::Fixed(channels @ (3 | 4)), _, _]) => {
            (*channels, CHANNELS_FIRST)
        }
        Some([_, _, _, Dim::Fixed(channels @ (1 | 3 | 4))] | [_, _, Dim::Fixed(channels @ (1 | 3 | 4))]) => {
            (*channels, CHANNELS_LAST)
        }
        Some([Dim::Fixed(1), _, _]) => (1, CHANNELS_FIRST),
        Some([_, Dim::Free(_), _, _]) | None => (3, CHANNELS_FIRST),
        _ => {
            let reason = format!("an image is [1, channels, height, width], but input {:?} is {port}", port.name);
            return Err(Error::file(path, reason));
        }
    };
    let planes = image::read(path, channels, normalization)?;
    let mut tensor = planes.select(&Layout::dense(planes.shape()).permute(&order))?;
    if port.shape.as_ref().is_some_and(|shape| shape.len() == 3) {
        tensor = tensor.i(0)?;
    }
    match port.dtype {
        Some(DType::U8) if *normalization != Normalization::default() => {
            Err(Error::Input(format!("input {:?} takes the image's bytes, so it has no mean or std", port.name)))
        }
        Some(DType::U8) => {
            Ok(Tensor::from_fn(DType::U8, tensor.shape(), |index| (255.0 * tensor.at(index).to_f64()).round())?)
        }
        Some(dtype) if dtype.is_float() => Ok(tensor.cast(dtype)?),
        _ => Ok(tensor),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Builder, Source};

    #[test]
    fn an_input_of_bytes_gets_those_of_the_image() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.png");
        let bytes: Vec<u8> = (0..30).map(|i| 255 - 7 * i).collect();
        ::image::RgbImage::from_raw(5, 2, bytes.clone()).unwrap().save(&path).unwrap();
        for shape in [vec![1, 2, 5, 3], vec![2, 5, 3]] {
            let g = Builder::new();
            g.output("y", g.input("x", DType::U8, &shape).unwrap()).unwrap();
            let signature = Source::signature(&g.finish());
            let inputs = from_file(&signature, "x", &path, &Normalization::default()).unwrap();
            assert_eq!(inputs[0].1, Tensor::new(&shape[..], bytes.clone()).unwrap());
            let error = from_file(&signature, "x", &path, &Normalization::new(&[0.5], &[1.0]).unwrap()).unwrap_err();
            assert!(error.to_string().contains("no mean or std"), "{error}");
        }
    }
}
