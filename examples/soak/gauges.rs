//! Measures the resources that the process holds, to find leaks.

#![allow(unsafe_code, reason = "a global allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_api::Backend;
use ferrule_api::runtime::DeviceKind;

/// The system's allocator, with a count of the bytes in use.
struct CountingAllocator(AtomicUsize);

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator(AtomicUsize::new(0));

// SAFETY: it leaves all work to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract, that of `GlobalAlloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract, that of `GlobalAlloc`.
        unsafe { System.dealloc(start, layout) }
    }
}

struct Gauge {
    name: &'static str,
    /// How far it may rise without a leak, on top of a tenth of its value: what is cached depends on the latest calls.
    noise: u64,
    read: fn(&dyn Backend) -> Option<u64>,
}

const GAUGES: [Gauge; 6] = [
    Gauge { name: "heap, KB", noise: 256, read: |_| Some(HEAP.0.load(Relaxed) as u64 >> 10) },
    Gauge { name: "resident, KB", noise: 16 << 10, read: |_| Some(ferrule_api::measure::resident_memory()? >> 10) },
    Gauge { name: "device, KB", noise: 16 << 10, read: device_memory },
    Gauge { name: "threads", noise: 3, read: |_| Some(fs::read_dir("/proc/self/task").ok()?.count() as u64) },
    Gauge { name: "open files", noise: 0, read: |_| Some(fs::read_dir("/proc/self/fd").ok()?.count() as u64) },
    Gauge {
        name: "mappings",
        noise: 16,
        read: |_| Some(fs::read_to_string("/proc/self/maps").ok()?.lines().count() as u64),
    },
];

fn device_memory(backend: &dyn Backend) -> Option<u64> {
    if backend.device().kind == DeviceKind::Cpu {
        return None;
    }
    Some(backend.memory().used? >> 10)
}

/// The value of each gauge, where the system has it.
type Reading = [Option<u64>; GAUGES.len()];

fn max_of(a: Reading, b: Reading) -> Reading {
    std::array::from_fn(|gauge| a[gauge].max(b[gauge]))
}

const MAX_PEAKS: usize = 1024;

/// A time series of readings. It takes a fixed amount of memory, so that it does not look like a leak itself.
pub(crate) struct Series {
    /// Each has the highest values of `stride` readings.
    peaks: Vec<Reading>,
    stride: usize,
    readings: usize,
}

impl Series {
    pub(crate) fn new() -> Self {
        Self { peaks: Vec::with_capacity(MAX_PEAKS), stride: 1, readings: 0 }
    }

    /// Reads all gauges.
    pub(crate) fn record(&mut self, backend: &dyn Backend) {
        if self.readings == MAX_PEAKS * self.stride {
            // It is full, so halve the resolution.
            for i in 0..MAX_PEAKS / 2 {
                self.peaks[i] = max_of(self.peaks[2 * i], self.peaks[2 * i + 1]);
            }
            self.peaks.truncate(MAX_PEAKS / 2);
            self.stride *= 2;
        }
        let index = self.readings / self.stride;
        self.peaks.resize(index + 1, [None; GAUGES.len()]);
        self.peaks[index] = max_of(self.peaks[index], GAUGES.map(|gauge| (gauge.read)(backend)));
        self.readings += 1;
    }

    /// Prints the peak of each quarter, and returns whether the last is level with the first half, which is the warm-up.
    pub(crate) fn report(&self) -> bool {
        println!("{:14}{:>10}{:>10}{:>10}{:>10}", "quarter", 1, 2, 3, 4);
        let mut all_are_level = true;
        for (index, gauge) in GAUGES.iter().enumerate() {
            let peaks = std::array::from_fn(|quarter| self.peak(index, quarter));
            let [Some(first), Some(second), Some(third), Some(last)] = peaks else { continue };
            let baseline = first.max(second);
            let is_level = last <= baseline + baseline / 10 + gauge.noise;
            let verdict = if is_level { "" } else { "  GROWS" };
            println!("{:14}{first:10}{second:10}{third:10}{last:10}{verdict}", gauge.name);
            all_are_level &= is_level;
        }
        all_are_level
    }

    fn peak(&self, gauge: usize, quarter: usize) -> Option<u64> {
        let start = quarter * self.peaks.len() / 4;
        let end = (quarter + 1) * self.peaks.len() / 4;
        self.peaks[start..end].iter().filter_map(|reading| reading[gauge]).max()
    }
}
