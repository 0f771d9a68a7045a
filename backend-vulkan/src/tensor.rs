//! Tensors that stay on the device between calls.

use std::sync::Arc;

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;
use ferrule_runtime::{Data, DeviceTensor};

use crate::context::Context;
use crate::driver::Buffer;
use crate::error::Result;
use crate::transfer::Transfer;

pub(crate) struct GpuTensor {
    pub(crate) context: Arc<Context>,
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl GpuTensor {
    pub(crate) fn upload(context: &Arc<Context>, tensor: &Tensor) -> Result<Self> {
        let buffer = Arc::new(Transfer::sized(&context.device, tensor.bytes().len())?.upload(tensor.bytes())?);
        Ok(Self { context: context.clone(), buffer, dtype: tensor.dtype(), shape: tensor.shape().clone() })
    }
}

impl DeviceTensor for GpuTensor {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> ferrule_runtime::Result<Tensor> {
        let mut bytes = HostBuffer::zeroed(self.buffer.len())?;
        let copied =
            Transfer::sized(&self.context.device, bytes.len()).and_then(|mut t| t.download(&self.buffer, &mut bytes));
        copied.map_err(|error| self.context.report(error))?;
        Ok(Tensor::from_buffer(self.dtype, &self.shape, bytes)?)
    }
}

impl From<GpuTensor> for Data {
    fn from(tensor: GpuTensor) -> Self {
        Self::Device(Arc::new(tensor))
    }
}
