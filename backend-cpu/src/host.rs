//! The host's processor and memory, as the operating system reports them.

use ferrule_runtime::Memory;

/// The processor's name, where the system tells it.
pub(crate) fn processor_name() -> String {
    let name = std::fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| field(&text, "model name"));
    name.unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH))
}

/// The host's memory and this process's resident part of it, where the system tells them.
pub(crate) fn memory() -> Memory {
    let system = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let process = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let bytes = |text: &str, name: &str| Some(field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024);
    let mut memory = Memory::default();
    memory.total = bytes(&system, "MemTotal");
    memory.free = bytes(&system, "MemAvailable");
    memory.used = bytes(&process, "VmRSS");
    memory.peak = bytes(&process, "VmHWM");
    memory
}

fn field(text: &str, name: &str) -> Option<String> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}
