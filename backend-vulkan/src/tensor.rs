//! Tensors that stay on the device between calls.

use std::sync::Arc;

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Data, DeviceTensor};

use crate::context::Context;
use crate::driver::Buffer;
use crate::error::Result;
use crate::transfer::{Transfer, copy_runs};

/// With more runs than this, recording their copies takes longer than a way through the host.
const MAX_COPIED_RUNS: usize = 4096;

#[derive(Clone)]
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

    /// The elements of `part`, copied on the device. `None` unless they are a few contiguous runs within the tensor.
    pub(crate) fn select(&self, part: &Layout) -> Result<Option<Self>> {
        if self.dtype.is_storage() || part.span().is_none_or(|span| span.is_empty() || span.end > self.shape.elements())
        {
            return Ok(None);
        }
        let mut layout = [part.clone()];
        Layout::coalesce(&mut layout);
        let mut axes: Vec<(usize, isize)> = layout[0].axes().collect();
        let run = axes.pop_if(|&mut (_, stride)| stride == 1).map_or(1, |(len, _)| len);
        let starts = Layout::new(axes, layout[0].offset());
        if starts.shape().elements() > MAX_COPIED_RUNS {
            return Ok(None);
        }
        let width = self.dtype.bytes();
        let starts: Vec<usize> = starts.positions().map(|start| start * width).collect();
        let buffer = Arc::new(copy_runs(&self.context.device, &self.buffer, &starts, run * width, run * width)?);
        Ok(Some(Self { context: self.context.clone(), buffer, dtype: self.dtype, shape: part.shape().clone() }))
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

    fn resized(&self, axis: usize, len: usize) -> ferrule_runtime::Result<Option<Data>> {
        let runs: usize = self.shape[..axis].iter().product();
        if self.dtype.is_storage() || !(1..=MAX_COPIED_RUNS).contains(&runs) {
            return Ok(None);
        }
        let mut shape = self.shape.clone();
        shape[axis] = len;
        let old_run = self.buffer.len() / runs;
        let new_run = Tensor::bytes_needed(self.dtype, &shape)? / runs;
        let starts: Vec<usize> = (0..runs).map(|run| run * old_run).collect();
        let buffer = copy_runs(&self.context.device, &self.buffer, &starts, old_run.min(new_run), new_run);
        let buffer = Arc::new(buffer.map_err(|error| self.context.report(error))?);
        Ok(Some(Self { context: self.context.clone(), buffer, dtype: self.dtype, shape }.into()))
    }
}

impl From<GpuTensor> for Data {
    fn from(tensor: GpuTensor) -> Self {
        Self::Device(Arc::new(tensor))
    }
}
