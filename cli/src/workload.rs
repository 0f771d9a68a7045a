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

/// A model with what it is to run on.
pub(crate) struct Workload {
    pub(crate) model: Model,
    /// Empty if the flags give neither files nor shapes.
    pub(crate) input_sets: Vec<Inputs>,
    reading_time: Duration,
}

impl Workload {
    pub(crate) fn load(flags: &ModelFlags) -> Result<Self> {
        let path = locate(&flags.model)?;
        let started = Instant::now();
        let mut model = match &flags.function {
            Some(function) => Model::load_function(path, function)?,
            None => Model::load(path)?,
        };
        let reading_time = started.elapsed();

        if !flags.select.is_empty() {
            model.select_outputs(&flags.select)?;
        }
        let signature = model.signature();
        let named = |(name, shape): &(String, _)| Ok((inputs::full_name(&signature, name)?, Clone::clone(shape)));
        let shapes = flags.shape.iter().map(|set| set.iter().map(named).collect()).collect::<Result<Vec<Shapes>>>()?;
        // The items of a sequence are no ports, and may have any size.
        let is_port = |name: &str| signature.inputs.iter().any(|port| port.name == name);
        for (name, shape) in shapes.iter().flatten().filter(|(name, _)| is_port(name)) {
            model.override_shape(name, shape)?;
        }
        let input_sets = combine(&model, read_files(flags, &model)?, &shapes)?;
        Ok(Self { model, input_sets, reading_time })
    }

    /// Makes up one set of inputs if the flags gave none.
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
        Ok((session, self.reading_time + started.elapsed()))
    }
}

/// Says so if work has moved to another device than the chosen one.
pub(crate) fn remark_on_fallbacks(report: &Report) {
    if let Some(split) = report.splits.iter().find(|split| split.is_fallback) {
        let operators = text::operators(&report.fallback_operators());
        text::remark(format_args!("note: falling back to {} for {operators}", split.device.id));
    }
}

/// The model's file, downloaded with a progress bar if it is on the hub.
fn locate(model: &Path) -> Result<PathBuf> {
    let Some(name) = model.to_str().filter(|name| name.starts_with(HUB_PREFIX)) else { return Ok(model.into()) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let shown = bar.clone();
    let path = hub::download(name, move |progress| {
        shown.set_message(progress.file.clone());
        shown.set_length(progress.total_bytes);
        shown.set_position(progress.done_bytes);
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
        let named = flag.split_once("=").filter(|_| !Path::new(flag).exists());
        let (name, path) = named.unwrap_or((OsStr::new(""), flag));
        set.extend(inputs::from_file(&signature, &name.to_string_lossy(), path, &normalization)?);
    }
    Ok(vec![set])
}

/// Each set of files, filled up by the `--shape` that agrees with it; without files, a set for each `--shape`.
fn combine(model: &Model, files: Vec<Inputs>, shapes: &[Shapes]) -> Result<Vec<Inputs>> {
    let fill = |shapes: &Shapes, given: Inputs| Ok(inputs::random(model, shapes, given)?);
    match (&files[..], shapes) {
        (_, []) => Ok(files),
        ([], _) => shapes.iter().map(|shapes| fill(shapes, Inputs::new())).collect(),
        ([given], _) => shapes.iter().map(|shapes| fill(shapes, given.clone())).collect(),
        (_, [first, ..]) => {
            let agrees = |shapes: &Shapes, given: &Inputs| {
                let differs = |name, shape| given.iter().any(|(own, tensor)| own == name && tensor.shape() != shape);
                !shapes.iter().any(|(name, shape)| differs(name, shape))
            };
            let chosen = |given: &Inputs| shapes.iter().find(|shapes| agrees(shapes, given)).unwrap_or(first);
            files.into_iter().map(|given| fill(chosen(&given), given)).collect()
        }
    }
}
