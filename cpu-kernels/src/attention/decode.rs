//! Flash decoding: attention for a few queries, which reads the KV cache once, in place and in its stored type. Compare
//! `ggml_compute_forward_flash_attn_ext` in `ggml/src/ggml-cpu/ops.cpp` of ggml-org/llama.cpp.
//!
//! A task goes through its keys in chunks with an online softmax: each query keeps its highest score so far, and its
//! sums are rescaled when that grows. Four queries share each load of a key or a value. Where there are fewer groups than
//! threads, the keys of a group are split among tasks (split-KV), whose partial sums are merged at the end.

use std::ops::Range;

use ferrule_tensor_core::{Layout, split_range};

use super::{AttentionLayout, Operands, Problem};
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, Region, TileOrigin};
use crate::gemm::{GemmType, HalfFormat};
use crate::memory::{Address, Plane};
use crate::rows;
use crate::simd::{KernelFn, MAX_LANES, Simd, SimdKernel, SimdLevel, math, prefetch};
use crate::softmax::FLUSH_TINY;

/// The most queries of a group for which this beats packing: with any number of keys, and with a chunk of them or more.
const FEW_ROWS: usize = 8;
const MAX_ROWS: usize = 16;

/// The keys of a chunk. Its values stay in the L2 cache while each four queries read them.
const CHUNK: usize = 256;

/// The prefetch distance, in keys or values. Each is a few cache lines, too few for the processor to see a stream.
const AHEAD: usize = 16;

const LINE_BYTES: usize = 64;

/// The stored types, as parameters of the kernels.
const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;

pub(super) struct DecodeAttention {
    problem: Problem,
    keys: CacheRows,
    values: CacheRows,
    /// The tasks that share a group.
    splits: usize,
    /// Where a chunk's scores lie in a thread's workspace.
    scores: usize,
    /// Where it widens queries of `bf16`.
    wide_queries: Option<usize>,
    /// Where the tasks' partial results lie in the shared workspace. For each of its queries, a task has the weighted
    /// sums of the values, padded to whole vectors, and then a vector that starts with the highest score and the total
    /// of the weights.
    partials: usize,
    score: KernelFn<Score>,
    accumulate: KernelFn<Accumulate>,
    merge: KernelFn<Merge>,
}

/// The keys or the values.
struct CacheRows {
    /// The start of each group's.
    starts: Layout,
    stride: isize,
    /// The elements of a row, and the bytes of one of those.
    len: usize,
    bytes: usize,
}

impl CacheRows {
    fn new(layout: &Layout, half: Option<HalfFormat>) -> Self {
        let batch = layout.shape().rank() - 2;
        Self {
            starts: Layout::new(layout.axes().take(batch), layout.offset()),
            stride: layout.strides()[batch],
            len: layout.shape()[batch + 1],
            bytes: if half.is_some() { size_of::<u16>() } else { size_of::<f32>() },
        }
    }

    /// `slots` are those of the group's sequence.
    fn chunk(&self, base: Address, group: usize, keys: &Range<usize>, slots: Option<&[u32]>) -> Chunk {
        let pitch = self.stride * self.bytes as isize;
        let start = base.plus(self.starts.position(group) * self.bytes).0;
        let chunk = Chunk { start, pitch, slots: None, count: keys.len(), len: self.len };
        match slots {
            Some(slots) => Chunk { slots: Some(&slots[keys.start..]), ..chunk },
            None => Chunk { start: start.wrapping_offset(keys.start as isize * pitch), ..chunk },
        }
    }
}

fn kernels<const TYPE: u8>(level: SimdLevel) -> (KernelFn<Score>, KernelFn<Accumulate>) {
    (level.dispatch::<ScoreKernel<TYPE>>(), level.dispatch::<AccumulateKernel<TYPE>>())
}

impl DecodeAttention {
    pub(super) fn suits(problem: &Problem) -> bool {
        problem.key_count > 0 && problem.rows <= if problem.key_count < CHUNK { FEW_ROWS } else { MAX_ROWS }
    }

