//! The cost model of a GEMM, in cycles of a typical GPU core (an SM, or a compute unit). It only has to rank the
//! configurations.
//!
//! The constants are fitted to the times of all tiles on about fifty GEMMs and convolutions. The number of cores and the
//! speed of the tensor cores are [the device's own](crate::rates).

use super::prologue::PrologueCost;
use super::tiling::{GemmConfig, GemmProblem, TileConfig};
use crate::access::CHUNK;
use crate::driver::Limits;
use crate::kernels::coopmat::gemm_tile::CoopmatTile;
use crate::kernels::gemm_tile::GemmTile;
use crate::kernels::gemv::GemvTile;

/// The threads whose instructions a core issues in a cycle.
const LANES: f64 = 128.0;
/// The 32-bit registers of a core, which bound how many workgroups it holds.
const REGISTERS: usize = 65536;
/// The registers that a thread needs beside its sums and operands.
const OTHER_REGISTERS: usize = 56;
/// The latency of a step's loads.
const MEMORY_LATENCY: f64 = 1000.0;
/// What a workgroup that has the core to itself loses at a barrier, until its arithmetic is under way again.
const BARRIER: f64 = 350.0;
/// A workgroup's first fetch and its epilogue, during which it computes nothing.
const START_AND_END: f64 = 1800.0;
/// A dependent dispatch that does next to nothing.
const DISPATCH: f64 = 5500.0;
/// The partial sums that a core writes and reads back in a cycle.
const PARTIALS_PER_CYCLE: f64 = 3.0;
/// The `f32` that it moves to or from memory in a cycle.
const STREAM_RATE: f64 = 3.5;

/// The halves that reach a core from the cache in a cycle.
const F16_LOAD_RATE: f64 = 14.0;

/// What a workgroup costs its core.
struct WorkgroupCost {
    /// The cycles for which one step keeps the core busy, and those that it takes if the core does nothing else.
    busy: f64,
    latency: f64,
    /// The cycles of its epilogue.
    epilogue: f64,
    /// The workgroups that a core holds at once.
    occupancy: usize,
}

impl GemmProblem {
    /// The busiest core is bound either by the work of all its workgroups, or by the waits of those that it must run
    /// one after another.
    pub(super) fn cycles(self, config: GemmConfig, limits: &Limits) -> f64 {
        let GemmConfig { tile_config, splits, is_serial, fuses_prologue } = config;
        let passes = if is_serial { splits } else { 1 };
        let cores = limits.cores;
        let workgroups = (self.workgroups(tile_config) * splits / passes).div_ceil(cores);
        let steps = (self.k_per_split(tile_config, splits) / tile_config.sizes()[2]) as f64;
        let inlined = if fuses_prologue { self.prologue } else { None };
        let cost = match tile_config {
            TileConfig::Simt(tile) => simt_cost(tile, self.widths.map(|width| width.min(4)), inlined),
            TileConfig::Coopmat(tile) => {
                coopmat_cost(tile, tile.k(), tile.fetches(), tile.fragment_loads(), self.widths, limits)
            }
            TileConfig::DirectConv(conv, _) => {
                coopmat_cost(conv.tile, conv.k(), conv.fetches(), conv.fragment_loads(), self.widths, limits)
            }
            TileConfig::Gemv(tile) => gemv_cost(tile, self.k, inlined),
        };
        let issuing = workgroups as f64 * (steps * cost.busy + cost.epilogue) + START_AND_END;
        let waiting =
            workgroups.div_ceil(cost.occupancy) as f64 * (steps * cost.latency + cost.epilogue + START_AND_END);

        let before = match self.prologue {
            Some(prologue) if !fuses_prologue => {
                DISPATCH + prologue.elements as f64 / cores as f64 / PARTIALS_PER_CYCLE
            }
            _ => 0.0,
        };
        let joining = passes as f64 * DISPATCH + self.partial_sums(config) / cores as f64 / PARTIALS_PER_CYCLE;
        before + passes as f64 * issuing.max(waiting) + if splits > 1 { joining } else { 0.0 }
    }
}

