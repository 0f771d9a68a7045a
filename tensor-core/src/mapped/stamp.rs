//! Detects from its metadata whether an open file has been written to.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The coarsest tick of the clock from which Linux takes a file's times.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The most files that are kept open for this check. A model may have a file for each weight, and a process is usually
/// limited to 1,024 open files.
const MAX_OPEN_FILES: usize = 256;

static STAMPS: AtomicUsize = AtomicUsize::new(0);

/// A file's state at one moment.
#[derive(Debug)]
pub(super) struct Stamp {
    /// `None` beyond [`MAX_OPEN_FILES`]. Then only the path is checked, and a file that was moved, replaced or deleted
    /// counts as changed.
    file: Option<File>,
    path: PathBuf,
    metadata: Metadata,
}

impl Stamp {
    pub(super) fn take(file: &File, path: &Path) -> io::Result<Self> {
        // A second write in the tick of the last one would get the same time.
        if let Ok(age) = file.metadata()?.modified()?.elapsed() {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        let metadata = file.metadata()?;
        let path = path::absolute(path)?;
        let file = file.try_clone()?;
        let may_stay_open = STAMPS.fetch_add(1, Relaxed) < MAX_OPEN_FILES;
        Ok(Self { file: may_stay_open.then_some(file), path, metadata })
    }

    pub(super) fn is_current(&self) -> bool {
        let now = match &self.file {
            Some(file) => file.metadata(),
            None => fs::metadata(&self.path),
        };
        let Ok(now) = now else { return false };
        now.len() == self.metadata.len()
            && now.modified().ok() == self.metadata.modified().ok()
            && !self.has_backdated_write(&now)
    }

    /// A writer can set the time of modification back, as `cp -p` does, but not that of the last change of status.
    /// Moving or linking the file, and changing its owner or mode, advance the latter too.
    #[cfg(unix)]
    fn has_backdated_write(&self, now: &Metadata) -> bool {
        use std::os::unix::fs::MetadataExt;
        let status_time = |metadata: &Metadata| (metadata.ctime(), metadata.ctime_nsec());
        let status = |metadata: &Metadata| (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid());
        status_time(now) != status_time(&self.metadata)
            && status(now) == status(&self.metadata)
            && fs::metadata(&self.path).is_ok_and(|named| (named.dev(), named.ino()) == (now.dev(), now.ino()))
    }

    #[cfg(not(unix))]
    fn has_backdated_write(&self, _: &Metadata) -> bool {
        false
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        STAMPS.fetch_sub(1, Relaxed);
    }
}