    pub(super) fn new(
        engine: &Engine,
        problem: Problem,
        layout: AttentionLayout<'_>,
        workspace: &mut Workspace,
    ) -> Self {
        let level = engine.level();
        let (score, accumulate) = match layout.half {
            None => kernels::<F32>(level),
            Some(HalfFormat::F16) => kernels::<F16>(level),
            Some(HalfFormat::Bf16) => kernels::<BF16>(level),
        };
        let threads = engine.threads();
        let wanted = if problem.groups.is_multiple_of(threads) { 1 } else { (4 * threads).div_ceil(problem.groups) };
        let splits = wanted.min(problem.key_count.div_ceil(CHUNK));
        let values = CacheRows::new(layout.values, layout.half);
        let partial_bytes = problem.rows * partial_pitch(values.len) * size_of::<f32>();
        let keys = CacheRows::new(layout.keys, layout.half);
        let query_bytes = problem.rows * keys.len * size_of::<f32>();
        Self {
            wide_queries: (layout.gemm_type == GemmType::Bf16).then(|| workspace.local(query_bytes)),
            keys,
            values,
            splits,
            scores: workspace.local(problem.rows * CHUNK * size_of::<f32>()),
            partials: workspace.shared(partial_bytes.saturating_mul(problem.groups * splits)),
            score,
            accumulate,
            merge: level.dispatch::<Merge>(),
            problem,
        }
    }

    pub(super) fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.problem.rows * CHUNK.max(self.values.len) }
    }

    /// # Safety
    /// As for [`FlashAttention::run`](super::FlashAttention::run).
    pub(super) unsafe fn run(&self, context: &Context<'_>, operands: &Operands<'_>) {
        let Problem { groups, rows, key_count, .. } = self.problem;
        let work = rows * key_count.div_ceil(self.splits) * self.values.len;
        context.split(groups * self.splits, work, |tasks, thread| {
            for task in tasks {
                // SAFETY: by the caller's contract; no other task has these partial results, or a whole group's.
                unsafe {
                    self.attend(context, thread, task, operands);
                    if self.splits == 1 {
                        self.finish(context, thread, task, operands);
                    }
                }
            }
        });
        if self.splits > 1 {
            context.split(groups, self.splits * rows * self.values.len, |groups, thread| {
                for group in groups {
                    // SAFETY: by the caller's contract; all tasks have ended, and no other thread has this group.
                    unsafe { self.finish(context, thread, group, operands) };
                }
            });
        }
    }

    fn partials_of(&self, context: &Context<'_>, task: usize) -> *mut f32 {
        context.shared(self.partials).at(task * self.problem.rows * partial_pitch(self.values.len))
    }

    /// Computes the partial results of a task.
    unsafe fn attend(&self, context: &Context<'_>, thread: usize, task: usize, operands: &Operands<'_>) {
        let group = task / self.splits;
        let height = self.problem.rows;
        let rows = group * height..(group + 1) * height;
        let visible = self.problem.keys_for(rows.clone(), operands.score_mod);
        let own = split_range(visible.len(), self.splits, task % self.splits);
        let mut queries = [std::ptr::null::<f32>(); MAX_ROWS];
        for (index, query) in queries[..height].iter_mut().enumerate() {
            let position = self.problem.query_starts.position(rows.start + index);
            *query = operands.queries.at(position);
            if let Some(offset) = self.wide_queries {
                let len = self.keys.len;
                let wide = context.local(thread, offset).at::<f32>(index * len);
                // SAFETY: the query is contiguous, and its wide form has a place in this thread's workspace.
                unsafe {
                    let stored = std::slice::from_raw_parts(operands.queries.at::<u16>(position).cast(), 2 * len);
                    HalfFormat::Bf16.widen(stored, std::slice::from_raw_parts_mut(wide, len));
                }
                *query = wide;
            }
        }
        let scores = context.local(thread, self.scores).at::<f32>(0);
        let partials = self.partials_of(context, task);
        let key_count = self.problem.key_count;
        let slots = operands.slots.map(|all| {
            let sequence = group * (all.len() / key_count) / self.problem.groups;
            &all[sequence * key_count..][..key_count]
        });
        let pitch = partial_pitch(self.values.len);
        // SAFETY: by the caller's contract; the scores are this thread's, and hold a chunk for each row.
        unsafe {
            partials.write_bytes(0, height * pitch);
            for row in 1..=height {
                partials.add(row * pitch - MAX_LANES).write(f32::NEG_INFINITY);
            }
            for start in own.clone().step_by(CHUNK) {
                let columns = visible.start + start..visible.start + own.end.min(start + CHUNK);
                let keys = self.keys.chunk(operands.keys, group, &columns, slots);
                let values = self.values.chunk(operands.values, group, &columns, slots);
                let region = Region { rows: rows.clone(), columns };
                operands.score_mod.apply(thread, &region, Plane::of_rows(scores, CHUNK as isize), &|target| {
                    (self.score)(&Score { queries: &queries[..height], keys, target })
                });
                (self.accumulate)(&Accumulate { scores, rows: height, values, partials });
            }
        }
    }

    /// Merges the partial results of a group, and stores them.
    unsafe fn finish(&self, context: &Context<'_>, thread: usize, group: usize, operands: &Operands<'_>) {
        let Problem { rows, safe_softmax, .. } = self.problem;
        let len = self.values.len;
        let region = Region { rows: group * rows..(group + 1) * rows, columns: 0..len };
        let target = operands.epilogue.open(thread, 0, &region);
        let partials = self.partials_of(context, group * self.splits);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            (self.merge)(&Merge { partials, splits: self.splits, rows, len, safe_softmax, target: &target });
            operands.epilogue.close(thread, &target, &region);
        }
    }
}

