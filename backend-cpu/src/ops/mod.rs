//! For each operation, the function that binds a scheduled kernel to a [`Launch`].
//!
//! The heavy ones call `ferrule-cpu-kernels`. The rest have loops of their own, over every element type.

mod attention;
mod conv;
mod custom;
mod fused_sum;
mod gather_scatter;
mod matmul;
mod naive_matmul;
mod normalize;
mod reduce;
mod scan_sort;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_runtime::graph::Op;
use ferrule_runtime::{Error, Result};

use crate::binder::Binder;
use crate::frame::Launch;
use crate::map::Map;
use crate::packing::uses_gemm;

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    match &binder.kernel.op {
        None => Ok(Box::new(Map::bind(binder, workspace)?)),
        Some(Op::MatMul) if uses_gemm(binder.kernel) => matmul::bind(binder, workspace),
        Some(Op::MatMul) => naive_matmul::bind(binder, workspace),
        Some(Op::QuantizedMatMul { experts, may_round, .. }) => {
            matmul::bind_quantized(binder, *experts, *may_round, workspace)
        }
        Some(Op::Conv { windows, groups }) => conv::bind(binder, windows, *groups, workspace),
        Some(Op::Pool { op, windows, .. }) => conv::bind_pool(binder, *op, windows, workspace),
        Some(Op::Attention { scores, safe_softmax, has_key_bounds, has_slots }) => {
            attention::bind(binder, scores, *safe_softmax, *has_key_bounds, *has_slots, workspace)
        }
        Some(Op::Softmax) => normalize::bind_softmax(binder),
        Some(Op::Norm { centered, epsilon }) => normalize::bind_norm(binder, *centered, epsilon.to_f64(), workspace),
        Some(Op::Reduce { op, axes }) => reduce::bind(binder, *op, axes, workspace),
        Some(Op::Scan(op)) => scan_sort::bind_scan(binder, *op),
        Some(Op::Sort { descending }) => scan_sort::bind_sort(binder, *descending),
        Some(Op::Gather { axis }) => gather_scatter::bind_gather(binder, *axis),
        Some(Op::Scatter { axis, combine }) => gather_scatter::bind_scatter(binder, *axis, *combine),
        Some(Op::Custom(operator)) => custom::bind(binder, operator.clone()),
        Some(op) => Err(Error::Unsupported(format!("the CPU has no kernel for {}", op.name()))),
    }
}
