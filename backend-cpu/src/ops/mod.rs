//! For each operation, the function that binds a scheduled kernel to a [`Launch`].
//!
//! The heavy ones call `ferrule-cpu-kernels`. The rest have loops of their own, over every element type.

mod attention;
mod conv;
mod custom;
mod elimination;
mod fused_sum;
mod gather_scatter;
mod interpolate;
mod matmul;
mod naive_matmul;
mod narrow_matmul;
mod normalize;
mod pool;
mod recurrent;
mod reduce;
mod scan;
mod selection;
mod suppression;
mod top_k;
mod trees;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_runtime::graph::{Algorithm, DType, Op};
use ferrule_runtime::{Error, Result};

pub(crate) use narrow_matmul::is_narrow;
pub(crate) use recurrent::is_fused;

use crate::binder::Binder;
use crate::frame::Launch;
use crate::map::Map;
use crate::packing::uses_gemm;

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    match &binder.kernel.op {
        None => Ok(Box::new(Map::bind(binder, workspace)?)),
        Some(Op::MatMul) if uses_gemm(binder.kernel) => matmul::bind(binder, workspace),
        Some(Op::MatMul) if binder.kernel.inputs[0].dtype == DType::F32 => narrow_matmul::bind(binder, workspace),
        Some(Op::MatMul) => naive_matmul::bind(binder, workspace),
        Some(Op::QuantizedMatMul { experts, may_round, .. }) => {
            matmul::bind_quantized(binder, *experts, *may_round, workspace)
        }
        Some(Op::Conv { windows, groups }) => conv::bind(binder, windows, *groups, workspace),
        Some(Op::Pool { op, windows, .. }) => conv::bind_pool(binder, *op, windows, workspace),
        Some(Op::Attention { scores, safe_softmax, has_key_bounds, has_slots }) => {
            attention::bind(binder, scores, *safe_softmax, *has_key_bounds, *has_slots, workspace)
        }
        Some(Op::Softmax) => normalize::bind_softmax(binder, false),
        Some(Op::Norm { centered, epsilon }) => normalize::bind_norm(binder, *centered, epsilon.to_f64(), workspace),
        Some(Op::GroupNorm { groups, epsilon }) => {
            normalize::bind_group_norm(binder, *groups, epsilon.to_f64(), workspace)
        }
        Some(Op::Reduce { op, axes }) => reduce::bind(binder, *op, axes, workspace),
        Some(Op::Scan(op)) => scan::bind(binder, *op, binder.kernel.shape.rank() - 1),
        Some(Op::Sort { descending }) => top_k::bind(binder, *descending),
        Some(Op::Gather { axis }) => gather_scatter::bind_gather(binder, *axis),
        Some(Op::Scatter { axis, combine }) => gather_scatter::bind_scatter(binder, *axis, *combine),
        Some(Op::Algorithm(algorithm)) => bind_algorithm(binder, algorithm),
        Some(Op::Custom(operator)) => custom::bind(binder, operator.clone()),
        Some(op) => Err(Error::Unsupported(format!("the CPU has no kernel for {}", op.name()))),
    }
}

fn bind_algorithm(binder: Binder<'_>, algorithm: &Algorithm) -> Result<Box<dyn Launch>> {
    match *algorithm {
        Algorithm::TopK { descending } => top_k::bind(binder, descending),
        Algorithm::Compact => selection::bind_compact(binder),
        Algorithm::FirstOccurrence => selection::bind_first_occurrence(binder),
        Algorithm::NonMaxSuppression => suppression::bind(binder),
        Algorithm::Determinant => elimination::bind(binder, false),
        Algorithm::Inverse => elimination::bind(binder, true),
        Algorithm::LogSoftmax => normalize::bind_softmax(binder, true),
        Algorithm::Scan { op, axis } => scan::bind(binder, op, axis),
        Algorithm::Pool { op, axis, ref window } => pool::bind_pass(binder, op, axis, window),
        Algorithm::ArgMaxPool { ref windows } => pool::bind_arg_max(binder, windows),
        Algorithm::GatherElements { axis } => gather_scatter::bind_gather_elements(binder, axis),
        Algorithm::Interpolate { op, axis } => interpolate::bind(binder, op, axis),
        Algorithm::Recurrent(cell) => recurrent::bind(binder, cell),
        Algorithm::TreeEnsemble { combine, depth } => trees::bind(binder, combine, depth),
        _ => Err(Error::Unsupported(format!("the CPU has no kernel for {algorithm:?}"))),
    }
}
