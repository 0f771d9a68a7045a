//! Outputs that take the place of inputs. Addresses are recorded, so a plan is recorded again for another caller's state.

use std::sync::Arc;

use ferrule_runtime::{Call, Data};

use crate::context::Fault;
use crate::driver::{Buffer, Device, Location};
use crate::executable::Compiled;
use crate::resident::Resident;

/// A buffer of the caller's that kernels use as an input and as an output.
pub(crate) struct Link {
    pub(super) input: usize,
    pub(super) output: usize,
    /// The first step of the schedule that changes it.
    pub(super) step: usize,
    buffer: Arc<Buffer>,
}

impl Link {
    /// The links of a call, and its inputs with the linked ones on the device.
    pub(super) fn all(compiled: &Compiled, call: &Call<'_>) -> Result<(Vec<Self>, Vec<Data>), Fault> {
        let (mut links, mut inputs, context) = (Vec::new(), call.inputs.to_vec(), &compiled.context);
        for (output, input) in call.replacements() {
            let Some(step) = compiled.schedule.overwrites(output, input) else { continue };
            let buffer = match inputs[input].downcast::<Resident>().filter(|own| own.buffer.is_on(&context.device)) {
                Some(resident) => resident.buffer.clone(),
                None => {
                    let resident = Resident::upload(context, &inputs[input].to_host()?)?;
                    let buffer = resident.buffer.clone();
                    inputs[input] = resident.into();
                    buffer
                }
            };
            links.push(Self { input, output, step, buffer });
        }
        Ok((links, inputs))
    }

    pub(super) fn buffer_or_new(link: Option<&Self>, device: &Arc<Device>, bytes: usize) -> Result<Arc<Buffer>, Fault> {
        match link {
            Some(link) if link.buffer.len() == bytes => Ok(link.buffer.clone()),
            Some(link) => {
                let wrong = format!("an input has {} bytes, but the plan was bound for {bytes}", link.buffer.len());
                Err(ferrule_runtime::Error::Input(wrong).into())
            }
            None => Ok(Arc::new(Buffer::new(device, bytes, Location::Device)?)),
        }
    }
}

impl PartialEq for Link {
    fn eq(&self, other: &Self) -> bool {
        (self.input, self.output) == (other.input, other.output) && Arc::ptr_eq(&self.buffer, &other.buffer)
    }
}
