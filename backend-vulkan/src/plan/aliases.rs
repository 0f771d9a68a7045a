//! In-place updates: outputs that are written into the buffer of an input, such as a KV cache or an optimiser's state.

use ferrule_runtime::{Call, Data};

use super::io::Output;
use crate::context::Failure;
use crate::executable::CompiledGraph;
use crate::tensor::GpuTensor;

/// A buffer of the caller's that kernels use as an input and as an output.
#[derive(Clone, PartialEq)]
pub(super) struct Alias {
    pub(super) input: usize,
    pub(super) output: usize,
    /// The first step of the schedule that changes what the input holds, or the number of steps if none does.
    pub(super) step: usize,
}

impl Alias {
    /// The aliases of a call, and its inputs with the aliased ones uploaded to the device.
    pub(super) fn all(
        compiled: &CompiledGraph,
        call: &Call<'_>,
        outputs: &[Output],
    ) -> Result<(Vec<Self>, Vec<Data>), Failure> {
        let mut aliases = Vec::new();
        let mut inputs = call.inputs.to_vec();
        let context = &compiled.context;
        for (output, input) in call.replacements() {
            let Some(step) = compiled.schedule.overwrites(output, input) else { continue };
            if *inputs[input].shape() != outputs[output].shape {
                continue;
            }
            if !inputs[input].downcast::<GpuTensor>().is_some_and(|tensor| tensor.buffer.is_on(&context.device)) {
                inputs[input] = GpuTensor::upload(context, &inputs[input].to_host()?)?.into();
            }
            aliases.push(Self { input, output, step });
        }
        Ok((aliases, inputs))
    }
}
