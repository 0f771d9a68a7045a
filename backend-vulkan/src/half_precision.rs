//! What [`Precision::F16`] rounds: the operands of matmuls, convolutions and attention, and nothing else.
//!
//! An intermediate value is stored as `f16` only if one of those would round it anyway. Masks, scores, variances and
//! sums that only a norm reads, such as a decoder's residual stream, stay in `f32` with its range. So does all
//! arithmetic, since kernels convert `f16` to `f32` as they load it.

use ferrule_runtime::Precision;
use ferrule_runtime::graph::{DType, Op, Size};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule};

/// A matmul with a smaller K gains nothing from tensor cores. Often it is no layer but a formula, such as RoPE's
/// angles.
const MIN_K: i64 = 16;

/// The inputs of `kernel` that it may round.
pub(crate) fn rounded(kernel: &Kernel, precision: Precision) -> &[Operand] {
    let is_large_k = |k: &[Size]| Size::product(k).known().is_none_or(|k| k >= MIN_K);
    let count = match &kernel.op {
        _ if precision != Precision::F16 => 0,
        Some(Op::MatMul) if is_large_k(&kernel.inputs[0].shape[kernel.shape.rank() - 1..]) => 2,
        Some(Op::Conv { groups, .. }) if *groups > 1 || is_large_k(&kernel.inputs[1].shape[1..]) => 2,
        Some(Op::QuantizedMatMul { .. }) => 1,
        Some(Op::Attention { .. }) => 3,
        _ => 0,
    };
    let inputs = &kernel.inputs[..count];
    // Only a KV cache is read as `bf16`.
    let is_attention = matches!(kernel.op, Some(Op::Attention { .. }));
    if is_attention || inputs.iter().all(|input| matches!(input.dtype, DType::F32 | DType::F16)) { inputs } else { &[] }
}

/// Changes the type of the scratch buffers that are rounded.
pub(crate) fn store_rounded(schedule: &mut Schedule, precision: Precision) {
    schedule.store_rounded(
        DType::F16,
        |kernel| rounded(kernel, precision),
        |kernel| if converts(kernel) { Vec::new() } else { kernel.inputs.iter().chain(&kernel.outputs).collect() },
    );
}

/// Whether the inputs and outputs of `kernel` may be stored in another type than it computes in.
fn converts(kernel: &Kernel) -> bool {
    use Op::{Attention, Conv, Gather, MatMul, Norm, Pool, QuantizedMatMul, Softmax};
    kernel.op.as_ref().is_none_or(|op| {
        matches!(op, MatMul | QuantizedMatMul { .. } | Conv { .. } | Attention { .. })
            || matches!(op, Pool { .. } | Softmax | Norm { .. } | Gather { .. })
    })
}
