//! What macOS tells of the processor and of memory.

#![allow(unsafe_code, reason = "the peak of a process's memory comes from the C library")]

use std::mem::MaybeUninit;

use sysinfo::{CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{HostMemory, ProcessMemory};

pub(super) fn processor_name() -> Option<String> {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let name = system.cpus().first()?.brand().trim();
    if name.is_empty() { None } else { Some(name.to_owned()) }
}

pub(super) fn host_memory() -> Option<HostMemory> {
    let mut system = System::new();
    system.refresh_memory();
    let memory = HostMemory { total: system.total_memory(), available: system.available_memory() };
    if memory.total == 0 { None } else { Some(memory) }
}

pub(super) fn process_memory() -> Option<ProcessMemory> {
    let id = sysinfo::get_current_pid().ok()?;
    let mut system = System::new();
    let memory_only = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, memory_only);
    Some(ProcessMemory { resident: system.process(id)?.memory(), peak: peak_memory()? })
}

fn peak_memory() -> Option<u64> {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to the struct that the call takes, which it has filled if it returns 0.
    let usage = unsafe {
        if libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) != 0 {
            return None;
        }
        usage.assume_init()
    };
    // macOS counts bytes here, where other systems count kibibytes.
    u64::try_from(usage.ru_maxrss).ok()
}
