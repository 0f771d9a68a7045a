//! Tensors that may lie on a device.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use ferrule_graph::{Argument, DType, Shape, Tensor};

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
