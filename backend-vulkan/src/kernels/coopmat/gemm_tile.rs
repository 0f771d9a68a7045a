//! The tile configurations of the [tensor-core GEMM](super::gemm).

use crate::access::CHUNK;
use crate::driver::{Fragment, Limits};

/// The vectors of four sums whose epilogues a thread runs together.
const EPILOGUE_VECTORS: usize = 8;

/// The part of a GEMM that one workgroup computes, and how its subgroups divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CoopmatTile {
    pub(crate) fragment: Fragment,
    /// Subgroups along the rows and along the columns.
    pub(crate) subgroups_y: usize,
    pub(crate) subgroups_x: usize,
    /// Sliced-K: copies of that grid of subgroups, each of which takes a part of every step along K.
    pub(crate) slices: usize,
    /// The fragments that a subgroup accumulates.
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The fragments along K in one step.
    pub(crate) k_fragments: usize,
    /// Whether the right operand lies in shared memory with a row for each column, as quantised weights are decoded.
    pub(crate) is_transposed: bool,
    /// Whether a step is a loop over its fragments along K, so that only one's operands are in registers.
    pub(crate) is_rolled: bool,
}

/// The subgroups along M, N and K; the fragments of each along M and N; and the fragments along K in a step.
pub(super) type Shape = ([usize; 3], [usize; 2], usize);

/// The comments give M × N × K for fragments of 16.
///
/// Large GEMMs are bound by the cache's bandwidth, which wide tiles save. Four subgroups with many fragments each are
/// faster than eight with few. Heights that are no power of two spare many GEMMs a nearly empty last round of
/// workgroups. In small GEMMs a workgroup has a core to itself, and is fastest with few, long steps.
const SHAPES: &[Shape] = &[
    ([2, 2, 1], [4, 4], 4),  // 128 × 128 × 64
    ([2, 2, 1], [4, 4], 2),  // 128 × 128 × 32
    ([1, 4, 1], [9, 2], 4),  // 144 × 128 × 64
    ([2, 2, 1], [3, 4], 4),  // 96 × 128 × 64
    ([2, 2, 1], [4, 2], 4),  // 128 × 64 × 64
    ([2, 2, 1], [4, 2], 2),  // 128 × 64 × 32
    ([2, 2, 1], [2, 2], 2),  // 64 × 64 × 32
    ([2, 2, 1], [2, 2], 4),  // 64 × 64 × 64
    ([2, 2, 2], [2, 2], 8),  // 64 × 64 × 128
    ([4, 1, 1], [2, 2], 4),  // 128 × 32 × 64
    ([4, 1, 1], [2, 1], 2),  // 128 × 16 × 32
    ([1, 1, 4], [2, 2], 8),  // 32 × 32 × 128
    ([1, 1, 8], [2, 2], 16), // 32 × 32 × 256
    ([1, 1, 4], [1, 2], 16), // 16 × 32 × 256
];

/// Those for quantised weights. Each tile decodes its weights anew, which tall ones do least often.
const PANEL_SHAPES: &[Shape] = &[
    ([4, 2, 1], [4, 4], 2),  // 256 × 128 × 32
    ([4, 1, 1], [4, 4], 4),  // 256 × 64 × 64
    ([2, 2, 1], [4, 4], 4),  // 128 × 128 × 64
    ([2, 2, 1], [4, 2], 4),  // 128 × 64 × 64
    ([2, 2, 1], [2, 2], 8),  // 64 × 64 × 128
    ([1, 4, 1], [2, 1], 8),  // 32 × 64 × 128
    ([1, 4, 1], [1, 2], 8),  // 16 × 128 × 128
    ([1, 4, 1], [1, 1], 8),  // 16 × 64 × 128
    ([1, 4, 2], [1, 1], 16), // 16 × 64 × 256
    ([1, 2, 2], [1, 1], 16), // 16 × 32 × 256
];

/// For [few registers](Limits::is_lean). Intel's compiler spills if a subgroup has more than two fragments of sums, so a tile has many
/// subgroups. The comments give M × N × K for Arc's fragments of 8 × 8 × 16. Battlemage's are twice as wide.
const LEAN_SHAPES: &[Shape] = &[
    ([8, 8, 1], [2, 1], 4),  // 128 × 64 × 64
    ([4, 8, 1], [2, 1], 2),  // 64 × 64 × 32
    ([16, 1, 1], [1, 1], 2), // 128 × 8 × 32
    ([2, 2, 4], [2, 1], 4),  // 32 × 16 × 64
    ([2, 2, 4], [1, 1], 8),  // 16 × 16 × 128
];

/// Decoding the weights leaves registers for only one.
const LEAN_PANEL_SHAPES: &[Shape] = &[
    ([8, 8, 1], [1, 1], 4), // 64 × 64 × 64
    ([4, 8, 1], [1, 1], 4), // 32 × 64 × 64
    ([2, 8, 1], [1, 1], 4), // 16 × 64 × 64
];

