//! The loop over tiles: 2 × 2 tiles of sums, fed by two tiles of A and two of B.
//!
//! The sums of a block leave the tile registers through a small buffer. The vector units apply the post-ops to them
//! while the tile unit multiplies the next block.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::tiles::{Hardware, Tiles};
use super::{PANEL_WIDTH, TILE, TILE_ROWS, TILE_WORDS, TileArgs};
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::x86::Avx512;
use crate::simd::{KernelFn, Simd, SimdKernel, prefetch};

const BLOCK_ROWS: usize = 2 * TILE_ROWS;

/// The rows of a block that take their post-ops together.
const FINISHED_ROWS: usize = 8;

const WORD: usize = size_of::<f32>();

/// The kernel for int8, or else for `bf16`.
pub(super) fn entry(is_int8: bool) -> KernelFn<TileArgs> {
    #[cfg(test)]
    if !super::is_available() {
        return entry_on::<super::model::Model>(is_int8);
    }
    entry_on::<Hardware>(is_int8)
}

fn entry_on<T: Tiles>(is_int8: bool) -> KernelFn<TileArgs> {
    if is_int8 { Avx512::enter::<TileKernel<T, true>> } else { Avx512::enter::<TileKernel<T, false>> }
}

struct TileKernel<T, const INT8: bool>(PhantomData<T>);

#[repr(align(64))]
struct Buffer(MaybeUninit<[f32; BLOCK_ROWS * PANEL_WIDTH]>);

/// The sums in the buffer that have yet to go to the target.
struct Pending {
    sums: *const f32,
    rows: usize,
    is_wide: bool,
    origin: TileOrigin,
}

impl<T: Tiles, const INT8: bool> SimdKernel for TileKernel<T, INT8> {
    type Args = TileArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &TileArgs) {
        let &TileArgs { left, rows, all_steps, ref steps, weights, columns, prefetching, target } = args;
        let steps = steps.clone();
        let mut buffer = Buffer(MaybeUninit::uninit());
        let buffer = buffer.0.as_mut_ptr().cast::<f32>();
        let origin = TileOrigin { row: 0, column: 0, last_lanes: 0 };
        let mut pending = Pending { sums: buffer, rows: 0, is_wide: false, origin };
        // Each block of rows prefetches its share of the next panel.
        let share = PANEL_WIDTH.div_ceil(rows.div_ceil(BLOCK_ROWS));
        // SAFETY: the caller passes whole tiles of both operands, and a target that holds the rows and the columns.
        unsafe {
            let target = &*target;
            let mut tiles = T::configure();
            for column in (0..columns).step_by(PANEL_WIDTH) {
                let block_columns = PANEL_WIDTH.min(columns - column);
                let is_wide = block_columns > TILE_WORDS;
                let width = block_columns.next_multiple_of(TILE_WORDS);
                let panel = weights.add(column * all_steps * TILE_WORDS);
                let ahead_lines = if column < prefetching { share } else { 0 };
                let mut ahead = panel.wrapping_add(PANEL_WIDTH * (all_steps + steps.start) * TILE_WORDS);
                for row in (0..rows).step_by(BLOCK_ROWS) {
                    let block_rows = BLOCK_ROWS.min(rows - row);
                    let is_tall = block_rows > TILE_ROWS;
                    let origin = TileOrigin { row, column, last_lanes: block_columns + TILE_WORDS - width };
                    let upper = left.add(row * all_steps * TILE_WORDS);
                    let lower = upper.wrapping_add(all_steps * TILE);
                    target.prefetch(origin, block_rows, block_columns);
                    tiles.zero::<0>();
                    tiles.zero::<1>();
                    tiles.zero::<2>();
                    tiles.zero::<3>();
                    for step in steps.clone() {
                        let right = panel.add(step * TILE_WORDS * width);
                        tiles.stream::<4>(upper.add(step * TILE), TILE_WORDS * WORD);
                        tiles.load::<6>(right, width * WORD);
                        tiles.multiply::<INT8, 0, 4, 6>();
                        if is_wide {
                            tiles.load::<7>(right.add(TILE_WORDS), width * WORD);
                            tiles.multiply::<INT8, 1, 4, 7>();
                        }
                        if is_tall {
                            tiles.stream::<5>(lower.add(step * TILE), TILE_WORDS * WORD);
                            tiles.multiply::<INT8, 2, 5, 6>();
                            if is_wide {
                                tiles.multiply::<INT8, 3, 5, 7>();
                            }
                        }
                        for _ in 0..ahead_lines {
                            prefetch(ahead);
                            ahead = ahead.wrapping_add(TILE_WORDS);
                        }
                        // The stores of the sums have had time to finish after the first step.
                        if pending.rows > 0 && step > steps.start {
                            pending.finish_some::<S, INT8>(target);
                        }
                    }
                    while pending.rows > 0 {
                        pending.finish_some::<S, INT8>(target);
                    }
                    if target.is_staged && block_rows == BLOCK_ROWS && block_columns == PANEL_WIDTH {
                        store_block(&mut tiles, target.plane.at(row, column), target.plane.row_stride);
                    } else {
                        store_block(&mut tiles, buffer, PANEL_WIDTH as isize);
                        pending = Pending { sums: buffer, rows: block_rows, is_wide, origin };
                    }
                }
            }
            while pending.rows > 0 {
                pending.finish_some::<S, INT8>(target);
            }
        }
    }
}

/// Stores the four tiles of sums, in rows that are `stride` words apart.
#[inline(always)]
unsafe fn store_block<T: Tiles>(tiles: &mut T, to: *mut f32, stride: isize) {
    let bytes = stride * WORD as isize;
    // SAFETY: the caller's memory holds a block.
    unsafe {
        let lower = to.offset(TILE_ROWS as isize * stride);
        tiles.store::<0>(to, bytes);
        tiles.store::<1>(to.add(TILE_WORDS), bytes);
        tiles.store::<2>(lower, bytes);
        tiles.store::<3>(lower.add(TILE_WORDS), bytes);
    }
}

impl Pending {
    /// Stores the next few rows, of which there is at least one.
    #[inline(always)]
    unsafe fn finish_some<S: Simd, const INT8: bool>(&mut self, target: &OutputBlock) {
        // SAFETY: the caller's target holds the rows.
        unsafe {
            match (self.rows >= FINISHED_ROWS, self.is_wide) {
                (true, true) => self.finish::<S, INT8, FINISHED_ROWS, 2>(target),
                (true, false) => self.finish::<S, INT8, FINISHED_ROWS, 1>(target),
                (false, true) => self.finish::<S, INT8, 1, 2>(target),
                (false, false) => self.finish::<S, INT8, 1, 1>(target),
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, const INT8: bool, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        target: &OutputBlock,
    ) {
        // SAFETY: so many rows are pending, and the caller's target holds them.
        unsafe {
            let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = S::load(self.sums.add(row * PANEL_WIDTH + vector * S::LANES));
                }
            }
            if INT8 {
                self.origin.store(&sums, target.plane)
            } else {
                target.store(sums, self.origin)
            }
            self.sums = self.sums.add(ROWS * PANEL_WIDTH);
        }
        self.rows -= ROWS;
        self.origin.row += ROWS;
    }
}