/// A vector load from shared memory costs as much as four multiply-adds, and a load from memory, with its address and
/// bounds, twenty.
fn simt_cost(tile: GemmTile, widths: [usize; 2], inlined: Option<PrologueCost>) -> WorkgroupCost {
    let k_vectors = tile.k_vectors() / tile.slices;
    let warps = tile.threads() as f64 / LANES;
    let fmas = 16 * tile.accumulators() * k_vectors;
    let reads = (tile.rows + 4 * tile.vectors) * k_vectors;
    let loads: usize = tile.fetches().into_iter().zip(widths).map(|(vectors, width)| vectors * 4 / width).sum();
    // A prologue's arithmetic waits for its loads, so that little else hides their latency.
    let prologue = inlined.map_or(0.0, |prologue| {
        ((4 * prologue.work).max(160) * tile.fetches()[0]) as f64 * warps + MEMORY_LATENCY / 2.0
    });
    let busy = (fmas + 4 * reads + 20 * loads) as f64 * warps + prologue;
    let vectors = tile.accumulators() + tile.rows / 4 + tile.vectors + tile.fetches().iter().sum::<usize>();
    WorkgroupCost {
        busy,
        latency: (busy + 2.0 * BARRIER).max(MEMORY_LATENCY),
        epilogue: (75 * tile.accumulators()) as f64 * warps,
        occupancy: occupancy(tile.threads(), 4 * vectors),
    }
}

/// For steps of this `k`, in which a thread `fetches` this many chunks of each operand, and the subgroups load
/// this many `fragments`.
fn coopmat_cost(
    tile: CoopmatTile,
    k: usize,
    fetches: [usize; 2],
    fragments: usize,
    widths: [usize; 2],
    limits: &Limits,
) -> WorkgroupCost {
    let area = tile.height() * tile.width();
    let chunks = fetches[0] + fetches[1];
    let threads = tile.threads();
    let loads: usize = fetches.into_iter().zip(widths).map(|(chunks, width)| chunks * CHUNK / width).sum();
    let multiplying = (area * k) as f64 / (limits.coopmat_speedup * LANES);
    let issuing = multiplying + (23 * loads * threads) as f64 / LANES + 3.5 * fragments as f64;
    let busy = 50.0 + issuing.max((CHUNK * chunks * threads) as f64 / F16_LOAD_RATE);
    WorkgroupCost {
        busy,
        latency: 0.75 * busy + 0.8 * MEMORY_LATENCY,
        epilogue: (area * (tile.slices + 1)) as f64 / 9.0,
        occupancy: occupancy(threads, area * tile.slices / threads + 4 * chunks),
    }
}

fn gemv_cost(tile: GemvTile, k: usize, inlined: Option<PrologueCost>) -> WorkgroupCost {
    let rows = k.min(tile.step());
    let work = inlined.map_or(0, |prologue| prologue.work);
    let issuing = (12 * tile.loads_in_flight * tile.threads() + (20 + work) * tile.step()) as f64 / LANES;
    let busy = (rows * tile.threads_x.max(4) * 4) as f64 / 20.0 + issuing;
    let barriers = if inlined.is_some_and(|prologue| prologue.is_norm) { 4 } else { 1 };
    WorkgroupCost {
        busy,
        latency: busy + MEMORY_LATENCY,
        epilogue: (barriers * tile.threads()) as f64 / 3.0,
        occupancy: occupancy(tile.threads(), 8),
    }
}

/// The cycles to move this many `f32` to or from memory.
pub(super) fn streaming_cycles(elements: usize, limits: &Limits) -> f64 {
    elements as f64 / limits.cores as f64 / STREAM_RATE
}

/// The cycles of a dispatch that does little else.
pub(super) fn pass_cycles(elements: usize, limits: &Limits) -> f64 {
    DISPATCH + streaming_cycles(elements, limits)
}

/// Whether running a prologue this many `times` is quicker than a dispatch of its own.
pub(super) fn is_worth_fusing(prologue: PrologueCost, times: usize, limits: &Limits) -> bool {
    prologue.elements as f64 * (prologue.work * times) as f64 / LANES / (limits.cores as f64) < DISPATCH
}

/// The workgroups that a core holds, if each thread needs this many `registers` for its sums and operands.
fn occupancy(threads: usize, registers: usize) -> usize {
    (REGISTERS / (threads * (registers + OTHER_REGISTERS).min(256))).max(1)
}
