//! How a matrix product is cut into workgroups, and the estimate that picks the cut.

use crate::driver::Limits;

/// The share of a product that one workgroup computes, and how its threads divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    /// Threads along the rows: an even number.
    pub(crate) down: usize,
    /// Threads along the columns.
    pub(crate) across: usize,
    /// Copies of that grid of threads, each of which takes a part of every step of the depth.
    pub(crate) slices: usize,
    /// Rows that a thread accumulates.
    pub(crate) rows: usize,
    /// Vectors of four columns that a thread accumulates.
    pub(crate) vectors: usize,
    /// The depth of one step.
    pub(crate) depth: usize,
    /// Copies of the operands in shared memory. With two, a step needs one barrier, not two.
    pub(crate) stages: usize,
    pub(crate) unroll: bool,
    pub(crate) burst: usize,
}

impl Tile {
    pub(crate) const fn threads(self) -> usize {
        self.down * self.across * self.slices
    }

    pub(crate) const fn height(self) -> usize {
        self.down * self.rows
    }

    /// In vectors.
    pub(crate) const fn width(self) -> usize {
        self.across * self.vectors
    }

    /// The depth of a step in vectors.
    pub(crate) const fn quads(self) -> usize {
        self.depth / 4
    }

    /// The vectors between rows of the left operand in shared memory: an odd number, so that rows use different banks.
    pub(crate) const fn pitch(self) -> usize {
        self.quads() + 1
    }

    /// The vectors of one stage.
    pub(crate) const fn stage(self) -> usize {
        self.height() * self.pitch() + self.depth * self.width()
    }

    pub(crate) const fn accumulators(self) -> usize {
        self.rows * self.vectors
    }

    /// The accumulators that a thread hands in at each round of summing the slices.
    pub(crate) fn round(self) -> usize {
        self.slices.min(self.accumulators())
    }

    /// The vectors of shared memory.
    pub(crate) fn shared(self) -> usize {
        (self.stages * self.stage()).max(self.threads() * self.round())
    }

    pub(crate) fn fits(self, limits: &Limits) -> bool {
        self.threads() <= limits.workgroup_threads && 16 * self.shared() <= limits.shared_bytes
    }
}

/// The sizes of a batch of products.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub(crate) batches: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) depth: usize,
}

/// A tile, and the number of workgroups that share the depth of each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub(crate) tile: Tile,
    pub(crate) splits: usize,
}

const fn tile([down, across, slices]: [usize; 3], [rows, vectors]: [usize; 2], depth: usize) -> Tile {
    Tile { down, across, slices, rows, vectors, depth, stages: 1, unroll: true, burst: 4 }
}

pub(crate) const TILES: &[Tile] = &[
    tile([16, 16, 1], [8, 2], 16),
    tile([16, 8, 1], [8, 2], 16),
    tile([8, 16, 2], [8, 1], 32),
    tile([8, 8, 4], [4, 1], 64),
    tile([32, 4, 1], [4, 1], 16),
    tile([2, 8, 8], [2, 1], 64),
];

impl Problem {
    pub(crate) fn tiles(self, tile: Tile) -> [usize; 2] {
        [self.rows.div_ceil(tile.height()), self.columns.div_ceil(4 * tile.width())]
    }

    /// The depth that each of `splits` workgroups takes: whole steps.
    pub(crate) fn share(self, tile: Tile, splits: usize) -> usize {
        self.depth.div_ceil(splits).next_multiple_of(tile.depth).max(tile.depth)
    }

    /// The tiling with the least estimated time.
    pub(crate) fn tiling(self, tiles: &[Tile], limits: &Limits) -> Tiling {
        let tilings = tiles.iter().flat_map(|&tile| {
            let splits = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256].into_iter();
            splits.map(move |splits| Tiling { tile, splits: self.depth.div_ceil(self.share(tile, splits)).max(1) })
        });
        let best = tilings.min_by(|a, b| self.cycles(*a, limits).total_cmp(&self.cycles(*b, limits)));
        best.expect("the smallest tile fits Vulkan's least limits")
    }

    fn cycles(self, Tiling { tile, splits }: Tiling, limits: &Limits) -> f64 {
        let [down, across] = self.tiles(tile);
        let waves = (self.batches * down * across * splits).div_ceil(limits.cores) as f64;
        let steps = (self.share(tile, splits) / tile.depth) as f64;
        let work = (tile.height() * tile.width() * 4 * tile.depth) as f64 / 128.0;
        let step = work * (1.1 + 12.0 / (4 * tile.accumulators()) as f64);
        let partials = (self.batches * self.rows * self.columns * splits) as f64 / limits.cores as f64;
        let combine = if splits > 1 { 6000.0 + partials / 3.0 } else { 0.0 };
        (waves * step).max(700.0) * (steps + 1.0) + combine
    }
}
