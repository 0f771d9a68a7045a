//! Picks a product's tile and split by estimating the time of each.
//!
//! The estimate is in cycles of a typical GPU core, and need only rank the choices. It depends on nothing but the
//! sizes and the device's limits, so that without tuning a product always adds its terms in the same order.

use std::fmt;

use ferrule_runtime::tune::Chooser;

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
/// The most partial sums that a split may keep.
const MOST_PARTS: f64 = (1 << 26) as f64;
/// What is estimated to take this many times as long as the best is no candidate.
const HOPELESS: f64 = 5.0;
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
    /// The elements that a prologue makes, if there is one.
    pub(super) prologue: Option<usize>,
}

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) tile: Tile,
    /// The number of workgroups that share the depth of each tile.
    pub(super) splits: usize,
    /// Whether those run one after another and add to one sum, which takes less memory than a part for each.
    pub(super) in_turns: bool,
    /// Whether a prologue runs as the left operand is fetched, and not as a kernel before.
    pub(super) inlines: bool,
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.tile.height(), 4 * self.tile.width(), self.tile.depth)?;
        if self.splits > 1 {
            write!(f, " {} {}", if self.in_turns { "turns" } else { "split" }, self.splits)?;
        }
        f.write_str(if self.inlines { " inline" } else { "" })
    }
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

    /// All ways to run it, each with its estimate.
    fn tilings(self, tiles: &[Tile], cores: usize) -> impl Iterator<Item = (f64, Tiling)> {
        let fewest = self.depth.div_ceil(DEEPEST).max(1);
        let tilings = tiles.iter().flat_map(move |&tile| {
            let used = move |splits: usize| self.depth.div_ceil(self.share(tile, fewest * splits)).max(1);
            let ways = SPLITS.into_iter().map(|splits| (splits, false)).chain([(1, true), (2, true)]);
            ways.map(move |(splits, turns)| Tiling {
                tile,
                splits: used(splits),
                in_turns: turns && used(splits) > 1,
                inlines: false,
            })
        });
        let with_prologue = move |tiling| [Some(tiling), self.prologue.map(|_| Tiling { inlines: true, ..tiling })];
        let has_room =
            move |tiling: &Tiling| tiling.splits == 1 || tiling.in_turns || self.parts(*tiling) <= MOST_PARTS;
        tilings
            .flat_map(with_prologue)
            .flatten()
            .filter(has_room)
            .map(move |tiling| (self.cycles(tiling, cores), tiling))
    }

    pub(super) fn tiling(self, tiles: &[Tile], cores: usize, chooser: Chooser<'_>) -> Tiling {
        let best = self.tilings(tiles, cores).min_by(|a, b| a.0.total_cmp(&b.0));
        let (least, best) = best.expect("the smallest tile fits every device");
        let others = || {
            let mut all = Vec::from_iter(self.tilings(tiles, cores));
            all.sort_by(|a, b| a.0.total_cmp(&b.0));
            all.into_iter().filter(|(cycles, _)| *cycles <= HOPELESS * least).map(|(_, tiling)| tiling).collect()
        };
        chooser.pick(best, others, Tiling::to_string)
    }

    /// The partial sums of a split.
    fn parts(self, tiling: Tiling) -> f64 {
        (self.batches * self.rows * self.columns) as f64 * tiling.splits as f64
    }

    /// The busiest core is bound either by the instructions of all its workgroups, or by the waits of those that it
    /// must run one after another.
    fn cycles(self, tiling: Tiling, cores: usize) -> f64 {
        let Tiling { tile, splits, in_turns, inlines } = tiling;
        let turns = if in_turns { splits } else { 1 };
        let [down, across] = self.tiles(tile);
        let workgroups = (self.batches * down * across * splits / turns).div_ceil(cores);
        let (steps, step) = ((self.share(tile, splits) / tile.depth) as f64, step_cycles(tile, self.widths));
        let (before, step) = match self.prologue {
            // Its arithmetic waits for its loads, so that little else hides their latency.
            Some(_) if inlines => {
                (0.0, step + (160 * tile.fetches()[0] * tile.threads()) as f64 / LANES + MEMORY_LATENCY / 2.0)
            }
            Some(elements) => (DISPATCH + elements as f64 / cores as f64 / PARTS_A_CYCLE, step),
            None => (0.0, step),
        };
        let ends = (170 * tile.accumulators()) as f64 * tile.threads() as f64 / LANES;
        let fetching = ((tile.height() + 4 * tile.width()) * tile.depth) as f64 / FETCH_RATE;
        let issuing = workgroups as f64 * (steps * step.max(fetching) + ends) + START_AND_END;
        let alone = steps * (step + BARRIER).max(MEMORY_LATENCY) + ends + START_AND_END;
        let waiting = workgroups.div_ceil(resident(tile)) as f64 * alone;

        let joining = turns as f64 * DISPATCH + self.parts(tiling) / cores as f64 / PARTS_A_CYCLE;
        before + turns as f64 * issuing.max(waiting) + if splits > 1 { joining } else { 0.0 }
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
