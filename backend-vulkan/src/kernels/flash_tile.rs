//! The tile configurations of [flash attention](super::flash_attention).

use crate::driver::Limits;
use crate::shader::THREADS;

/// The queries and keys that a workgroup takes in one step, and how its threads divide them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlashTile {
    pub(crate) threads: usize,
    /// Threads along the keys, each of which has four in a step.
    pub(crate) threads_x: usize,
    /// Queries that a thread has.
    pub(crate) rows: usize,
    /// The head size in vectors: of queries and keys, and of values.
    pub(crate) qk_vectors: usize,
    pub(crate) v_vectors: usize,
}

impl FlashTile {
    /// The tiles that fit a device, from most reuse to least. `head_sizes` are the head sizes of queries and of values.
    pub(crate) fn all(head_sizes: [usize; 2], limits: &Limits) -> Vec<Self> {
        let [qk_vectors, v_vectors] = head_sizes.map(|size| if size % 4 == 0 { size / 4 } else { 0 });
        let shapes = [(16, 4), (8, 4), (8, 2), (16, 2), (8, 1), (16, 1), (4, 1)];
        let mut tiles = Vec::new();
        // More threads share the loads of a step, so each needs fewer registers.
        let sizes: &[usize] = if limits.is_lean() { &[THREADS, 2 * THREADS] } else { &[THREADS] };
        for &threads in sizes.iter().filter(|&&threads| threads <= limits.workgroup_threads) {
            tiles.extend(shapes.map(|(threads_x, rows)| Self { threads, threads_x, rows, qk_vectors, v_vectors }));
        }
        let is_supported =
            |tile: &Self| (1..=256).contains(&qk_vectors) && (1..=8 * tile.threads_x).contains(&v_vectors);
        tiles.retain(|tile| is_supported(tile) && 16 * tile.shared() + 4 * tile.exchange() <= limits.shared_bytes);
        if limits.is_lean() {
            let fewest = tiles.iter().map(|tile| tile.registers()).min().unwrap_or(0);
            tiles.retain(|tile| tile.registers() <= limits.registers.max(fewest));
        }
        tiles
    }

    /// An estimate for a thread, which is fitted to what Intel's compiler reports. A vector in flight has an address too.
    fn registers(self) -> usize {
        let fetches = (self.step() * self.qk_vectors.max(self.v_vectors)).div_ceil(self.threads);
        53 + 10 * fetches + self.rows * (4 * self.vectors() + 5)
    }

    /// Threads along the queries.
    pub(crate) fn threads_y(self) -> usize {
        self.threads / self.threads_x
    }

    pub(crate) fn height(self) -> usize {
        self.threads_y() * self.rows
    }

    /// The keys of a step.
    pub(crate) fn step(self) -> usize {
        4 * self.threads_x
    }

    /// The vectors of a result's row that one thread sums.
    pub(crate) fn vectors(self) -> usize {
        self.v_vectors.div_ceil(self.threads_x)
    }

    /// The vectors between rows in shared memory: an odd number, so that rows use different banks.
    pub(crate) fn pitch(self) -> usize {
        self.qk_vectors.max(self.v_vectors) | 1
    }

    /// Where a step's keys or values start in shared memory, after the queries.
    pub(crate) fn keys_at(self) -> usize {
        self.height() * self.pitch()
    }

    /// Where a step's softmax weights start, after those.
    pub(crate) fn weights_at(self) -> usize {
        self.keys_at() + self.step() * self.pitch()
    }

    /// The vectors of shared memory.
    pub(crate) fn shared(self) -> usize {
        self.weights_at() + self.exchange()
    }

    /// The elements through which the threads of a row exchange maxima and totals: one each, with an odd pitch.
    pub(crate) fn exchange(self) -> usize {
        self.height() * (self.threads_x + 1)
    }
}
