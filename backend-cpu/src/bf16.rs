//! Chooses the kernels that multiply in `bf16`, and stores what they read in that type.
//!
//! Only [`Precision::Bf16`] allows them, even for a model of that type, since the instructions take subnormal numbers for
//! zero. They are the matmuls, convolutions and attention that gain from it. From here on, a kernel multiplies in `bf16` if its
//! first input has that type.

use std::collections::HashSet;

use ferrule_cpu_kernels::conv::{ConvAlgorithm, ConvLayer};
use ferrule_cpu_kernels::{Engine, SimdLevel};
use ferrule_runtime::Precision;
use ferrule_runtime::graph::{DType, Op, Size};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule};

use crate::ops::is_narrow;
use crate::packing::{VALUES, conv_layer, uses_gemm};

/// A smaller K gains nothing. Often it is no layer but a formula, such as RoPE's angles.
const MIN_K: i64 = 16;

pub(crate) fn use_bf16(schedule: &mut Schedule, precision: Precision, engine: &Engine) {
    let is_chosen: Vec<bool> = schedule.kernels.iter().map(|kernel| gains(kernel, engine.level())).collect();
    if !engine.level().has_bf16() || precision != Precision::Bf16 || !is_chosen.contains(&true) {
        return;
    }
    let is_chosen = |kernel: &Kernel| is_chosen[kernel.info.position()];
    let is_residual = residuals(schedule, &is_chosen);
    schedule.store_rounded(
        DType::BF16,
        |kernel| if is_chosen(kernel) { &kernel.inputs[..factors(kernel)] } else { &[] },
        |kernel| {
            let residuals = kernel.operands.iter().filter(|operand| is_residual.contains(&operand.buffer));
            unconverted(kernel, is_chosen(kernel)).into_iter().chain(residuals).collect()
        },
    );
    // A depthwise convolution multiplies in `f32` anyway, so a copy would gain it nothing.
    schedule.copy_first_inputs(DType::BF16, |kernel| {
        is_chosen(kernel) && !uses(ConvAlgorithm::Depthwise, kernel, engine.level())
    });
}

/// The buffers that a chosen matmul reads, and that other work should still get in `f32`. Rounding a transformer's
/// residual stream adds much of its error, and a copy costs little beside a matmul. An image is too large to keep twice.
fn residuals(schedule: &Schedule, is_chosen: &dyn Fn(&Kernel) -> bool) -> HashSet<usize> {
    let matmuls = schedule.kernels.iter().filter(|kernel| kernel.op == Some(Op::MatMul) && is_chosen(kernel));
    matmuls.map(|kernel| kernel.inputs[0].buffer).collect()
}

/// How many of its first inputs a chosen kernel reads as `bf16`. The weights of a convolution stay `f32` until they are
/// packed.
fn factors(kernel: &Kernel) -> usize {
    match kernel.op {
        Some(Op::Attention { .. }) => VALUES + 1,
        Some(Op::MatMul) => 2,
        _ => 1,
    }
}

/// What is known of a convolution.
fn layer_of(kernel: &Kernel) -> Option<ConvLayer> {
    let Some(Op::Conv { windows, groups }) = &kernel.op else { return None };
    let weights = &kernel.inputs[1].shape;
    Some(conv_layer(kernel, windows, *groups, [weights[0].known()? as usize, weights[1].known()? as usize]))
}

fn uses(algorithm: ConvAlgorithm, kernel: &Kernel, level: SimdLevel) -> bool {
    layer_of(kernel).is_some_and(|layer| ConvAlgorithm::select(&layer, level) == algorithm)
}

/// Whether an `f32` kernel has a faster form in `bf16`. A dot product takes pairs of neighbours along K.
fn gains(kernel: &Kernel, level: SimdLevel) -> bool {
    let [left, right, ..] = &kernel.inputs[..] else { return false };
    let has_pairs = || left.shape.last().and_then(Size::known).is_some_and(|k| k >= MIN_K && k % 2 == 0);
    match &kernel.op {
        _ if left.dtype != DType::F32 => false,
        Some(Op::MatMul) => !is_narrow(right.dtype, &right.shape) && has_pairs(),
        Some(Op::Attention { .. }) => has_pairs(),
        Some(Op::Conv { .. }) => {
            let is_large = Size::product(&right.shape[1..]).known().is_some_and(|k| k >= MIN_K);
            let is_faster = layer_of(kernel).is_some_and(|layer| ConvAlgorithm::gains_from_bf16(&layer, level));
            is_faster && (is_large || uses(ConvAlgorithm::Depthwise, kernel, level))
        }
        _ => false,
    }
}

/// The operands that a kernel can only take in the types that the graph gave them.
fn unconverted(kernel: &Kernel, is_chosen: bool) -> Vec<&Operand> {
    // These kernels load and store all else through their programs.
    let converted_inputs = match kernel.op {
        _ if is_chosen => factors(kernel),
        Some(Op::Pool { .. }) => 1,
        Some(Op::MatMul) if !uses_gemm(kernel) => return kernel.reads().chain(&kernel.outputs).collect(),
        None | Some(Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Norm { .. } | Op::GroupNorm { .. }) => 0,
        _ => return kernel.reads().chain(&kernel.outputs).collect(),
    };
    kernel.inputs[converted_inputs..].iter().collect()
}
