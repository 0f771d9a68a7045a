//! From the flags to a model, its sets of inputs, and a session.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap_lex::OsStrExt;
use ferrule_api::graph::Source;
use ferrule_api::inputs::{self, Inputs};
use ferrule_api::runtime::Report;
use ferrule_api::{HUB_PREFIX, Model, Session, hub};
use indicatif::{ProgressBar, ProgressStyle};

use crate::flags::{DeviceFlags, ModelFlags};
use crate::shapes::Shapes;
use crate::text;

/// A model and its inputs.
pub(crate) struct Workload {
    pub(crate) model: Model,
    /// Empty if the flags give neither files nor shapes.
    pub(crate) input_sets: Vec<Inputs>,
    read_time: Duration,
}

impl Workload {
    pub(crate) fn load(flags: &ModelFlags) -> Result<Self> {
        let path = locate(&flags.model)?;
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
        Ok(Self { model, input_sets, read_time })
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
        let session = Session::new(self.model.clone(), backends, flags.options())?;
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

/// The model's file, downloaded with a progress bar if it is on the hub.
fn locate(model: &Path) -> Result<PathBuf> {
    let Some(name) = model.to_str().filter(|name| name.starts_with(HUB_PREFIX)) else { return Ok(model.into()) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let handle = bar.clone();
    let path = hub::download(name, move |progress| {
        handle.set_message(progress.file.clone());
        handle.set_length(progress.total_bytes);
        handle.set_position(progress.done_bytes);
    });
    bar.finish_and_clear();
    Ok(path?)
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
