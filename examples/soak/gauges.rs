//! What the process holds, and whether that grows.

#![allow(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_api::Backend;
use ferrule_api::runtime::DeviceKind;

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it leaves all work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's.
        unsafe { System.dealloc(start, layout) }
    }
}

struct Gauge {
    name: &'static str,
    /// How far it may rise by chance, besides a tenth of its value: what is cached depends on the latest calls.
    noise: u64,
    read: fn(&dyn Backend) -> Option<u64>,
}

const GAUGES: [Gauge; 6] = [
    Gauge { name: "heap, KB", noise: 256, read: |_| Some(HEAP.0.load(Relaxed) as u64 >> 10) },
    Gauge { name: "resident, KB", noise: 16 << 10, read: |_| Some(ferrule_api::measure::resident_memory()? >> 10) },
    Gauge { name: "device, KB", noise: 16 << 10, read: on_device },
    Gauge { name: "threads", noise: 3, read: |_| Some(fs::read_dir("/proc/self/task").ok()?.count() as u64) },
    Gauge { name: "open files", noise: 0, read: |_| Some(fs::read_dir("/proc/self/fd").ok()?.count() as u64) },
    Gauge {
        name: "mappings",
        noise: 16,
        read: |_| Some(fs::read_to_string("/proc/self/maps").ok()?.lines().count() as u64),
    },
];

fn on_device(backend: &dyn Backend) -> Option<u64> {
    Some(backend.memory().used.filter(|_| backend.device().kind != DeviceKind::Cpu)? >> 10)
}

/// The most readings that are kept.
const READINGS: usize = 1024;

/// Readings of all gauges, in a fixed amount of memory.
pub(crate) struct Series {
    /// Each has the highest values of `stride` readings.
    peaks: Vec<[Option<u64>; GAUGES.len()]>,
    stride: usize,
    count: usize,
}

impl Series {
    pub(crate) fn new() -> Self {
        Self { peaks: Vec::with_capacity(READINGS), stride: 1, count: 0 }
    }

    pub(crate) fn read(&mut self, backend: &dyn Backend) {
        let higher = |a: [_; GAUGES.len()], b: [_; GAUGES.len()]| std::array::from_fn(|i| Option::max(a[i], b[i]));
        if self.count == READINGS * self.stride {
            for i in 0..READINGS / 2 {
                self.peaks[i] = higher(self.peaks[2 * i], self.peaks[2 * i + 1]);
            }
            self.peaks.truncate(READINGS / 2);
            self.stride *= 2;
        }
        let place = self.count / self.stride;
        self.peaks.resize(place + 1, [None; GAUGES.len()]);
        self.peaks[place] = higher(self.peaks[place], GAUGES.map(|gauge| (gauge.read)(backend)));
        self.count += 1;
    }

    /// Prints the peak of each quarter, and says whether the last is level with the first half, which warms up.
    pub(crate) fn report(&self) -> bool {
        println!("{:14}{:>10}{:>10}{:>10}{:>10}", "quarter", 1, 2, 3, 4);
        let is_flat = |(index, gauge): (usize, &Gauge)| {
            let part =
                |quarter: usize| &self.peaks[quarter * self.peaks.len() / 4..(quarter + 1) * self.peaks.len() / 4];
            let peaks = [0, 1, 2, 3].map(|quarter| part(quarter).iter().filter_map(|all| all[index]).max());
            let [Some(a), Some(b), Some(c), Some(last)] = peaks else { return true };
            let is_flat = last <= a.max(b) + a.max(b) / 10 + gauge.noise;
            println!("{:14}{a:10}{b:10}{c:10}{last:10}{}", gauge.name, if is_flat { "" } else { "  GROWS" });
            is_flat
        };
        GAUGES.iter().enumerate().map(is_flat).filter(|is_flat| !is_flat).count() == 0
    }
}
