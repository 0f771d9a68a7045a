//! Reductions. A plain operand is reduced in place. A prologue is [fused into a sum](super::fused_sum), or else run
//! first, into the workspace.
//!
//! Sums of `f32` are vectorised along whichever axis is contiguous, whether it is reduced or kept. Minima and maxima
//! are vectorised along a reduced one.

use std::cmp::Ordering;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::interrupt::{InterruptPoller, POLL_INTERVAL};
use ferrule_cpu_kernels::memory::Address;
use ferrule_cpu_kernels::rows;
use ferrule_cpu_kernels::simd::{MAX_LANES, Simd, SimdKernel};
use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{Error, Result};

use super::fused_sum;
use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::map::Map;
use crate::number::{Number, with_number};
use crate::program::is_copy;
use crate::view::View;

/// Strided elements, as runs of evenly spaced ones.
struct Runs {
    starts: Layout,
    len: usize,
    stride: isize,
}

impl Runs {
    fn of(layout: &Layout) -> Self {
        let mut axes = layout.axes();
        let (len, stride) = axes.next_back().unwrap_or((1, 0));
        Self { starts: Layout::new(axes, layout.offset()), len, stride }
    }

    fn count(&self) -> usize {
        self.starts.shape().elements() * self.len
    }

    /// Where each run starts, until an interrupt. A broadcast can have far more elements than any memory.
    fn starts(&self, poller: &InterruptPoller) -> impl Iterator<Item = usize> {
        let starts = self.starts.positions().enumerate();
        starts.take_while(|(run, _)| !poller.should_stop(*run, self.len)).map(|(_, start)| start)
    }

    /// The position of each element, until an interrupt.
    fn positions(&self, poller: &InterruptPoller) -> impl Iterator<Item = usize> {
        let piece = move |first: usize| first..self.len.min(first + POLL_INTERVAL);
        let goes_on = move |&number: &usize| number == 0 || !poller.should_stop(0, POLL_INTERVAL);
        self.starts(poller).flat_map(move |start| {
            let elements =
                (0..self.len.div_ceil(POLL_INTERVAL)).take_while(goes_on).flat_map(move |n| piece(n * POLL_INTERVAL));
            elements.map(move |i| start.wrapping_add_signed(i as isize * self.stride))
        })
    }
}

struct Reduce {
    op: ReduceOp,
    prologue: Option<Map>,
    /// The first element of each result's inputs, and the results, in the same order.
    source: View,
    output: View,
    /// The inputs of one result, relative to its first.
    folded: Runs,
}

pub(crate) fn bind(
    binder: Binder<'_>,
    op: ReduceOp,
    axes: &[usize],
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let kernel = binder.kernel;
    let output = binder.output()?;
    let (source, prologue) = if is_copy(&kernel.program) {
        (binder.operand(0)?, None)
    } else {
        if matches!(op, ReduceOp::Sum | ReduceOp::Mean)
            && let Some(fused) = fused_sum::bind(binder, op == ReduceOp::Mean, workspace)?
        {
            return Ok(fused);
        }
        let dtype = kernel.program.dtype(kernel.program.outputs()[0]);
        let staged = View::in_workspace(workspace, dtype, &binder.sizes.shape(&kernel.shape)?);
        (staged.clone(), Some(Map::bind_to(binder, vec![staged], workspace)?))
    };
    let mut order: Vec<usize> = (0..kernel.shape.rank()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(source.layout.strides()[axis].unsigned_abs()));
    let (folded, kept): (Vec<usize>, Vec<usize>) = order.into_iter().partition(|axis| axes.contains(axis));
    let mut folded = [Layout::new(source.layout.permute(&folded).axes(), 0)];
    let mut kept = [source.layout.permute(&kept), output.layout.permute(&kept)];
    Layout::coalesce(&mut folded);
    Layout::coalesce(&mut kept);
    let [firsts, results] = kept;
    let folded = Runs::of(&folded[0]);
    let reduce =
        Reduce { op, prologue, source: source.with_layout(firsts), output: output.with_layout(results), folded };

    let is_sum = source.dtype == DType::F32 && matches!(op, ReduceOp::Sum | ReduceOp::Mean);
    let is_rows = reduce.folded.stride == 1 && reduce.folded.len >= 8;
    let fold: fn(&Reduce, &Frame<'_>) = match op {
        _ if is_sum && is_rows => Reduce::sum_rows,
        _ if is_sum && reduce.source.layout.strides().last() == Some(&1) => Reduce::sum_columns,
        ReduceOp::Min | ReduceOp::Max if source.dtype == DType::F32 && is_rows => Reduce::extreme_of_rows,
        ReduceOp::ArgMin | ReduceOp::ArgMax => with_number!(source.dtype, T => Reduce::arg_extreme::<T> as _)?,
        ReduceOp::Sum | ReduceOp::Mean | ReduceOp::Product | ReduceOp::Min | ReduceOp::Max => {
            with_number!(source.dtype, T => Reduce::fold::<T> as _)?
        }
        _ => return Err(Error::Unsupported(format!("the CPU has no reduction {op:?}"))),
    };
    Ok(launch(move |frame| {
        if let Some(prologue) = &reduce.prologue {
            prologue.apply(frame);
        }
        fold(&reduce, frame);
        Ok(())
    }))
}

