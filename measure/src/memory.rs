//! The memory of this process, as the operating system counts it.

/// The host memory that this process has resident, in bytes. Known on Linux.
pub fn resident_memory() -> Option<u64> {
    process_status("VmRSS:")
}

/// The most host memory that this process has had resident, in bytes. Known on Linux.
pub fn peak_memory() -> Option<u64> {
    process_status("VmHWM:")
}

fn process_status(key: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(1024 * status.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok()?)
}
