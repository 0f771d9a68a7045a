//! The inputs and outputs of a plan.
//!
//! Kernels work directly on tensors that are on the device, or that are to stay there. Only tensors from or for the
//! host pass through the plan's own buffers.

use std::sync::Arc;

use ferrule_runtime::Data;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{Bytes, HostBuffer};
use parking_lot::Mutex;

use super::host_copy::{copy, copy_pieces};
use crate::context::{Context, Failure};
use crate::driver::{Buffer, Commands, Device, Fence, Location};
use crate::error::Error;
use crate::link::SentTensor;
use crate::tensor::GpuTensor;

/// An output of at least this many bytes is not copied out of its staging buffer: the caller's tensor borrows the
/// buffer.
const MIN_ZERO_COPY_BYTES: usize = 32 << 10;
/// Bounds the pinned memory that a caller who keeps all outputs can hold. Beyond it outputs are copied.
const MAX_ZERO_COPY_BUFFERS: usize = 3;
/// A small output that stays on the device goes to the same buffer as last time, if that is free. The kernels' arguments then
/// need no update.
const MAX_REUSED_BYTES: usize = 64 << 10;
/// The pieces in which a large input is staged. The device fetches each as soon as it is there.
const PIECE_BYTES: usize = 2 << 20;

/// Where a port gets its buffers.
pub(super) type Allocate = fn(&Arc<Device>, usize, Location) -> Result<Buffer, Error>;

/// The buffer in `slot`, made if there is none yet.
fn device_buffer(
    slot: &mut Option<Arc<Buffer>>,
    make: impl FnOnce() -> Result<Buffer, Error>,
) -> Result<Arc<Buffer>, Error> {
    let buffer = match slot.take() {
        Some(buffer) => buffer,
        None => Arc::new(make()?),
    };
    Ok(slot.insert(buffer).clone())
}

pub(super) struct Input {
    pub(super) bytes: usize,
    allocate: Allocate,
    device_buffer: Option<Arc<Buffer>>,
    /// Made when the first tensor comes from the host, unless that can write to the device's memory.
    staging: Option<Staging>,
}

struct Staging {
    buffer: Buffer,
    /// For a large input, the copy of each piece to the plan's own buffer.
    pieces: Vec<Commands>,
}

/// Where an input is during one run.
pub(super) struct InputBinding {
    /// What the kernels read.
    pub(super) buffer: Arc<Buffer>,
    /// What comes from the host.
    host: Option<Tensor>,
    /// A [`SentTensor`] that comes from another device.
    sent: Option<Data>,
}

impl InputBinding {
    fn on_device(buffer: Arc<Buffer>) -> Self {
        Self { buffer, host: None, sent: None }
    }

    fn sent(&self) -> Option<&SentTensor> {
        self.sent.as_ref()?.downcast()
    }

    pub(super) fn copied_bytes(&self) -> usize {
        if self.host.is_some() || self.sent.is_some() { self.buffer.len() } else { 0 }
    }

    /// Lets go of a host tensor, which has been staged, but not of what the device still reads.
    pub(super) fn staged(self) -> Self {
        Self { host: None, ..self }
    }
}

impl Input {
    pub(super) fn new(device: &Device, bytes: usize, allocate: Allocate) -> Result<Self, Failure> {
        Buffer::check_len(device, bytes)?;
        Ok(Self { bytes, allocate, device_buffer: None, staging: None })
    }

    /// Lets go of its buffers, unless they are small. No run may be using them.
    pub(super) fn release(&mut self) {
        if self.bytes > MAX_REUSED_BYTES {
            self.device_buffer = None;
            self.staging = None;
        }
    }

    pub(super) fn device_bytes(&self) -> usize {
        self.device_buffer.as_ref().map_or(0, |buffer| buffer.capacity())
    }

