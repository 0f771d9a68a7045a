//! Gives buffers bytes of one arena, so that only those which never live at once overlap.
//!
//! Greedy placement by size, the largest first, packs tightly, but compares each buffer with all that live beside it. Where thousands live
//! at once, they are placed in the order of their steps instead, by best fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Placed buffers are filed under spans of this many steps.
const SPAN: usize = 16;

/// The comparisons that tight packing may take: so many, and some more for each buffer.
const MAX_COMPARISONS: usize = 1 << 24;
const COMPARISONS_PER_BUFFER: usize = 128;

pub(super) struct LiveRange {
    pub(super) buffer: usize,
    pub(super) steps: Range<usize>,
}

impl LiveRange {
    fn spans(&self) -> Range<usize> {
        self.steps.start / SPAN..self.steps.end.div_ceil(SPAN)
    }
}

/// Moves the range of each buffer that is live to a multiple of `alignment`. Returns the arena's size.
pub(super) fn place(mut live_ranges: Vec<LiveRange>, ranges: &mut [Range<usize>], alignment: usize) -> usize {
    let spans = live_ranges.iter().map(|live| live.spans().end).max().unwrap_or(0);
    if comparisons(&live_ranges, spans) <= MAX_COMPARISONS + COMPARISONS_PER_BUFFER * live_ranges.len() {
        largest_first(&mut live_ranges, spans, ranges, alignment);
    } else {
        best_fit_in_order(&live_ranges, ranges, alignment);
    }
    live_ranges.iter().map(|live| ranges[live.buffer].end).max().unwrap_or(0)
}

/// The pairs of buffers that share a span, and the spans of each.
fn comparisons(live_ranges: &[LiveRange], spans: usize) -> usize {
    let mut starts = vec![0; spans];
    let mut ends = vec![0; spans + 1];
    for Range { start, end } in live_ranges.iter().map(LiveRange::spans) {
        starts[start] += 1;
        ends[end] += 1;
    }
    let mut living = 0usize;
    let mut total = 0usize;
    for (starting, ended) in starts.into_iter().zip(ends) {
        living = living + starting - ended;
        total = total.saturating_add(living.saturating_mul(starting + 1));
    }
    total
}

fn aligned(bytes: usize, alignment: usize) -> usize {
    bytes.checked_next_multiple_of(alignment).unwrap_or(usize::MAX)
}

/// Each buffer takes the lowest gap among those that live beside it.
fn largest_first(live_ranges: &mut [LiveRange], spans: usize, ranges: &mut [Range<usize>], alignment: usize) {
    live_ranges.sort_by_key(|live| std::cmp::Reverse(ranges[live.buffer].len()));
    // The placed buffers that live in each span, and those that start in it.
    let mut living = vec![Vec::<&LiveRange>::new(); spans];
    let mut starting = vec![Vec::new(); spans];
    let mut taken = Vec::new();
    for live @ LiveRange { buffer, steps } in &*live_ranges {
        let Range { start: first, end } = live.spans();
        let near = living[first].iter().chain(starting[first + 1..end].iter().flatten());
        let beside = near.filter(|other| other.steps.start < steps.end && steps.start < other.steps.end);
        taken.extend(beside.map(|other| (ranges[other.buffer].start, ranges[other.buffer].end)));
        taken.sort_unstable();
        let bytes = ranges[*buffer].len();
        let mut start = 0usize;
        for (from, to) in taken.drain(..) {
            if start.saturating_add(bytes) <= from {
                break;
            }
            start = start.max(aligned(to, alignment));
        }
        ranges[*buffer] = start..start.saturating_add(bytes);
        for span in living[first..end].iter_mut() {
            span.push(live);
        }
        starting[first].push(live);
    }
}

/// Each buffer takes the smallest gap that holds it at its first step.
fn best_fit_in_order(live_ranges: &[LiveRange], ranges: &mut [Range<usize>], alignment: usize) {
    let events = live_ranges
        .iter()
        .flat_map(|live| [(live.steps.start, true, live.buffer), (live.steps.end, false, live.buffer)]);
    let mut events: Vec<_> = events.filter(|&(_, _, buffer)| !ranges[buffer].is_empty()).collect();
    events.sort_unstable();
    let mut gaps = FreeList::default();
    gaps.insert(0..usize::MAX);
    for (_, is_start, buffer) in events {
        let own = ranges[buffer].clone();
        let bytes = ranges[buffer].len();
        if !is_start {
            gaps.insert(own.start..aligned(own.end, alignment));
        } else if let Some(start) = gaps.take(aligned(bytes, alignment)) {
            ranges[buffer] = start..start + bytes;
        } else {
            // No memory holds this arena, so the other places do not matter.
            ranges[buffer] = 0..usize::MAX;
            return;
        }
    }
}

/// The free runs of an arena. No two touch.
#[derive(Default)]
struct FreeList {
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    fn insert(&mut self, Range { mut start, mut end }: Range<usize>) {
        if let Some((&before, _)) = self.ends.range(..start).next_back().filter(|(_, own)| **own == start) {
            self.remove(before);
            start = before;
        }
        end = self.remove(end).unwrap_or(end);
        self.ends.insert(start, end);
        self.by_len.insert((end - start, start));
    }

    /// Removes the gap that begins at `start`, and gives its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.ends.remove(&start)?;
        self.by_len.remove(&(end - start, start));
        Some(end)
    }

    /// The start of `bytes` that are no longer free.
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(len, start) = self.by_len.range((bytes, 0)..).next()?;
        self.remove(start);
        if len > bytes {
            self.insert(start + bytes..start + len);
        }
        Some(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_keep_living_buffers_apart_and_reuse_the_rest() {
        let mut random = fastrand::Rng::with_seed(1);
        for is_tight in [true, false] {
            let mut live_ranges: Vec<_> =
                (0..400).map(|buffer| LiveRange { buffer, steps: buffer..buffer + random.usize(1..40) }).collect();
            let sizes: Vec<_> = live_ranges.iter().map(|_| 50 * random.usize(..20)).collect();
            let mut ranges: Vec<_> = sizes.iter().map(|&bytes| 0..bytes).collect();
            if is_tight {
                largest_first(&mut live_ranges, 30, &mut ranges, 64)
            } else {
                best_fit_in_order(&live_ranges, &mut ranges, 64)
            }

            let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
            for (a, b) in live_ranges.iter().flat_map(|a| live_ranges.iter().map(move |b| (a, b))) {
                assert!(
                    a.buffer == b.buffer || !meet(&a.steps, &b.steps) || !meet(&ranges[a.buffer], &ranges[b.buffer])
                );
            }
            assert!(ranges.iter().zip(&sizes).all(|(range, &bytes)| range.len() == bytes && range.start % 64 == 0));
            assert!(ranges.iter().all(|range| range.end < sizes.iter().sum::<usize>() / 8));
        }
    }
}
