//! Calls into Windows for the processor and for memory.

#![allow(unsafe_code, reason = "these are calls into the operating system")]

use std::ptr;

use windows_sys::Win32::Foundation::ERROR_SUCCESS;
use windows_sys::Win32::System::Memory::VirtualUnlock;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_SZ, RegGetValueW};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;
use windows_sys::w;

use super::{HostMemory, ProcessMemory};

pub(super) fn processor_name() -> Option<String> {
    let mut units = [0u16; 256];
    let mut bytes = size_of_val(&units) as u32;
    // SAFETY: both names end in a zero, and the call writes at most `bytes` bytes.
    let status = unsafe {
        RegGetValueW(
            HKEY_LOCAL_MACHINE,
            w!("HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0"),
            w!("ProcessorNameString"),
            RRF_RT_REG_SZ,
            ptr::null_mut(),
            units.as_mut_ptr().cast(),
            &mut bytes,
        )
    };
    if status != ERROR_SUCCESS {
        return None;
    }
    let name = units.split(|&unit| unit == 0).next()?;
    Some(String::from_utf16_lossy(name).trim().to_owned())
}

pub(super) fn host_memory() -> Option<HostMemory> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..MEMORYSTATUSEX::default() };
    // SAFETY: the struct states its own size.
    if unsafe { GlobalMemoryStatusEx(&mut status) } == 0 {
        return None;
    }
    Some(HostMemory { total: status.ullTotalPhys, available: status.ullAvailPhys })
}

pub(super) fn process_memory() -> Option<ProcessMemory> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let bytes = size_of_val(&counters) as u32;
    // SAFETY: the handle of this process is always valid, and the call writes at most `bytes` bytes.
    if unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, bytes) } == 0 {
        return None;
    }
    Some(ProcessMemory { resident: counters.WorkingSetSize as u64, peak: counters.PeakWorkingSetSize as u64 })
}

/// Takes the pages of `part` out of the working set, which is what unlocking does to pages that are not locked.
pub(crate) fn trim_working_set(part: &[u8]) {
    // SAFETY: the pages keep their content, and the next read brings them back.
    let _fails_as_they_were_not_locked = unsafe { VirtualUnlock(part.as_ptr().cast(), part.len()) };
}
