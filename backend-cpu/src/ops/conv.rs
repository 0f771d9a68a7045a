//! 2-D convolution and pooling, of images that the schedule has laid out with their channels last.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::conv::{ConvAlgorithm, ConvAxis, ConvPlan, ConvShape, PoolKind, PoolPlan};
use ferrule_cpu_kernels::gemm::Blocking;
use ferrule_runtime::graph::{PoolOp, Window};
use ferrule_runtime::{Error, Result};

use crate::binder::Binder;
use crate::epilogue::ProgramEpilogue;
use crate::frame::{Launch, launch};
use crate::packed_input::PackedInput;
use crate::packing::conv_algorithm;
use crate::prologue::ProgramPrologue;
use crate::view::View;

/// The axes of an NCHW image in the order of memory.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

pub(super) fn bind(
    binder: Binder<'_>,
    windows: &[Window],
    groups: usize,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let images = binder.input(0)?;
    let algorithm = conv_algorithm(binder.kernel, windows, groups, &binder.input(1)?.layout, binder.engine.level());
    let weights = PackedInput::bind(binder, 1, workspace)?;
    let shape = bind_shape(binder, &images, windows, groups)?;
    // Only the direct kernel has anything to tune.
    let blocking = if algorithm == ConvAlgorithm::Direct { binder.blocking() } else { Blocking::DEFAULT };
    let plan = ConvPlan::new(binder.engine, algorithm, shape, images.dtype, blocking, workspace)?;
    let epilogue = ProgramEpilogue::bind_permuted(binder, &CHANNELS_LAST, plan.block_limits(), workspace)?;
    let prologue = ProgramPrologue::bind(binder, plan.takes_prologue().then_some(shape.channels), workspace)?;
    Ok(launch(move |frame| {
        let by_rows = prologue.begin(frame);
        let by_rows = by_rows.as_ref().map(|prologue| prologue as _);
        // SAFETY: the images are dense, and the frame holds the operands that the rest was bound for.
        unsafe { plan.run(&frame.context, frame.start(&images), weights.get(frame), by_rows, &epilogue.on(frame)) };
        Ok(())
    }))
}

pub(super) fn bind_pool(
    binder: Binder<'_>,
    op: PoolOp,
    windows: &[Window],
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let kind = match op {
        PoolOp::Max => PoolKind::Max,
        PoolOp::Sum => PoolKind::Sum,
        _ => return Err(Error::Unsupported(format!("the CPU has no {op:?} pool"))),
    };
    let images = binder.input(0)?;
    let plan = PoolPlan::new(binder.engine.level(), kind, bind_shape(binder, &images, windows, 1)?, images.dtype);
    let epilogue = ProgramEpilogue::bind_permuted(binder, &CHANNELS_LAST, plan.block_limits(), workspace)?;
    Ok(launch(move |frame| {
        // SAFETY: the images are dense, and the frame holds the operands that the epilogue was bound for.
        unsafe { plan.run(&frame.context, frame.start(&images), &epilogue.on(frame)) };
        Ok(())
    }))
}

fn bind_shape(binder: Binder<'_>, images: &View, windows: &[Window], groups: usize) -> Result<ConvShape> {
    let input = images.layout.shape();
    let output = binder.sizes.shape(&binder.kernel.shape)?;
    let axis = |i: usize| -> Result<ConvAxis> {
        let Window { size: taps, stride, dilation, ref before, .. } = windows[i];
        Ok(ConvAxis {
            input: input[i + 2],
            output: output[i + 2],
            taps,
            stride,
            dilation,
            before: binder.sizes.size(before)?,
        })
    };
    Ok(ConvShape {
        batch: input[0],
        channels: input[1],
        out_channels: output[1],
        groups,
        vertical: axis(0)?,
        horizontal: axis(1)?,
    })
}
