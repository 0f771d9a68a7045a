//! One run of a partition. Inputs are read where ONNX Runtime has them, and outputs are written there if their shapes
//! are known beforehand.

use std::borrow::Cow;
use std::ops::Range;

use ferrule_api::graph::Port;
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Session, Shape, Tensor};

use super::Partition;
use crate::error::{Error, Result};
use crate::memory::transit::Destination;
use crate::ort::{KernelContext, ValueMut};
use crate::{memory, weights};

/// The inputs of a run, which may lie in ONNX Runtime's memory.
struct Call<'p> {
    arguments: Vec<(Cow<'p, str>, Data)>,
    addresses: Vec<Range<usize>>,
    fits_declaration: bool,
}

impl Call<'_> {
    fn arguments(&self) -> impl Iterator<Item = (&str, Data)> {
        self.arguments.iter().map(|(name, data)| (&**name, data.clone()))
    }

    fn add_sequence(&mut self, port: &Port, items: Option<Vec<Tensor>>) -> Result<()> {
        // A session would take it for an empty optional.
        if port.optional && items.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid(format!("the optional {:?} cannot hold an empty sequence", port.name)));
        }
        for (index, item) in items.into_iter().flatten().enumerate() {
            self.arguments.push((port.item(index).into(), item.into()));
        }
        Ok(())
    }
}

impl Partition {
    pub(crate) fn run(&self, mut context: KernelContext<'_>) -> Result<()> {
        let call = self.read_inputs(&context)?;
        let session = if call.fits_declaration { &self.declared } else { &self.undeclared }.get(&self.target)?;
        let kept = self.outputs_to_keep();
        let shapes = if kept.is_empty() { session.output_shapes(call.arguments())? } else { None };
        let mut outputs;
        if let Some(shapes) = shapes {
            outputs = self.allocate(&mut context, shapes.iter().map(|(_, shape)| shape))?;
            self.run_into(&session, &call, &mut outputs)?;
        } else {
            let results = session.run_keeping(call.arguments(), &kept)?;
            outputs = self.allocate(&mut context, results.iter().map(|(_, data)| data.shape()))?;
            self.store(results.into_vec(), &mut outputs, &call)?;
        }
        if self.target.has_gpu_memory {
            for (destination, output) in self.destinations.iter().zip(&outputs) {
                destination.watch(output.addresses().start);
            }
        }
        self.report_fallback(&session);
        Ok(())
    }

    /// Those that are to stay on the GPU.
    fn outputs_to_keep(&self) -> Vec<&str> {
        let stays = |(_, destination): &(&String, &Destination)| self.target.has_gpu_memory && !destination.is_host();
        self.outputs.iter().zip(&self.destinations).filter(stays).map(|(name, _)| name.as_str()).collect()
    }

    fn read_inputs(&self, context: &KernelContext<'_>) -> Result<Call<'_>> {
        let mut call = Call { arguments: Vec::new(), addresses: Vec::new(), fits_declaration: true };
        for input in &self.inputs {
            if input.port.sequence {
                call.add_sequence(&input.port, context.sequence(input.position)?)?;
                continue;
            }
            let Some(value) = context.input(input.position)? else { continue };
            // SAFETY: a session keeps no input after a call, given `LentInputs`. If an output overlaps an input, it is
            // written only once nothing reads that any more.
            let data = unsafe { if self.target.has_gpu_memory { memory::read(&value)? } else { value.lend()?.into() } };
            if !input.is_default(&data)? {
                call.fits_declaration &= input.fits(&data);
                call.addresses.push(value.addresses());
                call.arguments.push((input.port.name.as_str().into(), data));
            }
        }
        Ok(call)
    }

    fn allocate<'r, 's>(
        &self,
        context: &mut KernelContext<'r>,
        shapes: impl ExactSizeIterator<Item = &'s Shape>,
    ) -> Result<Vec<ValueMut<'r>>> {
        if shapes.len() != self.outputs.len() {
            return Err(Error::failure(format!("there are {} results for {:?}", shapes.len(), self.outputs)));
        }
        shapes.enumerate().map(|(position, shape)| context.output(position, shape)).collect()
    }

    fn run_into(&self, session: &Session, call: &Call<'_>, outputs: &mut [ValueMut<'_>]) -> Result<()> {
        if overlap(outputs, &call.addresses) || outputs.iter().any(|output| output.dtype == DType::String) {
            return self.store(session.run_keeping(call.arguments(), &[])?.into_vec(), outputs, call);
        }
        if self.target.has_gpu_memory {
            for output in outputs.iter() {
                memory::vacate(&output.addresses())?;
            }
        }
        // SAFETY: no output overlaps an input or another output.
        let buffers = outputs.iter_mut().map(|output| unsafe { output.bytes_mut() });
        let results = session.run_into(call.arguments(), self.outputs.iter().map(String::as_str).zip(buffers))?;
        for (output, (_, result)) in outputs.iter().zip(results.iter()) {
            output.check_holds(result.dtype(), result.shape())?;
        }
        Ok(())
    }

    fn store(&self, mut results: Vec<Data>, outputs: &mut [ValueMut<'_>], call: &Call<'_>) -> Result<()> {
        // A result may be a view of an input, which an earlier output would overwrite.
        if overlap(outputs, &call.addresses) {
            for result in &mut results {
                if let Data::Host(tensor) = result {
                    *tensor = weights::copy(tensor)?;
                }
            }
        }
        for (output, result) in outputs.iter_mut().zip(results) {
            if self.target.has_gpu_memory {
                memory::write(output, result, &self.target.backends[0])?;
            } else {
                output.write(&result.to_host()?)?;
            }
        }
        Ok(())
    }
}

/// Whether an output shares memory with an input or with another output, as a caller may bind them.
fn overlap(outputs: &[ValueMut<'_>], inputs: &[Range<usize>]) -> bool {
    let mut written: Vec<_> = outputs.iter().map(|output| output.addresses()).filter(|own| !own.is_empty()).collect();
    written.sort_by_key(|range| range.start);
    let is_written = |input: &Range<usize>| {
        let next = written.partition_point(|range| range.end <= input.start);
        written.get(next).is_some_and(|range| range.start < input.end)
    };
    written.windows(2).any(|pair| pair[0].end > pair[1].start) || inputs.iter().any(is_written)
}
