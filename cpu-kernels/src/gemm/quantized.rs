//! Weight-only quantised GEMM: `f32` rows times block-quantised weights of 2, 4 or 8 bits, as in ONNX Runtime's
//! `MatMulNBits` (`onnxruntime/core/mlas/lib/sqnbitgemm.h` in microsoft/onnxruntime).
//!
//! Codes, scales and zero points are each packed in panels, the codes as 32-bit words of neighbours along K. A task
//! dequantises one K block of a panel at a time into a buffer that stays in cache, and runs the `f32` microkernels on
//! that. Up to three rows take a GEMV instead: they are multiplied by the codes in registers, and each block's sum is
//! then shifted and scaled.

use ferrule_tensor_core::{Layout, Result};

use super::blocked::{Gemm, KBlock};
use super::blocking::{Blocking, MAX_TASK_ROWS};
use super::gemv;
use super::microkernel::Segment;
use super::pack::PanelPacking;
use super::tasks::{TaskGrid, TaskOutput};
use super::types::GemmType;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, TileOrigin};
use crate::memory::Address;
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel, prefetch};

const WORD_BITS: usize = 32;

/// The sizes of a [`QuantizedGemm`]. K is `blocks · block`.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedShape {
    /// M.
    pub rows: usize,
    /// N.
    pub columns: usize,
    /// The bits in a code: 2, 4 or 8.
    pub bits: usize,
    /// The weights, neighbours along K, that share a scale and a zero point.
    pub block: usize,
    /// The blocks in a column.
    pub blocks: usize,
}

/// The three parts of quantised weights, each packed as [`QuantizedGemm::packing`] says. A weight is
/// `(code − zero point) · scale`.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedWeights {
    /// From `[N, blocks, block · bits / 8]` bytes, with the first code in the lowest bits.
    pub codes: Address,
    /// From `[N, blocks]` of `f32`.
    pub scales: Address,
    /// From `[N, blocks]` of `f32`. Without them, each is `2^(bits − 1)`.
    pub zeros: Option<Address>,
}

/// The plan for `f32` rows times block-quantised weights.
pub struct QuantizedGemm {
    bits: usize,
    block: usize,
    blocks: usize,
    /// The quantisation blocks in a K block, and where a thread dequantises them.
    blocks_per_pass: usize,
    dequantized: usize,
    dequantize: KernelFn<Dequantize>,
    /// Where a thread keeps the sum of each block of the rows of a GEMV.
    totals: usize,
    gemv: KernelFn<QuantizedGemv>,
    gemm: Gemm,
    tasks: TaskGrid,
}

impl QuantizedGemm {
    /// Whether blocks of so many codes fill whole 32-bit words, as they must.
    pub fn supports(bits: usize, block: usize) -> bool {
        (bits * block).is_multiple_of(WORD_BITS)
    }

    /// How to pack the codes, the scales or the zero points, which are dense with this shape and `bytes` in an element.
    pub fn packing(shape: &[usize], bytes: usize, level: SimdLevel) -> PanelPacking {
        let words = shape[1..].iter().product::<usize>() * bytes / size_of::<f32>();
        PanelPacking::new(&Layout::dense(&[shape[0], words]).permute(&[1, 0]), 0, GemmType::F32, level)
    }

    /// Plans the GEMM, whose blocks must be [supported](Self::supports) and whose result must not be empty.
    pub fn new(engine: &Engine, shape: QuantizedShape, workspace: &mut Workspace) -> Result<Self> {
        let QuantizedShape { rows, columns, bits, block, blocks } = shape;
        let level = engine.level();
        let whole_row = Segment { start: 0, len: blocks * block };
        let gemm = Gemm::new(level, GemmType::F32, [whole_row], columns, Blocking::DEFAULT)?;
        // A K block that few rows read should stay in the L1 cache; with many rows it is better to store sums seldom.
        let blocks_per_pass = if rows <= 8 { 64usize } else { 256 }.div_ceil(block);
        Ok(Self {
            bits,
            block,
            blocks,
            blocks_per_pass,
            dequantized: workspace.local(blocks_per_pass * block * gemm.width() * size_of::<f32>()),
            dequantize: level.dispatch::<Dequantize>(),
            totals: workspace.local(gemv::MAX_ROWS * blocks * size_of::<f32>()),
            gemv: level.dispatch::<QuantizedGemv>(),
            tasks: TaskGrid::new(&gemm, 1, rows, engine.threads()),
            gemm,
        })
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        self.tasks.block_limits(&self.gemm)
    }

