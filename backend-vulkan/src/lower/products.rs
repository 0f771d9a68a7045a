//! Matrix products.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::tiling::{Cut, Problem, Tiling};
use super::{Lowering, Prologue, common_width};
use crate::access::{Axes, CHUNK, Divisor, Fusion, Memory, Strides, View};
use crate::error::Result;
use crate::kernels::cooperative::convolution::MatrixConvolution;
use crate::kernels::cooperative::product::MatrixProduct;
use crate::kernels::gemm::Gemm;
use crate::kernels::map::{Combine, Dot};
use crate::kernels::matvec::{Matvec, STRIPS};
use crate::kernels::product::{Matrix, Patches, Work, is_tiled};
use crate::shader::Launch;

/// An operand that matrix units use so many times is worth copying into chunks first.
const MUCH_REUSE: usize = 512;

/// The most elements that one load can take from runs of `len` along the last axis of `view`.
pub(super) fn widest_load(view: &View, len: usize) -> usize {
    let last = view.shape().len() - 1;
    let widths = [(CHUNK, view.has_chunks_along(last)), (4, view.has_vectors_along(last))];
    widths
        .into_iter()
        .find(|&(width, is_aligned)| is_aligned && len.is_multiple_of(width))
        .map_or(1, |(width, _)| width)
}

/// A batch of products, ready to be tiled.
pub(super) struct Product {
    pub(super) sums: DType,
    pub(super) problem: Problem,
    pub(super) batches: Axes,
    pub(super) left: Matrix,
    pub(super) patches: Option<Patches>,
    pub(super) right: Matrix,
    /// Whether the output is `[rows, batches, columns]`, as the groups of a convolution are, and not batches first.
    pub(super) interleaved: bool,
    /// The ways to cut it on matrix units that only a convolution has.
    pub(super) frames: Vec<Cut>,
}

impl Product {
    /// `[…, m, k] × […, k, n]`. The right operand may have more than `columns` columns, as padding.
    pub(super) fn new(left: &View, right: &View, columns: usize, sums: DType) -> Self {
        let rank = left.shape().len();
        let sums = if sums.is_half() { DType::F32 } else { sums };
        let leading = |view: &View| Layout::new(view.layout.axes().take(rank - 2), view.layout.offset());
        let mut batches = [leading(left), leading(right)];
        let axes = Axes::coalesce(&mut batches);
        let mut rows = left.shape()[rank - 2];
        let mut row_stride = left.layout.strides()[rank - 2];

        // Matrices that lie one under the other and share their right operand are one tall matrix.
        if let ([stride], [0]) = (batches[0].strides(), batches[1].strides()) {
            row_stride = if rows == 1 { *stride } else { row_stride };
            if *stride == row_stride * rows as isize {
                rows *= batches[0].shape()[0];
                batches = batches.map(|layout| Layout::new([(1, 0)], layout.offset()));
            }
        }
        let width =
            |view: &View| if is_tiled(view.dtype, sums) { widest_load(view, view.shape()[rank - 1]) } else { 1 };
        let matrix = |view: &View, batches: &Layout, stride: isize, depth_stride: isize| {
            let memory = Memory::reading(view, width(view));
            let batches = Strides::new(batches);
            Matrix { memory, batches, stride: stride as usize, depth_stride: depth_stride as usize }
        };
        let depth = left.shape()[rank - 1];
        let widths = [left, right].map(width);
        Self {
            sums,
            problem: Problem { batches: batches[0].shape().elements(), rows, columns, depth, widths, prologue: None },
            batches: axes,
            left: matrix(left, &batches[0], row_stride, left.layout.strides()[rank - 1]),
            patches: None,
            right: matrix(right, &batches[1], right.layout.strides()[rank - 1], right.layout.strides()[rank - 2]),
            interleaved: false,
            frames: Vec::new(),
        }
    }

