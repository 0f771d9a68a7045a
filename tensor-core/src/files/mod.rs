//! Tensors in files: NumPy's `.npy` and `.npz`, and `.safetensors`. The extension chooses the format.
//!
//! ```
//! use ferrule_tensor_core::{Tensor, files};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let path = folder.path().join("weights.npz");
//! let tensors = [("bias".to_string(), Tensor::vector(vec![0.5f32, -1.0]))];
//! files::write(&path, &tensors)?;
//! assert_eq!(files::read(&path)?, tensors);
//! # Ok::<(), ferrule_tensor_core::Error>(())
//! ```

mod npy;
mod npz;
mod safetensors;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use crate::replace::Reason;
use crate::{Error, MappedFile, Result, Tensor, replace_file};

enum FileFormat {
    Npy,
    Npz,
    Safetensors,
}

impl FileFormat {
    fn of(path: &Path) -> Result<Self> {
        match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
            Some("npy") => Ok(Self::Npy),
            Some("npz") => Ok(Self::Npz),
            Some("safetensors") => Ok(Self::Safetensors),
            _ => Err(in_file(path, "the name of a tensor file must end in .npy, .npz or .safetensors")),
        }
    }
}

fn in_file(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}

/// Reads a file's tensors with their names. The one tensor of an `.npy` file has an empty name.
///
/// NumPy arrays may have either byte order, C or Fortran order, and may be compressed. The tensors are copied into
/// memory, so later changes to the file do not affect them.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    map(path)?.into_iter().map(|(name, tensor)| Ok((name, tensor.detached()?))).collect()
}

/// Like [`read`], but the tensors of a safetensors file stay in the [`MappedFile`], and are read only when they are used.
/// A session that has packed them no longer depends on the file.
pub fn map(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let format = FileFormat::of(path)?;
    let file = MappedFile::open(path)?;
    let content = file.as_ref();
    let tensors: Result<Vec<(String, Tensor)>, Reason> = match format {
        _ if content.is_empty() => Err("the file is empty".into()),
        FileFormat::Safetensors => safetensors::read(&file),
        // These are copied. Through the map, they would be in memory twice.
        _ if path.is_file() => {
            let source = File::open(path).map_err(|error| in_file(path, error))?;
            read_numpy(format, BufReader::new(source), content.len())
        }
        _ => read_numpy(format, Cursor::new(content), content.len()),
    };
    file.check_unchanged()?;
    tensors.map_err(|reason| in_file(path, reason))
}

fn read_numpy(format: FileFormat, source: impl Read + Seek, len: usize) -> Result<Vec<(String, Tensor)>, Reason> {
    match format {
        FileFormat::Npy => Ok(vec![(String::new(), npy::read(source, len as u64)?)]),
        _ => npz::read(source),
    }
}

/// Writes named tensors. An `.npy` file takes exactly one, and drops its name.
///
/// The file is replaced atomically: readers see all of the old content or all of the new, and a failure keeps the old.
pub fn write(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    let path = path.as_ref();
    let mut names = HashSet::new();
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(in_file(path, format!("two tensors are named {name:?}")));
    }
    match (FileFormat::of(path)?, tensors) {
        (FileFormat::Npy, [(_, tensor)]) => replace_file(path, |out| npy::write(out, tensor)),
        (FileFormat::Npy, _) => Err(in_file(
            path,
            format!("an .npy file holds one tensor, not {}: use .npz or .safetensors", tensors.len()),
        )),
        (FileFormat::Npz, _) => replace_file(path, |out| npz::write(out, tensors)),
        (FileFormat::Safetensors, _) => replace_file(path, |out| safetensors::write(out, tensors)),
    }
}
