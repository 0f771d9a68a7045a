//! Attention, with the program that scales and masks its scores.

use std::ops::Range;

use ferrule_cpu_kernels::attention::{AttentionLayout, FlashAttention, ScoreMod};
use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::epilogue::{OutputBlock, Region};
use ferrule_cpu_kernels::gemm::{GemmType, HalfFormat, without_broadcast};
use ferrule_cpu_kernels::memory::{Address, Plane};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Program};
use ferrule_runtime::tensor_core::Layout;

use crate::binder::Binder;
use crate::epilogue::{Division, FrameEpilogue, ProgramEpilogue};
use crate::frame::{Frame, Launch, launch};
use crate::packed_input::PackedInput;
use crate::packing::{KEYS, VALUES};
use crate::view::{Place, View};

/// The keys or the values, in the form that the plan takes.
enum KvInput {
    InPlace(Place),
    /// A cache that is paged, or in a half precision that the GEMMs do not multiply, is copied into dense `f32` before it is packed.
    Packed(Option<Box<Widening>>, PackedInput),
}

struct Widening {
    format: Option<HalfFormat>,
    /// The start of each row. In a paged cache, that of slot 0.
    rows: View,
    /// The elements from one slot to the next.
    slot_stride: isize,
    len: usize,
    to: View,
}

fn half_format(dtype: DType) -> Option<HalfFormat> {
    match dtype {
        DType::F16 => Some(HalfFormat::F16),
        DType::BF16 => Some(HalfFormat::Bf16),
        _ => None,
    }
}

/// The first element of each row of `view`.
fn row_starts(view: &View) -> View {
    let layout = &view.layout;
    view.with_layout(Layout::new(layout.axes().take(layout.shape().rank() - 1), layout.offset()))
}

/// The keys or the values. Those of a paged cache get the shape that they would have if they were gathered.
fn rows_of(binder: Binder<'_>, input: usize, slots: Option<&View>) -> Result<View> {
    let view = binder.input(input)?;
    let Some(slots) = slots else { return Ok(view) };
    let mut axes: Vec<(usize, isize)> = view.layout.axes().collect();
    axes[0] = (slots.layout.shape()[0], 0);
    axes[2].0 = slots.layout.shape()[1];
    Ok(view.with_layout(Layout::new(axes, view.layout.offset())))
}

impl KvInput {
    fn bind(binder: Binder<'_>, input: usize, view: &View, is_paged: bool, workspace: &mut Workspace) -> Result<Self> {
        let format = half_format(view.dtype);
        if !is_paged && (format.is_none() || view.dtype == binder.kernel.inputs[0].dtype) {
            return Ok(Self::Packed(None, PackedInput::bind(binder, input, workspace)?));
        }
        // The plan expects a matrix that several groups share to be packed once.
        let distinct = if is_paged { view.clone() } else { view.with_layout(without_broadcast(&view.layout)) };
        let shape = distinct.layout.shape();
        let to = View::in_workspace(workspace, DType::F32, shape);
        let wide = to.with_layout(to.layout.broadcast(view.layout.shape()));
        let mut axes: Vec<(usize, isize)> = row_starts(&distinct).layout.axes().collect();
        let slot_stride = if is_paged { std::mem::take(&mut axes[2].1) } else { 0 };
        let rows = distinct.with_layout(Layout::new(axes, distinct.layout.offset()));
        let widening = Widening { format, rows, slot_stride, len: shape[shape.rank() - 1], to };
        Ok(Self::Packed(Some(Box::new(widening)), PackedInput::each_run(binder, input, wide, workspace)?))
    }

    fn get(&self, frame: &Frame<'_>, slots: Option<&[u32]>) -> Address {
        match self {
            Self::InPlace(place) => frame.base(*place),
            Self::Packed(widening, packed) => {
                if let Some(widening) = widening {
                    widening.apply(frame, slots);
                }
                packed.get(frame)
            }
        }
    }
}

impl Widening {
    fn apply(&self, frame: &Frame<'_>, slots: Option<&[u32]>) {
        let from = frame.base(self.rows.place);
        let to = frame.start(&self.to);
        let shape = self.rows.layout.shape();
        let bytes = self.rows.dtype.bytes();
        frame.context.split(shape.elements(), self.len, |rows, _| {
            for row in rows {
                let slot = slots.map_or(0, |slots| slots[row / (shape[1] * shape[2]) * shape[2] + row % shape[2]]);
                let position = self.rows.layout.position(row).wrapping_add_signed(slot as isize * self.slot_stride);
                // SAFETY: both rows are contiguous and lie in their buffers, and no other task has this one.
                let (stored, wide) = unsafe {
                    let stored = std::slice::from_raw_parts(from.plus(position * bytes).0, self.len * bytes);
                    (stored, std::slice::from_raw_parts_mut(to.at::<f32>(row * self.len), self.len))
                };
                match self.format {
                    Some(format) => format.widen(stored, wide),
                    None => bytemuck::cast_slice_mut(wide).copy_from_slice(stored),
                }
            }
        });
    }
}

