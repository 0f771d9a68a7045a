//! The suite that all backends share.

use std::sync::Arc;

use ferrule_runtime::backend_suite;
use ferrule_runtime::graph::{DType, Node, Op};
use ferrule_runtime::suite::Suite;

use super::VULKAN;

/// Everything runs on the device but the transcendental functions of `f64`.
fn is_required(node: Node<'_>) -> bool {
    let transcendental = ["Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Atan", "Tanh", "Erf", "Sigmoid", "Pow"];
    node.dtype() != DType::F64 || !(*node.op() == Op::Softmax || transcendental.contains(&&*node.op().name()))
}

backend_suite!(Suite::new(Arc::new(VULKAN.clone())).requiring(is_required));
