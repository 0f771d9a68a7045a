//! The memory of this process, as the operating system counts it.

use ferrule_runtime::tensor_core::system::process_memory;

/// The host memory that this process has resident, in bytes. Known on Linux, macOS and Windows.
pub fn resident_memory() -> Option<u64> {
    Some(process_memory()?.resident)
}

/// The most host memory that this process has had resident, in bytes. Known on Linux, macOS and Windows.
pub fn peak_memory() -> Option<u64> {
    Some(process_memory()?.peak)
}
