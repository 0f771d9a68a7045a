//! The suite that all backends share.

use std::sync::Arc;

use ferrule_runtime::backend_suite;
use ferrule_runtime::graph::{DType, Node};
use ferrule_runtime::suite::Suite;

use super::VULKAN;

/// Everything runs on the device but the sine and cosine of `f64`.
fn is_required(node: Node<'_>) -> bool {
    node.dtype() != DType::F64 || !["Sin", "Cos"].contains(&&*node.op().name())
}

backend_suite!(Suite::new(Arc::new(VULKAN.clone())).requiring(is_required));
