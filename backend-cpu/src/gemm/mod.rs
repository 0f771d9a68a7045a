//! The matrix product that `MatMul` and every dense convolution come down to.
//!
//! The right-hand matrix is [packed](pack) into panels as wide as a [register tile](tile). The left one is read in
//! place, one broadcast element at a time, so its rows may lie anywhere and be cut into [`Segment`]s: that is how a
//! convolution reads its windows without copying them.

pub(crate) mod attention;
mod blocking;
mod halves;
pub(crate) mod matmul;
pub(crate) mod pack;
pub(crate) mod quantized;
mod streams;
pub(crate) mod tasks;
mod thin;
mod tile;
mod words;

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits::{self, Charge};

pub(crate) use self::blocking::Blocking;
pub(crate) use self::halves::HalfFormat;
use self::halves::Widen;
use self::streams::GemvArgs;
use self::tile::{MicrokernelArgs, Microkernels};
pub(crate) use self::words::GemmType;
use crate::SimdLevel;
use crate::epilogue::{OutputBlock, TileOrigin};
use crate::simd::KernelFn;

/// The results that an epilogue takes at once, unless there are many rows: half of the first-level cache.
const BLOCK: usize = 4096;

/// The deepest product whose sums are made in one go, without slabs to keep their error down.
const MAX_GEMV_K: usize = 1 << 14;

/// A packed right-hand matrix.
#[derive(Clone, Copy)]
pub(crate) struct PackedRhs {
    start: *const u8,
    /// If it is stored in 16 bits, their format, and the thread's room for a slab as `f32`.
    half: Option<(HalfFormat, *mut f32)>,
    /// What will be read after it, if that does not follow it in memory.
    next: Option<*const f32>,
}

impl PackedRhs {
    pub(crate) fn new(start: *const f32) -> Self {
        Self { start: start.cast(), half: None, next: None }
    }

    pub(crate) fn followed_by(self, next: *const f32) -> Self {
        Self { next: Some(next), ..self }
    }

    /// The address of a word.
    fn at(self, index: usize) -> *const u8 {
        self.start.wrapping_add(index * if self.half.is_some() { 2 } else { 4 })
    }
}

/// A stretch of adjacent words in each row of the left-hand matrix, relative to the row's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// A product with a given depth and number of columns.
pub(crate) struct Gemm {
    level: SimdLevel,
    gemm_type: GemmType,
    microkernels: Microkernels,
    blocking: Blocking,
    pub(crate) columns: usize,
    k: usize,
    /// The segments, cut where a slab ends.
    pieces: Vec<Segment>,
    /// The depth, cut into slabs: each is some pieces and their total length.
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

    /// One that knows the form of its packed matrix, but cannot multiply yet.
    pub(crate) fn for_packing(level: SimdLevel, gemm_type: GemmType, k: usize, columns: usize) -> Self {
        let microkernels = gemm_type.select::<Microkernels>(level);
        Self {
            level,
            gemm_type,
            microkernels,
            blocking: Blocking::DEFAULT,
            columns,
            k,
            pieces: Default::default(),
            k_blocks: Default::default(),
            _charges: Default::default(),
        }
    }

    /// The same, ready to multiply rows that are one segment.
    pub(crate) fn over_whole_rows(self) -> Result<Self> {
        let whole = [Segment { start: 0, len: self.k }];
        self.over(&whole)
    }

    fn over(self, segments: &[Segment]) -> Result<Self> {
        let row_bytes = self.columns.clamp(1, self.width()) * size_of::<f32>();
        let count = self.k.div_ceil(self.blocking.k_block_bytes / row_bytes).max(1);
        let block_k = self.k.div_ceil(count);
        let (mut pieces, first) = limits::reserve(segments.len() + count)?;
        let (mut k_blocks, second) = limits::reserve(count)?;
        let mut k_block = 0..0;
        let mut filled = 0;
        for &Segment { mut start, len } in segments {
            let end = start + len;
            while start < end {
                if filled == block_k {
                    k_blocks.push((k_block.clone(), filled));
                    (k_block.start, filled) = (k_block.end, 0);
                }
                let len = (end - start).min(block_k - filled);
                pieces.push(Segment { start, len });
                (k_block.end, filled, start) = (pieces.len(), filled + len, start + len);
            }
        }
        k_blocks.push((k_block, filled));
        Ok(Self { pieces, k_blocks, _charges: [first, second], ..self })
    }

    /// The cost of so many rows times some panels, in simple operations, of which a vector's multiply-add is one.
    pub(crate) fn work(&self, rows: usize, panels: &Range<usize>) -> usize {
        self.k.saturating_mul(rows * panels.len() * self.width() / 8)
    }

    /// The columns of a full panel.
    pub(crate) fn width(&self) -> usize {
        self.microkernels.width()
    }

    pub(crate) fn panels(&self) -> usize {
        self.columns.div_ceil(self.width())
    }

