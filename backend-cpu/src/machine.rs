//! Facts about the host, and its floating-point mode.

use ferrule_runtime::Memory;

/// The physical cores that this process may use, given its affinity and its container's limit.
pub(crate) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical()).max(1)
}

/// The processor's name, where the system tells it.
pub(crate) fn processor_name() -> String {
    let name = std::fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| field(&text, "model name"));
    name.unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH))
}

/// The host's memory and this process's resident part of it, where the system tells them.
pub(crate) fn memory() -> Memory {
    let [system, process] =
        ["/proc/meminfo", "/proc/self/status"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let bytes = |text: &str, name: &str| Some(field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024);
    let mut memory = Memory::default();
    (memory.total, memory.free) = (bytes(&system, "MemTotal"), bytes(&system, "MemAvailable"));
    (memory.used, memory.peak) = (bytes(&process, "VmRSS"), bytes(&process, "VmHWM"));
    memory
}

fn field(text: &str, name: &str) -> Option<String> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}

/// While it lives, this thread keeps subnormal numbers, even if another library has told it to take them for zero.
pub(crate) struct KeepSubnormals {
    #[cfg(target_arch = "x86_64")]
    before: u32,
}

#[cfg(target_arch = "x86_64")]
impl KeepSubnormals {
    pub(crate) fn new() -> Self {
        const FLUSH_RESULTS_AND_OPERANDS: u32 = 0x8040;
        let mut before = 0u32;
        // SAFETY: it stores the SSE control register in a local variable.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut before, options(nostack)) };
        Self::set(before & !FLUSH_RESULTS_AND_OPERANDS);
        Self { before }
    }

    fn set(control: u32) {
        // SAFETY: only the handling of subnormal numbers changes, and no kernel relies on those for memory safety.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for KeepSubnormals {
    fn drop(&mut self) {
        Self::set(self.before);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl KeepSubnormals {
    pub(crate) fn new() -> Self {
        Self {}
    }
}
