//! Splitting work evenly, among threads or devices.

use std::ops::Range;

/// Range number `index` when `0..len` is split into `parts` nearly equal ranges. The first `len % parts` are one
/// longer.
#[inline(always)]
pub fn split_range(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
