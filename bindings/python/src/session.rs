//! A compiled model, and the conversion of a call's inputs and outputs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process;
use std::sync::Arc;

use ferrule_api::graph::Port;
use ferrule_api::runtime::{Data, DeviceKind};
use ferrule_api::{DType, Model, Outputs, measure};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList, PyMapping, PyTuple};

use crate::arrays::{self, CopyingSource};
use crate::errors::{self, DeviceError, InputError};
use crate::interrupt::{self, Interrupt, interruptible, watched};
use crate::reports::{self, Device};
use crate::settings::Settings;
use crate::value::Value;

#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Session {
    compiled: Arc<ferrule_api::Session>,
    model: Model,
    /// The process that made it. A forked child has none of its threads, and only a single CPU device works without
    /// them.
    process: u32,
    survives_a_fork: bool,
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.process != process::id() {
            std::mem::forget(self.compiled.clone());
        }
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let options = settings.options()?;
        let backends = py.detach(|| settings.backends())?;
        interruptible(py, errors::of_model, || {
            let model = settings.model()?;
            let compiled = ferrule_api::Session::new(CopyingSource(model.clone()), backends, options)?;
            let survives_a_fork = compiled.backends().iter().all(|backend| backend.device().kind == DeviceKind::Cpu);
            Ok(Self { compiled: Arc::new(compiled), model, process: process::id(), survives_a_fork })
        })
    }

    /// Gives the outputs called `names`, or all if there are none. Those in `keep` stay on the device.
    fn run<'py>(
        &self,
        names: Vec<PyBackedStr>,
        feeds: &Bound<'py, PyDict>,
        keep: Vec<PyBackedStr>,
        cancel: Option<&Bound<'py, Interrupt>>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.check_process()?;
        let py = feeds.py();
        let ports = &self.compiled.signature().outputs;
        let inputs = self.inputs(feeds)?;
        let wanted: Vec<&Port> = if names.is_empty() {
            ports.iter().collect()
        } else {
            names.iter().map(|name| self.output(name)).collect::<PyResult<_>>()?
        };
        // Outputs that were not asked for need not be downloaded.
        let unwanted = ports.iter().filter(|port| !names.is_empty() && !port.sequence && !contains(&names, &port.name));
        let on_device: Vec<_> = keep.iter().map(|name| &**name).chain(unwanted.map(|port| &*port.name)).collect();
        let deadline = timeout.map(interrupt::timeout).transpose()?.map(ferrule_api::Interrupt::after);
        let interrupts = [deadline, cancel.map(|cancel| cancel.get().0.clone())];
        let results = interruptible(py, errors::of_call, || {
            let inputs = inputs.iter().map(|(name, data)| (name, data.clone()));
            let outputs = watched(&interrupts, || self.compiled.run_keeping(inputs, &on_device))?;
            wanted
                .iter()
                .map(|port| tensors_of(port, &outputs, contains(&keep, &port.name)))
                .collect::<Result<Vec<_>, _>>()
        })?;

        let to_python = |(port, mut tensors): (&&Port, Vec<Data>)| {
            let convert = |data: Data| match data {
                Data::Host(tensor) if !contains(&keep, &port.name) => {
                    let array = arrays::to_array(py, tensor)?;
                    let Some(keys) = &port.keys else { return Ok(array) };
                    arrays::helper(py, "maps")?.call1((array, arrays::to_array(py, keys.clone())?))
                }
                kept => Value::new(kept)?.into_bound_py_any(py),
            };
            if port.sequence && !(port.optional && tensors.is_empty()) {
                tensors.into_iter().map(convert).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
            } else {
                tensors.pop().map(convert).transpose()?.into_bound_py_any(py)
            }
        };
        wanted.iter().zip(results).map(to_python).collect()
    }

    fn upload(&self, array: &Bound<'_, PyAny>) -> PyResult<Value> {
        self.check_process()?;
        let tensor = arrays::borrow(array, || None)?;
        // The runtime unpacks storage types on the host, and strings stay there.
        let upload = || {
            if !DType::ARITHMETIC.contains(&tensor.dtype()) {
                Ok((&tensor).into())
            } else {
                self.compiled.backends()[0].upload(&tensor)
            }
        };
        Value::new(array.py().detach(upload).map_err(errors::of_call)?)
    }

    fn profile(&self, feeds: &Bound<'_, PyDict>) -> PyResult<reports::Profile> {
        self.check_process()?;
        let inputs = self.inputs(feeds)?;
        interruptible(feeds.py(), errors::of_call, || {
            let on_host = inputs.iter().map(|(name, data)| Ok((name.clone(), data.to_host()?)));
            let on_host = on_host.collect::<ferrule_api::Result<Vec<_>>>()?;
            self.compiled.run(on_host.clone())?;
            Ok(measure::breakdown(&self.compiled, &on_host)?.into())
        })
    }

    fn splits(&self) -> Vec<reports::Split> {
        self.compiled.report().unwrap_or_default().splits.into_iter().map(Into::into).collect()
    }

    fn is_compiled(&self) -> bool {
        self.compiled.report().is_some()
    }

    fn devices(&self) -> Vec<Device> {
        self.compiled.backends().iter().map(|backend| Device::new((backend.device(), backend.memory()))).collect()
    }

    fn ports(&self) -> PyResult<(Vec<reports::Port>, Vec<reports::Port>)> {
        let describe = |ports: &[Port]| ports.iter().map(reports::Port::new).collect::<PyResult<_>>();
        Ok((describe(&self.compiled.signature().inputs)?, describe(&self.compiled.signature().outputs)?))
    }

    fn metadata(&self) -> (&BTreeMap<String, String>, &BTreeMap<String, String>) {
        (&self.model.summary().header, &self.model.summary().properties)
    }

    /// Writes the model in the format that it came in, or as a module if the name ends in `.ferrule`.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        interruptible(py, errors::of_model, || {
            if self.model.is_module() || path.extension().is_some_and(|extension| extension == "ferrule") {
                return self.model.save(&path);
            }
            self.model.check_output(&path)?;
            self.model.save_onnx(&path)
        })
    }
}

