//! The blocked GEMM that `MatMul`, attention and every dense convolution come down to: the loops around the
//! [microkernel](super::microkernel), as in flame/blis (`docs/KernelsHowTo.md`).
//!
//! B is [packed](super::pack) into panels, and a panel is cut into K blocks that stay in the L2 cache while all rows
//! pass over them. Unlike in BLIS, A is not packed. It is read in place, one broadcast element at a time, so its rows
//! may lie anywhere and be cut into [`Segment`]s: that is how a convolution reads its windows without im2col.
//! Only a GEMM on [AMX](super::amx) copies its rows first.

use std::ops::Range;

use ferrule_tensor_core::Result;
use ferrule_tensor_core::limits::{self, Charge};

use super::amx::{self, Gather, TileArgs, TileKernels};
use super::blocking::Blocking;
use super::gemv::{self, GemvArgs, GemvKernels};
use super::half_weights::{HalfFormat, Widen};
use super::microkernel::{MicrokernelArgs, Microkernels, Segment};
use super::types::GemmType;
use crate::epilogue::{BLOCK_VECTORS, OutputBlock, TileOrigin};
use crate::simd::{KernelFn, MAX_LANES, SimdLevel};

/// The results that an epilogue takes at once, unless there are many rows: half of the L1 cache.
const BLOCK: usize = 4096;

/// The largest K for the GEMV kernel. It sums all of K in one go, without K blocks to keep the rounding error down.
const MAX_GEMV_K: usize = 1 << 14;

/// A packed matrix B.
#[derive(Clone, Copy)]
pub(crate) struct PackedRhs {
    start: *const u8,
    /// If it is stored in 16 bits: the format, and the thread's scratch memory for one K block as `f32`.
    half: Option<(HalfFormat, *mut f32)>,
    /// What will be read after it, if that does not follow it in memory.
    next: Option<*const f32>,
    /// A panel after which this thread reads no further, and so should not prefetch.
    last_panel: Option<usize>,
}

impl PackedRhs {
    pub(crate) fn new(start: *const f32) -> Self {
        Self { start: start.cast(), half: None, next: None, last_panel: None }
    }

    /// The same memory read as 16-bit weights. `scratch` holds [`Gemm::k_block_floats`].
    pub(super) fn stored_as(self, format: HalfFormat, scratch: *mut f32) -> Self {
        Self { half: Some((format, scratch)), ..self }
    }

    /// The matrix that starts so many words further on.
    pub(super) fn skip(self, word_count: usize) -> Self {
        Self { start: self.at(word_count), ..self }
    }

    pub(crate) fn followed_by(self, next: *const f32) -> Self {
        Self { next: Some(next), ..self }
    }

    pub(crate) fn until(self, last_panel: Option<usize>) -> Self {
        Self { last_panel, ..self }
    }

    /// The address of a word.
    fn at(self, index: usize) -> *const u8 {
        self.start.wrapping_add(index * if self.half.is_some() { 2 } else { 4 })
    }
}

/// A GEMM with a given K and N (`columns`), for any number of rows.
pub(crate) struct Gemm {
    level: SimdLevel,
    gemm_type: GemmType,
    microkernels: Microkernels,
    /// What takes their place on AMX. A K block is then one step.
    tiles: Option<TileKernels>,
    pub(super) blocking: Blocking,
    pub(crate) columns: usize,
    pub(crate) k: usize,
    /// The segments, cut where a K block ends.
    pieces: Vec<Segment>,
    /// For each K block, its range of pieces and their total length.
    k_blocks: Vec<(Range<usize>, usize)>,
    _charges: [Charge; 2],
}

impl Gemm {
    pub(crate) fn new(
        level: SimdLevel,
        gemm_type: GemmType,
        segments: impl AsRef<[Segment]>,
        columns: usize,
        blocking: Blocking,
    ) -> Result<Self> {
        let k = segments.as_ref().iter().map(|segment| segment.len).sum();
        Self { blocking, ..Self::for_packing(level, gemm_type, k, columns) }.over(segments.as_ref())
    }

    /// A GEMM that knows the layout of its packed matrix, but cannot multiply.
    pub(crate) fn for_packing(level: SimdLevel, gemm_type: GemmType, k: usize, columns: usize) -> Self {
        let microkernels = gemm_type.select::<Microkernels>(level);
        Self {
            level,
            gemm_type,
            microkernels,
            tiles: TileKernels::select(gemm_type, level),
            blocking: Blocking::DEFAULT,
            columns,
            k,
            pieces: Vec::new(),
            k_blocks: Vec::new(),
            _charges: Default::default(),
        }
    }