/// The scores' program, with the first and the end of each query's keys if the graph has worked them out.
struct BoundedScores<'a> {
    program: FrameEpilogue<'a>,
    bounds: &'a [View],
    frame: &'a Frame<'a>,
}

impl ScoreMod for BoundedScores<'_> {
    unsafe fn apply(&self, thread: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock)) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.program.apply(thread, region, scores, multiply) }
    }

    fn visible_keys(&self, rows: Range<usize>) -> Range<usize> {
        let [first, end] = self.bounds else { return 0..usize::MAX };
        let read = |view: &View, row: usize| {
            let address = self.frame.base(view.place).at::<i32>(view.layout.position(row));
            // SAFETY: the view has an `i32` for each query.
            unsafe { address.read_unaligned().max(0) as usize }
        };
        let start = rows.clone().map(|row| read(first, row)).min().unwrap_or(0);
        start..rows.map(|row| read(end, row)).max().unwrap_or(0)
    }
}

pub(super) fn bind(
    binder: Binder<'_>,
    scores: &Program,
    safe_softmax: bool,
    has_key_bounds: bool,
    has_slots: bool,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let queries = binder.input(0)?;
    let slots = if has_slots { Some(binder.input(VALUES + 1)?) } else { None };
    let key_view = rows_of(binder, KEYS, slots.as_ref())?;
    let value_view = rows_of(binder, VALUES, slots.as_ref())?;
    let layout = AttentionLayout {
        queries: &queries.layout,
        gemm_type: GemmType::of(queries.dtype),
        keys: &key_view.layout,
        values: &value_view.layout,
        half: half_format(key_view.dtype),
        needs_packing: key_view.dtype != value_view.dtype
            || [KEYS, VALUES].iter().any(|&input| binder.weights.of(binder.step, input).is_some()),
        is_paged: has_slots,
    };
    let plan = FlashAttention::new(binder.engine, layout, safe_softmax, workspace)?;
    let mut kv_input = |input: usize, view: &View| {
        if plan.packs() {
            KvInput::bind(binder, input, view, has_slots, workspace)
        } else {
            Ok(KvInput::InPlace(view.place))
        }
    };
    let keys = kv_input(KEYS, &key_view)?;
    let values = kv_input(VALUES, &value_view)?;

    // The program's output is a view without memory, since the kernel says where each block of scores goes.
    let mut score_shape = queries.layout.shape().clone();
    let last = score_shape.rank() - 1;
    score_shape[last] = key_view.layout.shape()[last - 1];
    let positions = Layout::dense(&[score_shape[last]]).broadcast(&score_shape);
    let mut views = vec![View { place: Place::Position, dtype: DType::F32, layout: positions }];
    for input in VALUES + 1 + usize::from(has_slots)..binder.kernel.inputs.len() {
        views.push(binder.input(input)?);
    }
    let mut bounds: Vec<View> = Vec::new();
    if has_key_bounds {
        bounds.extend(views.split_off(views.len() - 2).iter().map(row_starts));
    }
    if score_shape[last] == 0 {
        bounds.clear();
    }
    let limits = plan.block_limits();
    let score_mod =
        ProgramEpilogue::new(binder, scores, views.len() - 1, Division::ByReciprocal, &views, limits, workspace)?;
    let epilogue = ProgramEpilogue::bind(binder, limits, workspace)?;

    Ok(launch(move |frame| {
        let queries = frame.base(queries.place);
        let slots = slots.as_ref().map(|slots| frame.values::<u32>(slots));
        let slots = slots.as_deref();
        let rows = [keys.get(frame, slots), values.get(frame, slots)];
        let scores = BoundedScores { program: score_mod.on(frame), bounds: &bounds, frame };
        // SAFETY: the frame holds the operands that the plan and both programs were bound for. The pass that
        // gave attention its slots has them checked.
        unsafe { plan.run(&frame.context, queries, rows, slots, &scores, &epilogue.on(frame)) };
        Ok(())
    }))
}