    /// Multiplies.
    ///
    /// # Safety
    /// The context [fits](Context). `left` is a dense M × K matrix of `f32`, the weights were packed for this plan's
    /// sizes and level, and `epilogue` opens valid blocks for M × N results.
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        left: Address,
        weights: &QuantizedWeights,
        epilogue: &dyn RawEpilogue,
    ) {
        context.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let mut rows = [std::ptr::null::<f32>(); MAX_TASK_ROWS];
            for (slot, row) in rows.iter_mut().zip(task.rows.clone()) {
                *slot = left.at(row * self.blocks * self.block);
            }
            let rows = &rows[..task.rows.len()];
            let dequantized = context.local(thread, self.dequantized).at(0);
            let totals = context.local(thread, self.totals).at(0);
            let is_gemv = rows.len() <= gemv::MAX_ROWS;
            let output = TaskOutput { context, thread, epilogue, first_row: 0, first_column: 0 };
            // SAFETY: by the caller's contract; the buffers are this thread's, and no other task has these results.
            unsafe {
                if is_gemv {
                    self.sum_blocks(rows, totals);
                }
                task.run(&self.gemm, output, |panels, target| {
                    for (place, panel) in panels.enumerate() {
                        if is_gemv {
                            self.gemv_panel(rows, weights, panel, place, totals, target);
                        } else {
                            self.gemm_panel(rows, weights, panel, place, dequantized, target);
                        }
                    }
                });
            }
        });
    }

    /// Sums each block of each row, for the zero points' share of a GEMV.
    unsafe fn sum_blocks(&self, rows: &[*const f32], totals: *mut f32) {
        let blocks = rows.iter().flat_map(|row| (0..self.blocks).map(|block| row.wrapping_add(block * self.block)));
        for (index, block) in blocks.enumerate() {
            // SAFETY: by the caller's contract; a block is whole words of codes, and so a multiple of four.
            unsafe {
                let fours = (0..self.block / 4).map(|four| block.cast::<[f32; 4]>().add(four).read_unaligned());
                let sums = fours.fold([0.0; 4], |sums, four| std::array::from_fn(|i| sums[i] + four[i]));
                totals.add(index).write(sums.iter().sum());
            }
        }
    }

    /// Some blocks of a panel, from block `first` on.
    fn panel(&self, weights: &QuantizedWeights, panel: usize, first: usize, blocks: usize) -> QuantizedPanel {
        let width = self.gemm.padded_width(panel);
        let words = self.block * self.bits / WORD_BITS;
        let start = self.gemm.columns_of(panel).start * self.blocks + first * width;
        QuantizedPanel {
            codes: weights.codes.at(start * words),
            scales: weights.scales.at(start),
            zeros: weights.zeros.map(|zeros| zeros.at::<f32>(start).cast_const()),
            bits: self.bits,
            words,
            blocks,
            width,
        }
    }

    /// Multiplies a few rows by a panel, which is number `place` among those of `target`.
    unsafe fn gemv_panel(
        &self,
        rows: &[*const f32],
        weights: &QuantizedWeights,
        panel: usize,
        place: usize,
        totals: *const f32,
        target: &OutputBlock,
    ) {
        let columns = self.gemm.columns_of(panel).len();
        let panel = self.panel(weights, panel, 0, self.blocks);
        for (row, &left) in rows.iter().enumerate() {
            let origin = TileOrigin { row, column: place * self.gemm.width(), last_lanes: columns };
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                (self.gemv)(&QuantizedGemv { panel, left, totals: totals.add(row * self.blocks), origin, target })
            };
        }
    }

    /// The same for any number of rows.
    unsafe fn gemm_panel(
        &self,
        rows: &[*const f32],
        weights: &QuantizedWeights,
        panel: usize,
        place: usize,
        dequantized: *mut f32,
        target: &OutputBlock,
    ) {
        for first in (0..self.blocks.max(1)).step_by(self.blocks_per_pass) {
            let blocks = self.blocks_per_pass.min(self.blocks - first);
            let part @ QuantizedPanel { codes, words, width, .. } = self.panel(weights, panel, first, blocks);
            let k = blocks * self.block;
            let k_block = KBlock {
                segments: &[Segment { start: first * self.block, len: k }],
                k,
                weights: dequantized,
                ahead: codes.wrapping_add(4 * blocks * words * width),
                ahead_words: width * self.bits / WORD_BITS,
                continues: first > 0,
                finishes: first + blocks == self.blocks,
            };
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                (self.dequantize)(&Dequantize { panel: part, dequantized });
                self.gemm.run_k_block(rows, panel, place, &k_block, target);
            }
        }
    }
}

/// Some blocks of a panel, each of `words` rows of codes.
#[derive(Clone, Copy)]
struct QuantizedPanel {
    codes: *const f32,
    scales: *const f32,
    zeros: Option<*const f32>,
    bits: usize,
    words: usize,
    blocks: usize,
    width: usize,
}

impl QuantizedPanel {
    /// The scales and the zero points of a vector of columns in a block.
    #[inline(always)]
    unsafe fn parameters<S: Simd>(&self, block: usize, column: usize) -> (S, S) {
        let at = block * self.width + column;
        // SAFETY: by the caller's contract; panels are padded to whole vectors.
        unsafe {
            let zero = match self.zeros {
                Some(zeros) => S::load(zeros.add(at)),
                None => S::splat((1 << (self.bits - 1)) as f32),
            };
            (S::load(self.scales.add(at)), zero)
        }
    }
}