/// The floats of one query's partial result.
fn partial_pitch(value_size: usize) -> usize {
    value_size.next_multiple_of(MAX_LANES) + MAX_LANES
}

/// Some consecutive keys or values.
#[derive(Clone, Copy)]
struct Chunk {
    start: *const u8,
    /// The bytes from one to the next.
    pitch: isize,
    /// In a paged cache, the slots from the first one on, which count from `start`.
    slots: Option<*const [u32]>,
    count: usize,
    /// The elements of each.
    len: usize,
}

impl Chunk {
    const fn element_bytes<const TYPE: u8>() -> usize {
        if TYPE == F32 { size_of::<f32>() } else { size_of::<u16>() }
    }

    #[inline(always)]
    fn row(self, index: usize) -> *const u8 {
        let slot = match self.slots {
            // SAFETY: the slots outlive a chunk, and are not empty. Only a prefetch asks for one past their end.
            Some(slots) => unsafe { slots.cast::<u32>().add(index.min(slots.len() - 1)).read() as usize },
            None => index,
        };
        self.start.wrapping_offset(slot as isize * self.pitch)
    }

    #[inline(always)]
    fn prefetch<const TYPE: u8>(self, index: usize) {
        for line in 0..(self.len * Self::element_bytes::<TYPE>()).div_ceil(LINE_BYTES) {
            prefetch(self.row(index + AHEAD).wrapping_add(line * LINE_BYTES).cast());
        }
    }
}

/// The whole vector from element `at` of a row on.
#[inline(always)]
unsafe fn load<S: Simd, const TYPE: u8>(row: *const u8, at: usize) -> S {
    // SAFETY: the caller's row has these elements.
    unsafe {
        let from = row.add(at * Chunk::element_bytes::<TYPE>());
        match TYPE {
            F32 => S::load(from.cast()),
            F16 => S::load_f16(from),
            _ => S::load_bf16(from),
        }
    }
}

/// Likewise for `lanes` elements, which are fewer than a vector.
#[inline(always)]
unsafe fn load_part<S: Simd, const TYPE: u8>(row: *const u8, at: usize, lanes: usize) -> S {
    // SAFETY: the caller's row has these elements.
    unsafe {
        if TYPE == F32 {
            return S::load_part(row.cast::<f32>().add(at), lanes);
        }
        let mut padded = [0u16; MAX_LANES];
        for (lane, slot) in padded.iter_mut().enumerate().take(lanes) {
            *slot = row.cast::<u16>().add(at + lane).read_unaligned();
        }
        load::<S, TYPE>(padded.as_ptr().cast(), 0)
    }
}

/// The dot products of queries with a chunk of keys.
struct Score {
    queries: *const [*const f32],
    keys: Chunk,
    target: *const OutputBlock,
}

struct ScoreKernel<const TYPE: u8>;

impl<const TYPE: u8> SimdKernel for ScoreKernel<TYPE> {
    type Args = Score;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Score) {
        // SAFETY: the caller's queries are as long as its keys, and its target holds a score for each pair.
        unsafe {
            let queries = &*args.queries;
            for column in (0..args.keys.count).step_by(S::LANES) {
                let mut row = 0;
                while row < queries.len() {
                    let origin = TileOrigin { row, column, last_lanes: S::LANES.min(args.keys.count - column) };
                    row += match queries.len() - row {
                        1 => args.tile::<S, TYPE, 1>(origin),
                        2 => args.tile::<S, TYPE, 2>(origin),
                        3 => args.tile::<S, TYPE, 3>(origin),
                        _ => args.tile::<S, TYPE, 4>(origin),
                    };
                }
            }
        }
    }
}

