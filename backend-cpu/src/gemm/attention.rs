//! Attention, a block of queries at a time, so that their scores never leave the thread's cache.
//!
//! The heads that share keys and values are one *group*, whose queries are the rows of one product.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Program};
use ferrule_runtime::tensor_core::Layout;

use super::matmul::{self, packed_positions};
use super::pack::PanelPacking;
use super::tasks::{GemmTask, TaskOutput};
use super::thin::{self, StridedGemv};
use super::{Blocking, Gemm, GemmType, PackedRhs, Segment};
use crate::SimdLevel;
use crate::epilogue::{Division, OutputBlock, ProgramEpilogue, Region};
use crate::kernels::softmax::{DROPS_NEGLIGIBLE, SoftmaxArgs};
use crate::launch::{Binder, Frame, Launch, Place, View, Workspace, split_range};
use crate::map::MapProgram;
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, MAX_LANES};
use crate::weights::PackedInput;

const KEYS: usize = 1;
const VALUES: usize = 2;

/// The most queries in a block, and the scores beyond which it has fewer.
const MAX_ROWS: usize = 48;
const MAX_SCORES: usize = 64 << 10;

struct Attention {
    /// The start of each query.
    queries: View,
    keys: KvOperand,
    values: KvOperand,
    groups: usize,
    /// The queries of a group, and the blocks that they are cut into.
    rows: usize,
    blocks: usize,
    scores: ProgramEpilogue,
    /// Where a block's scores lie in a thread's workspace, and the floats from one row of them to the next.
    scratch: (usize, usize),
    softmax: KernelFn<SoftmaxArgs>,
    safe_softmax: bool,
    epilogue: ProgramEpilogue,
}

/// The right-hand side of one of the two products, with a matrix for each group.
struct KvOperand {
    gemm: Gemm,
    source: KvStorage,
}

enum KvStorage {
    /// With the position of each group's among the packed matrices.
    Packed(PackedInput, Layout),
    /// The start of each matrix, and the strides of its rows and columns.
    InPlace(View, [isize; 2], KernelFn<StridedGemv>),
}

/// An input as the right-hand side of its product.
fn as_factor(input: usize, layout: &Layout) -> Layout {
    let mut order: Vec<_> = (0..layout.shape().rank()).collect();
    order[layout.shape().rank() - 2..].rotate_left(usize::from(input == KEYS));
    layout.permute(&order)
}

/// The packing of the keys or the values; other inputs have none.
pub(crate) fn panels(input: usize, layout: &Layout, level: SimdLevel) -> Option<PanelPacking> {
    (input <= VALUES).then(|| matmul::panels(&as_factor(input, layout), GemmType::F32, level))
}

pub(crate) fn bind(
    binder: Binder<'_>,
    scores: &Program,
    safe_softmax: bool,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let queries = binder.input(0)?;
    let level = binder.engine.level;
    let mut shape = queries.layout.shape().clone();
    let keys = binder.input(KEYS)?.layout.shape().clone();
    let last = shape.rank() - 1;
    let groups = keys[..last - 1].iter().product::<usize>();
    let len = keys[last - 1];
    let rows = shape[..last].iter().product::<usize>() / groups;
    let keys = KvOperand::bind(binder, KEYS, rows, workspace)?;
    let values = KvOperand::bind(binder, VALUES, rows, workspace)?;

    // An odd number of cache lines spreads the rows over the cache's sets.
    let pitch = (len.div_ceil(MAX_LANES) | 1) * MAX_LANES;
    let for_each_thread = (groups * rows).div_ceil(binder.engine.pool.threads());
    let blocks = rows.div_ceil((MAX_SCORES / pitch).clamp(12, MAX_ROWS).min(for_each_thread));
    let height = rows.div_ceil(blocks);
    let block = (1, keys.gemm.block_elements(height));

    shape[last] = len;
    let nowhere = View { place: Place::Position, dtype: DType::F32, layout: Layout::dense(&[len]).broadcast(&shape) };
    let operands = (VALUES + 1..binder.kernel.inputs.len()).map(|input| binder.input(input));
    let views = [Ok(nowhere)].into_iter().chain(operands).collect::<Result<Vec<_>>>()?;
    let code = |workspace: &mut Workspace| MapProgram::of(binder, scores, views.len() - 1, workspace);
    let mut starts = [queries.layout.permute(&(0..last).collect::<Vec<_>>())];
    Layout::coalesce(&mut starts);
    Ok(Box::new(Attention {
        queries: queries.with_layout(starts[0].clone()),
        keys,
        values,
        groups,
        rows,
        blocks,
        scores: ProgramEpilogue::new((scores, Division::Close), &views, block, code, workspace)?,
        scratch: (workspace.local((height * size_of::<f32>()).saturating_mul(pitch)), pitch),
        softmax: level.dispatch::<SoftmaxArgs>(),
        safe_softmax,
        epilogue: ProgramEpilogue::bind(binder, &(0..=last).collect::<Vec<_>>(), block, workspace)?,
    }))
}

