//! Chooses a GEMM's tile configuration and split-K by their [estimated costs](super::cost).
//!
//! Those depend only on the graph's sizes and the device's limits. So without tuning, a GEMM always adds its terms in
//! the same order.

use std::fmt;

use super::Lowering;
use super::prologue::PrologueCost;
use crate::access::CHUNK;
use crate::driver::Limits;
use crate::kernels::coopmat::conv_tile::ConvTile;
use crate::kernels::coopmat::gemm_tile::CoopmatTile;
use crate::kernels::gemm_tile::GemmTile;
use crate::kernels::gemv::GemvTile;

/// The longest K for one workgroup. It bounds the rounding error, and the workgroup's time.
const MAX_K_PER_WORKGROUP: usize = 1 << 16;
/// The most partial sums that split-K may keep.
const MAX_PARTIAL_SUMS: f64 = (1 << 26) as f64;
/// A configuration that is estimated to take this many times as long as the best is not offered for tuning.
const MAX_SLOWDOWN: f64 = 5.0;
/// Split-K gains nothing once each core has this many workgroups.
const MAX_WORKGROUPS_PER_CORE: usize = 4;
const SPLITS: [usize; 13] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256];

/// The sizes of a batch of GEMMs.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemmProblem {
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) k: usize,
    /// The elements that one load of the left operand takes, and of the right one.
    pub(super) widths: [usize; 2],
    pub(super) prologue: Option<PrologueCost>,
}

/// A kernel, and the tile that one of its workgroups computes.
#[derive(Clone, Copy, Debug)]
pub(super) enum TileConfig {
    Simt(GemmTile),
    Coopmat(CoopmatTile),
    /// With the height and the width of the output images.
    DirectConv(ConvTile, [usize; 2]),
    Gemv(GemvTile),
}

impl TileConfig {
    /// The tile's M and N, and the K of one step.
    pub(super) fn sizes(self) -> [usize; 3] {
        match self {
            Self::Simt(tile) => [tile.height(), 4 * tile.width(), tile.k],
            Self::Coopmat(tile) => [tile.height(), tile.width(), tile.k()],
            Self::DirectConv(conv, _) => [conv.tile.height(), conv.tile.width(), conv.k()],
            Self::Gemv(tile) => [1, 4 * tile.threads_x, tile.step()],
        }
    }

    /// The most elements that it loads at once, on the left and on the right.
    pub(super) fn widest_loads(self) -> [usize; 2] {
        match self {
            Self::Simt(_) => [4, 4],
            Self::Coopmat(_) | Self::DirectConv(..) => [CHUNK, CHUNK],
            Self::Gemv(_) => [1, 4],
        }
    }
}

/// One way to run a GEMM. Its [`Display`](fmt::Display) form is the name that tuning stores.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemmConfig {
    pub(super) tile_config: TileConfig,
    /// Split-K: the number of workgroups that share the K of each tile.
    pub(super) splits: usize,
    /// Serial split-K: the splits run one after another and add to one buffer, which needs less memory than one each.
    pub(super) is_serial: bool,
    /// Whether a prologue runs as the left operand is fetched, and not as a kernel before.
    pub(super) fuses_prologue: bool,
}

impl fmt::Display for GemmConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, columns, k] = self.tile_config.sizes();
        write!(f, "{rows}x{columns}x{k}")?;
        match self.tile_config {
            TileConfig::Simt(_) => {}
            TileConfig::DirectConv(conv, _) => write!(f, " direct conv {}", conv.tile.threads())?,
            TileConfig::Coopmat(tile) => write!(f, " coopmat {}", tile.threads())?,
            TileConfig::Gemv(tile) => write!(f, " gemv {}", tile.threads())?,
        }
        if self.splits > 1 {
            write!(f, " {} {}", if self.is_serial { "serial split-K" } else { "split-K" }, self.splits)?;
        }
        f.write_str(if self.fuses_prologue { " fused prologue" } else { "" })
    }
}

impl GemmProblem {
    /// The tiles down and across one GEMM.
    pub(super) fn tiles(self, tile_config: TileConfig) -> [usize; 2] {
        let down = match tile_config {
            TileConfig::DirectConv(conv, image) => {
                self.rows / (image[0] * image[1]) * conv.pixel_tiles(image).iter().product::<usize>()
            }
            _ => self.rows.div_ceil(tile_config.sizes()[0]),
        };
        [down, self.columns.div_ceil(tile_config.sizes()[1])]
    }

    /// Without split-K.
    pub(super) fn workgroups(self, tile_config: TileConfig) -> usize {
        self.batches * self.tiles(tile_config).iter().product::<usize>()
    }

    /// The length of K that each of `splits` workgroups takes: a whole number of steps.
    pub(super) fn k_per_split(self, tile_config: TileConfig, splits: usize) -> usize {
        self.k.div_ceil(splits).max(1).next_multiple_of(tile_config.sizes()[2])
    }

