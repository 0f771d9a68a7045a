//! Picks a product's tile and split by their [estimates](super::estimate).
//!
//! Those depend on nothing but the graph's sizes and the device's limits, so that without tuning a product always adds its
//! terms in the same order.

use std::fmt;

use super::Lowering;
use super::prologue::Burden;
use crate::access::CHUNK;
use crate::driver::Limits;
use crate::kernels::cooperative::halo::Halo;
use crate::kernels::cooperative::tile::MatrixTile;
use crate::kernels::matvec::Strip;
use crate::kernels::tile::Tile;

/// The greatest depth of one workgroup: it bounds the rounding error, and the workgroup's time.
const DEEPEST: usize = 1 << 16;
/// The most partial sums that a split may keep.
const MOST_PARTS: f64 = (1 << 26) as f64;
/// What is estimated to take this many times as long as the best is no candidate.
const HOPELESS: f64 = 5.0;
/// A split gains nothing once each core has this many workgroups.
const CROWDED: usize = 4;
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
    pub(super) prologue: Option<Burden>,
}

/// A kernel, and the share of a product that one of its workgroups computes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cut {
    Lanes(Tile),
    Matrices(MatrixTile),
    /// With the height and the width of the images that it makes.
    Pixels(Halo, [usize; 2]),
    Strip(Strip),
}

impl Cut {
    /// Its rows, its columns, and the depth of one step.
    pub(super) fn sizes(self) -> [usize; 3] {
        match self {
            Self::Lanes(tile) => [tile.height(), 4 * tile.width(), tile.depth],
            Self::Matrices(tile) => [tile.height(), tile.width(), tile.depth()],
            Self::Pixels(halo, _) => [halo.tile.height(), halo.tile.width(), halo.depth()],
            Self::Strip(strip) => [1, 4 * strip.across, strip.step()],
        }
    }

    /// The most elements that it loads at once, on the left and on the right.
    pub(super) fn widest_loads(self) -> [usize; 2] {
        match self {
            Self::Lanes(_) => [4, 4],
            Self::Matrices(_) | Self::Pixels(..) => [CHUNK, CHUNK],
            Self::Strip(_) => [1, 4],
        }
    }
}

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) cut: Cut,
    /// The number of workgroups that share the depth of each tile.
    pub(super) splits: usize,
    /// Whether those run one after another and add to one sum, which takes less memory than a part for each.
    pub(super) in_turns: bool,
    /// Whether a prologue runs as the left operand is fetched, and not as a kernel before.
    pub(super) inlines: bool,
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, columns, depth] = self.cut.sizes();
        write!(f, "{rows}x{columns}x{depth}")?;
        match self.cut {
            Cut::Lanes(_) => {}
            Cut::Pixels(halo, _) => write!(f, " pixels {}", halo.tile.threads())?,
            Cut::Matrices(tile) => write!(f, " matrices {}", tile.threads())?,
            Cut::Strip(strip) => write!(f, " strip {}", strip.threads())?,
        }
        if self.splits > 1 {
            write!(f, " {} {}", if self.in_turns { "turns" } else { "split" }, self.splits)?;
        }
        f.write_str(if self.inlines { " inline" } else { "" })
    }
}

impl Problem {
    /// The tiles down and across one product.
    pub(super) fn tiles(self, cut: Cut) -> [usize; 2] {
        let down = match cut {
            Cut::Pixels(halo, image) => {
                self.rows / (image[0] * image[1]) * halo.frames(image).iter().product::<usize>()
            }
            _ => self.rows.div_ceil(cut.sizes()[0]),
        };
        [down, self.columns.div_ceil(cut.sizes()[1])]
    }

    /// Without a split.
    pub(super) fn workgroups(self, cut: Cut) -> usize {
        self.batches * self.tiles(cut).iter().product::<usize>()
    }

    /// The depth that each of `splits` workgroups takes: whole steps.
    pub(super) fn share(self, cut: Cut, splits: usize) -> usize {
        self.depth.div_ceil(splits).max(1).next_multiple_of(cut.sizes()[2])
    }

