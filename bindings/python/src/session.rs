//! A compiled model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ferrule_api::graph::Port;
use ferrule_api::runtime::tune::Tunings;
use ferrule_api::runtime::{Data, Profile};
use ferrule_api::{Outputs, measure};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList};

use crate::fork::Maker;
use crate::interrupt::{self, Interrupt, interruptible, watched};
use crate::outputs::{self, Form};
use crate::reports::{self, Device};
use crate::settings::Settings;
use crate::source::CopyingSource;
use crate::spare::SpareMemory;
use crate::stream::{self, Stream};
use crate::targets::Targets;
use crate::value::{self, Value};
use crate::{errors, feeds};

#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Session {
    compiled: ferrule_api::Session,
    source: CopyingSource,
    tunings: Tunings,
    spare: Arc<SpareMemory>,
    maker: Maker,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.maker.leak_in_a_child(&self.compiled);
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, settings: Settings, cancel: Option<&Bound<'_, Interrupt>>) -> PyResult<Self> {
        let options = settings.options()?;
        let backends = py.detach(|| settings.backends())?;
        let interrupts = interrupt::of_call(cancel, None)?;
        let tunings = options.tunings.clone();
        let maker = Maker::of(&backends);
        let open = || {
            let source = CopyingSource::new(settings.model()?);
            let compiled = ferrule_api::Session::new(source.clone(), backends, options)?;
            Ok(Self { compiled, source, tunings, spare: SpareMemory::new(), maker })
        };
        interruptible(py, errors::of_model, || watched(&interrupts, open))
    }

    /// Gives the outputs called `names`, or all if there are none. Those in `keep` stay on the device.
    ///
    /// With `buffers`, the others are buffers and not arrays, and each that it has a buffer for goes there and gives `None`.
    /// `events` gains those of a profile.
    #[allow(clippy::too_many_arguments, reason = "they are Python's")]
    fn run<'py>(
        &self,
        names: Vec<PyBackedStr>,
        feeds: &Bound<'py, PyDict>,
        keep: Vec<PyBackedStr>,
        buffers: Option<&Bound<'py, PyDict>>,
        cancel: Option<&Bound<'py, Interrupt>>,
        timeout: Option<f64>,
        events: Option<&Bound<'py, PyList>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.maker.check()?;
        let py = feeds.py();
        let signature = self.compiled.signature();
        let inputs = feeds::inputs(signature, feeds)?;
        let wanted = outputs::select(signature, &names)?;
        let is_profiled = events.is_some();
        let targets = match buffers {
            Some(buffers) => Targets::new(buffers, &wanted, &inputs, keep.is_empty() && !is_profiled)?,
            None => Targets::default(),
        };
        // Outputs that were not asked for need not be downloaded.
        let is_unwanted = |port: &&Port| !names.is_empty() && !port.sequence && !contains(&names, &port.name);
        let unwanted = signature.outputs.iter().filter(is_unwanted).map(|port| &*port.name);
        let on_device: Vec<_> = keep.iter().map(|name| &**name).chain(unwanted).collect();
        let interrupts = interrupt::of_call(cancel, timeout)?;
        let (mut results, profile) = interruptible(py, errors::of_call, || {
            let (outputs, profile) =
                watched(&interrupts, || self.call(inputs.clone(), &on_device, &targets, is_profiled))?;
            let stays = |port: &Port| contains(&keep, &port.name) || targets.is_direct(&port.name);
            let tensors = wanted.iter().map(|port| outputs::tensors_of(port, &outputs, stays(port)));
            Ok((tensors.collect::<Result<Vec<_>, _>>()?, profile))
        })?;
        reports::add_events(events, profile)?;
        targets.fill(&wanted, &mut results)?;

        let on_host = match buffers {
            Some(_) => Form::Buffer,
            None if on_device.is_empty() => Form::Recycled(&self.spare),
            None => Form::Array,
        };
        let to_python = |(port, tensors): (&&Port, Vec<Data>)| {
            let form = if contains(&keep, &port.name) { Form::Value(self.maker) } else { on_host };
            outputs::to_python(py, port, tensors, form)
        };
        wanted.iter().zip(results).map(to_python).collect()
    }

    fn stream(&self, ties: Vec<(String, String)>, keep: Vec<String>) -> PyResult<Stream> {
        self.maker.check()?;
        Stream::new(&self.compiled, &ties, keep, self.maker).map_err(errors::of_call)
    }

    fn upload(&self, array: &Bound<'_, PyAny>) -> PyResult<Value> {
        value::upload(array, &*self.compiled.backends()[0], self.maker)
    }

    fn profile(&self, feeds: &Bound<'_, PyDict>) -> PyResult<reports::Profile> {
        self.maker.check()?;
        let inputs = feeds::inputs(self.compiled.signature(), feeds)?;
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

    /// Each partition's device, and the name and the operator of each of its nodes.
    fn assignments(&self) -> Vec<(String, Vec<(String, String)>)> {
        let partitions = self.compiled.report().unwrap_or_default().splits.into_iter();
        partitions.map(|partition| (partition.device.id, reports::nodes(&partition.nodes))).collect()
    }

    fn is_compiled(&self) -> bool {
        self.compiled.report().is_some()
    }

    fn devices(&self) -> Vec<Device> {
        self.compiled.backends().iter().map(|backend| Device::new((backend.device(), backend.memory()))).collect()
    }

    fn ports(&self) -> PyResult<(Vec<reports::Port>, Vec<reports::Port>)> {
        let describe = |ports: &[Port]| ports.iter().map(reports::Port::new).collect::<PyResult<_>>();
        Ok((describe(&self.compiled.signature().inputs)?, describe(&self.source.outputs())?))
    }

    fn metadata(&self) -> (&BTreeMap<String, String>, &BTreeMap<String, String>) {
        let summary = self.source.model.summary();
        (&summary.header, &summary.properties)
    }

    fn tunings(&self) -> Vec<(String, String)> {
        self.tunings.entries()
    }

    fn add_tunings(&self, entries: Vec<(String, String)>) {
        self.tunings.extend(entries);
    }

    /// Writes the model in the format that it came in, or as a module if the name ends in `.ferrule`.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let model = &self.source.model;
        interruptible(py, errors::of_model, || {
            if model.is_module() || path.extension().is_some_and(|extension| extension == "ferrule") {
                return model.save(&path);
            }
            model.check_output(&path)?;
            model.save_onnx(&path)
        })
    }
}

