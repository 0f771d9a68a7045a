//! What [`Precision::F16`] and [`Precision::Bf16`] round: the operands of matmuls, convolutions and attention, and nothing else.
//!
//! An intermediate value is stored in half precision only if one of those would round it anyway. Masks, scores, variances and
//! sums that only a norm reads, such as a decoder's residual stream, stay in `f32` with its range. So does all
//! arithmetic, since kernels widen what they load.

use ferrule_runtime::Precision;
use ferrule_runtime::graph::{DType, Op, Size};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule};

use crate::driver::Adapter;

/// A matmul with a smaller K gains nothing from tensor cores. Often it is no layer but a formula, such as RoPE's
/// angles.
const MIN_K: i64 = 16;

/// The type that a precision rounds to.
pub(crate) fn half_type(precision: Precision) -> Option<DType> {
    match precision {
        Precision::F16 => Some(DType::F16),
        Precision::Bf16 => Some(DType::BF16),
        _ => None,
    }
}

/// The precision that a device makes of the one that is asked for. Without the instructions, rounding would cost more than it saves.
pub(crate) fn effective(adapter: &Adapter, precision: Precision) -> Precision {
    match precision {
        Precision::F16 if !adapter.features.float16 => Precision::Auto,
        Precision::Bf16 if adapter.fragment_of(DType::BF16).is_none() => Precision::Auto,
        _ => precision,
    }
}

/// Whether `kernel` turns an `f32` into an `f16` only because of the precision.
pub(crate) fn may_overflow(kernel: &Kernel, precision: Precision) -> bool {
    let narrows = |part: &Kernel| {
        let mut results = part.program.outputs().iter().zip(&part.outputs);
        results.any(|(&result, output)| part.program.dtype(result) == DType::F32 && output.dtype == DType::F16)
    };
    let loads_wide = rounded(kernel, precision).iter().any(|input| input.dtype != DType::F16);
    precision == Precision::F16 && (loads_wide || kernel.parts().any(narrows))
}

/// The inputs of `kernel` that it may round.
pub(crate) fn rounded(kernel: &Kernel, precision: Precision) -> &[Operand] {
    let is_large_k = |k: &[Size]| Size::product(k).known().is_none_or(|k| k >= MIN_K);
    let Some(half) = half_type(precision) else { return &[] };
    let count = match &kernel.op {
        Some(Op::MatMul) if is_large_k(&kernel.inputs[0].shape[kernel.shape.rank() - 1..]) => 2,
        Some(Op::Conv { groups, .. }) if *groups > 1 || is_large_k(&kernel.inputs[1].shape[1..]) => 2,
        Some(Op::QuantizedMatMul { .. }) => 1,
        Some(Op::Attention { .. }) => 3,
        _ => 0,
    };
    let inputs = &kernel.inputs[..count];
    // A KV cache may have either half-precision type.
    let is_attention = matches!(kernel.op, Some(Op::Attention { .. }));
    if is_attention || inputs.iter().all(|input| [DType::F32, half].contains(&input.dtype)) { inputs } else { &[] }
}

/// Changes the type of the scratch buffers that are rounded.
pub(crate) fn store_rounded(schedule: &mut Schedule, precision: Precision) {
    let Some(half) = half_type(precision) else { return };
    schedule.store_rounded(
        half,
        |kernel| rounded(kernel, precision),
        |kernel| if converts(kernel) { Vec::new() } else { kernel.inputs.iter().chain(&kernel.outputs).collect() },
    );
}

/// Whether the inputs and outputs of `kernel` may be stored in another type than it computes in.
fn converts(kernel: &Kernel) -> bool {
    use Op::{Attention, Conv, Gather, GroupNorm, MatMul, Norm, Pool, QuantizedMatMul, Softmax};
    kernel.op.as_ref().is_none_or(|op| {
        matches!(op, MatMul | QuantizedMatMul { .. } | Conv { .. } | Attention { .. })
            || matches!(op, Pool { .. } | Softmax | Norm { .. } | GroupNorm { .. } | Gather { .. })
    })
}
