//! Tensors that may lie on a device.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use ferrule_graph::tensor_core::Layout;
use ferrule_graph::{Argument, DType, Shape, Tensor};

use crate::session::CacheView;
use crate::{Error, Result};

/// A tensor in a device's memory, which it keeps alive. A backend implements it for a type of its own.
///
/// It never changes, unless it is part of a [`State`](crate::State), which hands none out.
pub trait DeviceTensor: Any + Send + Sync {
    /// The element type.
    fn dtype(&self) -> DType;
    /// The shape.
    fn shape(&self) -> &Shape;
    /// Copies it to the host.
    fn download(&self) -> Result<Tensor>;
    /// What [`Data::resized`] gives, if that can be made without leaving the device.
    fn resized(&self, _axis: usize, _len: usize) -> Result<Option<Data>> {
        Ok(None)
    }
}

/// An input or output of a call. Clones share the elements.
#[derive(Clone)]
pub enum Data {
    /// In host memory.
    Host(Tensor),
    /// In a device's memory.
    Device(Arc<dyn DeviceTensor>),
}

/// An output that lies in the caller's own memory.
pub(crate) struct Delivered(DType, Shape);

impl DeviceTensor for Delivered {
    fn dtype(&self) -> DType {
        self.0
    }

    fn shape(&self) -> &Shape {
        &self.1
    }

    fn download(&self) -> Result<Tensor> {
        Err(Error::Input("the output is in the buffer that was given for it".into()))
    }
}

impl Data {
    /// What stands for an output that a plan has written to the [caller's buffer](crate::Call::take_buffer).
    pub fn delivered(dtype: DType, shape: &Shape) -> Self {
        Self::Device(Arc::new(Delivered(dtype, shape.clone())))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype(),
        }
    }

    /// The shape.
    pub fn shape(&self) -> &Shape {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }

    /// The tensor in host memory, copied there if need be.
    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(tensor) => tensor.download(),
        }
    }

    /// The tensor with `len` positions along `axis`: its own first ones, and then zeros. It stays on its device if it can.
    pub fn resized(&self, axis: usize, len: usize) -> Result<Self> {
        let Some(&old_len) = self.shape().get(axis) else {
            return Err(Error::Input(format!("a tensor of shape {} has no axis {axis}", self.shape())));
        };
        if let Self::Device(tensor) = self
            && let Some(resized) = tensor.resized(axis, len)?
        {
            return Ok(resized);
        }
        let tensor = self.to_host()?;
        if len <= old_len {
            return Ok(tensor.select(&Layout::dense(tensor.shape()).slice(axis, 0, len, 1))?.into());
        }
        let mut added = tensor.shape().clone();
        added[axis] = len - old_len;
        let zeros = Tensor::zeros(tensor.dtype(), added)?;
        Ok(Tensor::concat(&[tensor, zeros], axis as i64)?.into())
    }

    /// Whether its holder may give it up to be [overwritten](crate::Call::replaces). A backend copies a host tensor first. A
    /// clone, or another view of a KV cache, may hold the memory of a device tensor.
    pub fn can_be_donated(&self) -> bool {
        match self {
            Self::Host(_) => true,
            Self::Device(tensor) => Arc::strong_count(tensor) == 1 && self.downcast::<CacheView>().is_none(),
        }
    }

    /// The backend's own type, if this is one.
    pub fn downcast<T: DeviceTensor>(&self) -> Option<&T> {
        let Self::Device(tensor) = self else { return None };
        (&**tensor as &dyn Any).downcast_ref()
    }
}

impl From<Tensor> for Data {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

impl From<&Tensor> for Data {
    fn from(tensor: &Tensor) -> Self {
        Self::Host(tensor.clone())
    }
}

impl Argument for Data {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &Shape {
        self.shape()
    }

    fn equals(&self, tensor: &Tensor) -> bool {
        self.to_host().is_ok_and(|own| own == *tensor)
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(tensor) => tensor.fmt(f),
            Self::Device(tensor) => write!(f, "{} {} on a device", tensor.dtype(), tensor.shape()),
        }
    }
}
