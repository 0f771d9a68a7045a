//! Softmax, LayerNorm and RMSNorm along the last axis, and group norms of channels-last images.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::group_norm::{GroupNorm, GroupNormShape};
use ferrule_cpu_kernels::norm::Norm;
use ferrule_cpu_kernels::softmax::{log_softmax, softmax};
use ferrule_runtime::Result;

use crate::binder::Binder;
use crate::epilogue::ProgramEpilogue;
use crate::frame::{Launch, launch};

pub(super) fn bind_softmax(binder: Binder<'_>, is_logarithm: bool) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let (len, count) = binder.rows()?;
    let kernel = if is_logarithm { log_softmax } else { softmax };
    Ok(launch(move |frame| {
        // SAFETY: both operands are dense, and the output is not empty.
        unsafe { kernel(&frame.context, frame.start(&input), frame.start(&output), count, len) };
        Ok(())
    }))
}

pub(super) fn bind_norm(
    binder: Binder<'_>,
    centered: bool,
    epsilon: f64,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let (len, count) = binder.rows()?;
    let norm = Norm { count, len, centered, epsilon };
    let epilogue = ProgramEpilogue::bind(binder, norm.block_limits(), workspace)?;
    Ok(launch(move |frame| {
        // SAFETY: the input is dense, and the frame holds the operands that the epilogue was bound for.
        unsafe { norm.run(&frame.context, frame.start(&input), &epilogue.on(frame)) };
        Ok(())
    }))
}

pub(super) fn bind_group_norm(
    binder: Binder<'_>,
    groups: usize,
    epsilon: f64,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let images = binder.input(0)?;
    let [batch, channels, pixels] = images.around(1);
    let norm = GroupNorm::new(binder.engine, GroupNormShape { batch, pixels, channels, groups }, epsilon, workspace);
    let channels_last: Vec<usize> = [0].into_iter().chain(2..binder.kernel.shape.rank()).chain([1]).collect();
    let epilogue = ProgramEpilogue::bind_permuted(binder, &channels_last, norm.block_limits(), workspace)?;
    Ok(launch(move |frame| {
        // SAFETY: the images are dense, and the frame holds the operands that the epilogue was bound for.
        unsafe { norm.run(&frame.context, frame.start(&images), &epilogue.on(frame)) };
        Ok(())
    }))
}
