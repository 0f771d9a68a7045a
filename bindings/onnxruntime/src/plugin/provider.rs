//! The provider of one session: it claims nodes, and compiles the partitions that it gets.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Arc;

use ferrule_api::tensor_core::sync::Mutex;
use ort_sys::{OrtGraph, OrtNode, OrtRunOptions, OrtStatusPtr};

use super::kernel::Kernel;
use super::{hand_over, release, status_of};
use crate::capability;
use crate::error::Result;
use crate::memory::{Gpu, transit};
use crate::options::ProviderOptions;
use crate::ort::{API_VERSION, Graph, Logger, Node, abi, slice};
use crate::partition::{Partition, Target, list_operators};

#[repr(C)]
pub(super) struct Provider {
    table: abi::Provider,
    target: Arc<Target>,
    /// The number of nodes, by operator, that the main graph leaves to other providers, until the log has said so.
    /// ONNX Runtime asks again after it has inlined functions, so only the last answer counts.
    left: Mutex<BTreeMap<String, usize>>,
}

const TABLE: abi::Provider = abi::Provider {
    version: API_VERSION,
    name,
    capability,
    compile,
    release_kernels,
    _layouts_and_dynamic_options: [None; 3],
    on_run_start,
    on_run_end,
    _from_allocators_to_concurrency: [None; 5],
};

impl Provider {
    pub(super) fn new(options: ProviderOptions, memory: Option<Gpu>, logger: Logger) -> Result<Self> {
        Ok(Self { table: TABLE, target: Arc::new(Target::open(options, memory, logger)?), left: Mutex::default() })
    }

    fn claim(&self, graph: Graph<'_>, support: &mut abi::SupportInfo) -> Result<()> {
        let claim = capability::claim(graph, self.target.has_gpu_memory)?;
        for partition in &claim.partitions {
            support.claim(partition)?;
        }
        let mut left = BTreeMap::new();
        for (node, reason) in claim.left {
            let operator = node.operator()?;
            self.target.logger.info(&format!("node {:?} ({operator}) is not claimed: {reason}", node.name()?));
            *left.entry(operator).or_default() += 1;
        }
        // Bodies come before the graph around them.
        *self.left.lock() = left;
        Ok(())
    }
}

extern "system" fn name(_: *const abi::Provider) -> *const c_char {
    crate::NAME.as_ptr()
}

unsafe extern "system" fn capability(
    this: *mut abi::Provider,
    graph: *const OrtGraph,
    support: *mut abi::SupportInfo,
) -> OrtStatusPtr {
    // SAFETY: `this` is our provider, and the others live for this call.
    status_of(|| unsafe { (*this.cast::<Provider>()).claim(Graph(&*graph), &mut *support) })
}

unsafe extern "system" fn compile(
    this: *mut abi::Provider,
    graphs: *const *const OrtGraph,
    fused_nodes: *const *const OrtNode,
    count: usize,
    kernels: *mut *mut abi::Kernel,
    _: *mut *mut OrtNode,
) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: `this` is our provider, and each list has `count` entries. ONNX Runtime releases the kernels that
        // were made before an error too.
        unsafe {
            let target = &(*this.cast::<Provider>()).target;
            for (position, (&graph, &node)) in slice(graphs, count).iter().zip(slice(fused_nodes, count)).enumerate() {
                *kernels.add(position) = hand_over(Kernel::new(Partition::new(Graph(&*graph), Node(&*node), target)?));
            }
        }
        Ok(())
    })
}

unsafe extern "system" fn release_kernels(_: *mut abi::Provider, kernels: *mut *mut abi::Kernel, count: usize) {
    // SAFETY: they come from `compile`.
    unsafe {
        for &kernel in slice(kernels, count) {
            release(kernel.cast::<Kernel>());
        }
    }
}

unsafe extern "system" fn on_run_start(this: *mut abi::Provider, _: *const OrtRunOptions) -> OrtStatusPtr {
    status_of(|| {
        // SAFETY: `this` is our provider.
        let provider = unsafe { &*this.cast::<Provider>() };
        transit::start_run();
        let left = std::mem::take(&mut *provider.left.lock());
        if !left.is_empty() {
            provider.target.logger.warn(&format!("ONNX Runtime runs some nodes itself: {}", list_operators(&left)));
        }
        Ok(())
    })
}

extern "system" fn on_run_end(_: *mut abi::Provider, _: *const OrtRunOptions, _: bool) -> OrtStatusPtr {
    status_of(|| {
        transit::end_run();
        Ok(())
    })
}
