//! Vectorised reductions of a contiguous row of `f32`, to inline into [kernels](crate::simd::SimdKernel).

use crate::simd::{MAX_LANES, Simd};

/// Sums are moved to `f64` after this many elements, so their error does not grow with the row.
pub(crate) const CHUNK: usize = 2048;

/// Loads the last `len` elements of a row, with `filling` in the other lanes.
#[inline(always)]
unsafe fn load_filled<S: Simd>(from: *const f32, len: usize, filling: f32) -> S {
    const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    // SAFETY: the caller's row holds `len < LANES` elements.
    unsafe { S::load(LANE_NUMBERS.as_ptr()).if_less(S::splat(len as f32), S::load_part(from, len), S::splat(filling)) }
}

/// The sum of `term(x, index)` over the row. Lanes beyond its end hold `filling`, for which the term must be zero.
///
/// # Safety
/// The processor has the instructions of `S`, and the row holds `len` elements.
#[inline(always)]
pub unsafe fn sum<S: Simd>(row: *const f32, len: usize, filling: f32, term: impl Fn(S, usize) -> S) -> f64 {
    let mut total = 0.0;
    let mut at = 0;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        while at < len {
            let end = len.min(at + CHUNK);
            let mut sums = [S::splat(0.0); 2];
            while at + 2 * S::LANES <= end {
                sums = [
                    sums[0] + term(S::load(row.add(at)), at),
                    sums[1] + term(S::load(row.add(at + S::LANES)), at + S::LANES),
                ];
                at += 2 * S::LANES;
            }
            while at < end {
                let x = if at + S::LANES <= end {
                    S::load(row.add(at))
                } else {
                    load_filled(row.add(at), end - at, filling)
                };
                sums[0] = sums[0] + term(x, at);
                at += S::LANES;
            }
            total += f64::from((sums[0] + sums[1]).sum());
        }
    }
    total
}

/// Reduces a row, which is not empty, to one vector, by an operation such as the maximum, for which order and repeats do
/// not matter.
///
/// # Safety
/// The row holds `len` elements.
#[inline(always)]
pub(crate) unsafe fn fold<S: Simd>(row: *const f32, len: usize, op: impl Fn(S, S) -> S) -> S {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        let last = match len.checked_sub(S::LANES) {
            Some(start) => S::load(row.add(start)),
            None => load_filled(row, len, row.read_unaligned()),
        };
        let mut folds = [last; 4];
        let mut at = 0;
        while at + 4 * S::LANES <= len {
            for (i, fold) in folds.iter_mut().enumerate() {
                *fold = op(*fold, S::load(row.add(at + i * S::LANES)));
            }
            at += 4 * S::LANES;
        }
        while at + S::LANES <= len {
            folds[0] = op(folds[0], S::load(row.add(at)));
            at += S::LANES;
        }
        op(op(folds[0], folds[1]), op(folds[2], folds[3]))
    }
}

/// The greatest of the elements times `sign`, which is 1 or −1; NaN if one is.
///
/// # Safety
/// The processor has the instructions of `S`. The row holds `len` elements, and is not empty.
#[inline(always)]
pub unsafe fn max<S: Simd>(row: *const f32, len: usize, sign: f32) -> f32 {
    // SAFETY: the caller upholds this function's contract.
    let extremes = unsafe {
        if sign > 0.0 {
            fold::<S>(
                row,
                len,
                #[inline(always)]
                |a, b| a.max(b),
            )
        } else {
            fold::<S>(
                row,
                len,
                #[inline(always)]
                |a, b| a.min(b),
            )
        }
    };
    let has_nan = extremes.nan_or(extremes.of(0.0)).sum().is_nan();
    if has_nan { f32::NAN } else { greatest_lane(extremes * extremes.of(sign)) }
}

/// The greatest lane. It may miss a NaN.
#[inline(always)]
pub(crate) fn greatest_lane<S: Simd>(mut vector: S) -> f32 {
    for step in 0..S::LANES.ilog2() {
        let partners: [u32; MAX_LANES] = std::array::from_fn(|lane| lane as u32 ^ (1 << step));
        // SAFETY: a vector proves that the instructions exist, and none is wider than the array.
        vector = vector.permute(unsafe { S::load(partners.as_ptr().cast()) }).max_or(vector);
    }
    vector.lanes()[0]
}
