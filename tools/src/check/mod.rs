//! Test cases in the ONNX layout: a folder with `model.onnx` or `model.ferrule`, and
//! `test_data_set_N/{input,output}_K.pb`.

mod compare;
mod write;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use ferrule_api::runtime::Report;
use ferrule_api::verify::Tolerance;
use ferrule_api::{Backend, Error, Model, Options, Result, Session, Stream, inputs};

pub use write::write_case;

use self::compare::DataJson;
use crate::data_set::{numbered, read_data_set, read_numbered};

const ONNX_FILE: &str = "model.onnx";
const MODULE_FILE: &str = "model.ferrule";
const TOLERANCE_FILE: &str = "data.json";
const DATA_SET_PREFIX: &str = "test_data_set_";

/// How cases are run. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// How each model is compiled.
    pub session: Options,
    /// Overrides `atol` and `rtol` of each case's `data.json`. [`Tolerance::difference`] gives the rule and the
    /// defaults.
    pub tolerance: Tolerance,
    /// Overrides its `l2`: each output must satisfy `‖got − expected‖ ≤ l2·‖expected‖`. By default it need not.
    pub l2: Option<f64>,
    /// Pairs of an output and the input that it feeds, as [`Stream::new`] takes them. The data sets are then
    /// consecutive steps, and only the first gives the state.
    pub state: Vec<(String, String)>,
}

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Every output of every data set is within the tolerance.
    Pass,
    /// The model ran, but an output differs.
    Wrong,
    /// The model was refused, because ferrule or the device lacks something.
    Unsupported,
    /// Anything else.
    Error,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The result of one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseResult {
    /// The name of the case's folder.
    pub case: String,
    /// How it ended.
    pub status: Status,
    /// Why, unless it passed.
    pub message: String,
    /// The nodes, counted by operator, that fell back to another device in a case that passed.
    pub fallbacks: BTreeMap<String, usize>,
}

/// The cases directly in `folder`, sorted by name.
///
/// If there are none, the folder itself is returned as a case, so that [`run`] reports what is missing from it.
pub fn cases(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let folder = folder.as_ref();
    let mut cases = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !is_hidden && is_case(&entry.path()) {
            cases.push(entry.path());
        }
    }
    cases.sort();
    if cases.is_empty() || is_case(folder) { vec![folder.into()] } else { cases }
}

/// Loads a case's model once and runs its data sets in order. Any failure, even a panic, is reported in the result.
pub fn run(case: impl AsRef<Path>, backends: &[Arc<dyn Backend>], options: &CheckOptions) -> CaseResult {
    let folder = case.as_ref();
    let outcome = catch_unwind(AssertUnwindSafe(|| try_run(folder, backends, options))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure { status: Status::Error, message: format!("a bug in ferrule: {}", text.unwrap_or("it panicked")) })
    });
    let case = case_name(folder);
    match outcome {
        Ok(report) => {
            CaseResult { case, status: Status::Pass, message: String::new(), fallbacks: report.fallback_operators() }
        }
        Err(Failure { status, message }) => CaseResult { case, status, message, fallbacks: BTreeMap::new() },
    }
}

fn is_case(folder: &Path) -> bool {
    model_file(folder).exists() || folder.join(format!("{DATA_SET_PREFIX}0")).exists()
}

/// The name of the folder, also where its path is `.` or ends in `..`.
fn case_name(folder: &Path) -> String {
    let canonical = fs::canonicalize(folder).unwrap_or_default();
    folder.file_name().or(canonical.file_name()).unwrap_or(folder.as_os_str()).to_string_lossy().into()
}

/// The ONNX file, unless there is only a module.
fn model_file(case: &Path) -> PathBuf {
    let onnx = case.join(ONNX_FILE);
    let module = case.join(MODULE_FILE);
    if !onnx.exists() && module.exists() { module } else { onnx }
}

struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    fn wrong_output(name: &str, difference: &str) -> Self {
        Self { status: Status::Wrong, message: format!("output {name:?}: {difference}") }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = if error.is_unsupported() { Status::Unsupported } else { Status::Error };
        Self { status, message: error.to_string() }
    }
}

fn try_run(case: &Path, backends: &[Arc<dyn Backend>], options: &CheckOptions) -> Result<Report, Failure> {
    let data_sets = numbered(case, DATA_SET_PREFIX, "")?;
    let tolerance = DataJson::read(&case.join(TOLERANCE_FILE))?.overridden_by(options);
    let session = Session::new(Model::load(model_file(case))?, backends.to_vec(), options.session.clone())?;
    let mut stream = Stream::new(&session, &options.state)?;
    if data_sets.is_empty() {
        return Err(Error::file(case, format!("it has no {DATA_SET_PREFIX}0")).into());
    }
    for (number, folder) in &data_sets {
        if let Err(Failure { status, message }) = run_data_set(&mut stream, folder, tolerance) {
            return Err(Failure { status, message: format!("data set {number}: {message}") });
        }
    }
    Ok(session.report().unwrap_or_default())
}

fn run_data_set(stream: &mut Stream, folder: &Path, tolerance: DataJson) -> Result<(), Failure> {
    let session = stream.session().clone();
    let signature = session.signature();
    let given = inputs::with_initial_state(stream, read_data_set(signature, folder)?)?;
    let outputs = stream.run(given)?.to_host()?;
    let expected = read_numbered(&signature.outputs, folder, "output")?;
    if expected.is_empty() {
        return Err(Error::file(folder, "it has no output_0.pb to compare with").into());
    }
    for (port, expected) in expected {
        // A sequence, or an optional output, may have any number of tensors.
        let got: Vec<_> =
            outputs.iter().filter(|(name, _)| *name == port.name || inputs::is_item(port, name)).collect();
        if got.len() != expected.len() {
            let difference = format!("got {} tensors, expected {}", got.len(), expected.len());
            return Err(Failure::wrong_output(&port.name, &difference));
        }
        for ((name, got), (_, expected)) in got.into_iter().zip(&expected) {
            if let Some(difference) = tolerance.difference(got, expected) {
                return Err(Failure::wrong_output(name, &difference));
            }
        }
    }
    Ok(())
}
