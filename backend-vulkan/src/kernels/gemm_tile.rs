//! The tile configurations of the [SIMT GEMM](super::gemm).

use crate::driver::Limits;

/// The part of a GEMM that one workgroup computes, and how its threads divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmTile {
    /// Threads along the rows: an even number.
    pub(crate) threads_y: usize,
    /// Threads along the columns.
    pub(crate) threads_x: usize,
    /// Sliced-K: copies of that grid of threads, each of which takes a part of every step along K.
    pub(crate) slices: usize,
    /// Rows that a thread accumulates: a multiple of four.
    pub(crate) rows: usize,
    /// Vectors of four columns that a thread accumulates.
    pub(crate) vectors: usize,
    /// The length of K in one step.
    pub(crate) k: usize,
    /// Whether a step is a loop with one term of each sum in an iteration. Intel's compiler then updates the sums in place.
    /// In longer straight-line code it keeps two copies of them.
    pub(crate) is_rolled: bool,
}

/// From most reuse to least. The small tiles take long steps along K, so that a step's arithmetic still hides the
/// latency of the next one's loads. None needs more than 32 KiB of shared memory. The comments give M × N.
pub(crate) const GEMM_TILES: &[GemmTile] = &[
    GemmTile::new([16, 8, 1], [8, 2], 16), // 128 × 64
    GemmTile::new([8, 8, 2], [8, 2], 32),  // 64 × 64
    GemmTile::new([8, 4, 4], [8, 2], 32),  // 64 × 32
    GemmTile::new([4, 8, 4], [8, 2], 64),  // 32 × 64
    GemmTile::new([32, 4, 1], [4, 1], 16), // 128 × 16
    GemmTile::new([4, 8, 4], [8, 1], 64),  // 32 × 32
    GemmTile::new([2, 8, 8], [8, 1], 64),  // 16 × 32
    GemmTile::new([2, 8, 8], [4, 1], 64),  // 8 × 32
];

/// For [few registers](Limits::is_lean): a thread has at most 32 sums, and fetches less in a step.
const LEAN_TILES: &[GemmTile] = &[
    GemmTile::new([16, 16, 1], [8, 1], 16), // 128 × 64
    GemmTile::new([8, 16, 1], [8, 1], 16),  // 64 × 64
    GemmTile::new([32, 4, 1], [4, 1], 16),  // 128 × 16
    GemmTile::new([4, 8, 4], [8, 1], 32),   // 32 × 32
    GemmTile::new([2, 8, 8], [8, 1], 32),   // 16 × 32
    GemmTile::new([2, 8, 8], [4, 1], 64),   // 8 × 32
];

impl GemmTile {
    const fn new([threads_y, threads_x, slices]: [usize; 3], [rows, vectors]: [usize; 2], k: usize) -> Self {
        Self { threads_y, threads_x, slices, rows, vectors, k, is_rolled: false }
    }

    /// Those of the `usual` tiles that fit a device, or of the lean ones if it has few registers.
    pub(crate) fn all(usual: &[Self], limits: &Limits) -> Vec<Self> {
        let is_rolled = limits.is_lean();
        let tiles = if limits.is_lean() { LEAN_TILES } else { usual };
        tiles.iter().map(|&tile| Self { is_rolled, ..tile }).filter(|tile| tile.fits(limits)).collect()
    }

    pub(crate) const fn threads(self) -> usize {
        self.threads_y * self.threads_x * self.slices
    }

    pub(crate) const fn height(self) -> usize {
        self.threads_y * self.rows
    }

    /// In vectors.
    pub(crate) const fn width(self) -> usize {
        self.threads_x * self.vectors
    }

    /// The length of K in one step, in vectors.
    pub(crate) const fn k_vectors(self) -> usize {
        self.k / 4
    }

    /// The distance between the rows of the left operand that one thread loads. It takes a vector from each of four
    /// rows.
    pub(crate) fn spacing(self) -> usize {
        (self.threads() / self.k_vectors()).min(self.height() / 4)
    }

    /// The vectors from one K of the left operand to the next in shared memory, padded to avoid bank conflicts on
    /// stores.
    pub(crate) const fn pitch(self) -> usize {
        self.height() / 4 + 8usize.div_ceil(self.k_vectors())
    }

    /// Where the right operand starts in shared memory.
    pub(crate) const fn right_at(self) -> usize {
        self.k * self.pitch()
    }

    pub(crate) const fn accumulators(self) -> usize {
        self.rows * self.vectors
    }

    /// The vectors of the left and of the right operand that a thread fetches for each step.
    pub(crate) fn fetches(self) -> [usize; 2] {
        [self.height() / self.spacing(), (self.k * self.width()).div_ceil(self.threads())]
    }

    /// The accumulators that a thread writes to shared memory in each round of the sliced-K reduction.
    pub(crate) fn round(self) -> usize {
        self.slices.min(self.accumulators())
    }

    /// The vectors of shared memory.
    pub(crate) fn shared(self) -> usize {
        (self.right_at() + self.k * self.width()).max(self.threads() * self.round())
    }

    pub(crate) fn fits(self, limits: &Limits) -> bool {
        self.threads() <= limits.workgroup_threads && 16 * self.shared() <= limits.shared_bytes
    }
}
