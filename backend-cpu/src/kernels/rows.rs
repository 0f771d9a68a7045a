//! Vectorised folds of a row of adjacent `f32`.

use crate::simd::{MOST_LANES, Simd};

/// Sums are moved to `f64` after this many elements, so their error does not grow with the row.
const CHUNK: usize = 2048;

/// Loads the last `len` elements of a row, with `filling` in the other lanes.
#[inline(always)]
unsafe fn load_filled<S: Simd>(from: *const f32, len: usize, filling: f32) -> S {
    let mut fill = [0.0; 2 * MOST_LANES];
    fill[MOST_LANES..].fill(filling);
    // SAFETY: the caller's row holds `len < LANES` elements, and the array a vector from that point on.
    unsafe { S::load_part(from, len) + S::load(fill.as_ptr().add(MOST_LANES - len)) }
}

/// The sum of `term(x, index)` over the row. Lanes beyond its end hold `filling`, for which the term must be zero.
///
/// # Safety
/// The row holds `len` elements.
#[inline(always)]
pub(super) unsafe fn sum<S: Simd>(row: *const f32, len: usize, filling: f32, term: impl Fn(S, usize) -> S) -> f64 {
    let (mut total, mut at) = (0.0, 0);
    // SAFETY: the caller's.
    unsafe {
        while at < len {
            let (end, mut sums) = (len.min(at + CHUNK), [S::splat(0.0); 2]);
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
                (sums[0], at) = (sums[0] + term(x, at), at + S::LANES);
            }
            total += f64::from((sums[0] + sums[1]).sum());
        }
    }
    total
}

/// The greatest of the elements times `sign`, which is 1 or −1; NaN if one is.
///
/// # Safety
/// The row holds `len` elements.
#[inline(always)]
pub(super) unsafe fn max<S: Simd>(row: *const f32, len: usize, sign: f32) -> f32 {
    let whole = len - len % S::LANES;
    // SAFETY: the caller's.
    let mut lanes = unsafe {
        let mut max = load_filled::<S>(row.add(whole), len - whole, -sign * f32::INFINITY) * S::splat(sign);
        for vector in 0..len / S::LANES {
            max = max.max(S::load(row.add(vector * S::LANES)) * S::splat(sign));
        }
        max.lanes()
    };
    let mut half = S::LANES / 2;
    while half > 0 {
        for i in 0..half {
            lanes[i] = if lanes[i] > lanes[i + half] || lanes[i].is_nan() { lanes[i] } else { lanes[i + half] };
        }
        half /= 2;
    }
    lanes[0]
}
