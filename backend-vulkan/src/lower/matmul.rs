//! Matmul: chooses among GEMV and the GEMM kernels, and adds the reduction of split-K.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::{DType, Scalar};
use ferrule_runtime::tensor_core::Layout;

use super::tiling::{GemmConfig, GemmProblem, TileConfig};
use super::{Lowering, Prologue, common_width};
use crate::access::{Axes, CHUNK, Divisor, Fusion, Memory, Strides, View};
use crate::driver::Fragment;
use crate::error::Result;
use crate::kernels::coopmat::direct_conv::CoopmatConv;
use crate::kernels::coopmat::gemm::CoopmatGemm;
use crate::kernels::gemm::Gemm;
use crate::kernels::gemm_args::{GemmArgs, GemmOperand, Im2col, is_tiled};
use crate::kernels::gemv::{GEMV_TILES, Gemv};
use crate::kernels::naive_gemm::NaiveGemm;
use crate::kernels::panels::Panels;
use crate::kernels::split_k::SplitKReduce;
use crate::shader::Launch;

/// An operand that tensor cores read this many times is worth copying into aligned chunks first.
const MIN_REUSE_TO_REPACK: usize = 512;

/// The most elements that one load can take from runs of `len` along the last axis of `view`.
pub(super) fn widest_load(view: &View, len: usize) -> usize {
    let last = view.shape().len() - 1;
    if view.has_chunks_along(last) && len.is_multiple_of(CHUNK) {
        CHUNK
    } else if view.has_vectors_along(last) && len.is_multiple_of(4) {
        4
    } else {
        1
    }
}

/// A batch of GEMMs, ready to be tiled.
pub(super) struct BatchedGemm {
    pub(super) sums: DType,
    pub(super) problem: GemmProblem,
    pub(super) batches: Axes,
    pub(super) left: GemmOperand,
    pub(super) im2col: Option<Im2col>,
    pub(super) right: GemmOperand,
    /// Quantised weights, which take the place of the right operand.
    pub(super) panels: Option<Panels>,
    /// Whether the output is `[rows, batches, columns]`, as the groups of a convolution are, and not batches first.
    pub(super) interleaved: bool,
    /// For a convolution, the tiles of the direct convolution that could also run it.
    pub(super) pixel_tiles: Vec<TileConfig>,
}

impl BatchedGemm {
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
            if rows == 1 {
                row_stride = *stride;
            }
            if *stride == row_stride * rows as isize {
                rows *= batches[0].shape()[0];
                batches = batches.map(|layout| Layout::new([(1, 0)], layout.offset()));
            }
        }
        let width =
            |view: &View| if is_tiled(view.dtype, sums) { widest_load(view, view.shape()[rank - 1]) } else { 1 };
        let matrix = |view: &View, batches: &Layout, stride: isize, k_stride: isize| {
            let memory = Memory::reading(view, width(view));
            let batches = Strides::new(batches);
            GemmOperand { memory, batches, stride: stride as usize, k_stride: k_stride as usize }
        };
        let k = left.shape()[rank - 1];
        let widths = [left, right].map(width);
        Self {
            sums,
            problem: GemmProblem { batches: batches[0].shape().elements(), rows, columns, k, widths, prologue: None },
            batches: axes,
            left: matrix(left, &batches[0], row_stride, left.layout.strides()[rank - 1]),
            im2col: None,
            right: matrix(right, &batches[1], right.layout.strides()[rank - 1], right.layout.strides()[rank - 2]),
            panels: None,
            interleaved: false,
            pixel_tiles: Vec::new(),
        }
    }

    /// A matrix times so many columns of quantised weights, on tensor cores.
    pub(super) fn quantized(left: &View, panels: Panels, columns: usize) -> Self {
        let mut gemm = Self::new(left, left, columns, DType::F32);
        gemm.problem.widths[1] = CHUNK;
        Self { panels: Some(panels), ..gemm }
    }

    /// The launch for one `pass` of a serial split-K. Any other configuration has only pass 0.
    fn launch(
        &self,
        config: GemmConfig,
        pass: usize,
        prologue: Option<&Prologue>,
        unroll: bool,
        output: &Fusion,
    ) -> Launch {
        let tile_config = config.tile_config;
        let k_per_split = self.problem.k_per_split(config.tile_config, config.splits);
        let splits = if config.is_serial { 1 } else { config.splits };
        let mut left = self.left.clone();
        let mut right = self.right.clone();
        let widest = tile_config.widest_loads();
        let width = left.memory.narrow(prologue.map_or(CHUNK, Prologue::widest).min(widest[0]));
        right.memory.narrow(widest[1]);
        let GemmProblem { batches, rows, columns, k, .. } = self.problem;
        let [row_tiles, column_tiles] = self.problem.tiles(tile_config);
        let workgroups = batches * splits * row_tiles * column_tiles;
        let (prologue, norm) = match prologue.map(|prologue| prologue.inlined(width)) {
            Some((program, norm)) => (ComptimeOption::Some(program), norm),
            None => (ComptimeOption::None, ComptimeOption::None),
        };
        let args = GemmArgs {
            prologue,
            left,
            im2col: self.im2col.clone().map_or(ComptimeOption::None, ComptimeOption::Some),
            right,
            batches: self.batches.clone(),
            rows,
            columns,
            k,
            k_per_split,
            start: pass * k_per_split,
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
        let is_even_k = k > 0 && k.is_multiple_of(tile_config.sizes()[2]);
        match tile_config {
            TileConfig::Simt(tile) => {
                Launch::new(Gemm { args, sums, tile, is_even_k, unroll }, workgroups).rolled(tile.is_rolled)
            }
            TileConfig::Coopmat(tile) => {
                let panels = self.panels.clone().map_or(ComptimeOption::None, ComptimeOption::Some);
                Launch::new(CoopmatGemm { args, panels, sums, tile, is_even_k }, workgroups)
            }
            TileConfig::DirectConv(conv, image) => {
                let [down, across] = conv.pixel_tiles(image).map(Divisor::new);
                Launch::new(CoopmatConv { args, down, across, conv }, workgroups)
            }
            TileConfig::Gemv(tile) => Launch::new(Gemv { args, norm, tile }, workgroups),
        }
    }
}

