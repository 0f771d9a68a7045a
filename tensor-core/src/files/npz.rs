//! NumPy's format for several arrays: a zip archive with a member `NAME.npy` for each.

use std::io::{self, Read, Seek, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Reason, npy};
use crate::Tensor;

pub(super) fn read(source: impl Read + Seek) -> Result<Vec<(String, Tensor)>, Reason> {
    let mut archive =
        ZipArchive::new(source).map_err(|error| format!("truncated, or not an .npz archive ({error})"))?;
    let mut tensors = Vec::new();
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        if member.is_dir() {
            continue;
        }
        let name = member.name()?.to_string();
        let length = member.size();
        let in_member = |reason: Reason| format!("{name:?}: {reason}");
        let tensor = npy::read(&mut member, length).map_err(in_member)?;
        // The checksum is compared at the member's end.
        io::copy(&mut member, &mut io::sink()).map_err(|error| in_member(error.into()))?;
        tensors.push((name.strip_suffix(".npy").unwrap_or(&name).to_string(), tensor));
    }
    Ok(tensors)
}

pub(super) fn write(out: impl Write + Seek, tensors: &[(String, Tensor)]) -> Result<(), Reason> {
    let mut archive = ZipWriter::new(out);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        // Somebody may unpack the archive. NumPy also ends a name at a NUL.
        if name.split(['/', '\\']).any(|part| part == "..") || name.contains('\0') {
            return Err(format!("{name:?} is not safe as a name in an archive: use .safetensors").into());
        }
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut archive, tensor).map_err(|reason| format!("{name:?}: {reason}"))?;
    }
    archive.finish()?;
    Ok(())
}