impl KvOperand {
    fn bind(binder: Binder<'_>, input: usize, rows: usize, workspace: &mut Workspace) -> Result<Self> {
        let view = binder.input(input)?;
        let level = binder.engine.level;
        let layout = as_factor(input, &view.layout);
        let mut axes = layout.axes();
        let [(columns, column_stride), (k, row_stride)] = [(); 2].map(|()| axes.next_back().unwrap_or((1, 1)));
        let source = if rows <= thin::MAX_ROWS && binder.weights.of(binder.step, input).is_none() {
            let strides = if input == KEYS { [1, column_stride] } else { [row_stride, 1] };
            KvStorage::InPlace(
                view.with_layout(Layout::new(axes, layout.offset())),
                strides,
                level.dispatch::<StridedGemv>(),
            )
        } else {
            KvStorage::Packed(PackedInput::bind(binder, input, workspace)?, packed_positions(&layout))
        };
        Ok(Self {
            gemm: Gemm::new(level, GemmType::F32, [Segment { start: 0, len: k }], columns, Blocking::DEFAULT)?,
            source,
        })
    }

    /// Where the matrices are, once they are packed.
    fn prepare(&self, frame: &Frame<'_>) -> Address {
        match &self.source {
            KvStorage::Packed(packed, _) => packed.get(frame),
            KvStorage::InPlace(view, ..) => frame.base(view.place),
        }
    }

    /// As [`Gemm::multiply`], with the matrix of `group` among those at `base`.
    unsafe fn multiply(
        &self,
        rows: &[*const f32],
        (base, group): (Address, usize),
        panels: Range<usize>,
        target: &OutputBlock,
    ) {
        let gemm = &self.gemm;
        let bytes = size_of::<f32>();
        match &self.source {
            KvStorage::Packed(_, positions) => {
                let matrix = base.at(positions.position(group) * gemm.matrix_floats());
                // SAFETY: the caller upholds this function's contract.
                unsafe { gemm.multiply(rows, PackedRhs::new(matrix), panels, target) }
            }
            &KvStorage::InPlace(ref view, [row_stride, column_stride], run) => {
                let start = base.plus(view.layout.position(group) * bytes);
                let columns = gemm.columns_in(&panels);
                let right = Plane { start, row_stride, column_stride }.from(0, columns.start, bytes);
                // SAFETY: the caller upholds this function's contract.
                unsafe { run(&StridedGemv { rows, right, k: gemm.k, columns: columns.len(), target }) }
            }
        }
    }
}

impl Attention {
    /// Leaves the weights of `rows`, which count through all groups, in the thread's room.
    unsafe fn weigh(&self, frame: &Frame<'_>, thread: usize, rows: Range<usize>, keys: (Address, usize)) -> Plane {
        let scratch = Plane::of_rows(frame.local(thread, self.scratch.0).at(0), self.scratch.1 as isize);
        let len = self.keys.gemm.columns;
        let mut queries = [std::ptr::null::<f32>(); MAX_ROWS];
        let base = frame.base(self.queries.place);
        queries.iter_mut().zip(rows.clone()).for_each(|(slot, row)| *slot = base.at(self.queries.layout.position(row)));
        // SAFETY: the queries are rows of a checked operand, and the room is this thread's and holds a block.
        unsafe {
            for panels in self.keys.gemm.spans(rows.len(), 0..self.keys.gemm.panels()) {
                let region = Region { rows: rows.clone(), columns: self.keys.gemm.columns_in(&panels) };
                let scores = scratch.from(0, region.columns.start, size_of::<f32>());
                let multiply = |target: &OutputBlock| self.keys.multiply(&queries[..rows.len()], keys, panels, target);
                self.scores.apply_into(frame, thread, &region, scores, multiply);
            }
            let start = scratch.at::<f32>(0, 0);
            let count = if len > 0 { rows.len() } else { 0 };
            (self.softmax)(&SoftmaxArgs {
                input: start,
                output: start,
                len,
                count,
                pitch: self.scratch.1,
                exponent: DROPS_NEGLIGIBLE,
            });
            for row in (0..count).map(|row| scratch.at::<f32>(row, 0)) {
                // One NaN makes the sum NaN, and so the whole row.
                if self.safe_softmax && row.read().is_nan() {
                    row.write_bytes(0, len);
                }
            }
        }
        scratch
    }
}

impl Launch for Attention {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let keys = self.keys.prepare(frame);
        let values = self.values.prepare(frame);
        let gemm = &self.values.gemm;
        let work = self.rows.div_ceil(self.blocks) * gemm.matrix_floats();
        frame.split(self.groups * self.blocks, work, |blocks, thread| {
            for (group, rows) in blocks.map(|i| (i / self.blocks, split_range(self.rows, self.blocks, i % self.blocks)))
            {
                let first = group * self.rows;
                let height = rows.len();
                let task_output = TaskOutput { frame, thread, epilogue: &self.epilogue, origin: (first, 0) };
                // SAFETY: both factors were bound for these rows, and no other block has their results.
                unsafe {
                    let scratch = self.weigh(frame, thread, first + rows.start..first + rows.end, (keys, group));
                    let weights: [*const f32; MAX_ROWS] =
                        std::array::from_fn(|row| scratch.at::<f32>(row, 0).cast_const());
                    let multiply = |panels, target: &OutputBlock| {
                        self.values.multiply(&weights[..height], (values, group), panels, target)
                    };
                    GemmTask { matrix: group, rows, panels: 0..gemm.panels() }.run(gemm, task_output, multiply);
                }
            }
        });
        Ok(())
    }
}
