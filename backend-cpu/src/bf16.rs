//! Chooses the kernels that multiply in `bf16`, and stores what they read in that type.
//!
//! With [`Precision::Bf16`] those are the matmuls, convolutions and attention that gain from it. Otherwise they are only
//! those whose operands `bf16` holds exactly, as in a model of that type. From here on, a kernel multiplies in `bf16`
//! if its first input has that type.

use std::collections::HashSet;

use ferrule_cpu_kernels::conv::{ConvAlgorithm, ConvLayer};
use ferrule_cpu_kernels::gemm::HalfFormat;
use ferrule_cpu_kernels::{Engine, SimdLevel};
use ferrule_runtime::graph::{DType, Instr, Op, Program, Reg, Size};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule, Storage};
use ferrule_runtime::{Precision, Result};

use crate::ops::is_narrow;
use crate::packing::{VALUES, conv_layer, uses_gemm};

/// A smaller K gains nothing. Often it is no layer but a formula, such as RoPE's angles.
const MIN_K: i64 = 16;

pub(crate) fn use_bf16(schedule: &mut Schedule, precision: Precision, engine: &Engine) -> Result<()> {
    if !engine.level().has_bf16() || precision == Precision::F32 {
        return Ok(());
    }
    let mut is_chosen: Vec<bool> = schedule.kernels.iter().map(|kernel| gains(kernel, engine.level())).collect();
    if precision != Precision::Bf16 {
        let is_exact = exact_buffers(schedule);
        for (position, is_chosen) in is_chosen.iter_mut().enumerate().filter(|(_, is_chosen)| **is_chosen) {
            *is_chosen = has_exact_operands(&schedule.kernels[position], schedule, &is_exact, engine)?
                && !is_better_transformed(&schedule.kernels[position], engine.level());
            // Winograd's algorithm would round what it transforms.
            schedule.kernels[position].needs_plain_sums |= *is_chosen;
        }
    }
    if !is_chosen.contains(&true) {
        return Ok(());
    }
    let is_chosen = |kernel: &Kernel| is_chosen[kernel.info.position()];
    let is_residual = if precision == Precision::Bf16 { residuals(schedule, &is_chosen) } else { HashSet::new() };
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
    Ok(())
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

/// Whether Winograd's algorithm in `f32` beats a direct sum in `bf16`.
fn is_better_transformed(kernel: &Kernel, level: SimdLevel) -> bool {
    level != SimdLevel::Amx && uses(ConvAlgorithm::Winograd, kernel, level)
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

/// For each buffer, whether it is an intermediate value whose writers all write numbers that `bf16` holds.
fn exact_buffers(schedule: &Schedule) -> Vec<bool> {
    let is_scratch = |storage: &Storage| matches!(storage, Storage::Scratch);
    let mut is_exact: Vec<bool> = schedule.buffers.iter().map(|buffer| is_scratch(&buffer.storage)).collect();
    for kernel in &schedule.kernels {
        for part in kernel.prologue.as_deref().into_iter().chain([kernel]) {
            let program = &part.program;
            for (position, output) in part.outputs.iter().enumerate() {
                let is_folded = matches!(part.op, Some(Op::Reduce { .. }));
                let writes_exact = program.outputs().get(position).is_some_and(|&reg| match *program.instr(reg) {
                    Instr::Cast(from) => is_rounded(program, from),
                    Instr::Operand(operand) => is_exact[part.operands[operand].buffer],
                    Instr::Const(value) => value.to_f64() == 0.0,
                    _ => false,
                });
                is_exact[output.buffer] &= writes_exact && !is_folded;
            }
        }
    }
    is_exact
}

/// Whether a register holds a `bf16`. Arithmetic of that type is done in `f32`, and is rounded only by a cast or a store.
fn is_rounded(program: &Program, reg: Reg) -> bool {
    program.dtype(reg) == DType::BF16 && matches!(program.instr(reg), Instr::Cast(_) | Instr::Operand(_))
}

/// Whether rounding changes neither operand of a matmul or a convolution. Attention would round its weights.
fn has_exact_operands(kernel: &Kernel, schedule: &Schedule, is_exact: &[bool], engine: &Engine) -> Result<bool> {
    if matches!(kernel.op, Some(Op::Attention { .. })) || !is_exact[kernel.inputs[0].buffer] {
        return Ok(false);
    }
    let right = kernel.inputs[1].buffer;
    let Some(weight) = schedule.buffers[right].weight()? else { return Ok(is_exact[right]) };
    let format = HalfFormat::lossless_for(weight.bytes(), engine);
    weight.evict();
    Ok(format == Some(HalfFormat::Bf16))
}
