//! The caller's memory for some outputs of a call.

use std::ops::Range;

use ferrule_api::graph::Port;
use ferrule_api::runtime::Data;
use ferrule_api::{Outputs, Session};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays;
use crate::buffer::Buffer;
use crate::errors::{self, InputError};

struct Target {
    output: String,
    buffer: Buffer,
    /// Whether the run itself writes to the buffer. Otherwise the output is copied there afterwards.
    is_direct: bool,
}

#[derive(Default)]
pub(crate) struct Targets {
    targets: Vec<Target>,
    /// The addresses of the inputs in host memory.
    inputs: Vec<Range<usize>>,
}

impl Targets {
    /// `buffers` has one for some of the `ports`. A run writes only to those that no input or other output shares, and to
    /// none without `may_be_direct`.
    pub(crate) fn new(
        buffers: &Bound<'_, PyDict>,
        ports: &[&Port],
        inputs: &[(String, Data)],
        may_be_direct: bool,
    ) -> PyResult<Self> {
        let mut own = Self::default();
        for (_, data) in inputs {
            if let Data::Host(tensor) = data {
                let bytes = tensor.bytes().as_ptr_range();
                own.inputs.push(bytes.start.addr()..bytes.end.addr());
            }
        }
        for port in ports {
            let Some(buffer) = buffers.get_item(&port.name)? else { continue };
            let buffer = buffer.cast::<Buffer>()?.get().clone();
            let fits = !port.sequence && port.keys.is_none() && port.dtype.is_none_or(|dtype| dtype == buffer.dtype);
            if !fits {
                return Err(InputError::new_err(format!("output {:?} is {port}, not {}", port.name, buffer.dtype)));
            }
            if !buffer.is_writable() {
                return Err(InputError::new_err(format!("output {:?} is bound to read-only memory", port.name)));
            }
            let earlier = own.targets.iter().map(|target| target.buffer.addresses());
            let is_direct = may_be_direct && !buffer.overlaps(earlier.chain(own.inputs.iter().cloned()));
            own.targets.push(Target { output: port.name.clone(), buffer, is_direct });
        }
        Ok(own)
    }

    pub(crate) fn has_direct(&self) -> bool {
        self.targets.iter().any(|target| target.is_direct)
    }

    pub(crate) fn is_direct(&self, output: &str) -> bool {
        self.targets.iter().any(|target| target.is_direct && target.output == output)
    }

    /// Runs the session into the direct targets.
    pub(crate) fn run(&self, session: &Session, inputs: Vec<(String, Data)>) -> ferrule_api::Result<Outputs<Data>> {
        let direct = || self.targets.iter().filter(|target| target.is_direct);
        let buffers: Vec<&Buffer> = direct().map(|target| &target.buffer).collect();
        Buffer::write_with(&buffers, &self.inputs, |bytes| {
            let named: Vec<_> = direct().map(|target| target.output.as_str()).zip(bytes).collect();
            session.run_into(inputs, named)
        })
    }

    /// Checks the results of the `ports` against their targets, and copies those that are not there yet.
    pub(crate) fn fill(&self, ports: &[&Port], results: &mut [Vec<Data>]) -> PyResult<()> {
        if self.targets.iter().any(|target| !target.is_direct) {
            // A result may be an input itself, which one of the copies is about to overwrite.
            for tensors in results.iter_mut() {
                let owned = std::mem::take(tensors).into_iter().map(arrays::owned_data);
                *tensors = owned.collect::<Result<_, _>>().map_err(errors::of_call)?;
            }
        }
        for (port, tensors) in ports.iter().zip(results) {
            let Some(Target { buffer, is_direct, .. }) = self.targets.iter().find(|own| own.output == port.name) else {
                continue;
            };
            let data = match tensors.pop() {
                Some(data) if data.dtype() == buffer.dtype && *data.shape() == buffer.shape => data,
                other => {
                    let result = other.map_or("empty".into(), |data| format!("{} {}", data.dtype(), data.shape()));
                    let bound = format!("{} {}", buffer.dtype, buffer.shape);
                    return Err(InputError::new_err(format!(
                        "output {:?} is {result}, but is bound to {bound}",
                        port.name
                    )));
                }
            };
            if !is_direct {
                buffer.store(&data.to_host().map_err(errors::of_call)?)?;
            }
        }
        Ok(())
    }
}
