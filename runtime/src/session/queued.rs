//! Calls that do not wait for the device, and calls that write to the caller's memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ferrule_graph::Shape;

use super::RunOptions;
use super::plans::{BoundPlan, IdlePlans};
use super::random::LazyRandomState;
use crate::data::Delivered;
use crate::{Data, Error, Outputs, Result, Session};

/// The host runs ahead of a device by at most so many segments, or so many bytes of their outputs, which they keep alive.
const MAX_QUEUED_RUNS: usize = 16;
const MAX_QUEUED_BYTES: usize = 4 << 20;

/// How the last segment of a call hands over its results.
#[derive(Default)]
pub(crate) enum Delivery<'a> {
    /// It returns them when it has ended.
    #[default]
    Return,
    /// It is submitted, and left here.
    Queue(&'a mut Queue),
    /// It may write each output to the buffer at its position.
    Buffers(Vec<Option<&'a mut [u8]>>),
}

/// A plan whose run is in its device's queue. It is idle again once that has ended.
pub(super) struct InFlight {
    pub(super) bound: BoundPlan,
    pub(super) idle: Arc<IdlePlans>,
    pub(super) output_bytes: usize,
}

/// The runs of one call that have not been waited for, the oldest first. Dropping it waits too.
#[derive(Default)]
pub(crate) struct Queue(VecDeque<InFlight>);

impl Queue {
    pub(super) fn push(&mut self, run: InFlight) {
        self.0.push_back(run);
    }

    pub(super) fn is_done(&self) -> bool {
        self.0.iter().all(|run| run.bound.plan.is_done())
    }

    /// Waits for all runs, and gives the first error.
    pub(super) fn wait(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while !self.0.is_empty() {
            outcome = outcome.and(self.wait_for_oldest());
        }
        outcome
    }

    /// Waits until there is room for another run. The latest is left, so that the device stays busy.
    pub(super) fn make_room(&mut self) -> Result<()> {
        let bytes = |runs: &VecDeque<InFlight>| runs.iter().map(|run| run.output_bytes).sum::<usize>();
        while self.0.len() > 1 && (self.0.len() >= MAX_QUEUED_RUNS || bytes(&self.0) > MAX_QUEUED_BYTES) {
            self.wait_for_oldest()?;
        }
        Ok(())
    }

    fn wait_for_oldest(&mut self) -> Result<()> {
        let Some(InFlight { mut bound, idle, .. }) = self.0.pop_front() else { return Ok(()) };
        let outcome = bound.plan.wait();
        idle.insert(bound);
        outcome
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _nobody_asks = self.wait();
    }
}

/// A call that a device may still be working on. Dropping it waits too.
#[doc(alias("event", "fence", "future"))]
#[must_use = "only `wait` tells whether the call succeeds"]
pub struct Submission {
    outputs: Outputs<Data>,
    queue: Queue,
}

impl Submission {
    /// The outputs, on their device. They can be inputs of further calls at once, but mean nothing if the call fails.
    pub fn outputs(&self) -> &Outputs<Data> {
        &self.outputs
    }

    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        self.queue.is_done()
    }

    /// Waits for the call to end.
    pub fn wait(mut self) -> Result<Outputs<Data>> {
        self.queue.wait()?;
        Ok(self.outputs)
    }
}

impl Session {
    /// Queues a call, so that the host can prepare the next one while a GPU works. All outputs stay on their device.
    ///
    /// It still waits wherever the host must decide something, and for all but the end of a run that is so long that it
    /// must be open to interrupts. On the CPU, the call has ended when this returns.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use ferrule_runtime::graph::{Builder, DType, Tensor};
    /// use ferrule_runtime::{Backend, Options, Reference, Session};
    ///
    /// let g = Builder::new();
    /// g.output("y", (g.input("x", DType::I32, [1])? * 2)?)?;
    /// let session = Session::new(g.finish(), [Arc::new(Reference) as Arc<dyn Backend>], Options::default())?;
    ///
    /// let first = session.submit([("x", Tensor::vector(vec![3]))])?;
    /// let second = session.submit([("x", first.outputs()["y"].clone())])?;
    /// first.wait()?;
    /// assert_eq!(second.wait()?["y"].to_host()?, Tensor::vector(vec![12]));
    /// # Ok::<(), ferrule_runtime::Error>(())
    /// ```
    pub fn submit(&self, inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Result<Submission> {
        let arguments = self.interface.arrange(inputs)?;
        let mut queue = Queue::default();
        let run_options = RunOptions { keep: &|_| true, queue: Some(&mut queue), ..RunOptions::default() };
        let outputs = self.limited(|| self.call(&arguments, run_options))?;
        Ok(Submission { outputs, queue })
    }

    /// The shapes that the outputs will have for these inputs, to size the buffers of [`run_into`](Self::run_into).
    /// `None` if only the run can tell: a size may depend on data or on random numbers, or the inputs need a variant
    /// that is not compiled yet.
    pub fn output_shapes(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Option<Outputs<Shape>>> {
        let arguments = self.interface.arrange(inputs)?;
        // Looking for a variant would use up one of a seeded sequence of calls.
        if self.signature().is_random {
            return Ok(None);
        }
        let Some(call) = self.find(&arguments, &LazyRandomState::new(self), &[]) else { return Ok(None) };
        let shapes = call.compiled.variant.output_shapes(&call.sizes);
        Ok(shapes.map(|shapes| Outputs::new(call.compiled.outputs.clone(), shapes)))
    }

    /// Like [`run`](Self::run), but the outputs that are named in `buffers` go to the start of that memory, where
    /// possible without a copy. Their entries in the result give only a type and a shape.
    ///
    /// # Errors
    /// If a buffer is too small, the error gives the size that it needs. After any error the buffers hold anything.
    pub fn run_into<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
        buffers: impl IntoIterator<Item = (&'a str, &'a mut [u8])>,
    ) -> Result<Outputs<Data>> {
        let arguments = self.interface.arrange(inputs)?;
        let mut buffers: HashMap<&str, &mut [u8]> = buffers.into_iter().collect();
        for name in buffers.keys() {
            self.interface.output(name)?;
        }
        let lent = buffers.iter_mut().map(|(name, buffer)| (*name, &mut **buffer)).collect();
        let outputs = self.limited(|| self.call(&arguments, RunOptions { buffers: lent, ..RunOptions::default() }))?;
        outputs.try_map(|name, data| match buffers.get_mut(name) {
            Some(buffer) if data.downcast::<Delivered>().is_none() => {
                let tensor = data.to_host()?;
                let needed = tensor.bytes().len();
                let len = buffer.len();
                let too_small =
                    || Error::Input(format!("output {name:?} needs {needed} bytes, but its buffer has {len}"));
                buffer.get_mut(..needed).ok_or_else(too_small)?.copy_from_slice(tensor.bytes());
                Ok(Data::delivered(data.dtype(), data.shape()))
            }
            _ => Ok(data.clone()),
        })
    }
}
