//! Writes a run's outputs to a file.

use std::path::Path;

use ferrule_api::image::{self, Normalization};
use ferrule_api::tensor_core::files;
use ferrule_api::{Error, Outputs, Result};

/// Writes all outputs by name into an `.npz` or `.safetensors` file, or a single one into an `.npy` file or an image.
pub fn write_outputs(path: impl AsRef<Path>, outputs: &Outputs, normalization: &Normalization) -> Result<()> {
    let path = path.as_ref();
    let tensors: Vec<_> = outputs.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    if !image::is_image(path) {
        return Ok(files::write(path, &tensors)?);
    }
    let [(_, tensor)] = &tensors[..] else {
        let reason = format!("an image holds one output, not {}: use .npz or .safetensors", tensors.len());
        return Err(Error::file(path, reason));
    };
    image::write(path, tensor, normalization)
}
