//! Gives buffers bytes of one arena, so that only those which never live at once overlap.
//!
//! Placing the largest first packs tightly, but compares each buffer with all that live beside it. Where thousands live
//! at once, they are placed in the order of their steps instead, as an allocator would.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Placed buffers are filed under spans of this many steps.
const SPAN: usize = 16;

/// The comparisons that tight packing may take: so many, and some more for each buffer.
const COMPARISONS: usize = 1 << 24;
const COMPARISONS_A_BUFFER: usize = 128;

pub(super) struct Life {
    pub(super) buffer: usize,
    pub(super) steps: Range<usize>,
}

impl Life {
    fn spans(&self) -> Range<usize> {
        self.steps.start / SPAN..self.steps.end.div_ceil(SPAN)
    }
}

/// Moves the range of each buffer that has a life to a multiple of `alignment`. Returns the arena's size.
pub(super) fn place(mut lives: Vec<Life>, ranges: &mut [Range<usize>], alignment: usize) -> usize {
    let spans = lives.iter().map(|life| life.spans().end).max().unwrap_or(0);
    if comparisons(&lives, spans) <= COMPARISONS + COMPARISONS_A_BUFFER * lives.len() {
        largest_first(&mut lives, spans, ranges, alignment);
    } else {
        step_by_step(&lives, ranges, alignment);
    }
    lives.iter().map(|life| ranges[life.buffer].end).max().unwrap_or(0)
}

/// The pairs of buffers that share a span, and the spans of each.
fn comparisons(lives: &[Life], spans: usize) -> usize {
    let mut births = vec![0; spans];
    let mut deaths = vec![0; spans + 1];
    for Range { start, end } in lives.iter().map(Life::spans) {
        births[start] += 1;
        deaths[end] += 1;
    }
    let mut living = 0usize;
    let mut total = 0usize;
    for (born, dead) in births.into_iter().zip(deaths) {
        living = living + born - dead;
        total = total.saturating_add(living.saturating_mul(born + 1));
    }
    total
}

fn aligned(bytes: usize, alignment: usize) -> usize {
    bytes.checked_next_multiple_of(alignment).unwrap_or(usize::MAX)
}

/// Each buffer takes the lowest gap among those that live beside it.
fn largest_first(lives: &mut [Life], spans: usize, ranges: &mut [Range<usize>], alignment: usize) {
    lives.sort_by_key(|life| std::cmp::Reverse(ranges[life.buffer].len()));
    // The placed buffers that live in each span, and those that are born in it.
    let mut living = vec![Vec::<&Life>::new(); spans];
    let mut born = vec![Vec::new(); spans];
    let mut taken = Vec::new();
    for life @ Life { buffer, steps } in &*lives {
        let Range { start: first, end } = life.spans();
        let near = living[first].iter().chain(born[first + 1..end].iter().flatten());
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
            span.push(life);
        }
        born[first].push(life);
    }
}

/// Each buffer takes the smallest gap that holds it at its first step.
fn step_by_step(lives: &[Life], ranges: &mut [Range<usize>], alignment: usize) {
    let events =
        lives.iter().flat_map(|life| [(life.steps.start, true, life.buffer), (life.steps.end, false, life.buffer)]);
    let mut events: Vec<_> = events.filter(|&(_, _, buffer)| !ranges[buffer].is_empty()).collect();
    events.sort_unstable();
    let mut gaps = Gaps::default();
    gaps.insert(0..usize::MAX);
    for (_, is_birth, buffer) in events {
        let own = ranges[buffer].clone();
        let bytes = ranges[buffer].len();
        if !is_birth {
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
struct Gaps {
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<(usize, usize)>,
}

impl Gaps {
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
        self.ends.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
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
            let mut lives: Vec<_> =
                (0..400).map(|buffer| Life { buffer, steps: buffer..buffer + random.usize(1..40) }).collect();
            let sizes: Vec<_> = lives.iter().map(|_| 50 * random.usize(..20)).collect();
            let mut ranges: Vec<_> = sizes.iter().map(|&bytes| 0..bytes).collect();
            if is_tight {
                largest_first(&mut lives, 30, &mut ranges, 64)
            } else {
                step_by_step(&lives, &mut ranges, 64)
            }

            let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
            for (a, b) in lives.iter().flat_map(|a| lives.iter().map(move |b| (a, b))) {
                assert!(
                    a.buffer == b.buffer || !meet(&a.steps, &b.steps) || !meet(&ranges[a.buffer], &ranges[b.buffer])
                );
            }
            assert!(ranges.iter().zip(&sizes).all(|(range, &bytes)| range.len() == bytes && range.start % 64 == 0));
            assert!(ranges.iter().all(|range| range.end < sizes.iter().sum::<usize>() / 8));
        }
    }
}
