//! GEMM of `bf16` and int8 on the tiles of Intel's AMX. One instruction multiplies two tiles of 16 × 16 words.
//!
//! B has its usual [panels](super::pack), two tiles wide, with K padded to whole tiles. A tile of A needs evenly spaced
//! rows, so a task first *gathers* its rows: 16 rows by 16 words make a dense tile, and the tiles of 16 rows follow
//! each other along K. For a convolution that is im2col, of one task's pixels at a time. A *step* is 16 words of K.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_variables, reason = "only x86-64 has tiles"))]

#[cfg(target_arch = "x86_64")]
mod kernel;
#[cfg(all(test, target_arch = "x86_64"))]
mod model;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod tiles;

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::tiles::is_available;
use super::microkernel::Segment;
use super::types::GemmType;
use crate::epilogue::OutputBlock;
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel};

pub(super) const TILE_ROWS: usize = 16;
pub(super) const TILE_WORDS: usize = 16;

/// The words in a tile.
pub(super) const TILE: usize = TILE_ROWS * TILE_WORDS;

pub(super) const PANEL_WIDTH: usize = 2 * TILE_WORDS;

/// The kernels of a GEMM on tiles.
#[derive(Clone, Copy)]
pub(super) struct TileKernels {
    pub(super) gather: KernelFn<Gather>,
    pub(super) multiply: KernelFn<TileArgs>,
}

impl TileKernels {
    /// `None` for a GEMM on vectors.
    pub(super) fn select(gemm_type: GemmType, level: SimdLevel) -> Option<Self> {
        match gemm_type {
            #[cfg(target_arch = "x86_64")]
            GemmType::Bf16 | GemmType::Int8 if level == SimdLevel::Amx => Some(Self {
                gather: crate::simd::x86::Avx512::enter::<Gather>,
                multiply: kernel::entry(gemm_type == GemmType::Int8),
            }),
            _ => None,
        }
    }
}

/// Gathered rows times some panels.
pub(super) struct TileArgs {
    pub(super) left: *const f32,
    pub(super) rows: usize,
    /// The steps that both operands have, and those to sum over.
    pub(super) all_steps: usize,
    pub(super) steps: Range<usize>,
    /// The first panel, and the columns from there on.
    pub(super) weights: *const f32,
    pub(super) columns: usize,
    /// The columns whose panels prefetch the next one.
    pub(super) prefetching: usize,
    pub(super) target: *const OutputBlock,
}

/// Where a gathered row starts, in words. Its steps are a [`TILE`] apart.
pub(super) fn row_start(row: usize, steps: usize) -> usize {
    row / TILE_ROWS * steps * TILE + row % TILE_ROWS * TILE_WORDS
}

/// Copies rows of A into tiles. Words beyond K become zeros, and rows beyond the last keep whatever they hold.
pub(super) struct Gather {
    pub(super) rows: *const [*const f32],
    /// The segments of a row, cut where a step ends.
    pub(super) pieces: *const [Segment],
    pub(super) steps: usize,
    pub(super) to: *mut f32,
}

impl SimdKernel for Gather {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { rows, pieces, steps, to }: &Self) {
        // SAFETY: the caller's rows hold the pieces, and its destination holds their tiles.
        unsafe {
            for (index, rows) in (*rows).chunks(TILE_ROWS).enumerate() {
                let mut word = 0;
                for &Segment { start, len } in &*pieces {
                    let lane = word % TILE_WORDS;
                    let tile = to.add((index * steps + word / TILE_WORDS) * TILE + lane);
                    // The first piece of a step clears the rest of it.
                    let stored = if lane == 0 { TILE_WORDS } else { len };
                    for (slot, row) in rows.iter().enumerate() {
                        S::load_up_to(row.add(start), len).store_up_to(tile.add(slot * TILE_WORDS), stored);
                    }
                    word += len;
                }
            }
        }
    }
}