    /// All ways to run it, each with its estimate.
    fn tilings(self, cuts: &[Cut], limits: &Limits) -> impl Iterator<Item = (f64, Tiling)> {
        let fewest = self.depth.div_ceil(DEEPEST).max(1);
        let tilings = cuts.iter().flat_map(move |&cut| {
            let workgroups = self.workgroups(cut);
            let steps = self.depth.div_ceil(cut.sizes()[2]);
            let is_useful = move |&splits: &usize| {
                splits == 1 || (splits <= steps && splits * workgroups <= CROWDED * limits.cores)
            };
            let in_turns = [1, 2].into_iter().filter(move |_| fewest > 1 || matches!(cut, Cut::Lanes(_)));
            let ways = SPLITS.into_iter().take_while(is_useful).map(|splits| (splits, false));
            ways.chain(in_turns.map(|splits| (splits, true))).map(move |(splits, turns)| {
                let splits = self.depth.div_ceil(self.share(cut, fewest * splits)).max(1);
                Tiling { cut, splits, in_turns: turns && splits > 1, inlines: false }
            })
        });
        let with_prologue = move |tiling: Tiling| {
            let can_inline = self.prologue.is_some_and(|prologue| match tiling.cut {
                Cut::Lanes(_) => !prologue.is_norm,
                Cut::Matrices(_) | Cut::Pixels(..) => false,
                Cut::Strip(_) => true,
            });
            [Some(tiling), can_inline.then_some(Tiling { inlines: true, ..tiling })]
        };
        let has_room =
            move |tiling: &Tiling| tiling.splits == 1 || tiling.in_turns || self.parts(*tiling) <= MOST_PARTS;
        tilings
            .flat_map(with_prologue)
            .flatten()
            .filter(has_room)
            .map(move |tiling| (self.cycles(tiling, limits), tiling))
    }

    pub(super) fn least_cycles(self, cuts: &[Cut], limits: &Limits) -> f64 {
        self.tilings(cuts, limits).map(|(cycles, _)| cycles).fold(f64::INFINITY, f64::min)
    }

    /// The partial sums of a split.
    pub(super) fn parts(self, tiling: Tiling) -> f64 {
        (self.batches * self.rows * self.columns) as f64 * tiling.splits as f64
    }

    /// The memory for those.
    fn part_bytes(self, Tiling { splits, in_turns, .. }: Tiling) -> usize {
        let parts = if in_turns { 1 } else { splits * usize::from(splits > 1) };
        size_of::<f32>() * parts * self.batches * self.rows * self.columns
    }
}

impl Lowering<'_> {
    /// The quickest that has room for its parts. Tuning may pick one that needs more.
    pub(super) fn tiling(&mut self, problem: Problem, cuts: &[Cut]) -> Tiling {
        let limits = self.limits;
        let taken = self.temporaries.iter().sum::<usize>();
        let quickest = |room: usize| {
            let excess = |tiling| problem.part_bytes(tiling).saturating_sub(room.saturating_sub(taken));
            let best =
                problem.tilings(cuts, limits).min_by(|a, b| excess(a.1).cmp(&excess(b.1)).then(a.0.total_cmp(&b.0)));
            best.expect("the smallest tile fits every device")
        };
        let (least, mut best) = quickest(usize::MAX);
        // One row has few parts, and a decoder's room changes in every step.
        if best.splits > 1 && problem.rows > 1 {
            let needed = taken + problem.part_bytes(best);
            let is_only_need = needed <= self.room && self.rooms.is_none();
            self.rooms = Some(if is_only_need { needed..=usize::MAX } else { self.room..=self.room });
            best = if needed <= self.room { best } else { quickest(self.room).1 };
        }
        let others = || {
            let mut all: Vec<_> = problem.tilings(cuts, limits).collect();
            all.sort_by(|a, b| a.0.total_cmp(&b.0));
            all.into_iter().filter(|(cycles, _)| *cycles <= HOPELESS * least).map(|(_, tiling)| tiling).collect()
        };
        log::trace!("{problem:?} is cut as {best}");
        self.chooser.pick(best, others, Tiling::to_string)
    }
}
