//! Products with weights of a few bits, which stay packed.
//!
//! Codes, scales and zero points are each kept in panels, the codes as words of several steps of depth. A task
//! expands one slab of a panel at a time into a buffer that stays in cache, and sweeps the `f32` tiles over that.

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::Layout;

use super::pack::Panels;
use super::tasks::{MOST_ROWS, Sink, Tasks};
use super::{Gemm, Segment, Slab, Words};
use crate::SimdLevel;
use crate::epilogue::{Epilogue, Target};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::memory::Address;
use crate::simd::{Entry, Routine, Simd};
use crate::weights::Packed;

const WORD_BITS: usize = 32;

/// Whether blocks of this size are whole words.
pub(crate) fn supports(bits: usize, block: usize) -> bool {
    (bits * block).is_multiple_of(WORD_BITS)
}

/// The packing of the codes, the scales or the zero points, which are dense with `bytes` in an element.
pub(crate) fn panels(operand: &Layout, bytes: usize, level: SimdLevel) -> Panels {
    let words = operand.shape()[1..].iter().product::<usize>() * bytes / size_of::<f32>();
    Panels::new(&Layout::dense(&[operand.shape()[0], words]).permute(&[1, 0]), 0, Words::Floats, level)
}

struct Quantized {
    left: View,
    /// The codes, the scales and perhaps the zero points.
    weights: Vec<Packed>,
    bits: usize,
    block: usize,
    blocks: usize,
    /// The blocks in a slab, and where a thread expands one.
    slab_blocks: usize,
    expanded: usize,
    expand: Entry<Expand>,
    gemm: Gemm,
    tasks: Tasks,
    epilogue: Epilogue,
}

pub(crate) fn bind(
    binder: Binder<'_>,
    bits: usize,
    block: usize,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let (level, blocks, (columns, rows)) = (binder.engine.level, binder.input(1)?.layout.shape()[1], binder.rows()?);
    let gemm =
        Gemm::new(level, Words::Floats, [Segment { start: 0, len: blocks * block }], columns, super::Blocking::USUAL);
    let tasks = Tasks::new(&gemm, 1, rows, binder.engine.pool.threads());
    // A slab that few rows read should stay in the first-level cache; many rows would rather store sums seldom.
    let slab_blocks = if rows <= 8 { 64usize } else { 256 }.div_ceil(block);
    let order = Vec::from_iter(0..binder.kernel.shape.rank());
    Ok(Box::new(Quantized {
        left: binder.input(0)?,
        weights: (1..binder.kernel.inputs.len())
            .map(|input| Packed::bind(binder, input, workspace))
            .collect::<Result<_>>()?,
        expanded: workspace.local(slab_blocks * block * gemm.width() * size_of::<f32>()),
        epilogue: Epilogue::bind(binder, &order, (1, tasks.block_elements(&gemm)), workspace)?,
        expand: level.entry::<Expand>(),
        bits,
        block,
        blocks,
        slab_blocks,
        gemm,
        tasks,
    }))
}

impl Launch for Quantized {
    fn run(&self, frame: &Frame<'_>) -> Result<(), String> {
        let weights: Vec<Address> = self.weights.iter().map(|packed| packed.get(frame)).collect();
        frame.engine.pool.run(self.tasks.count(), &|index, thread| {
            let task = self.tasks.get(index);
            let mut rows = [std::ptr::null::<f32>(); MOST_ROWS];
            for (slot, row) in rows.iter_mut().zip(task.rows.clone()) {
                *slot = frame.start(&self.left).at(row * self.blocks * self.block);
            }
            let (rows, expanded) = (&rows[..task.rows.len()], frame.local(thread, self.expanded).at(0));
            let sink = Sink { frame, thread, epilogue: &self.epilogue, corner: (0, 0) };
            // SAFETY: the left operand is dense, the weights were packed for this product, and the buffer is this thread's.
            unsafe {
                task.run(&self.gemm, sink, |panel, target| self.multiply(rows, &weights, panel, expanded, target))
            };
        });
        Ok(())
    }
}

impl Quantized {
    unsafe fn multiply(
        &self,
        rows: &[*const f32],
        weights: &[Address],
        panel: usize,
        expanded: *mut f32,
        target: &Target,
    ) {
        let (first_column, width) = (self.gemm.columns_of(panel).start, self.gemm.padded_width(panel));
        let words = self.block * self.bits / WORD_BITS;
        for first in (0..self.blocks.max(1)).step_by(self.slab_blocks) {
            let blocks = self.slab_blocks.min(self.blocks - first);
            let at = |start: &Address, per_block: usize| {
                start.at::<f32>((first_column * self.blocks + first * width) * per_block).cast_const()
            };
            let (codes, scales, zeros) =
                (at(&weights[0], words), at(&weights[1], 1), weights.get(2).map(|zeros| at(zeros, 1)));
            let depth = blocks * self.block;
            let slab = Slab {
                segments: &[Segment { start: first * self.block, len: depth }],
                depth,
                weights: expanded,
                ahead: (codes.wrapping_add(4 * blocks * words * width), width * self.bits / WORD_BITS),
                continues: first > 0,
                finishes: first + blocks == self.blocks,
            };
            // SAFETY: the caller's.
            unsafe {
                (self.expand)(&Expand { codes, scales, zeros, expanded, bits: self.bits, words, blocks, width });
                self.gemm.sweep(rows, panel, &slab, target);
            }
        }
    }
}

/// Expands some blocks of a panel, each of `words` rows of codes.
struct Expand {
    codes: *const f32,
    scales: *const f32,
    zeros: Option<*const f32>,
    expanded: *mut f32,
    bits: usize,
    words: usize,
    blocks: usize,
    width: usize,
}

impl Routine for Expand {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(slab: &Self) {
        // SAFETY: the caller's.
        unsafe {
            match slab.bits {
                2 => slab.expand::<S, 2>(),
                4 => slab.expand::<S, 4>(),
                _ => slab.expand::<S, 8>(),
            }
        }
    }
}

impl Expand {
    #[inline(always)]
    unsafe fn expand<S: Simd, const BITS: u32>(&self) {
        let &Self { codes, scales, zeros, expanded, words, blocks, width, .. } = self;
        let per_word = WORD_BITS / BITS as usize;
        for block in 0..blocks {
            for column in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                // SAFETY: the caller's; panels are padded to whole vectors.
                unsafe {
                    let scale = S::load(scales.add(block * width + column));
                    let zero = match zeros {
                        Some(zeros) => S::load(zeros.add(block * width + column)),
                        None => S::splat((1 << (BITS - 1)) as f32),
                    };
                    for row in block * words..(block + 1) * words {
                        let word = S::load(codes.add(row * width + column));
                        for code in 0..per_word {
                            let weight = (word.bit_field(code as u32 * BITS, BITS) - zero) * scale;
                            weight.store(expanded.add((row * per_word + code) * width + column));
                        }
                    }
                }
            }
        }
    }
}