impl Score {
    /// Stores the scores of `ROWS` queries for a vector of keys, and gives `ROWS`.
    #[inline(always)]
    unsafe fn tile<S: Simd, const TYPE: u8, const ROWS: usize>(&self, origin: TileOrigin) -> usize {
        let len = self.keys.len;
        let whole = len - len % S::LANES;
        let mut dots = [[0.0; MAX_LANES]; ROWS];
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let queries = &(&*self.queries)[origin.row..][..ROWS];
            for lane in 0..origin.last_lanes {
                let key = self.keys.row(origin.column + lane);
                self.keys.prefetch::<TYPE>(origin.column + lane);
                let mut sums = [S::splat(0.0); ROWS];
                for at in (0..len / S::LANES).map(|vector| vector * S::LANES) {
                    let part = load::<S, TYPE>(key, at);
                    for (sum, query) in sums.iter_mut().zip(queries) {
                        *sum = part.mul_add(S::load(query.add(at)), *sum);
                    }
                }
                if whole < len {
                    let part = load_part::<S, TYPE>(key, whole, len - whole);
                    for (sum, query) in sums.iter_mut().zip(queries) {
                        *sum = part.mul_add(S::load_part(query.add(whole), len - whole), *sum);
                    }
                }
                for (dots, sum) in dots.iter_mut().zip(sums) {
                    dots[lane] = sum.sum();
                }
            }
            let mut tile = [[S::splat(0.0)]; ROWS];
            for ([vector], dots) in tile.iter_mut().zip(&dots) {
                *vector = S::load(dots.as_ptr());
            }
            (*self.target).store(tile, origin);
        }
        ROWS
    }
}

/// One step of the online softmax: turns a chunk's scores into weights, and adds its values to the partial results.
struct Accumulate {
    /// [`CHUNK`] apart for each query.
    scores: *mut f32,
    rows: usize,
    values: Chunk,
    partials: *mut f32,
}

struct AccumulateKernel<const TYPE: u8>;

impl<const TYPE: u8> SimdKernel for AccumulateKernel<TYPE> {
    type Args = Accumulate;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Accumulate) {
        // SAFETY: the caller's scores and partial results hold its rows.
        unsafe {
            for row in 0..args.rows {
                args.weigh::<S>(row);
            }
            let mut row = 0;
            while row < args.rows {
                row += match args.rows - row {
                    1 => args.add_values::<S, TYPE, 1>(row),
                    2 => args.add_values::<S, TYPE, 2>(row),
                    3 => args.add_values::<S, TYPE, 3>(row),
                    _ => args.add_values::<S, TYPE, 4>(row),
                };
            }
        }
    }
}

/// What a query's exponentials are relative to. While all its scores are −∞, all its weights are 0.
#[inline(always)]
fn reference(highest: f32) -> f32 {
    if highest == f32::NEG_INFINITY { 0.0 } else { highest }
}