impl Reduce {
    /// Sets each result to a function of the address of its first element.
    fn each<T, U>(&self, frame: &Frame<'_>, result: impl Fn(*const T) -> U + Sync) {
        let source = frame.base(self.source.place);
        let output = frame.base(self.output.place);
        frame.context.split(self.output.layout.shape().elements(), self.folded.count() + 8, |results, _| {
            for i in results {
                let value = result(source.at(self.source.layout.position(i)));
                // SAFETY: it is an element of the output that no other task has.
                unsafe { output.at::<U>(self.output.layout.position(i)).write(value) };
            }
        });
    }

    fn values<T: Number>(&self, frame: &Frame<'_>, first: *const T) -> impl Iterator<Item = T> {
        // SAFETY: `first` comes from `each`, so these are elements of the source.
        self.folded
            .positions(frame.context.poller)
            .map(move |offset| unsafe { first.wrapping_add(offset).read_unaligned() })
    }

    fn finish<T: Number>(&self, total: T::Wide) -> T {
        T::narrow(if self.op == ReduceOp::Mean { total.mean(self.folded.count()) } else { total })
    }

    fn fold<T: Number>(&self, frame: &Frame<'_>) {
        let is_bool = self.source.dtype == DType::Bool;
        self.each(frame, |first| {
            let values = self.values::<T>(frame, first).map(T::widen);
            let highest = if is_bool { T::ONE } else { T::HIGHEST };
            self.finish::<T>(match self.op {
                ReduceOp::Product => values.fold(T::ONE.widen(), Number::times),
                ReduceOp::Min => values.fold(highest.widen(), |least, x| Number::fold(least, BinaryOp::Min, x)),
                ReduceOp::Max => values.fold(T::LOWEST.widen(), |most, x| Number::fold(most, BinaryOp::Max, x)),
                _ => values.fold(T::ZERO.widen(), Number::plus),
            })
        });
    }

    fn arg_extreme<T: Number>(&self, frame: &Frame<'_>) {
        let better = Some(if self.op == ReduceOp::ArgMin { Ordering::Less } else { Ordering::Greater });
        let beats = |new: T, old: T| !old.is_nan() && (new.is_nan() || new.partial_cmp(&old) == better);
        self.each(frame, |first| {
            let best = self
                .values::<T>(frame, first)
                .enumerate()
                .reduce(|old, new| if beats(new.1, old.1) { new } else { old });
            best.map_or(0, |(index, _)| index as i64)
        });
    }

    fn sum_rows(&self, frame: &Frame<'_>) {
        let sum = frame.context.engine.level().dispatch::<RowSum>();
        self.each(frame, |first: *const f32| {
            let mut total = 0.0;
            for start in self.folded.starts(frame.context.poller) {
                // SAFETY: it is a contiguous run of the source.
                unsafe { sum(&RowSum { row: first.wrapping_add(start), len: self.folded.len, total: &raw mut total }) };
            }
            self.finish::<f32>(total)
        });
    }

