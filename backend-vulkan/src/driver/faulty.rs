//! A driver whose calls fail on demand, for tests. It stands between one device and the real driver.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use ash::vk;
use parking_lot::Mutex;

use super::Adapter;

thread_local! {
    static WRAPS: Cell<bool> = const { Cell::new(false) };
}

struct Script {
    calls: usize,
    failing: Range<usize>,
    code: vk::Result,
}

/// One for the process, since the driver's functions have no room for state.
static SCRIPT: Mutex<Script> = Mutex::new(Script { calls: 0, failing: 0..0, code: vk::Result::SUCCESS });

/// The right to open faulty devices, which one test has at a time. A failed allocation frees the idle plans of the
/// whole process, so a test that counts on keeping its own holds this too.
pub(crate) struct FaultInjector(());

pub(crate) static FAULTS: Mutex<FaultInjector> = Mutex::new(FaultInjector(()));

impl FaultInjector {
    /// Makes the device that `open` opens a faulty one.
    pub(crate) fn open<T>(&self, open: impl FnOnce() -> T) -> T {
        WRAPS.set(true);
        let opened = open();
        WRAPS.set(false);
        opened
    }

    /// Of the calls in `work` that may give `code`, has those with the `failing` numbers do so. Says whether any did.
    pub(crate) fn during<T>(&self, code: vk::Result, failing: Range<usize>, work: impl FnOnce() -> T) -> (T, bool) {
        *SCRIPT.lock() = Script { calls: 0, failing: failing.clone(), code };
        let outcome = work();
        let mut script = SCRIPT.lock();
        script.failing = 0..0;
        (outcome, script.calls > failing.start)
    }
}

fn next_failure(may_be_lost: bool) -> Option<vk::Result> {
    let mut script = SCRIPT.lock();
    if script.code == vk::Result::ERROR_DEVICE_LOST && !may_be_lost {
        return None;
    }
    script.calls += 1;
    script.failing.contains(&(script.calls - 1)).then_some(script.code)
}

/// Defines `interpose`, which gives the function that takes the place of a real one. Each may run out of memory.
/// Arguments are passed on unread, so `Word` stands for any pointer or handle.
macro_rules! interposers {
    ($($name:literal ($($argument:ident: $ty:ty),*) $may_be_lost:literal,)*) => {
        fn interpose(name: &CStr, real: *const c_void) -> *const c_void {
            $(if name == $name {
                type Function = unsafe extern "system" fn($($ty),*) -> vk::Result;
                static REAL: OnceLock<Function> = OnceLock::new();
                unsafe extern "system" fn call($($argument: $ty),*) -> vk::Result {
                    // SAFETY: the caller vouches for the arguments, as for the real function.
                    next_failure($may_be_lost).unwrap_or_else(|| unsafe { REAL.wait()($($argument),*) })
                }
                // SAFETY: the driver's function of this name has this signature.
                REAL.get_or_init(|| unsafe { std::mem::transmute::<*const c_void, Function>(real) });
                return call as _;
            })*
            real
        }
    };
}

type Word = usize;

interposers! {
    c"vkAllocateCommandBuffers" (a: Word, b: Word, c: Word) false,
    c"vkAllocateDescriptorSets" (a: Word, b: Word, c: Word) false,
    c"vkAllocateMemory" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkBeginCommandBuffer" (a: Word, b: Word) false,
    c"vkBindBufferMemory" (a: Word, b: Word, c: Word, d: u64) false,
    c"vkCreateBuffer" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkCreateCommandPool" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkCreateComputePipelines" (a: Word, b: Word, c: u32, d: Word, e: Word, f: Word) false,
    c"vkCreateDescriptorPool" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkCreateFence" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkCreateShaderModule" (a: Word, b: Word, c: Word, d: Word) false,
    c"vkEndCommandBuffer" (a: Word) false,
    c"vkGetFenceStatus" (a: Word, b: Word) true,
    c"vkMapMemory" (a: Word, b: Word, c: u64, d: u64, e: u32, f: Word) false,
    c"vkQueueSubmit" (a: Word, b: u32, c: Word, d: Word) true,
    c"vkResetFences" (a: Word, b: u32, c: Word) false,
    c"vkWaitForFences" (a: Word, b: u32, c: Word, d: u32, e: u64) true,
}

/// Changes a kernel's SPIR-V, or refuses it.
pub(crate) type Miscompile = fn(&mut [u32]) -> crate::error::Result<()>;

/// The kernel that the driver is to get in place of `code`.
pub(crate) fn miscompiled(adapter: &Adapter, mut code: Vec<u32>) -> crate::error::Result<Vec<u32>> {
    if let Some(miscompile) = adapter.miscompile {
        miscompile(&mut code)?;
    }
    Ok(code)
}

/// The device as it is, unless [`FaultInjector::open`] is opening it.
pub(super) fn wrap(adapter: &Adapter, device: ash::Device) -> ash::Device {
    if !WRAPS.get() {
        return device;
    }
    let instance = &adapter.instance.raw;
    let handle = device.handle();
    // SAFETY: the device is of this instance, and each function is the driver's own or has its signature.
    unsafe {
        let real = |name: &CStr| instance.get_device_proc_addr(handle, name.as_ptr());
        ash::Device::load_with(|name| interpose(name, real(name).map_or(std::ptr::null(), |real| real as _)), handle)
    }
}
