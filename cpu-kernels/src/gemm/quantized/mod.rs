//! GEMM and GEMV with quantised weights, which stay in their [panels](PanelLayout), and with a choice among several
//! experts' weights for each row. Compare `ggml_compute_forward_mul_mat_id` in ggml-org/llama.cpp.
//!
//! | The input | One row, or up to three of `f32` | More |
//! | --- | --- | --- |
//! | May be rounded to 8 bits | Integer dot products with codes in registers | The same, with a K block of codes in the L1 cache |
//! | Stays `f32` | Codes are converted in registers | A K block is converted, and goes to the `f32` microkernels |
//!
//! Rows are sorted by their expert. A task takes some rows of one expert and some columns, collects their sums in a buffer
//! of its thread's, and hands those to the epilogue.

mod float;
mod integer;
mod panel;

use std::ops::Range;

use ferrule_tensor_core::blocks::{Codes, Packer, PanelLayout, UNIT};
use ferrule_tensor_core::{Result, split_range};

use self::float::{Dequantize, FloatUnit};
use self::integer::{DECODED_VECTORS, Product, RoundRow, RoundedUnit};
use self::panel::{Format, Strip};
use super::blocked::{Gemm, KBlock};
use super::blocking::{Blocking, MAX_TASK_ROWS};
use super::gemv;
use super::microkernel::Segment;
use super::types::GemmType;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BLOCK_VECTORS, BlockLimits, OutputBlock, RawEpilogue, Region, TileOrigin};
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel};

/// The results that go to the epilogue at once, unless there are many rows.
const SPAN_RESULTS: usize = 1024;

/// The fewest weights that are worth a task of their own.
const MIN_TASK_WEIGHTS: usize = 1 << 16;

/// The most units that are converted to `f32` at a time: for a few rows, so that they stay in the L1 cache, and for more.
const K_BLOCKS: [usize; 2] = [2, 8];

/// The sizes of a [`QuantizedGemm`].
#[derive(Clone, Copy, Debug)]
pub struct QuantizedShape {
    /// M.
    pub rows: usize,
    /// N, of each matrix.
    pub columns: usize,
    /// K, which is whole blocks.
    pub k: usize,
    /// The number of matrices: 1 unless there are experts.
    pub matrices: usize,
    /// Whether the input may be rounded to 8 bits, if the weights are integers.
    pub rounds: bool,
}

/// Weights that a [`Packer`] has packed in panels one vector wide.
#[derive(Clone, Copy, Debug)]
pub struct PackedPanels {
    /// The first panel.
    pub start: Address,
    /// Their layout.
    pub layout: PanelLayout,
}

impl PackedPanels {
    /// Packs all panels of `packer`, whose width is the engine's [lanes](SimdLevel::lanes).
    ///
    /// # Safety
    /// `to` is valid for all of them, and nothing else uses it meanwhile.
    pub unsafe fn pack(engine: &Engine, packer: &Packer, to: Address) -> Self {
        let bytes = packer.panel_bytes();
        engine.split(packer.panels(), bytes, |panels, _| {
            for panel in panels {
                // SAFETY: by the caller's contract; each task writes panels of its own.
                packer.pack(panel, unsafe { std::slice::from_raw_parts_mut(to.plus(panel * bytes).0, bytes) });
            }
        });
        Self { start: to, layout: packer.layout() }
    }
}

/// The plan for `f32` rows times quantised weights.
pub struct QuantizedGemm {
    shape: QuantizedShape,
    level: SimdLevel,
    gemm: Gemm,
    /// Where the input's rows lie in the shared workspace, in the form that the kernels for codes read.
    prepared: usize,
    /// Where a thread keeps its sums, and its decoded weights.
    sums: usize,
    decoded: usize,
}

/// Some rows that have the same matrix.
struct Batch {
    matrix: usize,
    /// Their places in the order of all rows.
    places: Range<usize>,
}

/// What the tasks of one run share.
struct Run<'a> {
    context: &'a Context<'a>,
    format: Format,
    rounds: bool,
    left: Address,
    weights: Address,
    /// The rows, sorted by their matrix.
    order: Vec<usize>,
    epilogue: &'a dyn RawEpilogue,
}

impl QuantizedGemm {
    /// Plans the GEMM, whose result must not be empty.
    pub fn new(engine: &Engine, shape: QuantizedShape, workspace: &mut Workspace) -> Result<Self> {
        let level = engine.level();
        let gemm =
            Gemm::new(level, GemmType::F32, [Segment { start: 0, len: shape.k }], shape.columns, Blocking::DEFAULT)?;
        let has_gemv = shape.rounds || shape.matrices > 1 || shape.rows <= gemv::MAX_ROWS;
        let prepared_units = if has_gemv { shape.rows.saturating_mul(shape.k / UNIT) } else { 0 };
        let unit_bytes = if shape.rounds { size_of::<RoundedUnit>() } else { size_of::<FloatUnit>() };
        let decoded = (K_BLOCKS[1] * UNIT * gemm.width()).max(DECODED_VECTORS * level.lanes());
        Ok(Self {
            prepared: workspace.shared(prepared_units.saturating_mul(unit_bytes)),
            sums: workspace.local(Self::max_results(shape, level) * size_of::<f32>()),
            decoded: workspace.local(decoded * size_of::<f32>()),
            shape,
            level,
            gemm,
        })
    }