    fn over(self, segments: &[Segment]) -> Result<Self> {
        let row_bytes = self.columns.clamp(1, self.width()) * size_of::<f32>();
        let max_k = if self.has_tiles() { amx::TILE_WORDS } else { self.blocking.k_block_bytes / row_bytes };
        let count = self.k.div_ceil(max_k).max(1);
        let block_k = self.k.div_ceil(count).next_multiple_of(self.k_step());
        let (mut pieces, first) = limits::reserve(segments.len() + count)?;
        let (mut k_blocks, second) = limits::reserve(count)?;
        let mut k_block = 0..0;
        let mut filled = 0;
        for &Segment { mut start, len } in segments {
            let end = start + len;
            while start < end {
                if filled == block_k {
                    k_blocks.push((k_block.clone(), filled));
                    k_block.start = k_block.end;
                    filled = 0;
                }
                let len = (end - start).min(block_k - filled);
                pieces.push(Segment { start, len });
                k_block.end = pieces.len();
                filled += len;
                start += len;
            }
        }
        k_blocks.push((k_block, filled));
        Ok(Self { pieces, k_blocks, _charges: [first, second], ..self })
    }

    /// The cost of so many rows times some panels, in simple operations. A vector's multiply-add counts as one.
    pub(crate) fn work(&self, rows: usize, panels: &Range<usize>) -> usize {
        self.k.saturating_mul(rows * panels.len() * self.width() / 8)
    }

    /// The columns of a full panel.
    pub(crate) fn width(&self) -> usize {
        if self.has_tiles() { amx::PANEL_WIDTH } else { self.microkernels.width() }
    }

    pub(crate) fn lanes(&self) -> usize {
        self.microkernels.lanes
    }

    /// Whether it runs on AMX.
    pub(crate) fn has_tiles(&self) -> bool {
        self.tiles.is_some()
    }

    /// The words of K that one instruction sums. A packed matrix has a multiple of them.
    pub(super) fn k_step(&self) -> usize {
        if self.has_tiles() { amx::TILE_WORDS } else { 1 }
    }

    /// The rows that one instruction takes. Blocks of rows are best a multiple of them.
    pub(crate) fn row_step(&self) -> usize {
        if self.has_tiles() { amx::TILE_ROWS } else { 1 }
    }

    fn padded_k(&self) -> usize {
        self.k.next_multiple_of(self.k_step())
    }

    pub(crate) fn panels(&self) -> usize {
        self.columns.div_ceil(self.width())
    }

