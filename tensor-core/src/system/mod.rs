//! What differs between operating systems: the clock, the process's id, and the figures for memory.
//!
//! In a browser, the standard library's clock and process id panic. The ones here work everywhere.

#[cfg(target_os = "macos")]
mod macos;
#[cfg(not(any(windows, target_os = "macos")))]
mod procfs;
#[cfg(windows)]
pub(crate) mod windows;

#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub use std::time::Instant;

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
pub use web_time::Instant;

#[cfg(target_os = "macos")]
use self::macos as native;
#[cfg(not(any(windows, target_os = "macos")))]
use self::procfs as native;
#[cfg(windows)]
use self::windows as native;

/// The machine's physical memory, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostMemory {
    /// All of it.
    pub total: u64,
    /// What programs could still take without swapping.
    pub available: u64,
}

/// The physical memory that this process holds, in bytes. Windows calls it the working set.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProcessMemory {
    /// What it holds now.
    pub resident: u64,
    /// The most that it has held.
    pub peak: u64,
}

/// The id of this process, which is never 0. WebAssembly has only one process.
pub fn process_id() -> u32 {
    if cfg!(target_family = "wasm") { 1 } else { std::process::id() }
}

/// The processor's name, if the system tells it.
pub fn processor_name() -> Option<String> {
    native::processor_name()
}

/// The machine's memory. Known on Linux, macOS and Windows.
pub fn host_memory() -> Option<HostMemory> {
    native::host_memory()
}

/// This process's memory. Known on Linux, macOS and Windows.
pub fn process_memory() -> Option<ProcessMemory> {
    native::process_memory()
}

#[cfg(all(test, any(windows, target_os = "linux", target_os = "macos")))]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_bytes_and_count_what_is_touched() {
        const BYTES: u64 = 64 << 20;
        let touched = std::hint::black_box(vec![1u8; BYTES as usize]);
        let process = process_memory().unwrap();
        let host = host_memory().unwrap();
        drop(touched);
        assert!(BYTES <= process.resident && process.resident < host.total, "{process:?}, {host:?}");
        assert!(BYTES <= process.peak && process.peak < host.total, "{process:?}, {host:?}");
        assert!(BYTES <= host.available && host.available <= host.total, "{host:?}");
    }

    /// Linux has no name for most Arm processors.
    #[cfg(not(all(target_os = "linux", target_arch = "aarch64")))]
    #[test]
    fn the_processor_has_a_name() {
        let name = processor_name().unwrap();
        assert!(!name.is_empty() && name == name.trim() && !name.contains('\0'), "{name:?}");
    }
}
