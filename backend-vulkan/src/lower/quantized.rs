//! Matmul with quantised weights: chooses among their GEMV, the GEMM on tensor cores, and expanding them for another GEMM.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::tensor_core::blocks::{Codes, PanelLayout, UNIT};

use super::cost::is_worth_fusing;
use super::matmul::BatchedGemm;
use super::{Lowering, common_width};
use crate::access::{Divisor, Fusion, Memory, View, check_size};
use crate::driver::Region;
use crate::error::Result;
use crate::kernels::gemv::GemvTile;
use crate::kernels::panels::{Dequantize, HALF, PANEL, Panels};
use crate::kernels::quantized_gemv::{Experts, QUADS, QuantizedGemv, shared_bytes};
use crate::shader::Launch;

/// The most rows that each get a GEMV: where tensor cores could take them, and where the weights would be expanded.
const MAX_GEMV_ROWS: [usize; 2] = [2, 8];

/// The most registers that a thread of a GEMV gives to codes in flight.
const MAX_CODE_REGISTERS: usize = 64;

/// The threads of a GEMV that a core holds at once.
const RESIDENT_THREADS: usize = 1024;

/// The operation, with its sizes bound.
pub(crate) struct QuantizedOp {
    /// Dense.
    pub(crate) input: View,
    pub(crate) region: Region,
    pub(crate) layout: PanelLayout,
    /// Their number, and each row's.
    pub(crate) experts: Option<(usize, View)>,
    pub(crate) may_round: bool,
}