impl Accumulate {
    /// Replaces a query's scores by their weights, and rescales what it has so far to its new highest score.
    #[inline(always)]
    unsafe fn weigh<S: Simd>(&self, row: usize) {
        let count = self.values.count;
        let pitch = partial_pitch(self.values.len);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let scores = self.scores.add(row * CHUNK);
            let sums = self.partials.add(row * pitch);
            let statistics = sums.add(pitch - MAX_LANES).cast::<[f32; 2]>();
            let [old_highest, old_total] = statistics.read();
            // A NaN that this misses still makes the total NaN.
            let highest = rows::greatest_lane(rows::fold::<S>(
                scores,
                count,
                #[inline(always)]
                |max, x| max.max_or(x),
            ))
            .max(old_highest);
            let shift = S::splat(reference(highest));
            let unscale = S::splat((-FLUSH_TINY).exp2());
            let added = rows::sum::<S>(
                scores,
                count,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x, at| {
                    let weight = math::scaled_exp_of_negative(x - shift, FLUSH_TINY) * unscale;
                    weight.store_up_to(scores.add(at), count - at);
                    weight
                },
            );
            let rescale = (old_highest - reference(highest)).exp();
            statistics.write([highest, old_total * rescale + added as f32]);
            for at in (0..pitch - MAX_LANES).step_by(S::LANES) {
                (S::load(sums.add(at)) * S::splat(rescale)).store(sums.add(at));
            }
        }
    }

    /// Adds the weighted values for `ROWS` queries from `row` on, and gives `ROWS`.
    #[inline(always)]
    unsafe fn add_values<S: Simd, const TYPE: u8, const ROWS: usize>(&self, row: usize) -> usize {
        let mut column = 0;
        while column < self.values.len {
            // SAFETY: the caller upholds this function's contract.
            column += unsafe {
                match (self.values.len - column) / S::LANES {
                    4.. if S::REGISTERS >= 32 || ROWS <= 2 => self.tile::<S, TYPE, ROWS, 4, false>(row, column),
                    2.. => self.tile::<S, TYPE, ROWS, 2, false>(row, column),
                    1 => self.tile::<S, TYPE, ROWS, 1, false>(row, column),
                    0 => self.tile::<S, TYPE, ROWS, 1, true>(row, column),
                }
            };
        }
        ROWS
    }

    /// The same for `VECTORS` vectors from `column` on, or for the rest of a row if it `IS_PARTIAL`. Gives their width.
    #[inline(always)]
    unsafe fn tile<S: Simd, const TYPE: u8, const ROWS: usize, const VECTORS: usize, const IS_PARTIAL: bool>(
        &self,
        row: usize,
        column: usize,
    ) -> usize {
        let pitch = partial_pitch(self.values.len);
        // SAFETY: by the caller's contract; the partial results are padded to whole vectors.
        unsafe {
            let weights = self.scores.add(row * CHUNK);
            let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
            for key in 0..self.values.count {
                let value = self.values.row(key);
                if row + column == 0 {
                    self.values.prefetch::<TYPE>(key);
                }
                for vector in 0..VECTORS {
                    let part = if IS_PARTIAL {
                        load_part::<S, TYPE>(value, column, self.values.len - column)
                    } else {
                        load::<S, TYPE>(value, column + vector * S::LANES)
                    };
                    for (own, sums) in sums.iter_mut().enumerate() {
                        sums[vector] = S::splat(weights.add(own * CHUNK + key).read()).mul_add(part, sums[vector]);
                    }
                }
            }
            for (own, sums) in sums.into_iter().enumerate() {
                for (vector, sum) in sums.into_iter().enumerate() {
                    let to = self.partials.add((row + own) * pitch + column + vector * S::LANES);
                    (S::load(to) + sum).store(to);
                }
            }
        }
        VECTORS * S::LANES
    }
}

/// Adds up the partial results of a group's tasks, and divides by the total of the weights.
struct Merge {
    partials: *const f32,
    splits: usize,
    rows: usize,
    len: usize,
    safe_softmax: bool,
    target: *const OutputBlock,
}

impl SimdKernel for Merge {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { partials, splits, rows, len, safe_softmax, target }: &Self) {
        let pitch = partial_pitch(len);
        for row in 0..rows {
            // SAFETY: the caller's partial results hold so many tasks and rows, and its target holds the results.
            unsafe {
                let sums_of = |split: usize| partials.add((split * rows + row) * pitch);
                let statistics = |split: usize| sums_of(split).add(pitch - MAX_LANES).cast::<[f32; 2]>().read();
                let highest = (0..splits).map(|split| statistics(split)[0]).fold(f32::NEG_INFINITY, f32::max);
                let share =
                    |split: usize| if splits == 1 { 1.0 } else { (statistics(split)[0] - reference(highest)).exp() };
                let total: f32 = (0..splits).map(|split| statistics(split)[1] * share(split)).sum();
                for column in (0..len).step_by(S::LANES) {
                    let mut result = S::splat(if safe_softmax || total > 0.0 { 0.0 } else { f32::NAN });
                    if total > 0.0 {
                        for split in 0..splits {
                            result =
                                S::load(sums_of(split).add(column)).mul_add(S::splat(share(split) / total), result);
                        }
                    }
                    (*target).store([[result]], TileOrigin { row, column, last_lanes: S::LANES.min(len - column) });
                }
            }
        }
    }
}