impl Session {
    fn check_process(&self) -> PyResult<()> {
        let advice = "a session on a GPU or on several devices does not survive a fork: start processes with \"spawn\"";
        if self.survives_a_fork || self.process == process::id() { Ok(()) } else { Err(DeviceError::new_err(advice)) }
    }

    fn output(&self, name: &str) -> PyResult<&Port> {
        let ports = &self.compiled.signature().outputs;
        ports.iter().find(|port| port.name == name).ok_or_else(|| {
            let known: Vec<_> = ports.iter().map(|port| &port.name).collect();
            InputError::new_err(format!("the model has no output {name:?}; its outputs are {known:?}"))
        })
    }

    /// The feeds as named tensors. A list for a sequence is its items, and `None` is no input.
    fn inputs(&self, feeds: &Bound<'_, PyDict>) -> PyResult<Vec<(String, Data)>> {
        let mut inputs = Vec::with_capacity(feeds.len());
        for (name, value) in feeds.iter().filter(|(_, value)| !value.is_none()) {
            let name: String =
                name.extract().map_err(|_| InputError::new_err(format!("the name {name} is not a string")))?;
            let port = || self.compiled.signature().inputs.iter().find(|port| port.name == name);
            let data = |value: &Bound<'_, PyAny>| match value.cast::<Value>() {
                Ok(value) => Ok(value.get().0.clone()),
                Err(_) => arrays::borrow(value, || port()?.dtype)
                    .map(Data::from)
                    .map_err(|error| name_input(value.py(), &name, error)),
            };
            let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
            if is_list
                && let Some(sequence) = port()
                && sequence.sequence
            {
                for (index, item) in value.try_iter()?.enumerate() {
                    inputs.push((sequence.item(index), data(&item?)?));
                }
            } else if value.cast::<PyMapping>().is_ok()
                && let Some(Port { keys: Some(keys), dtype, .. }) = port()
            {
                let keys = arrays::to_array(value.py(), keys.clone())?;
                let values =
                    arrays::helper(value.py(), "map_values")?.call1((&value, keys, *dtype == Some(DType::String)))?;
                let data = data(&values)?;
                inputs.push((name, data));
            } else {
                let data = data(&value)?;
                inputs.push((name, data));
            }
        }
        Ok(inputs)
    }
}

fn contains(names: &[PyBackedStr], name: &str) -> bool {
    names.iter().any(|listed| listed == name)
}

/// A sequence's items, or else one tensor, or none of an empty optional.
fn tensors_of(port: &Port, outputs: &Outputs<Data>, is_kept: bool) -> ferrule_api::Result<Vec<Data>> {
    let mut tensors: Vec<&Data> = outputs.get(&port.name).into_iter().collect();
    if port.sequence {
        tensors.extend((0..).map_while(|index| outputs.get(&port.item(index))));
    }
    tensors.into_iter().map(|data| Ok(if is_kept { data.clone() } else { data.to_host()?.into() })).collect()
}

/// Names the input in an error about a value that cannot be converted.
fn name_input(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let is_bad_value = error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyOverflowError>(py);
    if is_bad_value { InputError::new_err(format!("input {name:?}: {}", error.value(py))) } else { error }
}
