//! Sampling with a separable filter. A point's terms are worked out once, and then serve a vector of neighbouring
//! elements, or else a group of rows.

use std::borrow::Cow;
use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, PoolOp};

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Float, with_float};
use crate::view::View;

/// If the axis is the last: the rows that are sampled together, the most that share the work on their terms, and the
/// number of terms that are worked out at a time.
const ROWS: usize = 4;
const MAX_GROUP: usize = 32;
const TERMS: usize = 1024;

/// The fewest neighbouring elements that are worth a vector loop.
const MIN_RUN: usize = 8;

/// One dimension of the filter.
struct Taps<'a, T: Clone> {
    offsets: Cow<'a, [i32]>,
    weights: Cow<'a, [T]>,
    count: usize,
}

struct Sampler<'a, T: Clone> {
    data: Cow<'a, [T]>,
    filter: Vec<Taps<'a, T>>,
    size: usize,
    points: usize,
    inner: usize,
}

pub(super) fn bind(binder: Binder<'_>, op: PoolOp, axis: usize) -> Result<Box<dyn Launch>> {
    let inputs = (0..binder.kernel.inputs.len()).map(|input| binder.input(input)).collect::<Result<Vec<_>>>()?;
    let output = binder.output()?;
    with_float!(output.dtype, T => launch(move |frame| match op {
        PoolOp::Max => sample::<T, true>(frame, &inputs, &output, axis),
        _ => sample::<T, false>(frame, &inputs, &output, axis),
    }))
}

fn sample<T: Float, const IS_MAX: bool>(frame: &Frame<'_>, inputs: &[View], output: &View, axis: usize) -> Result<()> {
    let [outer, points, inner] = output.around(axis);
    let taps = |pair: &[View]| Taps {
        offsets: frame.values(&pair[0]),
        weights: frame.values::<T>(&pair[1]),
        count: pair[0].layout.shape()[1],
    };
    let filter: Vec<_> = inputs[1..].chunks(2).map(taps).collect();
    let terms = filter.iter().fold(1usize, |terms, taps| terms.saturating_mul(taps.count));
    let size = inputs[0].layout.shape()[axis];
    let sampler = Sampler { data: frame.values(&inputs[0]), filter, size, points, inner };
    if inner == 1 && outer >= ROWS {
        let rows = outer.div_ceil(frame.context.engine.threads()).next_multiple_of(ROWS).min(MAX_GROUP);
        return frame.fill(output, rows * points, terms.saturating_mul(rows * points), |first, results| {
            for (group, results) in (first..).zip(results.chunks_mut(rows * points)) {
                sampler.rows::<IS_MAX>(frame, group * rows, results);
            }
            Ok(())
        });
    }
    frame.fill(output, inner, terms.saturating_mul(4 + inner / 4), |first, results| {
        match inner {
            1 => sampler.short_runs::<IS_MAX, 1>(first, results),
            ..MIN_RUN => sampler.short_runs::<IS_MAX, 4>(first, results),
            _ => frame.vectorized::<T, _>(
                #[inline(always)]
                || sampler.runs::<IS_MAX>(first, results),
            ),
        }
        Ok(())
    })
}

fn identity<T: Float, const IS_MAX: bool>() -> T {
    if IS_MAX { T::LOWEST } else { T::ZERO }
}

#[inline(always)]
fn combine<T: Float, const IS_MAX: bool>(total: T, term: T) -> T {
    if IS_MAX { total.fold(BinaryOp::Max, term) } else { total + term }
}

impl<T: Float> Taps<'_, T> {
    /// The offset and the weight of each tap of a point that is not left out.
    #[inline(always)]
    fn of(&self, point: usize) -> impl Iterator<Item = (usize, T)> {
        let own = point * self.count..(point + 1) * self.count;
        let pairs = self.offsets[own.clone()].iter().zip(&self.weights[own]);
        pairs.filter_map(|(&offset, &weight)| Some((usize::try_from(offset).ok()?, weight)))
    }
}

