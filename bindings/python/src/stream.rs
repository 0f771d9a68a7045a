//! A series of runs whose state stays on the device.

use ferrule_api::inputs;
use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::sync::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList};

use crate::errors::{self, InputError};
use crate::fork::Maker;
use crate::interrupt::{self, Interrupt, interruptible, watched};
use crate::outputs::{self, Form};
use crate::value::Value;
use crate::{arrays, feeds, reports};

#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Stream {
    /// Empty while a call has it.
    stream: Mutex<Option<ferrule_api::Stream>>,
    kept: Vec<String>,
    maker: Maker,
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.maker.leak_in_a_child(&*self.stream.lock());
    }
}

impl Stream {
    pub(crate) fn new(
        session: &ferrule_api::Session,
        ties: &[(String, String)],
        kept: Vec<String>,
        maker: Maker,
    ) -> ferrule_api::Result<Self> {
        let mut stream = ferrule_api::Stream::new(session, ties)?;
        for output in &kept {
            stream = stream.keeping(output)?;
        }
        Ok(Self { stream: Mutex::new(Some(stream)), kept, maker })
    }

    /// Waiting for another call could take for ever, since a signal's handler runs within the call that it interrupts.
    fn with<T>(&self, work: impl FnOnce(&mut ferrule_api::Stream) -> PyResult<T>) -> PyResult<T> {
        self.maker.check()?;
        let taken = self.stream.lock().take();
        let mut stream = taken.ok_or_else(|| InputError::new_err("the stream is in the middle of another call"))?;
        let result = work(&mut stream);
        *self.stream.lock() = Some(stream);
        result
    }
}

#[pymethods]
impl Stream {
    /// Runs one step, and gives the outputs called `names`. `events` gains those of a profile.
    fn run<'py>(
        &self,
        names: Vec<PyBackedStr>,
        feeds: &Bound<'py, PyDict>,
        cancel: Option<&Bound<'py, Interrupt>>,
        timeout: Option<f64>,
        events: Option<&Bound<'py, PyList>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = feeds.py();
        let interrupts = interrupt::of_call(cancel, timeout)?;
        let is_profiled = events.is_some();
        self.with(|stream| {
            let session = stream.session().clone();
            let ports = if names.is_empty() { Vec::new() } else { outputs::select(session.signature(), &names)? };
            let given = feeds::inputs(session.signature(), feeds)?;
            let (results, profile) = interruptible(py, errors::of_call, || {
                let inputs = complete(stream, given)?;
                let (outputs, profile) = watched(&interrupts, || step(stream, inputs, is_profiled))?;
                let tensors =
                    ports.iter().map(|port| outputs::tensors_of(port, &outputs, self.kept.contains(&port.name)));
                Ok((tensors.collect::<Result<Vec<_>, _>>()?, profile))
            })?;
            reports::add_events(events, profile)?;
            let mut objects = Vec::new();
            for (port, tensors) in ports.iter().zip(results) {
                let form = if self.kept.contains(&port.name) { Form::Value(self.maker) } else { Form::Array };
                objects.push(outputs::to_python(py, port, tensors, form)?);
            }
            Ok(objects)
        })
    }

    /// The value of each state input that has one.
    fn state(&self) -> PyResult<Vec<(String, Value)>> {
        self.with(|stream| {
            let held = stream.state().filter_map(|(input, data)| Some((input, data?)));
            held.map(|(input, data)| Ok((input.to_owned(), Value::new(data.clone(), self.maker)?))).collect()
        })
    }

    fn rewind(&self, py: Python<'_>, positions: usize) -> PyResult<()> {
        self.with(|stream| py.detach(|| stream.rewind(positions)).map_err(errors::of_call))
    }

    fn reset(&self) -> PyResult<()> {
        self.with(|stream| {
            stream.reset();
            Ok(())
        })
    }

    fn copy(&self) -> PyResult<Self> {
        self.with(|stream| {
            Ok(Self { stream: Mutex::new(Some(stream.clone())), kept: self.kept.clone(), maker: self.maker })
        })
    }
}

/// Runs a step, and profiles it if asked to.
pub(crate) fn step(
    stream: &mut ferrule_api::Stream,
    inputs: Vec<(String, Data)>,
    is_profiled: bool,
) -> ferrule_api::Result<(ferrule_api::Outputs<Data>, Option<ferrule_api::runtime::Profile>)> {
    if !is_profiled {
        return Ok((stream.run(inputs)?, None));
    }
    let (outputs, profile) = stream.profile(inputs)?;
    Ok((outputs, Some(profile)))
}

/// Copies of the inputs that the step takes, since any may become state, and zeros for the state that has no value yet.
fn complete(stream: &ferrule_api::Stream, given: Vec<(String, Data)>) -> ferrule_api::Result<Vec<(String, Data)>> {
    let mut inputs = Vec::new();
    for (name, data) in given {
        if !stream.state().any(|(input, value)| input == name && value.is_some()) {
            inputs.push((name, arrays::owned_data(data)?));
        }
    }
    let is_given = |input: &str| inputs.iter().any(|(name, _)| name == input);
    if stream.state().any(|(input, value)| value.is_none() && !is_given(input)) {
        let on_host = inputs.iter().map(|(name, data)| Ok((name.clone(), data.to_host()?)));
        let all = inputs::with_initial_state(stream, on_host.collect::<ferrule_api::Result<_>>()?)?;
        let count = inputs.len();
        inputs.extend(all.into_iter().skip(count).map(|(name, tensor)| (name, tensor.into())));
    }
    Ok(inputs)
}