impl Lowering<'_> {
    pub(crate) fn quantized_matmul(&mut self, op: &QuantizedOp, output: &Fusion) -> Result<()> {
        let k = op.input.shape()[op.input.shape().len() - 1];
        let columns = output.shape()[output.shape().len() - 1];
        let rows = output.elements() / columns;
        let input = op.input.with(Layout::new(Layout::dense(&[rows, k]).axes(), op.input.layout.offset()));
        let words = View { region: op.region, dtype: DType::U32, layout: Layout::dense(&[op.region.len / 4]) };
        check_size(words.elements())?;
        let panels = Panels {
            vectors: Memory::reading(&words, 4),
            words: Memory::reading(&words, 1),
            panel_words: PANEL * op.layout.column_bytes(k) / 4,
            layout: op.layout,
        };
        let half = self.rounds_to.or((op.may_round || input.dtype == DType::F16).then_some(DType::F16));
        let fragment = half.and_then(|half| self.context.device.adapter.fragment_of(half));
        let fragment = fragment.filter(|_| !self.context.panel_tiles.is_empty());
        if op.experts.is_some() || rows <= MAX_GEMV_ROWS[usize::from(fragment.is_none())] {
            self.quantized_gemv(op, &input, panels, output);
            return Ok(());
        }
        if let Some(fragment) = fragment {
            let input = self.in_chunks_if_reused(&input, fragment, columns)?;
            return self.gemm(BatchedGemm::quantized(&input, panels, columns), Some(fragment), output);
        }
        let padded = columns.next_multiple_of(PANEL);
        let matrix = self.temporary(DType::F32, &[k, padded])?;
        let row_vectors = Divisor::new(padded / 4);
        let kernel = Dequantize { panels, row_vectors, halves: k / HALF, matrix: Memory::writing(&matrix, 4) };
        self.launches.push(Launch::over(kernel, padded / 4 * (k / HALF)));
        self.matmul(&input, &matrix, output)
    }

    fn quantized_gemv(&mut self, op: &QuantizedOp, input: &View, panels: Panels, output: &Fusion) {
        let &[rows, k] = input.shape() else { unreachable!("the input is a matrix") };
        let columns = output.elements() / rows;
        let features = self.context.device.adapter.features;
        let subgroup = Some(self.limits.subgroup).filter(|size| features.subgroups && (QUADS..=128).contains(size));
        let can_round = features.integer_dot && subgroup.is_some();
        let rounds = op.may_round && can_round && !matches!(op.layout.codes, Codes::Floats(_));

        let tiles = self.gemv_tiles(op.layout, rounds, subgroup.is_some());
        let best = self.best_gemv_tile(&tiles, rows * columns, k / UNIT);
        let strips = |tile: GemvTile| columns.div_ceil(4 * tile.threads_x);
        let can_fuse = self.prologue.as_ref().is_some_and(|prologue| prologue.widest() == 4);
        // A dispatch of its own costs more than any prologue does for one row.
        let is_cheap = |cost| rows == 1 || is_worth_fusing(cost, strips(best), self.limits);
        let fuses = can_fuse && self.prologue.as_ref().is_some_and(|prologue| is_cheap(prologue.cost()));
        let others = || tiles.iter().flat_map(|&tile| [(tile, can_fuse), (tile, false)]).collect();
        let name = |&(tile, fuses): &(GemvTile, bool)| {
            let prologue = if fuses { " fused prologue" } else { "" };
            format!("1x{}x{} gemv {}{prologue}", 4 * tile.threads_x, UNIT * tile.step(), tile.threads())
        };
        let (tile, fuses) = self.chooser.pick((best, fuses), others, name);

        let inlined = self.prologue.take_if(|_| fuses);
        self.run_prologue();
        let (input, norm) = match inlined {
            Some(prologue) => prologue.inlined(4),
            None => (Fusion::load(input).build(4), ComptimeOption::None),
        };
        let experts = op.experts.as_ref().map_or(ComptimeOption::None, |(count, choices)| {
            let choices = Fusion::load(choices).build(1);
            ComptimeOption::Some(Experts { choices, count: *count, columns: columns.next_multiple_of(PANEL) })
        });
        let workgroups = rows * strips(tile);
        let kernel = QuantizedGemv {
            input,
            norm,
            panels,
            experts,
            units: k / UNIT,
            columns,
            strips: Divisor::new(strips(tile)),
            workgroups,
            output: output.build(common_width(columns, &[output])),
            tile,
            rounds,
            subgroup,
        };
        self.launches.push(Launch::new(kernel, workgroups).with_subgroups(subgroup.is_some()));
    }

    /// Those that fit the device.
    fn gemv_tiles(&self, layout: PanelLayout, rounds: bool, has_subgroups: bool) -> Vec<GemvTile> {
        let mut tiles = Vec::new();
        for threads_x in [8, 4] {
            for threads in [128, 256, 512, 1024] {
                for loads_in_flight in [1, 2, 4] {
                    let tile = GemvTile { threads_x, slices: threads / threads_x, loads_in_flight };
                    let registers = loads_in_flight * layout.codes.bytes();
                    let fits = threads <= self.limits.workgroup_threads
                        && shared_bytes(tile, rounds, has_subgroups) <= self.limits.shared_bytes
                        && (registers <= MAX_CODE_REGISTERS * 512 / threads.max(512)
                            || (loads_in_flight, threads) == (1, 128));
                    let would_spill =
                        self.limits.is_lean() && loads_in_flight > 1 && registers > MAX_CODE_REGISTERS / 2;
                    if fits && !would_spill {
                        tiles.push(tile);
                    }
                }
            }
        }
        tiles
    }

    /// Whole panels, and as many threads for each as fill the device once. Only where those are too few for K does a thread
    /// have more loads in flight.
    fn best_gemv_tile(&self, tiles: &[GemvTile], results: usize, units: usize) -> GemvTile {
        let threads_x = PANEL / 4;
        let threads = self.limits.cores * RESIDENT_THREADS / results.div_ceil(PANEL);
        let slices = (threads / threads_x).min(units.next_power_of_two());
        let loads = if threads >= RESIDENT_THREADS && units > slices.min(RESIDENT_THREADS / threads_x) { 2 } else { 1 };
        let fitting = tiles
            .iter()
            .filter(|tile| tile.threads_x == threads_x && tile.slices <= slices && tile.loads_in_flight <= loads);
        *fitting.max_by_key(|tile| (tile.slices, tile.loads_in_flight)).unwrap_or(&tiles[0])
    }
}