    /// The launch for one turn of a tiling, which is all of it unless it runs in turns.
    fn launch(
        &self,
        tiling: Tiling,
        turn: usize,
        prologue: Option<&Prologue>,
        unroll: bool,
        output: &Fusion,
    ) -> Launch {
        let cut = tiling.cut;
        let share = self.problem.share(tiling.cut, tiling.splits);
        let splits = if tiling.in_turns { 1 } else { tiling.splits };
        let mut left = self.left.clone();
        let mut right = self.right.clone();
        let widest = cut.widest_loads();
        let width = left.memory.narrow(prologue.map_or(CHUNK, Prologue::widest).min(widest[0]));
        right.memory.narrow(widest[1]);
        let Problem { batches, rows, columns, depth, .. } = self.problem;
        let [row_tiles, column_tiles] = self.problem.tiles(cut);
        let workgroups = batches * splits * row_tiles * column_tiles;
        let (prologue, norm) = match prologue.map(|prologue| prologue.inlined(width)) {
            Some((program, norm)) => (ComptimeOption::Some(program), norm),
            None => (ComptimeOption::None, ComptimeOption::None),
        };
        let work = Work {
            prologue,
            left,
            patches: self.patches.clone().map_or(ComptimeOption::None, ComptimeOption::Some),
            right,
            batches: self.batches.clone(),
            rows,
            columns,
            depth,
            share,
            start: turn * share,
            column_tiles: Divisor::new(column_tiles),
            row_tiles: Divisor::new(row_tiles),
            splits: Divisor::new(splits),
            workgroups,
            row_step: if self.interleaved { batches * columns } else { columns },
            split_step: batches * rows * columns,
            batch_step: if self.interleaved { columns } else { rows * columns },
            output: output.build(common_width(columns, &[output])),
        };
        let sums = self.sums;
        let is_whole = depth > 0 && depth.is_multiple_of(cut.sizes()[2]);
        match cut {
            Cut::Lanes(tile) => Launch::new(Gemm { work, sums, tile, is_whole, unroll }, workgroups),
            Cut::Matrices(tile) => Launch::new(MatrixProduct { work, sums, tile, is_whole }, workgroups),
            Cut::Pixels(halo, image) => {
                let [down, across] = halo.frames(image).map(Divisor::new);
                Launch::new(MatrixConvolution { work, down, across, halo }, workgroups)
            }
            Cut::Strip(strip) => Launch::new(Matvec { work, norm, strip }, workgroups),
        }
    }
}

impl Lowering<'_> {
    pub(crate) fn matmul(&mut self, left: &View, right: &View, output: &Fusion) -> Result<()> {
        let columns = output.shape()[output.shape().len() - 1];
        let on_units = self.units_for(&[left, right]).is_some();
        let mut product = Product::new(left, right, columns, output.produced());
        if on_units && product.problem.rows > 1 {
            let mut operand =
                |view: &View, uses| if uses < MUCH_REUSE { Ok(view.clone()) } else { self.in_chunks(view) };
            let left = operand(left, columns)?;
            let right = operand(right, product.problem.rows)?;
            product = Product::new(&left, &right, columns, output.produced());
        }
        if is_tiled(left.dtype, product.sums) {
            return self.product(product, on_units, output);
        }
        self.run_prologue();
        let Product { problem, batches, left: a, right: b, .. } = product;
        let kernel = Dot {
            left: a,
            right: b,
            batches,
            rows: Divisor::new(problem.rows),
            columns: Divisor::new(problem.columns),
            depth: problem.depth,
            elements: output.elements(),
            output: output.build(1),
            dtype: left.dtype,
        };
        self.launches.push(Launch::over(kernel, output.elements()));
        Ok(())
    }

    /// The ways in which `product` can be cut into workgroups.
    fn cuts(&self, product: &Product, on_units: bool) -> Vec<Cut> {
        let Product { sums, problem, patches, .. } = product;
        if problem.rows == 1 && problem.widths[1] > 1 && *sums == DType::F32 && patches.is_none() {
            let strips = STRIPS.iter().filter(|strip| strip.threads() <= self.limits.workgroup_threads);
            strips.copied().map(Cut::Strip).collect()
        } else if on_units {
            let tiles = self.context.matrix_tiles.iter().filter(|tile| *sums == DType::F32 || tile.can_add_integers());
            tiles.copied().map(Cut::Matrices).chain(product.frames.iter().copied()).collect()
        } else {
            self.context.tiles.iter().copied().map(Cut::Lanes).collect()
        }
    }

    pub(super) fn product(&mut self, mut product: Product, on_units: bool, output: &Fusion) -> Result<()> {
        product.problem.prologue = self.prologue.as_ref().map(Prologue::burden);
        let tiling = self.tiling(product.problem, &self.cuts(&product, on_units));
        let inlined = self.prologue.take_if(|_| tiling.inlines);
        self.run_prologue();
        let unroll = !self.limits.software;
        let gemm = |turn, output: &Fusion| product.launch(tiling, turn, inlined.as_ref(), unroll, output);
        if tiling.splits == 1 {
            self.launches.push(gemm(0, output));
            return Ok(());
        }
        let elements = output.elements();
        let width = output.widest();
        let dtype = product.sums;
        let splits = if tiling.in_turns { 1 } else { tiling.splits };
        let parts = self.temporary(dtype, &[splits * elements])?;
        if tiling.in_turns {
            // The clearing is recorded with the kernels, so that every run starts from zeros.
            self.map(Fusion::clear(&parts));
            let turn = |turn| gemm(turn, &Fusion::accumulate(&parts));
            self.launches.extend((0..tiling.splits).map(turn));
        } else {
            self.launches.push(gemm(0, &Fusion::store(&parts)));
        }
        let parts = Memory::reading(&parts, width);
        let output = output.build(width);
        self.launches.push(Launch::over(Combine { parts, splits, elements, output, dtype }, elements / width));
        Ok(())
    }
}