    fn max_results(shape: QuantizedShape, level: SimdLevel) -> usize {
        SPAN_RESULTS.max(shape.rows.min(MAX_TASK_ROWS) * BLOCK_VECTORS * level.lanes())
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: Self::max_results(self.shape, self.level) }
    }

    /// Multiplies. With experts, `choices` has the matrix of each row. One that does not exist counts as the last.
    ///
    /// # Safety
    /// The context [fits](Context). `left` is a dense M × K matrix of `f32`, the weights were packed for this plan's
    /// sizes and level, and `epilogue` opens valid blocks for M × N results.
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        left: Address,
        weights: PackedPanels,
        choices: Option<&[u32]>,
        epilogue: &dyn RawEpilogue,
    ) {
        let QuantizedShape { rows, columns, k, matrices, rounds } = self.shape;
        let matrix_of = |row: usize| choices.map_or(0, |choices| (choices[row] as usize).min(matrices - 1));
        let mut order: Vec<usize> = (0..rows).collect();
        order.sort_by_key(|&row| matrix_of(row));
        let mut batches: Vec<Batch> = Vec::new();
        for same in order.chunk_by(|&a, &b| matrix_of(a) == matrix_of(b)) {
            let start = batches.last().map_or(0, |batch| batch.places.end);
            let count = same.len().div_ceil(MAX_TASK_ROWS);
            for part in (0..count).map(|part| split_range(same.len(), count, part)) {
                batches.push(Batch { matrix: matrix_of(same[0]), places: start + part.start..start + part.end });
            }
        }
        let has_codes = !matches!(weights.layout.codes, Codes::Floats(_));
        let format = Format::new(weights.layout);
        let run = Run { context, format, rounds: rounds && has_codes, left, weights: weights.start, order, epilogue };
        if run.rounds || batches.iter().any(|batch| run.has_float_gemv(batch)) {
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.prepare(&run) };
        }

        let threads = context.engine.threads();
        let strips = columns.div_ceil(integer::GEMV_PANELS * self.level.lanes());
        let wanted = (batches.len() * columns).saturating_mul(k) / MIN_TASK_WEIGHTS * rows.div_ceil(8);
        let tasks = if threads == 1 { 1 } else { wanted.clamp(1, 4 * threads) };
        let shares = tasks.div_ceil(batches.len()).min(strips);
        context.run(batches.len() * shares, |task, thread| {
            let own = split_range(strips, shares, task % shares);
            let width = integer::GEMV_PANELS * self.level.lanes();
            // SAFETY: by the caller's contract; no other task has these results.
            unsafe {
                self.task(&run, thread, &batches[task / shares], own.start * width..columns.min(own.end * width))
            };
        });
    }

    /// The start of a row in the form that [`prepare`](Self::prepare) gives it.
    fn prepared_row(&self, run: &Run<'_>, row: usize) -> Address {
        let unit_bytes = if run.rounds { size_of::<RoundedUnit>() } else { size_of::<FloatUnit>() };
        run.context.shared(self.prepared).plus(row * (self.shape.k / UNIT) * unit_bytes)
    }

    unsafe fn prepare(&self, run: &Run<'_>) {
        let k = self.shape.k;
        let round = self.level.dispatch::<RoundRow>();
        run.context.split(self.shape.rows, k, |rows, _| {
            for row in rows {
                let from = run.left.at::<f32>(row * k);
                let to = self.prepared_row(run, row);
                // SAFETY: by the caller's contract; the workspace has room for the row, and no other task has it.
                unsafe {
                    if run.rounds {
                        round(&RoundRow { from, to: to.at(0), units: k / UNIT, has_halves: run.format.has_halves() });
                        continue;
                    }
                    for unit in 0..k / UNIT {
                        to.at::<FloatUnit>(unit)
                            .write(FloatUnit::new(&from.add(unit * UNIT).cast::<[f32; UNIT]>().read_unaligned()));
                    }
                }
            }
        });
    }

    unsafe fn task(&self, run: &Run<'_>, thread: usize, batch: &Batch, columns: Range<usize>) {
        let lanes = self.level.lanes();
        let numbers = &run.order[batch.places.clone()];
        let kernel = if run.rounds {
            Some(integer::kernels(self.level, &run.format)[usize::from(numbers.len() > 1)])
        } else if run.has_float_gemv(batch) {
            Some(float::gemv(self.level, &run.format))
        } else {
            None
        };
        let mut rows = [std::ptr::null::<f32>(); MAX_TASK_ROWS];
        for (slot, &row) in rows.iter_mut().zip(numbers) {
            *slot = if kernel.is_some() { self.prepared_row(run, row).at(0) } else { run.left.at(row * self.shape.k) };
        }
        let least = BLOCK_VECTORS * lanes;
        let pitch = (SPAN_RESULTS / (numbers.len() * least)).max(1) * least;
        let panel_bytes = lanes * run.format.layout.column_bytes(self.shape.k);
        let matrix = run.weights.plus(batch.matrix * self.shape.columns.div_ceil(lanes) * panel_bytes);
        for (step, first) in columns.clone().step_by(pitch).enumerate() {
            if run.context.poller.should_stop(step, numbers.len() * pitch / 8 * self.shape.k) {
                return;
            }
            let span = first..columns.end.min(first + pitch);
            let product = Product {
                format: &run.format,
                strip: Strip {
                    start: matrix.plus(first / lanes * panel_bytes).0,
                    panel_bytes,
                    panels: span.len().div_ceil(lanes),
                },
                units: self.shape.k / UNIT,
                rows: &rows[..numbers.len()],
                sums: run.context.local(thread, self.sums).at(0),
                pitch,
                decoded: run.context.local(thread, self.decoded).at(0),
            };
            // SAFETY: by the caller's contract; the buffers are this thread's.
            unsafe {
                match kernel {
                    Some(kernel) => kernel(&product),
                    None => self.multiply_floats(&product, first / self.gemm.width()),
                }
                self.deliver(run, thread, numbers, span, &product);
            }
        }
    }

    /// Runs the `f32` microkernels, from their panel number `first` on.
    unsafe fn multiply_floats(&self, product: &Product, first: usize) {
        let Product { format, strip, units, decoded, .. } = *product;
        // SAFETY: what the caller's product points to is alive.
        let rows = unsafe { &*product.rows };
        // SAFETY: likewise.
        let dequantize = float::dequantize(self.level, unsafe { &*format });
        let target = OutputBlock::staged(Plane::of_rows(product.sums, product.pitch as isize));
        let vectors = self.gemm.width() / self.level.lanes();
        let max_units = K_BLOCKS[usize::from(rows.len() > 8)];
        for (place, panel) in (0..strip.panels).step_by(vectors).enumerate() {
            let start = strip.start.wrapping_add(panel * strip.panel_bytes);
            let strip = Strip { start, panels: vectors.min(strip.panels - panel), ..strip };
            for first_unit in (0..units).step_by(max_units) {
                let count = max_units.min(units - first_unit);
                let k_block = KBlock {
                    segments: &[Segment { start: first_unit * UNIT, len: count * UNIT }],
                    k: count * UNIT,
                    weights: decoded,
                    ahead: decoded,
                    ahead_words: 0,
                    continues: first_unit > 0,
                    finishes: first_unit + count == units,
                };
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    dequantize(&Dequantize { format, strip, first_unit, units: count, matrix: decoded });
                    self.gemm.run_k_block(rows, first + place, place, &k_block, &target);
                }
            }
        }
    }

    /// Hands the sums of the rows with these `numbers` to the epilogue, a run of neighbours at a time.
    unsafe fn deliver(
        &self,
        run: &Run<'_>,
        thread: usize,
        numbers: &[usize],
        columns: Range<usize>,
        product: &Product,
    ) {
        let store: KernelFn<Store> = self.level.dispatch::<Store>();
        let mut sums = product.sums;
        for neighbours in numbers.chunk_by(|&a, &b| a + 1 == b) {
            let rows = neighbours.len();
            let region = Region { rows: neighbours[0]..neighbours[0] + rows, columns: columns.clone() };
            let target = run.epilogue.open(thread, 0, &region);
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                store(&Store { sums, pitch: product.pitch, rows, columns: columns.len(), target: &target });
                run.epilogue.close(thread, &target, &region);
            }
            sums = sums.wrapping_add(rows * product.pitch);
        }
    }
}

impl Run<'_> {
    fn has_float_gemv(&self, batch: &Batch) -> bool {
        batch.places.len() <= gemv::MAX_ROWS && !matches!(self.format.layout.codes, Codes::Floats(_))
    }
}

struct Store {
    sums: *const f32,
    pitch: usize,
    rows: usize,
    columns: usize,
    target: *const OutputBlock,
}

impl SimdKernel for Store {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Self) {
        for row in 0..args.rows {
            for column in (0..args.columns).step_by(S::LANES) {
                let origin = TileOrigin { row, column, last_lanes: args.columns - column };
                // SAFETY: the caller's sums are padded to whole vectors, and its target holds them.
                unsafe { (*args.target).store([[S::load(args.sums.add(row * args.pitch + column))]], origin) };
            }
        }
    }
}
