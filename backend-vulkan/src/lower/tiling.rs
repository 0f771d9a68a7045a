//! Picks a product's tile and split by estimating the time of each.
//!
//! The estimate is in cycles of a typical GPU core, and need only rank the choices. It depends on nothing but the
//! sizes and the device's limits, so a product always adds its terms in the same order.

use crate::driver::Limits;
use crate::kernels::tile::Tile;

/// The threads whose instructions a core issues in a cycle.
const LANES: f64 = 128.0;
/// The 32-bit registers of a core, which bound how many workgroups it holds.
const REGISTERS: usize = 65536;
/// From asking memory for a step's operands to having them.
const MEMORY_LATENCY: f64 = 800.0;
/// The operand elements that reach a core from the cache in a cycle.
const FETCH_RATE: f64 = 6.5;
/// What a workgroup that has the core to itself loses at the barriers of a step.
const BARRIER: f64 = 100.0;
/// A workgroup's first fetch and its epilogue, during which it computes nothing.
const START_AND_END: f64 = 1000.0;
/// A dependent dispatch that does next to nothing.
const DISPATCH: f64 = 5500.0;
/// The partial sums that a core writes and reads back in a cycle.
const PARTS_A_CYCLE: f64 = 3.0;

/// The greatest depth of one workgroup: it bounds the rounding error, and the workgroup's time.
const DEEPEST: usize = 1 << 16;
const SPLITS: [usize; 13] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256];

/// The sizes of a batch of products.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    /// The elements that one load of the left operand takes, and of the right one.
    pub(super) widths: [usize; 2],
}

/// A tile, and the number of workgroups that share the depth of each.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) tile: Tile,
    pub(super) splits: usize,
}

impl Problem {
    /// The tiles down and across one product.
    pub(super) fn tiles(self, tile: Tile) -> [usize; 2] {
        [self.rows.div_ceil(tile.height()), self.columns.div_ceil(4 * tile.width())]
    }

    /// The depth that each of `splits` workgroups takes: whole steps.
    pub(super) fn share(self, tile: Tile, splits: usize) -> usize {
        self.depth.div_ceil(splits).next_multiple_of(tile.depth).max(tile.depth)
    }

    pub(super) fn tiling(self, tiles: &[Tile], limits: &Limits) -> Tiling {
        let fewest = self.depth.div_ceil(DEEPEST).max(1);
        let tilings = tiles.iter().flat_map(|&tile| {
            let used = |splits: usize| self.depth.div_ceil(self.share(tile, fewest * splits)).max(1);
            SPLITS.map(|splits| Tiling { tile, splits: used(splits) })
        });
        let timed = tilings.map(|tiling| (self.cycles(tiling, limits.cores), tiling));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the smallest tile fits every device").1
    }

    /// The busiest core is bound either by the instructions of all its workgroups, or by the waits of those that it
    /// must run one after another.
    fn cycles(self, Tiling { tile, splits }: Tiling, cores: usize) -> f64 {
        let [down, across] = self.tiles(tile);
        let workgroups = (self.batches * down * across * splits).div_ceil(cores);
        let (steps, step) = ((self.share(tile, splits) / tile.depth) as f64, step_cycles(tile, self.widths));
        let ends = (170 * tile.accumulators()) as f64 * tile.threads() as f64 / LANES;
        let fetching = ((tile.height() + 4 * tile.width()) * tile.depth) as f64 / FETCH_RATE;
        let issuing = workgroups as f64 * (steps * step.max(fetching) + ends) + START_AND_END;
        let alone = steps * (step + BARRIER).max(MEMORY_LATENCY) + ends + START_AND_END;
        let waiting = workgroups.div_ceil(resident(tile)) as f64 * alone;

        let parts = (self.batches * self.rows * self.columns) as f64 * splits as f64 / cores as f64;
        issuing.max(waiting) + if splits > 1 { DISPATCH + parts / PARTS_A_CYCLE } else { 0.0 }
    }
}

/// The cycles in which a core issues one step of one workgroup. A shared vector costs as much as five multiply-adds,
/// and a load from memory, with its address and bounds, thirty.
fn step_cycles(tile: Tile, widths: [usize; 2]) -> f64 {
    let quads = tile.quads() / tile.slices;
    let (products, reads) = (16 * tile.accumulators() * quads, (tile.rows + 4 * tile.vectors) * quads);
    let loads: usize = tile.fetches().into_iter().zip(widths).map(|(vectors, width)| vectors * 4 / width).sum();
    (products + 5 * reads + 30 * loads) as f64 * tile.threads() as f64 / LANES
}

/// The workgroups that a core holds at once.
fn resident(tile: Tile) -> usize {
    let vectors = tile.accumulators() + tile.rows + tile.vectors + tile.fetches().iter().sum::<usize>();
    (REGISTERS / (tile.threads() * (4 * vectors + 32))).max(1)
}
