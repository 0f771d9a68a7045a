//! The suite that all backends share.

use std::sync::Arc;

use ferrule_runtime::backend_suite;
use ferrule_runtime::suite::Suite;

use super::VULKAN;

backend_suite!(Suite::new(Arc::new(VULKAN.clone())).requiring(|_| true));