    /// The columns of one panel.
    pub(crate) fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width()..self.columns.min((panel + 1) * self.width())
    }

    /// The floats in one packed right-hand matrix.
    pub(crate) fn matrix_floats(&self) -> usize {
        self.k * self.columns.next_multiple_of(self.microkernels.lanes)
    }

    /// The columns of some panels.
    pub(crate) fn columns_in(&self, panels: &Range<usize>) -> Range<usize> {
        panels.start * self.width()..self.columns.min(panels.end * self.width())
    }

    /// The position of a panel's first word in its matrix.
    pub(crate) fn panel_start(&self, panel: usize) -> usize {
        panel * self.width() * self.k
    }

    /// The panels that are together as wide as a [chain](crate::chain)'s tile.
    pub(crate) fn min_span(&self) -> usize {
        crate::chain::VECTORS * self.microkernels.lanes / self.width()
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

    /// The floats in the largest slab.
    fn k_block_floats(&self) -> usize {
        self.k_blocks[0].1 * self.width()
    }

    /// Multiplies `rows` by some panels of `matrix`, into the block of `target`. Meanwhile it fetches what comes next.
    ///
    /// # Safety
    /// Each row holds the product's segments, the matrix is packed for this product, and the target holds the block.
    pub(crate) unsafe fn multiply(
        &self,
        rows: &[*const f32],
        matrix: PackedRhs,
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        // SAFETY: the caller upholds this function's contract.
        let done = unsafe { self.gemv(rows, matrix, &panels, target) };
        for panel in panels.start + done..panels.end {
            let width = self.padded_width(panel);
            let mut word = self.panel_start(panel);
            for (index, (pieces, k)) in self.k_blocks.iter().enumerate() {
                let segments = &self.pieces[pieces.clone()];
                let len = k * width;
                let finishes = index + 1 == self.k_blocks.len();
                let ahead = matrix.next.filter(|_| finishes && panel + 1 == panels.end);
                let ahead = (ahead.unwrap_or(matrix.at(word + len).cast()), width);
                let weights = matrix.at(word).cast();
                let mut k_block = KBlock { segments, k: *k, weights, ahead, continues: index > 0, finishes };
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    if let Some((half, scratch)) = matrix.half {
                        half.select::<KernelFn<Widen>>(self.level)(&Widen { from: matrix.at(word), to: scratch, len });
                        (k_block.weights, k_block.ahead.1) = (scratch, width / 2);
                    }
                    self.run_k_block(rows, (panel, panel - panels.start), &k_block, target);
                }
                word += len;
            }
        }
    }

    /// If the rows are few, multiplies them by the full panels, and says how many those are.
    unsafe fn gemv(
        &self,
        rows: &[*const f32],
        matrix: PackedRhs,
        panels: &Range<usize>,
        target: &OutputBlock,
    ) -> usize {
        let full = self.columns_in(panels).len() / self.width();
        if !(1..=streams::MAX_ROWS).contains(&rows.len()) || full < 2 || self.k > MAX_GEMV_K || !self.is_contiguous() {
            return 0;
        }
        let entries: streams::GemvKernels = match matrix.half {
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
        self.pieces.iter().try_fold(0, |end, segment| (segment.start == end).then_some(end + segment.len)).is_some()
    }

    /// The words in a row of one packed panel.
    fn padded_width(&self, panel: usize) -> usize {
        self.columns_of(panel).len().next_multiple_of(self.microkernels.lanes)
    }

    /// Multiplies `rows` by one slab of a panel, which has this `place` among those of the target's block, under the
    /// conditions of [`multiply`](Self::multiply).
    #[inline]
    unsafe fn run_k_block(
        &self,
        rows: &[*const f32],
        (panel, place): (usize, usize),
        k_block: &KBlock<'_>,
        target: &OutputBlock,
    ) {
        let columns = self.columns_of(panel).len();
        let lanes = self.microkernels.lanes;
        let vectors = columns.div_ceil(lanes);
        let count = rows.len().div_ceil(self.microkernels.height(vectors));
        // Each tile fetches its share, a cache line for each turn of its loop at most.
        let ahead_step = (k_block.ahead.1 * self.microkernels.unroll).div_ceil(count).min(16);
        let mut column = MicrokernelArgs {
            rows: rows.as_ptr(),
            tiles: 0,
            segments: k_block.segments,
            weights: k_block.weights,
            ahead: k_block.ahead.0,
            ahead_step,
            target,
            origin: TileOrigin { row: 0, column: place * self.width(), last_lanes: columns - (vectors - 1) * lanes },
            continues: k_block.continues,
            finishes: k_block.finishes,
        };
        // The tiles' heights differ by one at most.
        let low = rows.len() / count;
        let taller = rows.len() % count;
        for (height, tiles) in [(low + 1, taller), (low, count - taller)].into_iter().filter(|&(_, tiles)| tiles > 0) {
            column.tiles = tiles;
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.microkernels.entry(height, vectors)(&column) };
            column.origin.row += height * tiles;
            column.ahead =
                column.ahead.wrapping_add(tiles * (k_block.k >> self.microkernels.unroll.ilog2()) * ahead_step);
        }
    }
}

/// A part of a panel's depth.
struct KBlock<'a> {
    segments: &'a [Segment],
    k: usize,
    weights: *const f32,
    /// What to fetch meanwhile, and how many of its words for each step of the depth.
    ahead: (*const f32, usize),
    /// Whether it has slabs before it, and whether it has none after it.
    continues: bool,
    finishes: bool,
}
