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
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, MappedFile, Result, Tensor};

/// Why a file cannot be read or written. The public functions add its path.
type Reason = Box<dyn std::error::Error>;

enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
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

/// The tensors of a file with their names. That of an `.npy` file's only tensor is empty.
///
/// NumPy arrays may have either byte order and either axis order, and may be compressed. The tensors of a
/// safetensors file are not copied: they stay in a [`MappedFile`].
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let (format, file) = (Format::of(path)?, MappedFile::open(path)?);
    let content = file.as_ref();
    let tensors = match format {
        _ if content.is_empty() => Err("the file is empty".into()),
        Format::Npy => npy::read(content, content.len() as u64).map(|tensor| vec![(String::new(), tensor)]),
        Format::Npz => npz::read(content),
        Format::Safetensors => safetensors::read(&file),
    };
    tensors.map_err(|reason| in_file(path, reason))
}

/// Writes named tensors as [`write_atomically`] does. An `.npy` file takes exactly one, and drops its name.
pub fn write(path: impl AsRef<Path>, tensors: &[(String, Tensor)]) -> Result<()> {
    let path = path.as_ref();
    let mut names = HashSet::new();
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(in_file(path, format!("two tensors are named {name:?}")));
    }
    match (Format::of(path)?, tensors) {
        (Format::Npy, [(_, tensor)]) => replace(path, |out| npy::write(out, tensor)),
        (Format::Npy, _) => Err(in_file(
            path,
            format!("an .npy file holds one tensor, not {}: use .npz or .safetensors", tensors.len()),
        )),
        (Format::Npz, _) => replace(path, |out| npz::write(out, tensors)),
        (Format::Safetensors, _) => replace(path, |out| safetensors::write(out, tensors)),
    }
}

/// Replaces a file in one step: readers see all of the old content or all of the new, and a failure keeps the old.
pub fn write_atomically(path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
    replace(path.as_ref(), |out| Ok(out.write_all(content)?))
}

fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<(), Reason>) -> Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let write_to = |file: io::Result<File>| -> Result<File, Reason> {
        let mut out = BufWriter::new(file?);
        fill(&mut out)?;
        Ok(out.into_inner().map_err(io::IntoInnerError::into_error)?)
    };
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device is written to, never replaced.
        return write_to(File::create(path)).map(drop).map_err(|reason| in_file(path, reason));
    }
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let unique = format!(".ferrule-{}-{}.partial", std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
    let draft = target.with_file_name(unique);
    let publish = |file: File| {
        old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        file.sync_all()?;
        Ok(fs::rename(&draft, &target)?)
    };
    write_to(File::create(&draft)).and_then(publish).map_err(|reason| {
        let _may_not_exist = fs::remove_file(&draft);
        in_file(path, reason)
    })
}