    /// The columns of one panel.
    pub(crate) fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width()..self.columns.min((panel + 1) * self.width())
    }

    /// The words in one packed matrix.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.padded_k() * self.columns.next_multiple_of(self.microkernels.lanes)
    }

    /// The columns of some panels.
    pub(crate) fn columns_in(&self, panels: &Range<usize>) -> Range<usize> {
        panels.start * self.width()..self.columns.min(panels.end * self.width())
    }

    /// The position of a panel's first word in its matrix.
    pub(crate) fn panel_start(&self, panel: usize) -> usize {
        panel * self.width() * self.padded_k()
    }

    /// The number of panels that are together [`BLOCK_VECTORS`] wide.
    pub(crate) fn min_span(&self) -> usize {
        BLOCK_VECTORS * self.microkernels.lanes / self.width()
    }

    /// Cuts `panels` into the runs whose results, for so many rows, an epilogue takes at once.
    pub(crate) fn spans(&self, rows: usize, panels: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let span = (BLOCK / (rows * self.width() * self.min_span())).max(1) * self.min_span();
        panels.clone().step_by(span).map(move |first| first..panels.end.min(first + span))
    }

    /// The most results in one of the [`spans`](Self::spans) of up to so many rows.
    pub(crate) fn block_elements(&self, rows: usize) -> usize {
        BLOCK.max(rows * self.width() * self.min_span())
    }

    /// The floats in the largest K block.
    pub(super) fn k_block_floats(&self) -> usize {
        self.k_blocks[0].1 * self.width()
    }

    /// The bytes of scratch memory that [`gather`](Self::gather) needs for so many rows.
    pub(crate) fn gathered_bytes(&self, rows: usize) -> usize {
        if self.has_tiles() { self.own_rows_bytes(rows) } else { 0 }
    }

    /// Brings `rows` into the form that [`multiply`](Self::multiply) takes. On AMX it copies them to `scratch`, and
    /// points them there.
    ///
    /// # Safety
    /// Each row holds this GEMM's segments, and `scratch` holds the [`gathered_bytes`](Self::gathered_bytes).
    pub(crate) unsafe fn gather(&self, rows: &mut [*const f32], scratch: *mut f32) {
        if let Some(tiles) = self.tiles {
            let steps = self.padded_k() / amx::TILE_WORDS;
            // SAFETY: the caller upholds this function's contract.
            unsafe { (tiles.gather)(&Gather { rows, pieces: &*self.pieces, steps, to: scratch }) };
            self.lay_out_rows(rows, scratch);
        }
    }

    /// The bytes that [`lay_out_rows`](Self::lay_out_rows) spreads so many rows over.
    pub(crate) fn own_rows_bytes(&self, rows: usize) -> usize {
        let pitch = if self.has_tiles() { self.padded_k() } else { self.row_pitch() };
        pitch.saturating_mul(rows.next_multiple_of(self.row_step()) * size_of::<f32>())
    }

    /// Places `rows` in `scratch` for a caller who writes A itself, in lines of one vector, and so need not gather it.
    /// Returns the words from one line of a row to the next.
    pub(crate) fn lay_out_rows(&self, rows: &mut [*const f32], scratch: *mut f32) -> usize {
        let steps = self.padded_k() / amx::TILE_WORDS;
        for (index, row) in rows.iter_mut().enumerate() {
            let start = if self.has_tiles() { amx::row_start(index, steps) } else { index * self.row_pitch() };
            *row = scratch.wrapping_add(start);
        }
        if self.has_tiles() { amx::TILE } else { self.lanes() }
    }

    /// An odd number of cache lines spreads rows over the cache's sets.
    fn row_pitch(&self) -> usize {
        (self.k.div_ceil(MAX_LANES) | 1) * MAX_LANES
    }

    /// Multiplies on AMX, over a `part` of K that starts at a step.
    unsafe fn multiply_tiles(
        &self,
        tiles: TileKernels,
        rows: &[*const f32],
        matrix: PackedRhs,
        part: Range<usize>,
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        let last_panel = matrix.last_panel.unwrap_or(panels.end);
        let args = TileArgs {
            left: rows[0],
            rows: rows.len(),
            all_steps: self.padded_k() / amx::TILE_WORDS,
            steps: part.start / amx::TILE_WORDS..part.end.div_ceil(amx::TILE_WORDS),
            weights: matrix.at(self.panel_start(panels.start)).cast(),
            columns: self.columns_in(&panels).len(),
            prefetching: if self.has_small_weights() { 0 } else { (last_panel - panels.start) * self.width() },
            target,
        };
        // SAFETY: the caller upholds the contract of `multiply`.
        unsafe { (tiles.multiply)(&args) }
    }

    /// Whether a packed matrix stays in the L2 cache.
    pub(super) fn has_small_weights(&self) -> bool {
        self.matrix_floats() * size_of::<f32>() <= 2 * Blocking::DEFAULT.k_block_bytes
    }

    /// Like [`multiply`](Self::multiply) for a GEMM of one segment and weights that need no widening, but sums only over
    /// `part` of K, which is not empty. On AMX the part is widened to whole steps.
    ///
    /// # Safety
    /// As for `multiply`.
    pub(crate) unsafe fn multiply_part(
        &self,
        rows: &[*const f32],
        matrix: PackedRhs,
        part: Range<usize>,
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        if let Some(tiles) = self.tiles {
            // SAFETY: the caller upholds this function's contract.
            return unsafe { self.multiply_tiles(tiles, rows, matrix, part, panels, target) };
        }
        let max_k = self.k_blocks[0].1;
        for (place, panel) in panels.enumerate() {
            let width = self.padded_width(panel);
            for start in part.clone().step_by(max_k) {
                let k = max_k.min(part.end - start);
                let word = self.panel_start(panel) + start * width;
                let k_block = KBlock {
                    segments: &[Segment { start, len: k }],
                    k,
                    weights: matrix.at(word).cast(),
                    ahead: matrix.at(word + k * width).cast(),
                    ahead_words: width,
                    continues: start > part.start,
                    finishes: start + k == part.end,
                };
                // SAFETY: the caller upholds this function's contract.
                unsafe { self.run_k_block(rows, panel, place, &k_block, target) };
            }
        }
    }

    /// Multiplies `rows` by some panels of `matrix`, into `target`. Meanwhile it prefetches the weights that come next.
    ///
    /// # Safety
    /// Each row holds this GEMM's segments and is [gathered](Self::gather), the matrix is packed for this GEMM, and the
    /// target holds the results.
    pub(crate) unsafe fn multiply(
        &self,
        rows: &[*const f32],
        matrix: PackedRhs,
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        if let Some(tiles) = self.tiles {
            // SAFETY: the caller upholds this function's contract.
            return unsafe { self.multiply_tiles(tiles, rows, matrix, 0..self.k, panels, target) };
        }
        // SAFETY: the caller upholds this function's contract.
        let done = unsafe { self.gemv(rows, matrix, &panels, target) };
        for panel in panels.start + done..panels.end {
            let width = self.padded_width(panel);
            let mut word = self.panel_start(panel);
            for (index, (pieces, k)) in self.k_blocks.iter().enumerate() {
                let segments = &self.pieces[pieces.clone()];
                let len = k * width;
                let finishes = index + 1 == self.k_blocks.len();
                let ahead = match matrix.next {
                    Some(next) if finishes && panel + 1 == panels.end => next,
                    _ if finishes && matrix.last_panel == Some(panel) => matrix.at(word).cast(),
                    _ => matrix.at(word + len).cast(),
                };
                let mut k_block = KBlock {
                    segments,
                    k: *k,
                    weights: matrix.at(word).cast(),
                    ahead,
                    ahead_words: width,
                    continues: index > 0,
                    finishes,
                };
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    if let Some((half, scratch)) = matrix.half {
                        half.select::<KernelFn<Widen>>(self.level)(&Widen { from: matrix.at(word), to: scratch, len });
                        k_block.weights = scratch;
                        k_block.ahead_words = width / 2;
                    }
                    self.run_k_block(rows, panel, panel - panels.start, &k_block, target);
                }
                word += len;
            }
        }
    }

    /// If the rows are few enough for the GEMV kernel, multiplies them by the full panels. Returns how many it has
    /// done.
    unsafe fn gemv(
        &self,
        rows: &[*const f32],
        matrix: PackedRhs,
        panels: &Range<usize>,
        target: &OutputBlock,
    ) -> usize {
        let full = self.columns_in(panels).len() / self.width();
        if !(1..=gemv::MAX_ROWS).contains(&rows.len()) || full < 2 || self.k > MAX_GEMV_K || !self.is_contiguous() {
            return 0;
        }
        let entries: GemvKernels = match matrix.half {
            #[cfg(target_arch = "aarch64")]
            Some((HalfFormat::F16, _)) => {
                // SAFETY: the caller's rows hold K floats.
                let entries = unsafe { super::arm::f16_gemv(self.level, rows, self.k) };
                entries.unwrap_or_else(|| HalfFormat::F16.select(self.level))
            }
            Some((half, _)) => half.select(self.level),
            None => self.gemm_type.select(self.level),
        };
        let weights = matrix.at(self.panel_start(panels.start));
        // SAFETY: the caller upholds this function's contract.
        unsafe { entries[rows.len() - 1](&GemvArgs { rows: rows.as_ptr(), weights, k: self.k, panels: full, target }) };
        full
    }

    /// Whether the segments are the first words of a row, without gaps.
    fn is_contiguous(&self) -> bool {
        let mut end = 0;
        for segment in &self.pieces {
            if segment.start != end {
                return false;
            }
            end += segment.len;
        }
        true
    }

    /// The words in a row of one packed panel.
    pub(super) fn padded_width(&self, panel: usize) -> usize {
        self.columns_of(panel).len().next_multiple_of(self.microkernels.lanes)
    }

    /// Multiplies `rows` by one K block of a panel, which is number `place` among the panels of `target`. Its contract
    /// is that of [`multiply`](Self::multiply).
    #[inline]
    pub(super) unsafe fn run_k_block(
        &self,
        rows: &[*const f32],
        panel: usize,
        place: usize,
        k_block: &KBlock<'_>,
        target: &OutputBlock,
    ) {
        let columns = self.columns_of(panel).len();
        let lanes = self.microkernels.lanes;
        let vectors = columns.div_ceil(lanes);
        let count = rows.len().div_ceil(self.microkernels.height(vectors));
        // Each tile prefetches its share of the next K block, at most one cache line in each iteration of its loop.
        let ahead_step = (k_block.ahead_words * self.microkernels.unroll).div_ceil(count).min(16);
        let mut args = MicrokernelArgs {
            rows: rows.as_ptr(),
            tiles: 0,
            segments: k_block.segments,
            weights: k_block.weights,
            ahead: k_block.ahead,
            ahead_step,
            target,
            origin: TileOrigin { row: 0, column: place * self.width(), last_lanes: columns - (vectors - 1) * lanes },
            continues: k_block.continues,
            finishes: k_block.finishes,
        };
        // The tiles' heights differ by one at most.
        let low = rows.len() / count;
        let taller = rows.len() % count;
        for (height, tiles) in [(low + 1, taller), (low, count - taller)] {
            if tiles == 0 {
                continue;
            }
            args.tiles = tiles;
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.microkernels.entry(height, vectors)(&args) };
            args.origin.row += height * tiles;
            args.ahead = args.ahead.wrapping_add(tiles * (k_block.k >> self.microkernels.unroll.ilog2()) * ahead_step);
        }
    }
}

/// A range of K in one panel.
pub(super) struct KBlock<'a> {
    pub(super) segments: &'a [Segment],
    pub(super) k: usize,
    pub(super) weights: *const f32,
    /// What to prefetch meanwhile, and how many of its words for each step along K.
    pub(super) ahead: *const f32,
    pub(super) ahead_words: usize,
    /// Whether other K blocks came before it.
    pub(super) continues: bool,
    /// Whether it is the last.
    pub(super) finishes: bool,
}
