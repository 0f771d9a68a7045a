//! The ways into and out of a plan.

use std::sync::Arc;

use ferrule_runtime::Data;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{Bytes, HostBuffer};

use super::links::Link;
use crate::context::{Context, Fault};
use crate::driver::{Buffer, Device, Location};
use crate::resident::Resident;

/// An output of this many bytes is not copied out of its staging buffer: the caller's tensor borrows the buffer.
const LEAST_LENT_BYTES: usize = 32 << 10;
/// Bounds the pinned memory that a caller who keeps all outputs can hold. Beyond it outputs are copied.
const MOST_LENT: usize = 3;
/// The bytes that are worth a thread of their own to copy, and the threads beyond which memory is no faster.
const THREAD_BYTES: usize = 2 << 20;
const MOST_THREADS: usize = 6;

pub(super) struct Input {
    /// What the kernels read.
    pub(super) buffer: Arc<Buffer>,
    /// Made when the first tensor comes from the host.
    staging: Option<Buffer>,
}

impl Input {
    pub(super) fn new(device: &Arc<Device>, bytes: usize, link: Option<&Link>) -> Result<Self, Fault> {
        Ok(Self { buffer: Link::buffer_or_new(link, device, bytes)?, staging: None })
    }

    /// Puts `data` where the device can copy it from, and returns both ends of that copy.
    pub(super) fn stage<'a>(&'a mut self, device: &Arc<Device>, data: &'a Data) -> Result<[&'a Buffer; 2], Fault> {
        if let Some(resident) = data.downcast::<Resident>().filter(|resident| resident.buffer.is_on(device)) {
            self.check(resident.buffer.len())?;
            return Ok([&resident.buffer, &self.buffer]);
        }
        let tensor = data.to_host()?;
        self.check(tensor.bytes().len())?;
        let staging = match self.staging.take() {
            Some(staging) => self.staging.insert(staging),
            None => self.staging.insert(Buffer::new(device, self.buffer.len(), Location::Host)?),
        };
        copy(tensor.bytes(), staging.bytes_mut());
        Ok([staging, &self.buffer])
    }

    fn check(&self, bytes: usize) -> ferrule_runtime::Result<()> {
        let wrong = || format!("an input has {bytes} bytes, but the plan was bound for {}", self.buffer.len());
        if bytes == self.buffer.len() { Ok(()) } else { Err(ferrule_runtime::Error::Input(wrong())) }
    }
}

pub(super) struct Output {
    /// What the kernels write.
    pub(super) buffer: Arc<Buffer>,
    /// Whether that is the caller's own, so that nothing is copied.
    is_linked: bool,
    dtype: DType,
    shape: Shape,
    staging: Vec<Arc<Buffer>>,
}

/// Where one run copies an output to.
pub(super) enum Destination {
    Kept(Arc<Buffer>),
    /// The staging buffer of this number.
    Staged(usize),
}

impl Output {
    pub(super) fn new(device: &Arc<Device>, dtype: DType, shape: Shape, link: Option<&Link>) -> Result<Self, Fault> {
        let buffer = Link::buffer_or_new(link, device, Tensor::bytes_needed(dtype, &shape)?)?;
        Ok(Self { buffer, is_linked: link.is_some(), dtype, shape, staging: Vec::new() })
    }

    /// A place that nothing else refers to.
    pub(super) fn destination(&mut self, device: &Arc<Device>, keep: bool) -> Result<Destination, Fault> {
        if self.is_linked {
            return Ok(Destination::Kept(self.buffer.clone()));
        }
        if keep {
            return Ok(Destination::Kept(Arc::new(Buffer::new(device, self.buffer.len(), Location::Device)?)));
        }
        let free = self.staging.iter_mut().position(|staging| Arc::get_mut(staging).is_some());
        if free.is_none() {
            self.staging.push(Arc::new(Buffer::new(device, self.buffer.len(), Location::Host)?));
        }
        Ok(Destination::Staged(free.unwrap_or(self.staging.len() - 1)))
    }

    /// Both ends of the copy to `destination`.
    pub(super) fn ends<'a>(&'a self, destination: &'a Destination) -> [&'a Buffer; 2] {
        match destination {
            Destination::Kept(buffer) => [&self.buffer, buffer],
            Destination::Staged(number) => [&self.buffer, &self.staging[*number]],
        }
    }

    /// The result, once it has been copied to `destination`.
    pub(super) fn deliver(&self, context: &Arc<Context>, destination: Destination) -> Result<Data, Fault> {
        let (dtype, shape) = (self.dtype, self.shape.clone());
        Ok(match destination {
            Destination::Kept(buffer) => Resident { context: context.clone(), buffer, dtype, shape }.into(),
            Destination::Staged(number) if number < MOST_LENT && self.buffer.len() >= LEAST_LENT_BYTES => {
                Tensor::from_bytes(dtype, shape, Bytes::from_owner(Loan(self.staging[number].clone())))?.into()
            }
            Destination::Staged(number) => {
                let mut bytes = HostBuffer::zeroed(self.buffer.len())?;
                copy(self.staging[number].bytes(), &mut bytes);
                Tensor::from_buffer(dtype, shape, bytes)?.into()
            }
        })
    }
}

struct Loan(Arc<Buffer>);

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// One core copies at a fraction of the speed of the bus, so large copies are shared out.
fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < 2 * THREAD_BYTES {
        return to.copy_from_slice(from);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let pieces = parking_lot::Mutex::new(from.chunks(THREAD_BYTES / 4).zip(to.chunks_mut(THREAD_BYTES / 4)));
    let next = || pieces.lock().next();
    let work = || std::iter::from_fn(next).for_each(|(from, to)| to.copy_from_slice(from));
    std::thread::scope(|scope| {
        // A helper that cannot start leaves its share to the others.
        (1..threads.min(from.len() / THREAD_BYTES))
            .for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
}
