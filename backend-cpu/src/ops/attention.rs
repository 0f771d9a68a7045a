//! Attention, with the program that scales and masks its scores.

use ferrule_cpu_kernels::attention::{AttentionLayout, FlashAttention};
use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Program};
use ferrule_runtime::tensor_core::Layout;

use crate::binder::Binder;
use crate::epilogue::{Division, ProgramEpilogue};
use crate::frame::{Frame, Launch, launch};
use crate::packed_input::PackedInput;
use crate::packing::{KEYS, VALUES};
use crate::view::{Place, View};

/// The keys or the values, in the form that the plan takes.
enum KvInput {
    Packed(PackedInput),
    InPlace(Place),
}

impl KvInput {
    fn bind(binder: Binder<'_>, input: usize, is_packed: bool, workspace: &mut Workspace) -> Result<Self> {
        if is_packed {
            Ok(Self::Packed(PackedInput::bind(binder, input, workspace)?))
        } else {
            Ok(Self::InPlace(binder.input(input)?.place))
        }
    }

    fn get(&self, frame: &Frame<'_>) -> Address {
        match self {
            Self::Packed(packed) => packed.get(frame),
            Self::InPlace(place) => frame.base(*place),
        }
    }
}

pub(super) fn bind(
    binder: Binder<'_>,
    scores: &Program,
    safe_softmax: bool,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let queries = binder.input(0)?;
    let key_layout = binder.input(KEYS)?.layout;
    let layout = AttentionLayout {
        queries: &queries.layout,
        keys: &key_layout,
        values: &binder.input(VALUES)?.layout,
        keys_are_packed: binder.weights.of(binder.step, KEYS).is_some(),
        values_are_packed: binder.weights.of(binder.step, VALUES).is_some(),
    };
    let plan = FlashAttention::new(binder.engine, layout, safe_softmax, workspace)?;
    let keys = KvInput::bind(binder, KEYS, plan.packs_keys(), workspace)?;
    let values = KvInput::bind(binder, VALUES, plan.packs_values(), workspace)?;

    // The program's output is a view without memory, since the kernel says where each block of scores goes.
    let mut score_shape = queries.layout.shape().clone();
    let last = score_shape.rank() - 1;
    score_shape[last] = key_layout.shape()[last - 1];
    let positions = Layout::dense(&[score_shape[last]]).broadcast(&score_shape);
    let mut views = vec![View { place: Place::Position, dtype: DType::F32, layout: positions }];
    for input in VALUES + 1..binder.kernel.inputs.len() {
        views.push(binder.input(input)?);
    }
    let limits = plan.block_limits();
    let score_mod =
        ProgramEpilogue::new(binder, scores, views.len() - 1, Division::ByReciprocal, &views, limits, workspace)?;
    let epilogue = ProgramEpilogue::bind(binder, limits, workspace)?;

    Ok(launch(move |frame| {
        let queries = frame.base(queries.place);
        let keys = keys.get(frame);
        let values = values.get(frame);
        // SAFETY: the frame holds the operands that the plan and both programs were bound for.
        unsafe { plan.run(&frame.context, queries, keys, values, &score_mod.on(frame), &epilogue.on(frame)) };
        Ok(())
    }))
}
