//! Products with weights of a few bits, which stay packed.
//!
//! Codes, scales and zero points are each kept in panels, the codes as words of several steps of depth. A task
//! expands one slab of a panel at a time into a buffer that stays in cache, and sweeps the `f32` tiles over that.
//! A few rows are instead multiplied by the codes in registers, and each block's sum is then shifted and scaled.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::Layout;

use super::pack::PanelPacking;
use super::tasks::{MAX_ROWS, TaskGrid, TaskOutput};
use super::{Gemm, GemmType, KBlock, Segment, streams};
use crate::SimdLevel;
use crate::epilogue::{OutputBlock, ProgramEpilogue, TileOrigin};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::memory::Address;
use crate::simd::{KernelFn, Simd, SimdKernel, prefetch};
use crate::weights::PackedInput;

const WORD_BITS: usize = 32;

/// Whether blocks of this size are whole words.
pub(crate) fn supports(bits: usize, block: usize) -> bool {
    (bits * block).is_multiple_of(WORD_BITS)
}

/// The packing of the codes, the scales or the zero points, which are dense with `bytes` in an element.
pub(crate) fn panels(operand: &Layout, bytes: usize, level: SimdLevel) -> PanelPacking {
    let words = operand.shape()[1..].iter().product::<usize>() * bytes / size_of::<f32>();
    PanelPacking::new(&Layout::dense(&[operand.shape()[0], words]).permute(&[1, 0]), 0, GemmType::F32, level)
}

struct Quantized {
    left: View,
    /// The codes, the scales and perhaps the zero points.
    weights: Vec<PackedInput>,
    bits: usize,
    block: usize,
    blocks: usize,
    /// The blocks in a slab, and where a thread expands one.
    blocks_per_pass: usize,
    dequantized: usize,
    dequantize: KernelFn<Dequantize>,
    /// Where a thread keeps the sum of each block of a few rows.
    totals: usize,
    dot: KernelFn<QuantizedGemv>,
    gemm: Gemm,
    tasks: TaskGrid,
    epilogue: ProgramEpilogue,
}

pub(crate) fn bind(
    binder: Binder<'_>,
    bits: usize,
    block: usize,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let level = binder.engine.level;
    let blocks = binder.input(1)?.layout.shape()[1];
    let (columns, rows) = binder.rows()?;
    let gemm = Gemm::new(
        level,
        GemmType::F32,
        [Segment { start: 0, len: blocks * block }],
        columns,
        super::Blocking::DEFAULT,
    )?;
    let tasks = TaskGrid::new(&gemm, 1, rows, binder.engine.pool.threads());
    // A slab that few rows read should stay in the first-level cache; many rows would rather store sums seldom.
    let blocks_per_pass = if rows <= 8 { 64usize } else { 256 }.div_ceil(block);
    let order: Vec<_> = (0..binder.kernel.shape.rank()).collect();
    Ok(Box::new(Quantized {
        left: binder.input(0)?,
        weights: (1..binder.kernel.inputs.len())
            .map(|input| PackedInput::bind(binder, input, workspace))
            .collect::<Result<_>>()?,
        dequantized: workspace.local(blocks_per_pass * block * gemm.width() * size_of::<f32>()),
        epilogue: ProgramEpilogue::bind(binder, &order, (1, tasks.block_elements(&gemm)), workspace)?,
        dequantize: level.dispatch::<Dequantize>(),
        totals: workspace.local(streams::MAX_ROWS * blocks * size_of::<f32>()),
        dot: level.dispatch::<QuantizedGemv>(),
        bits,
        block,
        blocks,
        blocks_per_pass,
        gemm,
        tasks,
    }))
}

