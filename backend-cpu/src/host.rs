//! The host's processor and memory, as the operating system reports them.

use ferrule_runtime::Memory;
use ferrule_runtime::tensor_core::system;

/// The processor's name, where the system tells it.
pub(crate) fn processor_name() -> String {
    system::processor_name().unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH))
}

/// The host's memory and this process's resident part of it, where the system tells them.
pub(crate) fn memory() -> Memory {
    let mut memory = Memory::default();
    if let Some(host) = system::host_memory() {
        memory.total = Some(host.total);
        memory.free = Some(host.available);
    }
    if let Some(process) = system::process_memory() {
        memory.used = Some(process.resident);
        memory.peak = Some(process.peak);
    }
    memory
}
