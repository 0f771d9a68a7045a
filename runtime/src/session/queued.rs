//! Calls that do not wait for the device, and calls that write to the caller's memory.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_graph::Shape;

use super::RunOptions;
use super::plans::{BoundPlan, IdlePlans};
use super::random::LazyRandomState;
use crate::data::Delivered;
use crate::{Data, Error, Outputs, Result, Session};

/// How the last segment of a call hands over its results.
#[derive(Default)]
pub(crate) enum Delivery<'a> {
    /// It returns them when it has ended.
    #[default]
    Return,
    /// It is submitted, and left here.
    Queue(&'a mut Option<InFlight>),
    /// It may write each output to the buffer at its position.
    Buffers(Vec<Option<&'a mut [u8]>>),
}

/// A plan whose run is in its device's queue. It is idle again once that has ended.
pub(crate) struct InFlight {
    pub(super) bound: Option<BoundPlan>,
    pub(super) idle: Arc<IdlePlans>,
}

impl InFlight {
    fn wait(&mut self) -> Result<()> {
        let Some(mut bound) = self.bound.take() else { return Ok(()) };
        let outcome = bound.plan.wait();
        self.idle.insert(bound);
        outcome
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let _nobody_asks = self.wait();
    }
}

/// A call that a device may still be working on. Dropping it waits too.
#[doc(alias("event", "fence", "future"))]
#[must_use = "only `wait` tells whether the call succeeds"]
pub struct Submission {
    outputs: Outputs<Data>,
    in_flight: Option<InFlight>,
}

impl Submission {
    /// The outputs, on their device. They can be inputs of further calls at once, but mean nothing if the call fails.
    pub fn outputs(&self) -> &Outputs<Data> {
        &self.outputs
    }

    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        self.in_flight.iter().flat_map(|own| &own.bound).all(|bound| bound.plan.is_done())
    }

    /// Waits for the call to end.
    pub fn wait(mut self) -> Result<Outputs<Data>> {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.wait()?;
        }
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
        let mut in_flight = None;
        let run_options = RunOptions { keep: &|_| true, queue: Some(&mut in_flight), ..RunOptions::default() };
        let outputs = self.limited(|| self.call(&arguments, run_options))?;
        Ok(Submission { outputs, in_flight })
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