impl Lowering<'_> {
    pub(crate) fn matmul(&mut self, left: &View, right: &View, output: &Fusion) -> Result<()> {
        let columns = output.shape()[output.shape().len() - 1];
        let fragment = self.coopmat_for(&[left, right]);
        let mut gemm = BatchedGemm::new(left, right, columns, output.produced());
        if let Some(fragment) = fragment.filter(|_| gemm.problem.rows > 1) {
            let left = self.in_chunks_if_reused(left, fragment, columns)?;
            let right = self.in_chunks_if_reused(right, fragment, gemm.problem.rows)?;
            gemm = BatchedGemm::new(&left, &right, columns, output.produced());
        }
        if is_tiled(left.dtype, gemm.sums) {
            return self.gemm(gemm, fragment, output);
        }
        self.run_prologue();
        let BatchedGemm { problem, batches, left: a, right: b, .. } = gemm;
        let kernel = NaiveGemm {
            left: a,
            right: b,
            batches,
            rows: Divisor::new(problem.rows),
            columns: Divisor::new(problem.columns),
            k: problem.k,
            elements: output.elements(),
            output: output.build(1),
            dtype: left.dtype,
        };
        self.launches.push(Launch::over(kernel, output.elements()));
        Ok(())
    }

    /// An operand for tensor cores that read it so many times.
    pub(super) fn in_chunks_if_reused(&mut self, view: &View, fragment: Fragment, uses: usize) -> Result<View> {
        let is_worth_it = uses >= MIN_REUSE_TO_REPACK && view.shape()[view.shape().len() - 1].is_multiple_of(CHUNK);
        if is_worth_it { self.in_chunks(view, fragment.operands) } else { Ok(view.clone()) }
    }

    /// The tile configurations that can run `gemm`.
    fn tile_configs(&self, gemm: &BatchedGemm, fragment: Option<Fragment>) -> Vec<TileConfig> {
        let BatchedGemm { sums, problem, im2col, .. } = gemm;
        if let Some(fragment) = fragment.filter(|_| gemm.panels.is_some()) {
            self.context.panel_tiles.iter().map(|tile| TileConfig::Coopmat(tile.with(fragment))).collect()
        } else if problem.rows == 1 && problem.widths[1] > 1 && *sums == DType::F32 && im2col.is_none() {
            let tiles = GEMV_TILES.iter().filter(|tile| tile.threads() <= self.limits.workgroup_threads);
            tiles.copied().map(TileConfig::Gemv).collect()
        } else if let Some(fragment) = fragment {
            let tiles = self.context.coopmat_tiles.iter().filter(|tile| *sums == DType::F32 || tile.can_add_integers());
            let pixel_tiles = gemm.pixel_tiles.iter().filter(|_| problem.widths == [CHUNK; 2] && *sums == DType::F32);
            tiles.map(|tile| TileConfig::Coopmat(tile.with(fragment))).chain(pixel_tiles.copied()).collect()
        } else {
            self.context.tiles.iter().copied().map(TileConfig::Simt).collect()
        }
    }

    pub(super) fn gemm(&mut self, mut gemm: BatchedGemm, fragment: Option<Fragment>, output: &Fusion) -> Result<()> {
        gemm.problem.prologue = self.prologue.as_ref().map(Prologue::cost);
        // Chunks are not converted, so only those of the tensor cores' own type will do.
        let is_foreign = |memory: &Memory| fragment.is_some_and(|fragment| fragment.operands != memory.dtype());
        if is_foreign(&gemm.left.memory) {
            gemm.problem.widths[0] = gemm.left.memory.narrow(4);
        }
        if is_foreign(&gemm.right.memory) && gemm.panels.is_none() {
            gemm.problem.widths[1] = gemm.right.memory.narrow(4);
        }
        let config = self.choose_config(gemm.problem, &self.tile_configs(&gemm, fragment));
        let inlined = if config.fuses_prologue { self.prologue.take() } else { None };
        self.run_prologue();
        let unroll = !self.limits.software;
        let launch_part = |pass, output: &Fusion| gemm.launch(config, pass, inlined.as_ref(), unroll, output);
        if config.splits == 1 {
            self.launches.push(launch_part(0, output));
            return Ok(());
        }
        let elements = output.elements();
        let width = output.widest();
        let dtype = gemm.sums;
        let splits = if config.is_serial { 1 } else { config.splits };
        let partials = self.temporary(dtype, &[splits * elements])?;
        if config.is_serial {
            // The clearing is recorded with the kernels, so that every run starts from zeros.
            self.map(Fusion::fill(&partials, Scalar::Int(0)));
            for pass in 0..config.splits {
                self.launches.push(launch_part(pass, &Fusion::accumulate(&partials)));
            }
        } else {
            self.launches.push(launch_part(0, &Fusion::store(&partials)));
        }
        let partials = Memory::reading(&partials, width);
        let output = output.build(width);
        self.launches.push(Launch::over(SplitKReduce { partials, splits, elements, output, dtype }, elements / width));
        Ok(())
    }
}
