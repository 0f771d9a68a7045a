//! LayerNorm and RMSNorm, as the PyTorch manual defines them (`torch.nn.RMSNorm`). The learned scale and bias are
//! left to the epilogue.
//!
//! Rows are contiguous. The variance is taken around the mean in a second pass, so it never cancels. A row without
//! variance would magnify any error of its mean, so the mean is summed relative to the row's first element, and
//! subtracted in two parts.

use crate::context::Context;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region, TileOrigin};
use crate::memory::Address;
use crate::rows;
use crate::simd::{Simd, SimdKernel};

/// About how many elements go to the epilogue at once.
const BLOCK: usize = 4096;

/// The normalisation of each row of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// The number of rows.
    pub count: usize,
    /// The elements in a row. It must not be 0.
    pub len: usize,
    /// Whether the mean is subtracted: LayerNorm if so, and RMSNorm if not.
    pub centered: bool,
    /// What is added to the variance.
    pub epsilon: f64,
}

impl Norm {
    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: BLOCK.div_ceil(self.len) * self.len }
    }

    /// Normalises the rows of `input`.
    ///
    /// # Safety
    /// `input` is a dense `f32` matrix of this size, and `epilogue` opens valid blocks for such a matrix.
    pub unsafe fn run(&self, context: &Context<'_>, input: Address, epilogue: &dyn RawEpilogue) {
        let Self { count, len, centered, epsilon } = *self;
        let block_rows = BLOCK.div_ceil(len);
        let normalize = context.engine.level().dispatch::<NormArgs>();
        context.split(count, 2 * len, |rows, thread| {
            for first in rows.clone().step_by(block_rows) {
                let region = Region { rows: first..rows.end.min(first + block_rows), columns: 0..len };
                let input = input.at(first * len);
                let target = epilogue.open(thread, 0, &region);
                // SAFETY: the input is dense, and each task has rows of its own.
                unsafe {
                    normalize(&NormArgs { input, count: region.rows.len(), len, centered, epsilon, target });
                    epilogue.close(thread, &target, &region);
                }
            }
        });
    }
}

struct NormArgs {
    input: *const f32,
    count: usize,
    len: usize,
    centered: bool,
    epsilon: f64,
    target: OutputBlock,
}

impl SimdKernel for NormArgs {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { input, count, len, centered, epsilon, ref target }: &Self) {
        for row in 0..count {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                let input = input.add(row * len);
                let (center, rest) = if centered { mean::<S>(input, len) } else { (0.0, 0.0) };
                let mean = S::splat(center);
                let squares = rows::sum::<S>(
                    input,
                    len,
                    center,
                    #[inline(always)]
                    |x, _| (x - mean) * (x - mean),
                );
                let variance = squares / len as f64 - rest * rest;
                let factor = (if variance < 0.0 { 0.0 } else { variance } + epsilon).sqrt().recip();
                let scale = S::splat(factor as f32);
                let shift = S::splat((-rest * factor) as f32);
                let wide = len - len % (4 * S::LANES);
                for column in (0..wide).step_by(4 * S::LANES) {
                    let mut vectors = [mean; 4];
                    for (i, vector) in vectors.iter_mut().enumerate() {
                        *vector = (S::load(input.add(column + i * S::LANES)) - mean).mul_add(scale, shift);
                    }
                    target.store([vectors], TileOrigin { row, column, last_lanes: S::LANES });
                }
                for column in (wide..len).step_by(S::LANES) {
                    let x = S::load_up_to(input.add(column), len - column);
                    target.store(
                        [[(x - mean).mul_add(scale, shift)]],
                        TileOrigin { row, column, last_lanes: len - column },
                    );
                }
            }
        }
    }
}

/// A row's mean, as the nearest `f32` and the remainder.
///
/// # Safety
/// The row holds `len` elements, and is not empty.
#[inline(always)]
unsafe fn mean<S: Simd>(row: *const f32, len: usize) -> (f32, f64) {
    // SAFETY: the caller upholds this function's contract.
    let mean = unsafe {
        let first = row.read_unaligned();
        let pivot = S::splat(first);
        let sum = rows::sum::<S>(
            row,
            len,
            first,
            #[inline(always)]
            |x, _| x - pivot,
        );
        f64::from(first) + sum / len as f64
    };
    (mean as f32, mean - f64::from(mean as f32))
}
