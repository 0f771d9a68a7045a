//! Outputs into files.

use std::path::Path;

use ferrule_api::image::{self, Normalization};
use ferrule_api::tensor_core::files;
use ferrule_api::{Error, Outputs, Result};

/// Writes all outputs by name into an `.npz` or `.safetensors` file, or a lone one into an `.npy` file or a picture.
pub fn write_outputs(path: impl AsRef<Path>, outputs: &Outputs, normalization: &Normalization) -> Result<()> {
    let path = path.as_ref();
    let tensors: Vec<_> = outputs.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    match &tensors[..] {
        _ if !image::is_picture(path) => Ok(files::write(path, &tensors)?),
        [(_, tensor)] => image::write(path, tensor, normalization),
        _ => Err(Error::file(
            path,
            format!("a picture holds one output, not {}: use .npz or .safetensors", tensors.len()),
        )),
    }
}