    /// Where the host can write to the device's memory, this also puts a host tensor there.
    pub(super) fn binding(&mut self, device: &Arc<Device>, data: &Data) -> Result<InputBinding, Failure> {
        if let Some(GpuTensor { buffer, .. }) = data.downcast::<GpuTensor>()
            && buffer.is_on(device)
        {
            self.check(buffer.len())?;
            return Ok(InputBinding::on_device(buffer.clone()));
        }
        if let Some(sent) = data.downcast::<SentTensor>().filter(|sent| sent.incoming.is_on(device)) {
            self.check(sent.len())?;
            // A later run may write a host tensor to the same buffer.
            let location = if device.adapter.features.mapping { Location::Mapped } else { Location::Device };
            let buffer = device_buffer(&mut self.device_buffer, || (self.allocate)(device, self.bytes, location))?;
            return Ok(InputBinding { sent: Some(data.clone()), ..InputBinding::on_device(buffer) });
        }
        let tensor = data.to_host()?;
        self.check(tensor.bytes().len())?;
        if device.adapter.features.mapping {
            let mut buffer = match self.device_buffer.take().and_then(Arc::into_inner) {
                Some(idle) => idle,
                None => (self.allocate)(device, self.bytes, Location::Mapped)?,
            };
            copy(tensor.bytes(), buffer.bytes_mut())?;
            let buffer = self.device_buffer.insert(Arc::new(buffer)).clone();
            return Ok(InputBinding { host: Some(tensor), ..InputBinding::on_device(buffer) });
        }
        let buffer = device_buffer(&mut self.device_buffer, || (self.allocate)(device, self.bytes, Location::Device))?;
        if self.staging.is_none() {
            self.staging = Some(Staging::new(device, &buffer, self.allocate)?);
        }
        Ok(InputBinding { host: Some(tensor), ..InputBinding::on_device(buffer) })
    }

    /// The source and the target of the copy that the run must begin with, if any.
    pub(super) fn pending_copy<'a>(&'a self, binding: &'a InputBinding) -> Option<[&'a Buffer; 2]> {
        if let Some(sent) = binding.sent() {
            return Some([&sent.incoming, &binding.buffer]);
        }
        let staging = self.staging.as_ref().filter(|staging| binding.host.is_some() && staging.pieces.is_empty())?;
        Some([&staging.buffer, &binding.buffer])
    }

    /// Whether the run begins with a copy, or follows those of staged pieces.
    pub(super) fn is_copied(&self, binding: &InputBinding) -> bool {
        binding.sent.is_some() || (binding.host.is_some() && self.staging.is_some())
    }

    /// Puts a host tensor where the device can copy it from, and starts to upload a large one. It waits for a tensor that another
    /// device sends.
    ///
    /// # Safety
    /// If it succeeds, the caller must wait for the fence before `self` is used again or dropped.
    #[allow(unsafe_code, reason = "submits commands")]
    pub(super) unsafe fn stage(&mut self, binding: &InputBinding, fence: &mut Fence) -> Result<(), Failure> {
        let outcome = match (binding.sent(), &binding.host, &mut self.staging) {
            (Some(sent), ..) => sent.wait().map_err(Failure::from),
            (None, Some(tensor), Some(Staging { buffer, pieces })) => {
                let fence = Mutex::new(fence);
                // SAFETY: each piece is submitted once, when its bytes are in place, and names two buffers of `self`.
                let submit =
                    |number: usize| pieces.get(number).map_or(Ok(()), |piece| unsafe { fence.lock().submit([piece]) });
                copy_pieces(tensor.bytes(), buffer.bytes_mut(), PIECE_BYTES, submit).map_err(Failure::from)
            }
            _ => Ok(()),
        };
        outcome.inspect_err(|_| binding.buffer.device().wait())
    }

    fn check(&self, bytes: usize) -> ferrule_runtime::Result<()> {
        if bytes != self.bytes {
            let message = format!("an input has {bytes} bytes, but the plan was bound for {}", self.bytes);
            return Err(ferrule_runtime::Error::Input(message));
        }
        Ok(())
    }
}

impl Staging {
    fn new(device: &Arc<Device>, target: &Buffer, allocate: Allocate) -> Result<Self, Error> {
        let buffer = allocate(device, target.len(), Location::Host)?;
        let mut pieces = Vec::new();
        if target.len() > PIECE_BYTES {
            for start in (0..target.len()).step_by(PIECE_BYTES) {
                let mut commands = Commands::new(device)?;
                let len = PIECE_BYTES.min(target.len() - start);
                commands.record(|recorder| recorder.copy((&buffer, start), (target, start), len))?;
                pieces.push(commands);
            }
        }
        Ok(Self { buffer, pieces })
    }
}

