//! The suite that all backends share.

use std::sync::Arc;

use ferrule_runtime::backend_suite;
use ferrule_runtime::graph::{DType, Node};
use ferrule_runtime::suite::Suite;

use super::VULKAN;

/// Nothing may fall back, but for `f64` on a device without it.
fn is_required(node: Node<'_>) -> bool {
    VULKAN.context.device.adapter.features.float64 || node.dtypes().all(|dtype| dtype != DType::F64)
}

backend_suite!(Suite::new(Arc::new(VULKAN.clone())).requiring(is_required));