    fn extreme_of_rows(&self, frame: &Frame<'_>) {
        let greatest = frame.context.engine.level().dispatch::<RowMax>();
        let sign = if self.op == ReduceOp::Max { 1.0 } else { -1.0 };
        self.each(frame, |first: *const f32| {
            let mut max = f32::NEG_INFINITY;
            for start in self.folded.starts(frame.context.poller) {
                // SAFETY: it is a contiguous run of the source.
                unsafe {
                    greatest(&RowMax { row: first.wrapping_add(start), len: self.folded.len, sign, max: &raw mut max })
                };
            }
            sign * max
        });
    }

    fn sum_columns(&self, frame: &Frame<'_>) {
        let source: Address = frame.base(self.source.place);
        let output: Address = frame.base(self.output.place);
        let firsts = Runs::of(&self.source.layout);
        let results = Runs::of(&self.output.layout);
        let sum = frame.context.engine.level().dispatch::<ColumnSums>();
        let column_blocks = firsts.len.div_ceil(COLUMN_BLOCK);
        frame.context.split(
            firsts.starts.shape().elements() * column_blocks,
            self.folded.count() * COLUMN_BLOCK / 4,
            |tasks, _| {
                for (run, column) in tasks.map(|task| (task / column_blocks, task % column_blocks * COLUMN_BLOCK)) {
                    let len = COLUMN_BLOCK.min(firsts.len - column);
                    let mut totals = [0.0; COLUMN_BLOCK];
                    let first = source.at(firsts.starts.position(run) + column);
                    let start = output.at::<f32>(results.starts.position(run));
                    // SAFETY: these columns lie in the source, and their results are this task's own.
                    unsafe {
                        sum(&ColumnSums {
                            first,
                            len,
                            folded: &self.folded,
                            poller: frame.context.poller,
                            totals: &raw mut totals,
                        });
                        for (column, &total) in (column..).zip(&totals[..len]) {
                            start.offset(column as isize * results.stride).write(self.finish(total));
                        }
                    }
                }
            },
        );
    }
}

/// Adds a row to a total.
struct RowSum {
    row: *const f32,
    len: usize,
    total: *mut f64,
}

impl SimdKernel for RowSum {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { row, len, total }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            *total += rows::sum::<S>(
                row,
                len,
                0.0,
                #[inline(always)]
                |x, _| x,
            )
        }
    }
}

/// Raises a maximum to that of a row times a sign.
struct RowMax {
    row: *const f32,
    len: usize,
    sign: f32,
    max: *mut f32,
}

impl SimdKernel for RowMax {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { row, len, sign, max }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { *max = Number::fold(*max, BinaryOp::Max, rows::max::<S>(row, len, sign)) }
    }
}

/// The most neighbouring results that are summed together.
const COLUMN_BLOCK: usize = 4 * MAX_LANES;

/// Sums for `len` neighbouring results.
struct ColumnSums {
    first: *const f32,
    len: usize,
    folded: *const Runs,
    poller: *const InterruptPoller,
    totals: *mut [f64; COLUMN_BLOCK],
}

impl SimdKernel for ColumnSums {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { first, len, folded, poller, totals }: &Self) {
        /// Sums are moved to `f64` after this many rows, so their error does not grow with the column.
        const CHUNK: usize = 64;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let folded = &*folded;
            let totals = &mut (&mut *totals)[..len];
            for start in folded.starts(&*poller) {
                for chunk in (0..folded.len).step_by(CHUNK) {
                    if (*poller).should_stop(chunk / CHUNK, CHUNK * COLUMN_BLOCK) {
                        return;
                    }
                    for (vector, totals) in totals.chunks_mut(S::LANES).enumerate() {
                        let column = first.wrapping_add(start).wrapping_add(vector * S::LANES);
                        let mut sum = S::splat(0.0);
                        for row in chunk..folded.len.min(chunk + CHUNK) {
                            sum = sum + S::load_up_to(column.offset(row as isize * folded.stride), totals.len());
                        }
                        for (total, lane) in totals.iter_mut().zip(sum.lanes()) {
                            *total += f64::from(lane);
                        }
                    }
                }
            }
        }
    }
}