pub(super) struct Output {
    pub(super) bytes: usize,
    allocate: Allocate,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    device_buffer: Option<Arc<Buffer>>,
    /// Where it last stayed on the device, if it is small.
    kept: Option<Arc<Buffer>>,
    staging: Vec<Arc<Buffer>>,
}

/// Where an output is during one run.
pub(super) struct OutputBinding {
    /// What the kernels write.
    pub(super) buffer: Arc<Buffer>,
    /// The number of the staging buffer that it is copied to, unless it stays on the device.
    staged: Option<usize>,
}

impl OutputBinding {
    pub(super) fn kept(buffer: Arc<Buffer>) -> Self {
        Self { buffer, staged: None }
    }

    pub(super) fn copied_bytes(&self) -> usize {
        self.staged.map_or(0, |_| self.buffer.len())
    }
}

impl Output {
    pub(super) fn new(device: &Device, dtype: DType, shape: Shape, allocate: Allocate) -> Result<Self, Failure> {
        let bytes = Tensor::bytes_needed(dtype, &shape)?;
        Buffer::check_len(device, bytes)?;
        Ok(Self { bytes, allocate, dtype, shape, device_buffer: None, kept: None, staging: Vec::new() })
    }

    /// Lets go of its buffers, unless they are small. No run may be using them.
    pub(super) fn release(&mut self) {
        if self.bytes > MAX_REUSED_BYTES {
            self.device_buffer = None;
            self.staging.clear();
        }
    }

    pub(super) fn device_bytes(&self) -> usize {
        self.device_buffer.as_ref().map_or(0, |buffer| buffer.capacity())
    }

    /// Binds the output to memory that nothing else refers to. With `keep`, it stays on the device.
    pub(super) fn binding(&mut self, device: &Arc<Device>, keep: bool) -> Result<OutputBinding, Error> {
        let new = |location| (self.allocate)(device, self.bytes, location).map(Arc::new);
        if keep {
            let unshared = self.kept.take().and_then(Arc::into_inner).map(Arc::new);
            let buffer = unshared.map_or_else(|| new(Location::Device), Ok)?;
            if self.bytes <= MAX_REUSED_BYTES {
                self.kept = Some(buffer.clone());
            }
            return Ok(OutputBinding::kept(buffer));
        }
        let free = self.staging.iter_mut().position(|staging| Arc::get_mut(staging).is_some());
        if free.is_none() {
            self.staging.push(new(Location::Host)?);
        }
        Ok(OutputBinding {
            buffer: device_buffer(&mut self.device_buffer, || (self.allocate)(device, self.bytes, Location::Device))?,
            staged: free.or(Some(self.staging.len() - 1)),
        })
    }

    /// The source and the target of the copy that the run must end with, if any.
    pub(super) fn pending_copy<'a>(&'a self, binding: &'a OutputBinding) -> Option<[&'a Buffer; 2]> {
        Some([&binding.buffer, &self.staging[binding.staged?]])
    }

    /// The result. One for the host is there once the run has ended, and goes to `callers` memory if there is any.
    pub(super) fn finish(
        &self,
        context: &Arc<Context>,
        binding: OutputBinding,
        callers: Option<&mut [u8]>,
    ) -> Result<Data, Failure> {
        if let Some((number, bytes)) = binding.staged.zip(callers) {
            copy(self.staging[number].bytes(), bytes)?;
            return Ok(Data::delivered(self.dtype, &self.shape));
        }
        let dtype = self.dtype;
        let shape = self.shape.clone();
        Ok(match binding.staged {
            None => GpuTensor { context: context.clone(), buffer: binding.buffer, dtype, shape }.into(),
            Some(number) if number < MAX_ZERO_COPY_BUFFERS && self.bytes >= MIN_ZERO_COPY_BYTES => {
                Tensor::from_bytes(dtype, shape, Bytes::from_owner(SharedStaging(self.staging[number].clone())))?.into()
            }
            Some(number) => {
                let mut bytes = HostBuffer::zeroed(self.bytes)?;
                copy(self.staging[number].bytes(), &mut bytes)?;
                Tensor::from_buffer(dtype, shape, bytes)?.into()
            }
        })
    }
}

struct SharedStaging(Arc<Buffer>);

impl AsRef<[u8]> for SharedStaging {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}