impl Launch for Quantized {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let weights: Vec<Address> = self.weights.iter().map(|packed| packed.get(frame)).collect();
        frame.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let mut rows = [std::ptr::null::<f32>(); MAX_ROWS];
            for (slot, row) in rows.iter_mut().zip(task.rows.clone()) {
                *slot = frame.start(&self.left).at(row * self.blocks * self.block);
            }
            let rows = &rows[..task.rows.len()];
            let dequantized = frame.local(thread, self.dequantized).at(0);
            let task_output = TaskOutput { frame, thread, epilogue: &self.epilogue, origin: (0, 0) };
            let totals = (rows.len() <= streams::MAX_ROWS).then(|| frame.local(thread, self.totals).at(0));
            // SAFETY: the left operand is dense, the weights were packed for this product, and the buffers are this thread's.
            unsafe {
                totals.iter().for_each(|&totals| self.add_blocks(rows, totals));
                task.run(&self.gemm, task_output, |panels: Range<usize>, target| {
                    for panel in panels.clone().zip(0..) {
                        match totals {
                            Some(totals) => self.dots(rows, &weights, panel, totals, target),
                            None => self.multiply(rows, &weights, panel, dequantized, target),
                        }
                    }
                })
            };
        });
        Ok(())
    }
}

impl Quantized {
    unsafe fn add_blocks(&self, rows: &[*const f32], totals: *mut f32) {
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

    unsafe fn dots(
        &self,
        rows: &[*const f32],
        weights: &[Address],
        (panel, place): (usize, usize),
        totals: *const f32,
        target: &OutputBlock,
    ) {
        let columns = self.gemm.columns_of(panel);
        let words = self.block * self.bits / WORD_BITS;
        let at =
            |start: &Address, per_block: usize| start.at::<f32>(columns.start * self.blocks * per_block).cast_const();
        let panel = QuantizedPanel {
            codes: at(&weights[0], words),
            scales: at(&weights[1], 1),
            zeros: weights.get(2).map(|zeros| at(zeros, 1)),
            bits: self.bits,
            words,
            blocks: self.blocks,
            width: self.gemm.padded_width(panel),
        };
        for (row, &left) in rows.iter().enumerate() {
            let origin = TileOrigin { row, column: place * self.gemm.width(), last_lanes: columns.len() };
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                (self.dot)(&QuantizedGemv { panel, left, totals: totals.add(row * self.blocks), origin, target })
            };
        }
    }

    unsafe fn multiply(
        &self,
        rows: &[*const f32],
        weights: &[Address],
        (panel, place): (usize, usize),
        dequantized: *mut f32,
        target: &OutputBlock,
    ) {
        let first_column = self.gemm.columns_of(panel).start;
        let width = self.gemm.padded_width(panel);
        let words = self.block * self.bits / WORD_BITS;
        for first in (0..self.blocks.max(1)).step_by(self.blocks_per_pass) {
            let blocks = self.blocks_per_pass.min(self.blocks - first);
            let at = |start: &Address, per_block: usize| {
                start.at::<f32>((first_column * self.blocks + first * width) * per_block).cast_const()
            };
            let codes = at(&weights[0], words);
            let scales = at(&weights[1], 1);
            let zeros = weights.get(2).map(|zeros| at(zeros, 1));
            let k = blocks * self.block;
            let k_block = KBlock {
                segments: &[Segment { start: first * self.block, len: k }],
                k,
                weights: dequantized,
                ahead: (codes.wrapping_add(4 * blocks * words * width), width * self.bits / WORD_BITS),
                continues: first > 0,
                finishes: first + blocks == self.blocks,
            };
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                (self.dequantize)(&Dequantize {
                    panel: QuantizedPanel { codes, scales, zeros, bits: self.bits, words, blocks, width },
                    dequantized,
                });
                self.gemm.run_k_block(rows, (panel, place), &k_block, target);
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

/// Expands a panel's blocks.
struct Dequantize {
    panel: QuantizedPanel,
    dequantized: *mut f32,
}

impl SimdKernel for Dequantize {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(k_block: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match k_block.panel.bits {
                2 => k_block.dequantize::<S, 2>(),
                4 => k_block.dequantize::<S, 4>(),
                _ => k_block.dequantize::<S, 8>(),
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
    /// With all the panel's columns as its last lanes.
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

    /// Codes are masked out of their word without a shift, `PLACES` at a time. Each place has a sum of its own, which
    /// is too large by a power of two until the block ends.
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
