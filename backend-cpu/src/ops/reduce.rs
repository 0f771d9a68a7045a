//! Reductions. A plain operand is reduced in place. A prologue is [fused into a sum](super::fused_sum), or else run
//! first, into the workspace.
//!
//! A reduction is vectorised along its rows, if those are contiguous and long, and otherwise across neighbouring results.

use std::hint::select_unpredictable;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::interrupt::{InterruptPoller, POLL_INTERVAL};
use ferrule_cpu_kernels::memory::Address;
use ferrule_cpu_kernels::rows;
use ferrule_cpu_kernels::simd::{MAX_LANES, Simd, SimdKernel};
use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, ReduceOp};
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

    /// Visits the [`starts`](Self::starts), with no overhead for a single run.
    #[inline(always)]
    fn each_start(&self, poller: &InterruptPoller, mut visit: impl FnMut(usize)) {
        if self.starts.shape().rank() == 0 { visit(self.starts.offset()) } else { self.starts(poller).for_each(visit) }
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
    let (source, prologue) = if is_copy(&kernel.program) || (op == ReduceOp::Sum && widens_integers(&kernel.program)) {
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
    let fold: fn(&Reduce, &Frame<'_>) = match op {
        _ if is_sum && reduce.is_by_rows() => Reduce::sum_rows,
        _ if is_sum && reduce.source.layout.strides().last() == Some(&1) => Reduce::sum_columns,
        ReduceOp::Min | ReduceOp::Max if source.dtype == DType::F32 && reduce.is_by_rows() => Reduce::extreme_of_rows,
        ReduceOp::ArgMin | ReduceOp::ArgMax if source.dtype == DType::F32 && reduce.is_by_rows() => {
            Reduce::arg_extreme_of_rows
        }
        ReduceOp::ArgMin => with_number!(source.dtype, T => Reduce::arg_extreme::<T, false> as _)?,
        ReduceOp::ArgMax => with_number!(source.dtype, T => Reduce::arg_extreme::<T, true> as _)?,
        ReduceOp::Sum | ReduceOp::Mean | ReduceOp::Product | ReduceOp::Min | ReduceOp::Max => {
            with_number!(source.dtype, T => Reduce::any::<T> as _)?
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

/// Whether a program only casts integers or truth values to `I64`, as a count does. A sum can do that as it reads.
fn widens_integers(program: &Program) -> bool {
    let instrs: Vec<_> = program.instrs().collect();
    matches!(instrs[..], [(Instr::Operand(0), from), (Instr::Cast(_), DType::I64)] if !from.is_float())
}

/// Neighbouring results, and the first of each one's elements.
struct Columns<T> {
    first: *const T,
    stride: isize,
    len: usize,
}

impl<T: Number> Columns<T> {
    /// Passes the element at `offset` from the first of each result to `visit`, with the result's number.
    #[inline(always)]
    fn each(&self, offset: usize, mut visit: impl FnMut(usize, T)) {
        let row = self.first.wrapping_add(offset);
        let len = self.len.min(COLUMNS);
        // SAFETY: `Reduce::by_columns` makes these from the source, and offsets are those of its folded elements.
        let read = |position: isize| unsafe { row.wrapping_offset(position).read_unaligned() };
        if self.stride == 1 {
            for column in 0..len {
                visit(column, read(column as isize));
            }
        } else {
            for column in 0..len {
                visit(column, read(column as isize * self.stride));
            }
        }
    }
}

/// The most neighbouring results that a reduction of any type works on together.
const COLUMNS: usize = 256;

/// The number of totals among which it deals out a row.
const LANES: usize = 32;

impl Reduce {
    fn is_by_rows(&self) -> bool {
        self.folded.stride == 1 && self.folded.len >= 16
    }

    /// Sets each result to a function of the address of its first element.
    fn each<T, U>(&self, frame: &Frame<'_>, result: impl Fn(*const T) -> U + Sync) {
        let source = frame.base(self.source.place);
        let output = frame.base(self.output.place);
        frame.context.split(self.output.layout.shape().elements(), self.folded.count() + 8, |results, _| {
            let firsts = self.source.layout.positions_from(results.start);
            for (first, position) in firsts.zip(self.output.layout.positions_from(results.start)).take(results.len()) {
                // SAFETY: it is an element of the output that no other task has.
                unsafe { output.at::<U>(position).write(result(source.at(first))) };
            }
        });
    }

    /// Has `compute` work out the results in blocks of up to [`COLUMNS`].
    fn by_columns<T, U: Number>(&self, frame: &Frame<'_>, compute: &(dyn Fn(&Columns<T>, &mut [U; COLUMNS]) + Sync)) {
        let source = frame.base(self.source.place);
        let output = frame.base(self.output.place);
        let firsts = Runs::of(&self.source.layout);
        let results = Runs::of(&self.output.layout);
        let blocks = firsts.len.div_ceil(COLUMNS);
        let work = (self.folded.count() + 2).saturating_mul(firsts.len.min(COLUMNS));
        frame.context.split(firsts.starts.shape().elements() * blocks, work, |tasks, _| {
            let mut values = [U::ZERO; COLUMNS];
            for (run, column) in tasks.map(|task| (task / blocks, task % blocks * COLUMNS)) {
                let len = COLUMNS.min(firsts.len - column);
                let first =
                    source.at::<T>(firsts.starts.position(run)).wrapping_offset(column as isize * firsts.stride);
                compute(&Columns { first, stride: firsts.stride, len }, &mut values);
                let start = output.at::<U>(results.starts.position(run));
                for (column, &value) in (column..).zip(&values[..len]) {
                    // SAFETY: it is an element of the output that no other task has.
                    unsafe { start.offset(column as isize * results.stride).write(value) };
                }
            }
        });
    }

    fn finish<T: Number>(&self, total: T::Wide) -> T {
        T::narrow(if self.op == ReduceOp::Mean { total.mean(self.folded.count()) } else { total })
    }

    fn any<T: Number>(&self, frame: &Frame<'_>) {
        let highest = if self.source.dtype == DType::Bool { T::ONE } else { T::HIGHEST };
        match self.op {
            ReduceOp::Min => self.fold(frame, highest, |x: T| x, |a, b| a.fold(BinaryOp::Min, b), |least| least),
            ReduceOp::Max => self.fold(frame, T::LOWEST, |x: T| x, |a, b| a.fold(BinaryOp::Max, b), |most| most),
            ReduceOp::Product => self.fold(frame, T::ONE.widen(), T::widen, Number::times, T::narrow),
            _ if !T::IS_FLOAT && self.output.dtype != self.source.dtype => {
                self.fold(frame, 0, |x: T| i64::from_scalar(x.to_scalar()), Number::plus, |total| total)
            }
            _ => {
                let count = (self.op == ReduceOp::Mean).then(|| self.folded.count());
                let finish = |total: T::Wide| T::narrow(count.map_or(total, |count| total.mean(count)));
                self.fold(frame, T::ZERO.widen(), T::widen, Number::plus, finish)
            }
        }
    }

    /// A reduction whose elements are `lift`ed to totals, which `combine` joins in any order.
    fn fold<T: Number, Total: Number, U: Number>(
        &self,
        frame: &Frame<'_>,
        identity: Total,
        lift: impl Fn(T) -> Total + Sync,
        combine: impl Fn(Total, Total) -> Total + Sync,
        finish: impl Fn(Total) -> U + Sync,
    ) {
        let poller = frame.context.poller;
        if self.is_by_rows() {
            return self.each(frame, |first: *const T| {
                let mut totals = [identity; LANES];
                let len = self.folded.len;
                frame.vectorized::<T, _>(
                    #[inline(always)]
                    || {
                        for row in self.folded.starts(poller).map(|start| first.wrapping_add(start)) {
                            for block in (0..len / LANES).map(|block| row.wrapping_add(block * LANES)) {
                                // SAFETY: the block lies in a contiguous run of the source.
                                let values = unsafe { block.cast::<[T; LANES]>().read_unaligned() };
                                for (total, value) in totals.iter_mut().zip(values) {
                                    *total = combine(*total, lift(value));
                                }
                            }
                            for (total, i) in totals.iter_mut().zip(len / LANES * LANES..len) {
                                // SAFETY: as above.
                                *total = combine(*total, lift(unsafe { row.add(i).read_unaligned() }));
                            }
                        }
                    },
                );
                finish(totals.into_iter().fold(identity, &combine))
            });
        }
        self.by_columns(frame, &|columns: &Columns<T>, results| {
            let mut totals = [identity; COLUMNS];
            frame.vectorized::<T, _>(
                #[inline(always)]
                || {
                    for offset in self.folded.positions(poller) {
                        columns.each(offset, |column, value| totals[column] = combine(totals[column], lift(value)));
                    }
                    for (result, &total) in results.iter_mut().zip(&totals[..columns.len]) {
                        *result = finish(total);
                    }
                },
            );
        });
    }

    fn arg_extreme<T: Number, const IS_MAX: bool>(&self, frame: &Frame<'_>) {
        if self.is_by_rows() {
            return self.each(frame, |first: *const T| {
                let mut best = 0;
                frame.vectorized::<T, _>(
                    #[inline(always)]
                    // SAFETY: one axis is reduced, so the result's elements are one contiguous run of the source.
                    || best = unsafe { arg_extreme_of_row::<T, IS_MAX>(first, self.folded.len) },
                );
                best as i64
            });
        }
        self.by_columns(frame, &|columns: &Columns<T>, indices: &mut [i64; COLUMNS]| {
            let mut best = [if IS_MAX { T::LOWEST } else { T::HIGHEST }; COLUMNS];
            indices.fill(0);
            frame.vectorized::<T, _>(
                #[inline(always)]
                || {
                    for (index, offset) in (0..).zip(self.folded.positions(frame.context.poller)) {
                        columns.each(offset, |column, value| {
                            let is_better = value.beats(best[column], IS_MAX);
                            best[column] = select_unpredictable(is_better, value, best[column]);
                            indices[column] = select_unpredictable(is_better, index, indices[column]);
                        });
                    }
                },
            );
        });
    }

    fn sum_rows(&self, frame: &Frame<'_>) {
        let sum = frame.context.engine.level().dispatch::<RowSum>();
        self.each(frame, |first: *const f32| {
            let mut total = 0.0;
            self.folded.each_start(frame.context.poller, |start| {
                // SAFETY: it is a contiguous run of the source.
                unsafe { sum(&RowSum { row: first.wrapping_add(start), len: self.folded.len, total: &raw mut total }) };
            });
            self.finish::<f32>(total)
        });
    }

    fn extreme_of_rows(&self, frame: &Frame<'_>) {
        let greatest = frame.context.engine.level().dispatch::<RowMax>();
        let sign = if self.op == ReduceOp::Max { 1.0 } else { -1.0 };
        self.each(frame, |first: *const f32| {
            let mut max = f32::NEG_INFINITY;
            self.folded.each_start(frame.context.poller, |start| {
                // SAFETY: it is a contiguous run of the source.
                unsafe {
                    greatest(&RowMax { row: first.wrapping_add(start), len: self.folded.len, sign, max: &raw mut max })
                };
            });
            sign * max
        });
    }

    fn arg_extreme_of_rows(&self, frame: &Frame<'_>) {
        let search = frame.context.engine.level().dispatch::<RowArgMax>();
        let sign = if self.op == ReduceOp::ArgMax { 1.0 } else { -1.0 };
        self.each(frame, |row: *const f32| {
            let mut index = 0;
            // SAFETY: one axis is reduced, so the result's elements are one contiguous run of the source.
            unsafe { search(&RowArgMax { row, len: self.folded.len, sign, index: &raw mut index }) };
            index as i64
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

/// Looks closely only at the blocks that hold a new record.
#[inline(always)]
unsafe fn arg_extreme_of_row<T: Number, const IS_MAX: bool>(row: *const T, len: usize) -> usize {
    // SAFETY: the caller's row has `len` elements, and at least one.
    let at = |index: usize| unsafe { row.add(index).read_unaligned() };
    let mut best = (0, at(0));
    for start in (0..len).step_by(LANES) {
        let is_whole = start + LANES <= len;
        if is_whole && !(0..LANES).fold(false, |any, lane| any | at(start + lane).beats(best.1, IS_MAX)) {
            continue;
        }
        for index in start..len.min(start + LANES) {
            best = select_unpredictable(at(index).beats(best.1, IS_MAX), (index, at(index)), best);
        }
    }
    best.0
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

/// Finds the first greatest element of a row times a sign: first the chunk that has it, and then its place in that.
struct RowArgMax {
    row: *const f32,
    len: usize,
    sign: f32,
    index: *mut usize,
}

impl SimdKernel for RowArgMax {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { row, len, sign, index }: &Self) {
        const CHUNK: usize = 2048;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut best = (0, f32::NEG_INFINITY);
            for start in (0..len).step_by(CHUNK) {
                let max = rows::max::<S>(row.add(start), CHUNK.min(len - start), sign);
                if max.beats(best.1, true) {
                    best = (start, max);
                }
            }
            let (mut at, max) = best;
            let is_it = |value: f32| (value == sign * max) | value.is_nan();
            let block = |at: usize| row.add(at).cast::<[f32; LANES]>().read_unaligned();
            while at + LANES < len && !block(at).into_iter().fold(false, |any, value| any | is_it(value)) {
                at += LANES;
            }
            *index = (at..len).find(|&i| is_it(row.add(i).read_unaligned())).unwrap_or(0);
        }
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