impl CoopmatTile {
    pub(super) fn new(
        ([subgroups_y, subgroups_x, slices], [rows, columns], k_fragments): Shape,
        fragment: Fragment,
    ) -> Self {
        Self {
            fragment,
            subgroups_y,
            subgroups_x,
            slices,
            rows,
            columns,
            k_fragments,
            is_transposed: false,
            is_rolled: false,
        }
    }

    /// The same for a `fragment` of this shape and another type.
    pub(crate) fn with(self, fragment: Fragment) -> Self {
        Self { fragment, ..self }
    }

    /// Those that fit a device.
    pub(crate) fn all(fragment: Fragment, limits: &Limits) -> impl Iterator<Item = Self> {
        let is_rolled = limits.is_lean();
        let shapes = if limits.is_lean() { LEAN_SHAPES } else { SHAPES };
        shapes
            .iter()
            .map(move |&shape| Self { is_rolled, ..Self::new(shape, fragment) })
            .filter(|tile| tile.fits(limits))
    }

    /// Those for quantised weights that fit it.
    pub(crate) fn for_panels(fragment: Fragment, limits: &Limits) -> impl Iterator<Item = Self> {
        let shapes = if limits.is_lean() { LEAN_PANEL_SHAPES } else { PANEL_SHAPES };
        let tiles = shapes.iter().map(move |&shape| Self { is_transposed: true, ..Self::new(shape, fragment) });
        tiles.filter(|tile| tile.fits(limits))
    }

    fn fits(self, limits: &Limits) -> bool {
        // A thread must load from the same column in every round.
        let divides_evenly = self.threads() >= self.k().max(self.width()) / CHUNK;
        divides_evenly && self.threads() <= limits.workgroup_threads && 16 * self.shared() <= limits.shared_bytes
    }

    pub(crate) const fn threads(self) -> usize {
        self.subgroups_y * self.subgroups_x * self.slices * self.fragment.subgroup
    }

    pub(crate) const fn height(self) -> usize {
        self.subgroups_y * self.rows * self.fragment.rows
    }

    pub(crate) const fn width(self) -> usize {
        self.subgroups_x * self.columns * self.fragment.columns
    }

    pub(crate) const fn k(self) -> usize {
        self.k_fragments * self.fragment.k
    }

    /// The rows, and the chunks in each, of a step of the left operand and of the right one.
    pub(crate) const fn blocks(self) -> [(usize, usize); 2] {
        let right =
            if self.is_transposed { (self.width(), self.k() / CHUNK) } else { (self.k(), self.width() / CHUNK) };
        [(self.height(), self.k() / CHUNK), right]
    }

    /// The chunks of each that a thread fetches.
    pub(crate) fn fetches(self) -> [usize; 2] {
        self.blocks().map(|(rows, chunks)| (rows * chunks).div_ceil(self.threads()))
    }

    /// The fragments that all subgroups load from shared memory in a step.
    pub(crate) fn fragment_loads(self) -> usize {
        self.subgroups_y * self.subgroups_x * self.k_fragments * (self.rows + self.columns)
    }

    /// The chunks between rows of each in shared memory.
    pub(crate) fn pitches(self) -> [usize; 2] {
        self.blocks().map(|(_, chunks)| chunks | 1)
    }

    /// Where the right operand starts.
    pub(crate) fn right_at(self) -> usize {
        self.height() * self.pitches()[0]
    }

    /// The chunks of both operands.
    fn operands(self) -> usize {
        self.right_at() + self.blocks()[1].0 * self.pitches()[1]
    }

    /// The chunks between rows of sums. Tensor cores store pairs of sums, which an even pitch keeps in different banks.
    pub(crate) const fn sums_pitch(self) -> usize {
        self.width() / 4 + 2
    }

    /// The number of passes in which the sums go through shared memory to the epilogue. Each takes a *band* of rows.
    pub(crate) fn bands(self) -> usize {
        let by_space = (self.slices * self.height() * self.sums_pitch()).div_ceil(self.operands());
        let by_registers = (self.height() * self.width() / 4).div_ceil(EPILOGUE_VECTORS * self.threads());
        (by_space.max(by_registers)..self.rows).find(|&bands| self.rows.is_multiple_of(bands)).unwrap_or(self.rows)
    }

    pub(crate) fn band_height(self) -> usize {
        self.height() / self.bands()
    }

    /// The vectors of four sums that a thread takes from a band.
    pub(crate) fn band_vectors(self) -> usize {
        (self.band_height() * self.width() / 4).div_ceil(self.threads())
    }

    /// Whether a thread has the registers to keep integer totals for its part of all bands.
    pub(crate) fn can_add_integers(self) -> bool {
        self.bands() * self.band_vectors() <= EPILOGUE_VECTORS
    }

    /// The chunks of shared memory.
    pub(crate) fn shared(self) -> usize {
        self.operands().max(self.slices * self.band_height() * self.sums_pitch())
    }
}
