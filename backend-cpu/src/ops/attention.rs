//! Attention, with the program that scales and masks its scores.

use std::ops::Range;

use ferrule_cpu_kernels::attention::{AttentionLayout, FlashAttention, ScoreMod};
use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::epilogue::{OutputBlock, Region};
use ferrule_cpu_kernels::gemm::{HalfFormat, without_broadcast};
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
    /// A cache in half precision is widened before it is packed.
    Packed(Option<Box<Widening>>, PackedInput),
}

struct Widening {
    format: HalfFormat,
    /// The start of each row.
    rows: View,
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

impl KvInput {
    fn bind(binder: Binder<'_>, input: usize, is_packed: bool, workspace: &mut Workspace) -> Result<Self> {
        let view = binder.input(input)?;
        if !is_packed {
            return Ok(Self::InPlace(view.place));
        }
        let Some(format) = half_format(view.dtype) else {
            return Ok(Self::Packed(None, PackedInput::bind(binder, input, workspace)?));
        };
        // The plan expects a matrix that several groups share to be packed once.
        let distinct = view.with_layout(without_broadcast(&view.layout));
        let shape = distinct.layout.shape();
        let to = View::in_workspace(workspace, DType::F32, shape);
        let wide = to.with_layout(to.layout.broadcast(view.layout.shape()));
        let widening = Widening { format, rows: row_starts(&distinct), len: shape[shape.rank() - 1], to };
        Ok(Self::Packed(Some(Box::new(widening)), PackedInput::each_run(binder, input, wide, workspace)?))
    }

    fn get(&self, frame: &Frame<'_>) -> Address {
        match self {
            Self::InPlace(place) => frame.base(*place),
            Self::Packed(widening, packed) => {
                if let Some(widening) = widening {
                    widening.apply(frame);
                }
                packed.get(frame)
            }
        }
    }
}

impl Widening {
    fn apply(&self, frame: &Frame<'_>) {
        let from = frame.base(self.rows.place);
        let to = frame.start(&self.to);
        frame.context.split(self.rows.layout.shape().elements(), self.len, |rows, _| {
            for row in rows {
                let start = from.at::<u16>(self.rows.layout.position(row)).cast::<u8>();
                // SAFETY: both rows are contiguous and lie in their buffers, and no other task has this one.
                unsafe {
                    let narrow = std::slice::from_raw_parts(start, self.len * size_of::<u16>());
                    self.format.widen(narrow, std::slice::from_raw_parts_mut(to.at(row * self.len), self.len));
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
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let queries = binder.input(0)?;
    let key_view = binder.input(KEYS)?;
    let layout = AttentionLayout {
        queries: &queries.layout,
        keys: &key_view.layout,
        values: &binder.input(VALUES)?.layout,
        half: half_format(key_view.dtype),
        is_prepacked: [KEYS, VALUES].iter().any(|&input| binder.weights.of(binder.step, input).is_some()),
    };
    let plan = FlashAttention::new(binder.engine, layout, safe_softmax, workspace)?;
    let keys = KvInput::bind(binder, KEYS, plan.packs(), workspace)?;
    let values = KvInput::bind(binder, VALUES, plan.packs(), workspace)?;

    // The program's output is a view without memory, since the kernel says where each block of scores goes.
    let mut score_shape = queries.layout.shape().clone();
    let last = score_shape.rank() - 1;
    score_shape[last] = key_view.layout.shape()[last - 1];
    let positions = Layout::dense(&[score_shape[last]]).broadcast(&score_shape);
    let mut views = vec![View { place: Place::Position, dtype: DType::F32, layout: positions }];
    for input in VALUES + 1..binder.kernel.inputs.len() {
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
        let keys = keys.get(frame);
        let values = values.get(frame);
        let scores = BoundedScores { program: score_mod.on(frame), bounds: &bounds, frame };
        // SAFETY: the frame holds the operands that the plan and both programs were bound for.
        unsafe { plan.run(&frame.context, queries, keys, values, &scores, &epilogue.on(frame)) };
        Ok(())
    }))
}
