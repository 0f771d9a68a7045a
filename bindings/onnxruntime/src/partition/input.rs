//! An input of a partition.
//!
//! Many exporters list a model's weights among its inputs, so that a run could override them. ONNX Runtime then passes
//! them in every run. As long as they keep their values we leave them out of the call, and so they are packed once.

use std::sync::{Arc, Weak};

use ferrule_api::Tensor;
use ferrule_api::graph::{Dim, Port};
use ferrule_api::onnx::GraphDefinition;
use ferrule_api::runtime::{Data, DeviceTensor};
use ferrule_api::tensor_core::sync::Mutex;

use crate::error::Result;

pub(super) struct Input {
    pub(super) port: Port,
    /// Among those that ONNX Runtime passes.
    pub(super) position: usize,
    default: Option<Tensor>,
    /// Where ONNX Runtime had the default while it built the session.
    original_address: Option<usize>,
    /// What has been found equal to the default, and cannot have changed since.
    verified: Mutex<Option<Verified>>,
}

enum Verified {
    /// ONNX Runtime's own initialiser. A caller's memory may change, and so is compared in each run.
    Original,
    OnGpu(Weak<dyn DeviceTensor>),
}

impl Input {
    /// `original` is the default, if it has one, in ONNX Runtime's memory.
    pub(super) fn new(port: &Port, position: usize, original: Option<&Tensor>) -> Self {
        let original_address = original.map(|tensor| tensor.bytes().as_ptr().addr());
        Self { port: port.clone(), position, default: None, original_address, verified: Mutex::default() }
    }

    /// Takes its default from a definition that no longer depends on ONNX Runtime.
    pub(super) fn with_default(self, definition: &GraphDefinition) -> Self {
        Self { default: definition.initializers.get(&self.port.name).cloned(), ..self }
    }

    /// Whether `data` has the shape that ONNX Runtime expected.
    pub(super) fn fits(&self, data: &Data) -> bool {
        let Some(declared) = &self.port.shape else { return true };
        let agrees = |(dim, size): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        declared.rank() == data.shape().rank() && declared.iter().zip(data.shape()).all(agrees)
    }

    pub(super) fn is_default(&self, data: &Data) -> Result<bool> {
        let Some(default) = &self.default else { return Ok(false) };
        if data.dtype() != default.dtype() || data.shape() != default.shape() {
            return Ok(false);
        }
        let identity = match data {
            Data::Device(tensor) => Some(Verified::OnGpu(Arc::downgrade(tensor))),
            Data::Host(tensor) if self.original_address == Some(tensor.bytes().as_ptr().addr()) => {
                Some(Verified::Original)
            }
            Data::Host(_) => None,
        };
        match (&identity, &*self.verified.lock()) {
            (Some(Verified::Original), Some(Verified::Original)) => return Ok(true),
            (Some(Verified::OnGpu(given)), Some(Verified::OnGpu(known))) if given.ptr_eq(known) => return Ok(true),
            _ => {}
        }
        let is_equal = data.to_host()? == *default;
        if is_equal && identity.is_some() {
            *self.verified.lock() = identity;
            default.evict();
        }
        Ok(is_equal)
    }
}
