//! Tensors that a run may change: the state that is updated in place.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError, TryLockResult};

use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;
use ferrule_runtime::{Data, DeviceTensor, Error, Result};

pub(crate) struct MutableTensor {
    dtype: DType,
    shape: Shape,
    bytes: RwLock<HostBuffer>,
}

impl MutableTensor {
    /// `data` itself if it is a mutable tensor, and else a copy that is.
    pub(crate) fn from(data: &Data) -> Result<Data> {
        if data.downcast::<Self>().is_some() {
            return Ok(data.clone());
        }
        let tensor = data.to_host()?;
        let bytes = HostBuffer::copy_of(tensor.bytes())?;
        tensor.evict();
        Ok(Self::over(tensor.dtype(), tensor.shape(), bytes))
    }

    /// A mutable tensor that takes over `bytes`, which have its size.
    pub(crate) fn over(dtype: DType, shape: &Shape, bytes: HostBuffer) -> Data {
        Data::Device(Arc::new(Self { dtype, shape: shape.clone(), bytes: RwLock::new(bytes) }))
    }
}

impl DeviceTensor for MutableTensor {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        let bytes = self.bytes.read().unwrap_or_else(PoisonError::into_inner);
        Ok(Tensor::from_buffer(self.dtype, &self.shape, HostBuffer::copy_of(&bytes)?)?)
    }
}

/// Keeps the memory of an input alive, and locked, for the length of a run.
pub(crate) enum InputGuard<'a> {
    Tensor(Tensor),
    Reading(RwLockReadGuard<'a, HostBuffer>),
    Writing(RwLockWriteGuard<'a, HostBuffer>),
}

impl<'a> InputGuard<'a> {
    pub(crate) fn new(data: &'a Data, is_overwritten: bool) -> Result<Self> {
        let Some(MutableTensor { bytes, .. }) = data.downcast() else { return data.to_host().map(Self::Tensor) };
        let guard = if is_overwritten {
            acquired(bytes.try_write()).map(Self::Writing)
        } else {
            acquired(bytes.try_read()).map(Self::Reading)
        };
        guard.ok_or_else(|| Error::Input("a tensor that is being updated in place is also in use elsewhere".into()))
    }

    pub(crate) fn address(&mut self) -> Address {
        match self {
            Self::Tensor(tensor) => Address::of(tensor.bytes()),
            Self::Reading(bytes) => Address::of(bytes),
            Self::Writing(bytes) => Address(bytes.as_mut_ptr()),
        }
    }
}

/// The guard, unless the lock is taken. A run that panicked leaves valid bytes, so poisoning is ignored.
fn acquired<Guard>(attempt: TryLockResult<Guard>) -> Option<Guard> {
    match attempt {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
