//! Pooling of any type and rank: one pass of a separable pool, and the positions of a max pool's maxima.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, PoolOp, Window};

use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::number::{Number, with_number};

/// About the most results that a pass accumulates together, so that they stay in the L1 cache.
const BLOCK: usize = 2048;

/// A window over an axis whose sizes are bound.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    outputs: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: usize,
}

impl Axis {
    fn bind(binder: Binder<'_>, axis: usize, window: &Window) -> Result<Self> {
        Ok(Self {
            size: binder.input(0)?.layout.shape()[axis],
            outputs: binder.output()?.layout.shape()[axis],
            taps: window.size,
            stride: window.stride,
            dilation: window.dilation,
            before: binder.sizes.size(&window.before)?,
        })
    }

    /// Those `i` below `count` for which `start + i·step`, counted from the padding's start, lies in the data.
    fn inside(&self, start: usize, step: usize, count: usize) -> Range<usize> {
        let reaching = |edge: usize| match edge.saturating_sub(start) {
            distance if step == 1 || distance == 0 => distance.min(count),
            distance => distance.div_ceil(step).min(count),
        };
        reaching(self.before)..reaching(self.before + self.size)
    }

    /// The indices in the data that one output reads.
    fn indices(self, output: usize) -> impl Iterator<Item = usize> {
        let start = output * self.stride;
        self.inside(start, self.dilation, self.taps).map(move |tap| start + tap * self.dilation - self.before)
    }
}

pub(super) fn bind_pass(binder: Binder<'_>, op: PoolOp, axis: usize, window: &Window) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => match op {
        PoolOp::Max => pass(binder, axis, window, T::LOWEST, |a: T, b: T| a.fold(BinaryOp::Max, b))?,
        _ => pass(binder, axis, window, T::ZERO, T::plus)?,
    })
}

/// For each tap, combines a run of the data with a run of the results.
fn pass<T: Number>(
    binder: Binder<'_>,
    axis: usize,
    window: &Window,
    identity: T,
    combine: impl Fn(T, T) -> T + Copy + Send + Sync + 'static,
) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let [outer, _, inner] = input.around(axis);
    let mut axis = Axis::bind(binder, axis, window)?;
    // Windows that tile their rows exactly also tile all rows as one.
    if axis.before == 0 && axis.outputs * axis.stride == axis.size && (axis.taps - 1) * axis.dilation < axis.stride {
        axis.size *= outer;
        axis.outputs *= outer;
    }
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        frame.fill(&output, inner, inner * axis.taps.min(axis.size).div_ceil(4), |mut row, mut results: &mut [T]| {
            while !results.is_empty() {
                let first = row % axis.outputs;
                let count = (axis.outputs - first).min(results.len() / inner).min(BLOCK.div_ceil(inner));
                let (block, rest) = results.split_at_mut(count * inner);
                let data = &values[row / axis.outputs * axis.size * inner..][..axis.size * inner];
                block.fill(identity);
                frame.vectorized::<T, _>(
                    #[inline(always)]
                    || slide(&axis, data, inner, first, block, combine),
                );
                results = rest;
                row += count;
            }
            Ok(())
        })
    }))
}

/// Adds all taps to the `results` from the output `first` on.
#[inline(always)]
fn slide<T: Number>(
    axis: &Axis,
    data: &[T],
    inner: usize,
    first: usize,
    results: &mut [T],
    combine: impl Fn(T, T) -> T,
) {
    let count = results.len() / inner;
    let first_tap = axis.inside((first + count - 1) * axis.stride, axis.dilation, axis.taps).start;
    for tap in first_tap..axis.inside(first * axis.stride, axis.dilation, axis.taps).end {
        let start = first * axis.stride + tap * axis.dilation;
        let outputs = axis.inside(start, axis.stride, count);
        if outputs.is_empty() {
            continue;
        }
        let data = &data[(start + outputs.start * axis.stride - axis.before) * inner..];
        let results = &mut results[outputs.start * inner..outputs.end * inner];
        if inner == 1 && axis.stride > 1 {
            let data = &data[..(results.len() - 1) * axis.stride + 1];
            // The usual stride is a constant, so that the loop vectorises.
            let pairs = if axis.stride == 2 { data.as_chunks::<2>().0 } else { &[] };
            for (result, pair) in results.iter_mut().zip(pairs) {
                *result = combine(*result, pair[0]);
            }
            for (i, result) in results.iter_mut().enumerate().skip(pairs.len()) {
                *result = combine(*result, data[i * axis.stride]);
            }
            continue;
        }
        let run = if axis.stride == 1 { results.len() } else { inner };
        for (results, data) in results.chunks_mut(run).zip(data.chunks(run * axis.stride)) {
            for (result, &value) in results.iter_mut().zip(data) {
                *result = combine(*result, value);
            }
        }
    }
}

pub(super) fn bind_arg_max(binder: Binder<'_>, windows: &[Window]) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => arg_max::<T>(binder, windows)?)
}

/// Works on one row of results at a time, whose windows share their rows of the data.
fn arg_max<T: Number>(binder: Binder<'_>, windows: &[Window]) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let axes = (2..).zip(windows).map(|(axis, window)| Axis::bind(binder, axis, window)).collect::<Result<Vec<_>>>()?;
    let plane_len: usize = axes.iter().map(|axis| axis.size).product();
    let taps: usize = axes.iter().map(|axis| axis.taps.min(axis.size)).product();
    let last = axes[axes.len() - 1];
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        frame.fill(&output, last.outputs, last.outputs.saturating_mul(2 * taps), |first, results: &mut [i64]| {
            let mut starts = Vec::new();
            for (row, positions) in (first..).zip(results.chunks_mut(last.outputs)) {
                starts.clear();
                let plane = rows_under(&axes[..axes.len() - 1], row, last.size, &mut starts);
                let plane = &values[plane * plane_len..][..plane_len];
                for (column, position) in positions.iter_mut().enumerate() {
                    let mut best = (-1, T::LOWEST);
                    for &start in &starts {
                        for index in last.indices(column) {
                            let value = plane[start + index];
                            let is_better = value.beats(best.1, true) | (best.0 < 0);
                            best = std::hint::select_unpredictable(is_better, ((start + index) as i64, value), best);
                        }
                    }
                    *position = best.0;
                }
            }
            Ok(())
        })
    }))
}

/// Adds, in order, where each row of the data starts that a `row` of the results reads. Returns their plane.
fn rows_under(axes: &[Axis], row: usize, row_len: usize, starts: &mut Vec<usize>) -> usize {
    let Some((last, earlier)) = axes.split_last() else {
        starts.push(0);
        return row;
    };
    let plane = rows_under(earlier, row / last.outputs, row_len * last.size, starts);
    let coarse = starts.len();
    for i in 0..coarse {
        let start = starts[i];
        starts.extend(last.indices(row % last.outputs).map(|index| start + index * row_len));
    }
    starts.drain(..coarse);
    plane
}
