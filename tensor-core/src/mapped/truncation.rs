//! Surviving a mapped file that is cut short while it is read.
//!
//! Reading a page beyond the file's new end raises `SIGBUS`, and no check beforehand can rule that out. The handler
//! replaces the whole map with zero pages and records the fault, so the reader continues and finds out afterwards. Any
//! other `SIGBUS` goes to the previous handler.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use crate::sync::Mutex;

/// The addresses of one map. A signal handler may take no lock, so the slots are a list that only grows.
#[derive(Debug, Default)]
struct Slot {
    /// Zero while the slot is free.
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();
static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();
/// Held while a slot is taken.
static REGISTRY: Mutex<()> = Mutex::new(());

/// Protects a map until it is dropped, which must be before the map is.
#[derive(Debug)]
pub(super) struct SigbusGuard(&'static Slot);

impl SigbusGuard {
    pub(super) fn new(map: &[u8]) -> Self {
        let _one_at_a_time = REGISTRY.lock();
        PREVIOUS_HANDLER.get_or_init(install_handler);
        let new_slot = || &*Box::leak(Box::default());
        let mut slot: &'static Slot = FIRST.get_or_init(new_slot);
        while slot.start.load(SeqCst) != 0 {
            slot = slot.next.get_or_init(new_slot);
        }
        slot.has_faulted.store(false, SeqCst);
        slot.len.store(map.len(), SeqCst);
        slot.start.store(map.as_ptr().addr(), SeqCst);
        Self(slot)
    }

    pub(super) fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
    }
}

/// Returns the previous handler.
fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        let mut previous: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `siginfo_t` to a handler with `SA_SIGINFO`.
    let address = unsafe { (*info).si_addr() }.addr();
    if !fill_with_zeros(address) {
        // SAFETY: these are the arguments that the system gave.
        unsafe { pass_on(signal, info, context) }
    }
}

/// If `address` lies in one of the maps, replaces that map with zero pages and returns true.
fn fill_with_zeros(address: usize) -> bool {
    for slot in std::iter::successors(FIRST.get(), |slot| slot.next.get()) {
        let start = slot.start.load(SeqCst);
        let len = slot.len.load(SeqCst);
        // The slot may have passed to another map between the two loads.
        if start != 0 && (start..start + len).contains(&address) && slot.start.load(SeqCst) == start {
            slot.has_faulted.store(true, SeqCst);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            // SAFETY: the range is a map of ours, which the thread that faulted keeps alive by reading it.
            let zeros = unsafe { libc::mmap(ptr::without_provenance_mut(start), len, libc::PROT_READ, flags, -1, 0) };
            return zeros != libc::MAP_FAILED;
        }
    }
    false
}

/// # Safety
/// The arguments are those of a running handler.
unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let is_function = |action: &&libc::sigaction| ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
    // SAFETY: an action's flags say which signature its function has, and the other two calls are safe in a handler.
    unsafe {
        match PREVIOUS_HANDLER.get().filter(is_function) {
            Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, WithInfo>(action.sa_sigaction)(signal, info, context);
            }
            Some(action) => mem::transmute::<usize, Plain>(action.sa_sigaction)(signal),
            None => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
}
