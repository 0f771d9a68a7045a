//! `MatMul` of `f32`, `bf16`, int16 and int8, and `QuantizedMatMul`.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::gemm::{
    BatchedGemm, GemmType, PackedWeights, QuantizedGemm, QuantizedShape, without_broadcast,
};
use ferrule_runtime::Result;

use crate::binder::Binder;
use crate::epilogue::ProgramEpilogue;
use crate::frame::{Launch, launch};
use crate::map::Map;
use crate::packed_input::PackedInput;
use crate::prologue::ProgramPrologue;
use crate::view::{Place, View};
use crate::weights::Weights;

/// A stack of matrices with contiguous rows, and the copy that makes it, if `view` is not one already.
pub(super) fn with_contiguous_rows(view: View, workspace: &mut Workspace) -> (View, Option<Map>) {
    if view.layout.axes().next_back().is_none_or(|(columns, stride)| columns <= 1 || stride == 1) {
        return (view, None);
    }
    let source = view.with_layout(without_broadcast(&view.layout));
    let dense = View::in_workspace(workspace, view.dtype, source.layout.shape());
    (dense.with_layout(dense.layout.broadcast(view.layout.shape())), Some(Map::copy(source, dense)))
}

pub(super) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let (left, copy_left) = with_contiguous_rows(binder.input(0)?, workspace);
    let right = binder.input(1)?;
    let gemm_type = GemmType::of(left.dtype);
    let gemm = BatchedGemm::new(binder.engine, gemm_type, &left.layout, &right.layout, binder.blocking(), workspace)?;
    let epilogue = ProgramEpilogue::bind(binder, gemm.block_limits(), workspace)?;
    let right = PackedInput::bind(binder, 1, workspace)?;
    let row = if gemm.takes_prologue() { left.layout.shape().last().copied() } else { None };
    let prologue = ProgramPrologue::bind(binder, row, workspace)?;
    Ok(launch(move |frame| {
        let by_rows = prologue.begin(frame);
        let by_rows = by_rows.as_ref().map(|prologue| prologue as _);
        if let Some(copy) = &copy_left {
            copy.apply(frame);
        }
        let weights = PackedWeights { start: right.get(frame), half: right.half(frame) };
        // SAFETY: the frame holds the operands that the plan, the packing, the prologue and the epilogue were bound
        // for.
        unsafe { gemm.run(&frame.context, frame.base(left.place), weights, by_rows, &epilogue.on(frame)) };
        Ok(())
    }))
}

pub(super) fn bind_quantized(
    binder: Binder<'_>,
    experts: Option<usize>,
    rounds: bool,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let left = binder.input(0)?;
    let k = left.layout.shape().last().copied().unwrap_or(0);
    let (columns, rows) = binder.rows()?;
    let shape = QuantizedShape { rows, columns, k, matrices: experts.unwrap_or(1), rounds };
    let gemm = QuantizedGemm::new(binder.engine, shape, workspace)?;
    let choices = experts.map(|_| binder.input(binder.kernel.inputs.len() - 1)).transpose()?;
    let epilogue = ProgramEpilogue::bind(binder, gemm.block_limits(), workspace)?;
    Ok(launch(move |frame| {
        let choices = choices.as_ref().map(|choices| frame.values::<u32>(choices));
        // SAFETY: the left operand is dense, the frame holds the panels in place of their first part, and it holds the
        // operands that the epilogue was bound for.
        unsafe {
            let weights = Weights::panels(frame.base(Place::Buffer(1)));
            gemm.run(&frame.context, frame.start(&left), weights, choices.as_deref(), &epilogue.on(frame));
        }
        Ok(())
    }))
}
