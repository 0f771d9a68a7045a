//! Writing a file so that nobody sees half of it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter};
use std::path::Path;

use crate::{Error, Result};

/// Why a file cannot be read or written. The public functions add its path.
pub(crate) type Reason = Box<dyn std::error::Error>;

/// Replaces a file in one step with what `fill` writes: readers see all of the old content or all of the new, and
/// a failure keeps the old. So does a kill, which may leave a `.ferrule-….partial` file beside it.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> Result<(), Box<dyn std::error::Error>>,
) -> Result<()> {
    let in_file = |reason: Reason| Error::File { path: path.into(), reason: reason.to_string() };
    let write_to = |file: io::Result<File>| -> Result<File, Reason> {
        let mut out = BufWriter::new(file?);
        fill(&mut out)?;
        Ok(out.into_inner().map_err(io::IntoInnerError::into_error)?)
    };
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device is written to, never replaced.
        return write_to(File::create(path)).map(drop).map_err(in_file);
    }
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    // Random, as processes in different containers may share a folder and a process id.
    let draft = target.with_file_name(format!(".ferrule-{:016x}.partial", RandomState::new().hash_one(())));
    let create = |file: File| old.map_or(Ok(()), |old| file.set_permissions(old.permissions())).map(|()| file);
    let publish = |file: File| {
        file.sync_all()?;
        Ok(fs::rename(&draft, &target)?)
    };
    write_to(File::create_new(&draft).and_then(create)).and_then(publish).map_err(|reason| {
        let _may_not_exist = fs::remove_file(&draft);
        in_file(reason)
    })
}