    /// All configurations, each with its estimated cycles.
    fn configs(self, tile_configs: &[TileConfig], limits: &Limits) -> Vec<(f64, GemmConfig)> {
        let mut configs = Vec::new();
        for &tile_config in tile_configs {
            let can_fuse = self.prologue.is_some_and(|prologue| match tile_config {
                TileConfig::Simt(_) => !prologue.is_norm,
                TileConfig::Coopmat(_) | TileConfig::DirectConv(..) => false,
                TileConfig::Gemv(_) => true,
            });
            for config in self.split_k_configs(tile_config, limits) {
                if config.splits > 1 && !config.is_serial && self.partial_sums(config) > MAX_PARTIAL_SUMS {
                    continue;
                }
                configs.push((self.cycles(config, limits), config));
                if can_fuse {
                    let fused = GemmConfig { fuses_prologue: true, ..config };
                    configs.push((self.cycles(fused, limits), fused));
                }
            }
        }
        configs
    }

    /// The ways to split K for one tile: first the parallel ones, which begin with the fewest splits, then the serial.
    fn split_k_configs(self, tile_config: TileConfig, limits: &Limits) -> Vec<GemmConfig> {
        let min_splits = self.k.div_ceil(MAX_K_PER_WORKGROUP).max(1);
        let workgroups = self.workgroups(tile_config);
        let steps = self.k.div_ceil(tile_config.sizes()[2]);
        let config = |factor: usize, is_serial: bool| {
            let splits = self.k.div_ceil(self.k_per_split(tile_config, min_splits * factor)).max(1);
            GemmConfig { tile_config, splits, is_serial: is_serial && splits > 1, fuses_prologue: false }
        };
        let mut configs = Vec::with_capacity(SPLITS.len() + 2);
        for factor in SPLITS {
            if factor > 1 && (factor > steps || factor * workgroups > MAX_WORKGROUPS_PER_CORE * limits.cores) {
                break;
            }
            configs.push(config(factor, false));
        }
        if min_splits > 1 || matches!(tile_config, TileConfig::Simt(_)) {
            configs.extend([config(1, true), config(2, true)]);
        }
        configs
    }

    pub(super) fn min_cycles(self, tile_configs: &[TileConfig], limits: &Limits) -> f64 {
        self.configs(tile_configs, limits).into_iter().map(|(cycles, _)| cycles).fold(f64::INFINITY, f64::min)
    }

    /// The number of partial sums of a split-K.
    pub(super) fn partial_sums(self, config: GemmConfig) -> f64 {
        (self.batches * self.rows * self.columns) as f64 * config.splits as f64
    }

    /// The memory for those.
    fn workspace_bytes(self, GemmConfig { splits, is_serial, .. }: GemmConfig) -> usize {
        let partial_sums = if is_serial { 1 } else { splits * usize::from(splits > 1) };
        size_of::<f32>() * partial_sums * self.batches * self.rows * self.columns
    }
}

impl Lowering<'_> {
    /// The quickest configuration whose partial sums fit the workspace limit. Tuning may pick one that needs more.
    pub(super) fn choose_config(&mut self, problem: GemmProblem, tile_configs: &[TileConfig]) -> GemmConfig {
        let configs = problem.configs(tile_configs, self.limits);
        let taken = self.temporaries.iter().sum::<usize>();
        let quickest = |workspace_limit: usize| {
            let excess = |config| problem.workspace_bytes(config).saturating_sub(workspace_limit.saturating_sub(taken));
            let best = configs.iter().copied().min_by(|a, b| excess(a.1).cmp(&excess(b.1)).then(a.0.total_cmp(&b.0)));
            best.expect("the smallest tile fits every device")
        };
        let (min_cycles, mut best) = quickest(usize::MAX);
        // A GEMV ignores the limit: it has few partial sums, and a decoder's limit changes with every token.
        if best.splits > 1 && problem.rows > 1 {
            let needed = taken + problem.workspace_bytes(best);
            let is_only_need = needed <= self.workspace_limit && self.valid_limits.is_none();
            self.valid_limits =
                Some(if is_only_need { needed..=usize::MAX } else { self.workspace_limit..=self.workspace_limit });
            if needed > self.workspace_limit {
                best = quickest(self.workspace_limit).1;
            }
        }
        let others = || {
            let mut all = configs;
            all.sort_by(|a, b| a.0.total_cmp(&b.0));
            all.into_iter()
                .filter(|(cycles, _)| *cycles <= MAX_SLOWDOWN * min_cycles)
                .map(|(_, config)| config)
                .collect()
        };
        log::trace!("{problem:?} runs as {best}");
        self.chooser.pick(best, others, GemmConfig::to_string)
    }
}