impl Session {
    fn call(
        &self,
        inputs: Vec<(String, Data)>,
        keep: &[&str],
        targets: &Targets,
        is_profiled: bool,
    ) -> ferrule_api::Result<(Outputs<Data>, Option<Profile>)> {
        if targets.has_direct() {
            return Ok((targets.run(&self.compiled, inputs)?, None));
        }
        if !is_profiled && keep.is_empty() {
            return Ok((self.spare.run(&self.compiled, inputs)?, None));
        }
        if !is_profiled {
            return Ok((self.compiled.run_keeping(inputs, keep)?, None));
        }
        // Only a stream both keeps outputs and profiles.
        let mut stream = ferrule_api::Stream::new(&self.compiled, &[] as &[(&str, &str)])?;
        for output in keep {
            stream = stream.keeping(output)?;
        }
        stream::step(&mut stream, inputs, true)
    }
}

/// The header and the properties of a model, which is not compiled.
#[pyfunction]
pub(crate) fn read_metadata(py: Python<'_>, settings: Settings) -> PyResult<[BTreeMap<String, String>; 2]> {
    let model = interruptible(py, errors::of_model, || settings.model())?;
    Ok([model.summary().header.clone(), model.summary().properties.clone()])
}

/// Frees the plans and the pooled memory that no run is using.
#[pyfunction]
pub(crate) fn free_idle_memory(py: Python<'_>) {
    py.detach(ferrule_api::tensor_core::limits::free_idle);
}

fn contains(names: &[PyBackedStr], name: &str) -> bool {
    names.iter().any(|listed| listed == name)
}
