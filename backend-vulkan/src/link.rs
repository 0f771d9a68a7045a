//! Links for the tensors that one rank of a split sends to another.
//!
//! Ranks on one device read each other's buffers where they lie, and a semaphore orders their queues. Between two devices, the
//! sender copies a tensor to host memory that both have imported, and the receiver's next run copies it from there. No semaphore
//! spans two devices, so the receiver's thread waits for the sender's fence, just before it submits that run.

#![allow(unsafe_code, reason = "submits commands")]

use std::sync::Arc;

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::limits::Charge;
use ferrule_runtime::{Data, DeviceLink, DeviceTensor};
use parking_lot::Mutex;

use crate::context::Context;
use crate::driver::{Buffer, Commands, Device, Fence, SharedMemory};
use crate::error::Result;
use crate::tensor::GpuTensor;

/// The most slots that a link keeps for later tensors.
const MAX_IDLE_SLOTS: usize = 32;

pub(crate) struct SameDevice;

impl DeviceLink for SameDevice {
    fn description(&self) -> &str {
        "the device's own memory"
    }

    fn send(&self, data: &Data) -> ferrule_runtime::Result<Data> {
        Ok(data.clone())
    }
}

pub(crate) struct HostLink {
    sender: Arc<Context>,
    /// The sender's queue.
    queue: usize,
    receiver: Arc<Device>,
    idle: Arc<Mutex<Vec<Slot>>>,
}

/// Memory for one tensor, as each of the two devices sees it.
struct Slot {
    outgoing: Buffer,
    incoming: Arc<Buffer>,
    commands: Commands,
    fence: Fence,
}

impl HostLink {
    /// Both devices need the feature `host_import`.
    pub(crate) fn new(sender: &Arc<Context>, queue: usize, receiver: &Arc<Device>) -> Self {
        Self { sender: sender.clone(), queue, receiver: receiver.clone(), idle: Arc::default() }
    }

    /// An idle slot for so many bytes, or a new one.
    fn slot(&self, len: usize) -> Result<Slot> {
        let mut idle = self.idle.lock();
        let fitting = (0..idle.len()).filter(|&position| idle[position].outgoing.len() >= len);
        if let Some(smallest) = fitting.min_by_key(|&position| idle[position].outgoing.len()) {
            return Ok(idle.swap_remove(smallest));
        }
        idle.clear();
        drop(idle);
        let device = &self.sender.device;
        let memory = SharedMemory::new(len)?;
        Ok(Slot {
            outgoing: Buffer::importing(device, &memory)?,
            incoming: Arc::new(Buffer::importing(&self.receiver, &memory)?),
            commands: Commands::new(device)?,
            fence: Fence::on_queue(device, self.queue)?,
        })
    }

    fn start_copy(&self, source: &GpuTensor) -> Result<SentTensor> {
        let len = source.buffer.len();
        let charge = Charge::new(len)?;
        let mut slot = self.slot(len)?;
        slot.commands.record(|recorder| {
            recorder.full_barrier();
            recorder.copy((&source.buffer, 0), (&slot.outgoing, 0), len);
            recorder.host_barrier();
        })?;
        slot.fence.after_writes_to(&source.buffer);
        // SAFETY: the result holds both buffers, and waits for the fence before it lets go of them.
        unsafe { slot.fence.start([&slot.commands], false) }?;
        let incoming = slot.incoming.clone();
        let idle = self.idle.clone();
        Ok(SentTensor { source: source.clone(), incoming, slot: Mutex::new(Some(slot)), idle, _charge: charge })
    }
}

impl DeviceLink for HostLink {
    fn description(&self) -> &str {
        "imported host memory"
    }

    fn send(&self, data: &Data) -> ferrule_runtime::Result<Data> {
        let Some(source) = data.downcast::<GpuTensor>().filter(|own| own.buffer.is_on(&self.sender.device)) else {
            return Ok(data.clone());
        };
        let sent = self.start_copy(source).map_err(|error| self.sender.report(error))?;
        Ok(Data::Device(Arc::new(sent)))
    }
}

/// A tensor on its way over a [`HostLink`]. A run that reads it must hold it until its end.
pub(crate) struct SentTensor {
    source: GpuTensor,
    /// The receiver's buffer, which starts with the tensor once that has [arrived](Self::wait).
    pub(crate) incoming: Arc<Buffer>,
    slot: Mutex<Option<Slot>>,
    idle: Arc<Mutex<Vec<Slot>>>,
    _charge: Charge,
}

impl SentTensor {
    pub(crate) fn len(&self) -> usize {
        self.source.buffer.len()
    }

    /// Waits for the sender's copy.
    pub(crate) fn wait(&self) -> ferrule_runtime::Result<()> {
        let outcome = self.slot.lock().as_mut().map_or(Ok(()), |slot| slot.fence.wait());
        outcome.map_err(|error| self.source.context.report(error))
    }
}

impl DeviceTensor for SentTensor {
    fn dtype(&self) -> DType {
        self.source.dtype
    }

    fn shape(&self) -> &Shape {
        &self.source.shape
    }

    fn download(&self) -> ferrule_runtime::Result<Tensor> {
        self.source.download()
    }
}

impl Drop for SentTensor {
    fn drop(&mut self) {
        let has_arrived = self.wait().is_ok();
        let mut idle = self.idle.lock();
        if has_arrived && idle.len() < MAX_IDLE_SLOTS {
            idle.extend(self.slot.get_mut().take());
        }
    }
}
