//! GEMV on an unpacked matrix, for decode attention: with so few rows, packing the KV cache would cost more than
//! multiplying by it.
//!
//! A row-major matrix (the values) is summed as scaled rows, four vectors wide. A column-major one (the keys) takes
//! four dot products at a time. These are the `axpyf` and `dotxf` forms in `docs/KernelsHowTo.md` of flame/blis.

use crate::epilogue::{OutputBlock, TileOrigin};
use crate::memory::Plane;
use crate::simd::{MAX_LANES, Simd, SimdKernel, prefetch};

/// The most rows for which this beats packing.
pub(crate) const MAX_ROWS: usize = 4;

/// The prefetch distance, in keys or values. Each is a few cache lines, too few for the processor to see a stream.
const AHEAD: usize = 16;

/// The floats in a cache line.
const LINE: usize = 16;

/// `rows` times the matrix `right`, which has contiguous rows or else contiguous columns.
pub(crate) struct StridedGemv {
    pub(crate) rows: *const [*const f32],
    pub(crate) right: Plane,
    pub(crate) k: usize,
    pub(crate) columns: usize,
    pub(crate) target: *const OutputBlock,
}

impl SimdKernel for StridedGemv {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(this: &Self) {
        // SAFETY: the caller's rows, matrix and target have the sizes that `k` and `columns` give.
        unsafe {
            let mut column = 0;
            while column < this.columns {
                let is_wide = this.right.column_stride == 1 && this.columns - column >= 4 * S::LANES;
                let lanes = S::LANES.min(this.columns - column);
                for (row, &left) in (*this.rows).iter().enumerate() {
                    let origin = TileOrigin { row, column, last_lanes: lanes };
                    let target = &*this.target;
                    match this.right.column_stride {
                        _ if is_wide => target.store([this.scaled_rows::<S, 4>(left, column, S::LANES)], origin),
                        1 => target.store([this.scaled_rows::<S, 1>(left, column, lanes)], origin),
                        _ => target.store([[this.dots::<S>(left, column, lanes)]], origin),
                    }
                }
                column += if is_wide { 4 * S::LANES } else { lanes };
            }
        }
    }
}

impl StridedGemv {
    /// Vectors of `lanes` results from `column` on, as the sum of the matrix's rows, each times an element of `left`.
    #[inline(always)]
    unsafe fn scaled_rows<S: Simd, const VECTORS: usize>(
        &self,
        left: *const f32,
        column: usize,
        lanes: usize,
    ) -> [S; VECTORS] {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut sums = [S::splat(0.0); VECTORS];
            for step in 0..self.k {
                let factor = S::splat(left.add(step).read_unaligned());
                let row = self.right.at::<f32>(step, column);
                for line in 0..(VECTORS * S::LANES).div_ceil(LINE) {
                    prefetch(row.wrapping_offset(AHEAD as isize * self.right.row_stride).wrapping_add(line * LINE));
                }
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = factor.mul_add(S::load_up_to(row.add(vector * S::LANES), lanes), *sum);
                }
            }
            sums
        }
    }

    /// The same, with each result as the dot product of `left` and a column.
    #[inline(always)]
    unsafe fn dots<S: Simd>(&self, left: *const f32, column: usize, lanes: usize) -> S {
        let mut dots = [0.0; MAX_LANES];
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            // Four columns at a time share the loads of `left`. The last stands in for those that do not exist.
            for first in (0..lanes).step_by(4) {
                let mut rights = [left; 4];
                let mut sums = [S::splat(0.0); 4];
                for (lane, right) in (first..).zip(&mut rights) {
                    *right = self.right.at(0, column + lane.min(lanes - 1));
                }
                for at in (0..self.k.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                    let len = self.k - at;
                    let factor = S::load_up_to(left.add(at), len);
                    for (sum, right) in sums.iter_mut().zip(rights) {
                        if at.is_multiple_of(LINE) {
                            prefetch(right.wrapping_offset(AHEAD as isize * self.right.column_stride).wrapping_add(at));
                        }
                        *sum = factor.mul_add(S::load_up_to(right.add(at), len), *sum);
                    }
                }
                for (dot, sum) in dots[first..first + 4].iter_mut().zip(sums) {
                    *dot = sum.sum();
                }
            }
            S::load(dots.as_ptr())
        }
    }
}
