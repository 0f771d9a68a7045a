//! From the flags to a model, its sets of inputs, and a session.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap_lex::OsStrExt;
use ferrule_api::graph::Source;
use ferrule_api::inputs::{self, Inputs};
use ferrule_api::runtime::Report;
use ferrule_api::{Model, Options, Session};

use crate::flags::{DeviceFlags, ModelFlags};
use crate::shapes::Shapes;
use crate::{download, text};

/// A model and its inputs.
pub(crate) struct Workload {
    pub(crate) model: Model,
    /// Empty if the flags give neither files nor shapes.
    pub(crate) input_sets: Vec<Inputs>,
    /// The outputs that are the next run's inputs.
    pub(crate) state: Vec<(String, String)>,
    pub(crate) options: Options,
    pub(crate) read_time: Duration,
}

impl Workload {
    pub(crate) fn load(flags: &ModelFlags) -> Result<Self> {
        Self::read(&download::any_model(&flags.model)?, flags)
    }

    /// The same, once the model is at `path`.
    pub(crate) fn read(path: &Path, flags: &ModelFlags) -> Result<Self> {
        #[cfg(feature = "llm")]
        if ferrule_api::llm::Checkpoint::is_at(path) {
            return crate::language_model::one_step(path, flags);
        }
        let started = Instant::now();
        let mut model = match &flags.function {
            Some(function) => Model::load_function(path, function)?,
            None => Model::load(path)?,
        };
        let read_time = started.elapsed();

        if !flags.select.is_empty() {
            model.select_outputs(&flags.select)?;
        }
        let signature = model.signature();
        let mut shapes = flags.shape.clone();
        for (name, _) in shapes.iter_mut().flatten() {
            *name = inputs::full_name(&signature, name)?;
        }
        for (name, shape) in shapes.iter().flatten() {
            // The items of a sequence are not declared, and may have any size.
            if signature.inputs.iter().any(|port| port.name == *name) {
                model.override_shape(name, shape)?;
            }
        }
        let input_sets = combine(&model, read_files(flags, &model)?, &shapes)?;
        Ok(Self { model, input_sets, state: flags.stream.state.clone(), options: flags.device.options(), read_time })
    }

    /// Generates one set of random inputs if the flags gave none.
    pub(crate) fn fill_with_defaults(&mut self) -> Result<()> {
        if self.input_sets.is_empty() {
            self.input_sets.push(inputs::random(&self.model, &[], Inputs::new())?);
        }
        Ok(())
    }

    /// A session, and the time from the file to it. Opening the devices does not count.
    pub(crate) fn compile(&self, flags: &DeviceFlags) -> Result<(Session, Duration)> {
        let backends = flags.backends()?;
        let started = Instant::now();
        let session = Session::new(self.model.clone(), backends, self.options.clone())?;
        Ok((session, self.read_time + started.elapsed()))
    }
}

/// Prints a note if any node falls back from the chosen device.
pub(crate) fn note_fallbacks(report: &Report) {
    if let Some(partition) = report.splits.iter().find(|partition| partition.is_fallback) {
        let operators = text::operators(&report.fallback_operators());
        text::eprint_line(format_args!("note: falling back to {} for {operators}", partition.device.id));
    }
}

/// A set of inputs for each `--data`, or one for all `--input`s.
fn read_files(flags: &ModelFlags, model: &Model) -> Result<Vec<Inputs>> {
    let signature = model.signature();
    let normalization = flags.normalization()?;
    if flags.input.is_empty() {
        return flags.data.iter().map(|folder| Ok(ferrule_tools::read_data_set(&signature, folder)?)).collect();
    }
    let mut set = Inputs::new();
    for flag in &flags.input {
        // A path may have an equals sign of its own.
        let (name, path) = match flag.split_once("=") {
            Some(named) if !Path::new(flag).exists() => named,
            _ => (OsStr::new(""), flag.as_os_str()),
        };
        set.extend(inputs::from_file(&signature, &name.to_string_lossy(), path, &normalization)?);
    }
    Ok(vec![set])
}

/// Completes each set of files with random inputs of the `--shape` that matches it. Without files, each `--shape`
/// gives a set.
fn combine(model: &Model, mut files: Vec<Inputs>, shapes: &[Shapes]) -> Result<Vec<Inputs>> {
    if shapes.is_empty() {
        return Ok(files);
    }
    let mut sets = Vec::new();
    if files.len() <= 1 {
        let given = files.pop().unwrap_or_default();
        for shapes in shapes {
            sets.push(inputs::random(model, shapes, given.clone())?);
        }
    } else {
        for given in files {
            let matching = shapes.iter().find(|shapes| is_consistent(shapes, &given)).unwrap_or(&shapes[0]);
            sets.push(inputs::random(model, matching, given)?);
        }
    }
    Ok(sets)
}

/// Whether each input that is both given and named in `shapes` has that shape.
fn is_consistent(shapes: &Shapes, given: &Inputs) -> bool {
    shapes.iter().all(|(name, shape)| given.iter().all(|(input, tensor)| input != name || tensor.shape() == shape))
}
