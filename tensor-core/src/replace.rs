//! Atomic replacement of a file.
//!
//! The content goes to a temporary file, which is then renamed over the target. On Linux the temporary file has no name
//! until it is complete (`O_TMPFILE`), so a killed process leaves nothing behind. Elsewhere, the next write to the
//! folder removes leftovers: a writer [claims](claim) its temporary file, so an unclaimed one is abandoned.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result};

/// Why a file cannot be read or written. The public functions add its path.
pub(crate) type Reason = Box<dyn std::error::Error>;

const TEMP_PREFIX: &str = ".ferrule-";
const TEMP_SUFFIX: &str = ".partial";

/// How long a writer may take to lock a temporary file that is still empty.
const TIME_TO_LOCK: Duration = Duration::from_secs(60);

/// Atomically replaces the file at `path` with what `fill` writes: readers see all of the old content or all of the
/// new, and a failure or a killed process keeps the old. The file keeps its permissions. A pipe or a device is written
/// to directly.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> Result<(), Box<dyn std::error::Error>>,
) -> Result<()> {
    replace(path, fill).map_err(|reason| Error::File { path: path.into(), reason: reason.to_string() })
}

fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<(), Reason>) -> Result<(), Reason> {
    let write_to = |file: File| -> Result<File, Reason> {
        let mut out = BufWriter::new(file);
        fill(&mut out)?;
        Ok(out.into_inner().map_err(io::IntoInnerError::into_error)?)
    };
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device is written to, never replaced.
        return write_to(File::create(path)?).map(drop);
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().ok_or("it is not the name of a file")?;
    remove_abandoned_temps(folder);

    let temp = TempName::in_folder(folder);
    let (file, is_named) = match unnamed::create(folder) {
        Ok(file) => (file, false),
        Err(_) => (File::create_new(&temp.0)?, true),
    };
    claim::take(&file);
    if let Some(old) = old {
        file.set_permissions(old.permissions())?;
    }
    let file = write_to(file)?;
    file.sync_all()?;
    if !is_named {
        unnamed::link(&file, &temp.0)?;
    }
    match fs::rename(&temp.0, &target) {
        Err(error) if cfg!(windows) && error.kind() == io::ErrorKind::PermissionDenied && target.is_file() => {
            Ok(rename_over_open_file(&temp.0, &target, folder)?)
        }
        renamed => Ok(renamed?),
    }
}

/// Windows may refuse to rename over a file that is open or mapped, as on FAT or a network share, but lets it be moved
/// aside. If the process is killed between the two steps, the old content stays beside `target`, in a file that ends in
/// `.old`.
fn rename_over_open_file(new: &Path, target: &Path, folder: &Path) -> io::Result<()> {
    let leftover = TempName::in_folder(folder);
    let old = leftover.0.with_extension("old");
    fs::rename(target, &old)?;
    if let Err(error) = fs::rename(new, target) {
        fs::rename(&old, target)?;
        return Err(error);
    }
    // If it cannot be removed while it is open, a later write finds it under this name.
    let _the_new_content_is_in_place = fs::rename(&old, &leftover.0);
    Ok(())
}

/// The name of a temporary file, which is removed on drop if it still exists.
struct TempName(PathBuf);

impl TempName {
    fn in_folder(folder: &Path) -> Self {
        // Use both: processes in different containers may share a process id, and forked ones share a random state.
        let number = RandomState::new().hash_one(crate::system::process_id());
        Self(folder.join(format!("{TEMP_PREFIX}{number:016x}{TEMP_SUFFIX}")))
    }
}

impl Drop for TempName {
    fn drop(&mut self) {
        let _may_not_exist = fs::remove_file(&self.0);
    }
}

fn remove_abandoned_temps(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_temp = name.to_str().is_some_and(|name| name.starts_with(TEMP_PREFIX) && name.ends_with(TEMP_SUFFIX));
        if is_temp && is_abandoned(&entry).unwrap_or(false) {
            let _another_writer_may_be_first = fs::remove_file(entry.path());
        }
    }
}

fn is_abandoned(temp: &fs::DirEntry) -> io::Result<bool> {
    let metadata = temp.metadata()?;
    let is_old = metadata.modified()?.elapsed().is_ok_and(|age| age > TIME_TO_LOCK);
    let was_locked = metadata.len() > 0 || is_old;
    Ok(metadata.is_file() && was_locked && claim::is_free(&temp.path()))
}

/// A writer holds a lock on its file.
#[cfg(not(windows))]
mod claim {
    use std::fs::File;
    use std::path::Path;

    pub(super) fn take(file: &File) {
        let _a_file_system_may_lack_locks = file.lock();
    }

    pub(super) fn is_free(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
    }
}

/// A writer has its file open. On Windows a lock would keep readers out, also once the file has been renamed.
#[cfg(windows)]
mod claim {
    use std::fs::File;
    use std::os::windows::fs::OpenOptionsExt;
    use std::path::Path;

    pub(super) fn take(_: &File) {}

    pub(super) fn is_free(path: &Path) -> bool {
        File::options().read(true).share_mode(0).open(path).is_ok()
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    pub(super) fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666))?);
        // Without `/proc` it could never get a name.
        path_of(&file).metadata()?;
        Ok(file)
    }

    pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, path_of(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn path_of(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub(super) fn create(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_write_removes_abandoned_temporary_files_and_no_others() {
        let folder = tempfile::tempdir().unwrap();
        let abandoned = folder.path().join(".ferrule-1.partial");
        let in_use = folder.path().join(".ferrule-2.partial");
        let foreign = folder.path().join("mine.partial");
        for path in [&abandoned, &in_use, &foreign] {
            fs::write(path, b"half").unwrap();
        }
        let writer = File::open(&in_use).unwrap();
        claim::take(&writer);
        replace_file(&folder.path().join("new"), |out| Ok(out.write_all(b"whole")?)).unwrap();
        assert_eq!([abandoned.exists(), in_use.exists(), foreign.exists()], [false, true, true]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    }

    #[test]
    fn renaming_over_an_open_file_leaves_one_file_and_a_failure_keeps_the_old() {
        let folder = tempfile::tempdir().unwrap();
        let new = folder.path().join("new");
        let target = folder.path().join("target");
        fs::write(&target, b"old").unwrap();
        let reader = File::open(&target).unwrap();
        assert!(rename_over_open_file(&new, &target, folder.path()).is_err());
        assert_eq!(fs::read(&target).unwrap(), b"old");

        fs::write(&new, b"new").unwrap();
        rename_over_open_file(&new, &target, folder.path()).unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"new");
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
