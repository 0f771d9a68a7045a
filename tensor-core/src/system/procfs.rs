//! What Linux tells in `/proc`. On a system without those files, nothing is known.

use std::fs;

use super::{HostMemory, ProcessMemory};

pub(super) fn processor_name() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    field(&text, "model name").map(str::to_owned)
}

pub(super) fn host_memory() -> Option<HostMemory> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    Some(HostMemory { total: bytes(&text, "MemTotal")?, available: bytes(&text, "MemAvailable")? })
}

pub(super) fn process_memory() -> Option<ProcessMemory> {
    let text = fs::read_to_string("/proc/self/status").ok()?;
    Some(ProcessMemory { resident: bytes(&text, "VmRSS")?, peak: bytes(&text, "VmHWM")? })
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn bytes(text: &str, name: &str) -> Option<u64> {
    let kibibytes: u64 = field(text, name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes * 1024)
}
