//! Splitting work evenly, among threads or devices.

use std::ops::Range;

/// Part `index` of `0..len` cut into `parts`, of which the first are longer by one where they cannot be equal.
#[inline(always)]
pub fn split_range(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