/// Converts a panel's blocks to `f32`.
struct Dequantize {
    panel: QuantizedPanel,
    dequantized: *mut f32,
}

impl SimdKernel for Dequantize {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match args.panel.bits {
                2 => args.dequantize::<S, 2>(),
                4 => args.dequantize::<S, 4>(),
                _ => args.dequantize::<S, 8>(),
            }
        }
    }
}

impl Dequantize {
    #[inline(always)]
    unsafe fn dequantize<S: Simd, const BITS: u32>(&self) {
        let &Self { panel: QuantizedPanel { codes, words, blocks, width, .. }, dequantized } = self;
        let per_word = WORD_BITS / BITS as usize;
        for block in 0..blocks {
            for column in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                // SAFETY: by the caller's contract; panels are padded to whole vectors.
                unsafe {
                    let (scale, zero) = self.panel.parameters::<S>(block, column);
                    for row in block * words..(block + 1) * words {
                        let word = S::load(codes.add(row * width + column));
                        for code in 0..per_word {
                            let code_value = word.shift_right(code as u32 * BITS).and((1 << BITS) - 1).i32_to_f32();
                            let weight = (code_value - zero) * scale;
                            weight.store(dequantized.add((row * per_word + code) * width + column));
                        }
                    }
                }
            }
        }
    }
}

/// Multiplies one row by a whole panel.
struct QuantizedGemv {
    panel: QuantizedPanel,
    left: *const f32,
    /// The sum of each block of the row.
    totals: *const f32,
    /// Its `last_lanes` is the number of columns in the whole panel.
    origin: TileOrigin,
    target: *const OutputBlock,
}

impl SimdKernel for QuantizedGemv {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(dot: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match dot.panel.bits {
                2 => dot.columns::<S, 2, 4>(),
                4 => dot.columns::<S, 4, 4>(),
                _ => dot.columns::<S, 8, 2>(),
            }
        }
    }
}

impl QuantizedGemv {
    #[inline(always)]
    unsafe fn columns<S: Simd, const BITS: u32, const PLACES: usize>(&self) {
        for column in (0..self.panel.width).step_by(2 * S::LANES) {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                if self.panel.width - column > S::LANES {
                    self.vectors::<S, BITS, PLACES, 2>(column)
                } else {
                    self.vectors::<S, BITS, PLACES, 1>(column)
                }
            }
        }
    }

    /// Codes are masked out of their word without a shift, `PLACES` at a time. Each of those bit positions has an
    /// accumulator of its own, which is too large by a power of two until the block ends.
    #[inline(always)]
    unsafe fn vectors<S: Simd, const BITS: u32, const PLACES: usize, const VECTORS: usize>(&self, column: usize) {
        const AHEAD: usize = 512;
        let QuantizedPanel { codes, words, blocks, width, .. } = self.panel;
        // SAFETY: by the caller's contract; panels are padded to whole vectors.
        unsafe {
            let mut results = [S::splat(0.0); VECTORS];
            let mut left = self.left;
            let mut codes = codes.add(column);
            for block in 0..blocks {
                let mut sums = [[S::splat(0.0); PLACES]; VECTORS];
                for _ in 0..words {
                    prefetch(codes.wrapping_add(AHEAD));
                    for shift in (0..32 / (PLACES as u32 * BITS)).map(|part| part * PLACES as u32 * BITS) {
                        for (vector, sums) in sums.iter_mut().enumerate() {
                            let word = S::load(codes.add(vector * S::LANES)).shift_right(shift);
                            for (place, sum) in sums.iter_mut().enumerate() {
                                let code = word.and(((1 << BITS) - 1) << (place as u32 * BITS)).i32_to_f32();
                                *sum = code.mul_add(S::splat(left.add(place).read_unaligned()), *sum);
                            }
                        }
                        left = left.add(PLACES);
                    }
                    codes = codes.wrapping_add(width);
                }
                let total = S::splat(-self.totals.add(block).read());
                for (vector, (result, sums)) in results.iter_mut().zip(sums).enumerate() {
                    let (scale, zero) = self.panel.parameters::<S>(block, column + vector * S::LANES);
                    let mut sum = sums[PLACES - 1];
                    for place in (0..PLACES - 1).rev() {
                        sum = sum.mul_add(sum.of(1.0 / (1 << BITS) as f32), sums[place]);
                    }
                    *result = zero.mul_add(total, sum).mul_add(scale, *result);
                }
            }
            let last_lanes = self.origin.last_lanes - column - (VECTORS - 1) * S::LANES;
            (*self.target)
                .store([results], TileOrigin { column: self.origin.column + column, last_lanes, ..self.origin });
        }
    }
}