impl<T: Float> Sampler<'_, T> {
    /// Visits the index and the weight of each term of a point. `prefixes` is scratch space for the terms of all
    /// dimensions but the last.
    #[inline(always)]
    fn each_term(&self, point: usize, prefixes: &mut Vec<(usize, T)>, mut visit: impl FnMut(usize, T)) {
        if let [rows, columns] = &self.filter[..] {
            for (start, factor) in rows.of(point) {
                for (offset, weight) in columns.of(point).filter(|(offset, _)| start + offset < self.size) {
                    visit(start + offset, factor * weight);
                }
            }
            return;
        }
        let one = [(0, T::ONE)];
        let (earlier, last) = self.filter.split_at(self.filter.len() - 1);
        let mut first = 0;
        if let Some((taps, others)) = earlier.split_first() {
            prefixes.clear();
            prefixes.extend(taps.of(point));
            for taps in others {
                for i in std::mem::replace(&mut first, prefixes.len())..first {
                    let (start, factor) = prefixes[i];
                    prefixes.extend(taps.of(point).map(|(offset, weight)| (start + offset, factor * weight)));
                }
            }
        }
        for &(start, factor) in if earlier.is_empty() { &one } else { &prefixes[first..] } {
            for (offset, weight) in last[0].of(point) {
                if start + offset < self.size {
                    visit(start + offset, factor * weight);
                }
            }
        }
    }

    /// Each of the `results` from number `first` on, with its point and the data that it samples.
    #[inline(always)]
    fn each_run<'r>(&self, first: usize, results: &'r mut [T]) -> impl Iterator<Item = (usize, &[T], &'r mut [T])> {
        let len = self.size * self.inner;
        let mut outer = first / self.points;
        let mut next = first % self.points;
        results.chunks_exact_mut(self.inner).map(move |run| {
            if next == self.points {
                next = 0;
                outer += 1;
            }
            next += 1;
            (next - 1, &self.data[outer * len..][..len], run)
        })
    }

    #[inline(always)]
    fn runs<const IS_MAX: bool>(&self, first: usize, results: &mut [T]) {
        let mut prefixes = Vec::new();
        for (point, data, run) in self.each_run(first, results) {
            run.fill(identity::<T, IS_MAX>());
            self.each_term(
                point,
                &mut prefixes,
                #[inline(always)]
                |index, weight| {
                    for (total, &value) in run.iter_mut().zip(&data[index * self.inner..]) {
                        *total = combine::<T, IS_MAX>(*total, value * weight);
                    }
                },
            );
        }
    }

    /// Computes `LANES` totals in registers whether the run has so many or not.
    fn short_runs<const IS_MAX: bool, const LANES: usize>(&self, first: usize, results: &mut [T]) {
        let mut prefixes = Vec::new();
        for (point, data, run) in self.each_run(first, results) {
            for (part, results) in run.chunks_mut(LANES).enumerate() {
                let lanes: [usize; LANES] = std::array::from_fn(|lane| LANES * part + lane.min(results.len() - 1));
                let mut totals = [identity::<T, IS_MAX>(); LANES];
                self.each_term(point, &mut prefixes, |index, weight| {
                    for (total, lane) in totals.iter_mut().zip(lanes) {
                        *total = combine::<T, IS_MAX>(*total, data[index * self.inner + lane] * weight);
                    }
                });
                for (total, lane) in totals.into_iter().zip(lanes) {
                    results[lane - LANES * part] = total;
                }
            }
        }
    }

    /// Samples a group of rows from the `first` on.
    fn rows<const IS_MAX: bool>(&self, frame: &Frame<'_>, first: usize, results: &mut [T]) {
        let mut prefixes = Vec::new();
        let mut terms = Vec::new();
        let mut spans = Vec::<Span>::new();
        for point in (0..self.points).take_while(|&point| !frame.should_stop(point, 64)) {
            let start = terms.len();
            self.each_term(point, &mut prefixes, |index, weight| terms.push((index, weight)));
            match spans.last_mut() {
                Some(span) if span.is_continued_by(&terms, start) => {
                    span.points.end += 1;
                    terms.truncate(start);
                }
                _ => spans.push(Span { points: point..point + 1, terms: start..terms.len() }),
            }
            if terms.len() >= TERMS || point + 1 == self.points {
                for (row, results) in (first..).step_by(ROWS).zip(results.chunks_mut(ROWS * self.points)) {
                    self.apply::<IS_MAX>(frame, row, &terms, &spans, results);
                }
                terms.clear();
                spans.clear();
            }
        }
    }

    /// Samples up to [`ROWS`] rows from the `first` on. The last row stands in for those that are missing.
    fn apply<const IS_MAX: bool>(
        &self,
        frame: &Frame<'_>,
        first: usize,
        terms: &[(usize, T)],
        spans: &[Span],
        results: &mut [T],
    ) {
        let last = results.len() / self.points - 1;
        let lanes: [usize; ROWS] = std::array::from_fn(|lane| lane.min(last));
        let rows = lanes.map(|lane| &self.data[(first + lane) * self.size..][..self.size]);
        for span in spans {
            let terms = &terms[span.terms.clone()];
            if span.points.len() >= MIN_RUN {
                for (row, results) in rows.into_iter().zip(results.chunks_mut(self.points)) {
                    frame.vectorized::<T, _>(
                        #[inline(always)]
                        || sample_run::<T, IS_MAX>(row, terms, &mut results[span.points.clone()]),
                    );
                }
                continue;
            }
            for (shift, point) in span.points.clone().enumerate() {
                let mut totals = [identity::<T, IS_MAX>(); ROWS];
                for &(index, weight) in terms {
                    for (total, row) in totals.iter_mut().zip(rows) {
                        *total = combine::<T, IS_MAX>(*total, row[index + shift] * weight);
                    }
                }
                for (total, lane) in totals.into_iter().zip(lanes) {
                    results[lane * self.points + point] = total;
                }
            }
        }
    }
}

/// Neighbouring points, each of whose terms are those of the one before, one element further on.
struct Span {
    points: Range<usize>,
    /// Where those of the first point lie in a list.
    terms: Range<usize>,
}

impl Span {
    /// Whether the next point, whose terms are those from `start` on, belongs to it.
    fn is_continued_by<T: Float>(&self, terms: &[(usize, T)], start: usize) -> bool {
        let shifted = terms[self.terms.clone()].iter().map(|&(index, weight)| (index + self.points.len(), weight));
        shifted.eq(terms[start..].iter().copied())
    }
}

/// Computes the `results` of a [`Span`] whose first point has these `terms`.
#[inline(always)]
fn sample_run<T: Float, const IS_MAX: bool>(row: &[T], terms: &[(usize, T)], results: &mut [T]) {
    results.fill(identity::<T, IS_MAX>());
    for &(index, weight) in terms {
        for (total, &value) in results.iter_mut().zip(&row[index..]) {
            *total = combine::<T, IS_MAX>(*total, value * weight);
        }
    }
}
