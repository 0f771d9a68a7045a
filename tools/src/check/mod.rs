//! Test cases in the ONNX layout: a folder with `model.onnx` or `model.ferrule`, and
//! `test_data_set_N/{input,output}_K.pb`.

mod compare;
mod write;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use ferrule_api::runtime::Report;
use ferrule_api::{Backend, Error, Model, Options, Result, Session, Stream, inputs};

pub use compare::Tolerance;
pub use write::write_case;

use crate::data_set::{numbered, read_data_set, read_numbered};

const MODEL: &str = "model.onnx";
const MODULE: &str = "model.ferrule";
const TOLERANCE: &str = "data.json";
const DATA_SET: &str = "test_data_set_";

/// How cases are run. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// How each model is compiled.
    pub options: Options,
    /// Figures that override those of each case.
    pub tolerance: Tolerance,
    /// Outputs and inputs as [`Stream::new`] ties them. The data sets are then steps, and only the first gives the state.
    pub state: Vec<(String, String)>,
}

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Every output of every data set is within the tolerance.
    Pass,
    /// The model ran, with another result.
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
pub struct Verdict {
    /// The name of the case's folder.
    pub case: String,
    /// How it ended.
    pub status: Status,
    /// Why, unless it passed.
    pub message: String,
    /// The nodes, counted by operator, that fell back to another device in a case that passed.
    pub fallbacks: BTreeMap<String, usize>,
}

/// The cases directly in `folder`, by name. If there are none it is taken for a case, so that [`run`] says what it lacks.
pub fn cases(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let folder = folder.as_ref();
    let is_case = |path: &Path| model_of(path).exists() || path.join(format!("{DATA_SET}0")).exists();
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut cases: Vec<PathBuf> = visible.map(|entry| entry.path()).filter(|path| is_case(path)).collect();
    cases.sort();
    if cases.is_empty() || is_case(folder) { vec![folder.into()] } else { cases }
}

/// Loads a case's model once and runs its data sets in order. Whatever goes wrong, a panic included, is a verdict.
pub fn run(case: impl AsRef<Path>, backends: &[Arc<dyn Backend>], settings: &Settings) -> Verdict {
    let case = case.as_ref();
    let mut fallbacks = BTreeMap::new();
    let (status, message) = match catch_unwind(AssertUnwindSafe(|| try_run(case, backends, settings))) {
        Ok(Ok(report)) => {
            fallbacks = report.fallback_operators();
            (Status::Pass, String::new())
        }
        Ok(Err(Failure(status, message))) => (status, message),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (Status::Error, format!("a bug in ferrule: {}", text.unwrap_or("it panicked")))
        }
    };
    let name = case.file_name().map(Into::into).or_else(|| Some(fs::canonicalize(case).ok()?.file_name()?.to_owned()));
    Verdict { case: name.unwrap_or(case.into()).to_string_lossy().into(), status, message, fallbacks }
}

/// The ONNX file, unless there is only a module.
fn model_of(case: &Path) -> PathBuf {
    case.join(if !case.join(MODEL).exists() && case.join(MODULE).exists() { MODULE } else { MODEL })
}

struct Failure(Status, String);

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        Self(if error.is_unsupported() { Status::Unsupported } else { Status::Error }, error.to_string())
    }
}

fn try_run(case: &Path, backends: &[Arc<dyn Backend>], settings: &Settings) -> Result<Report, Failure> {
    let data_sets = numbered(case, DATA_SET, "")?;
    let tolerance = settings.tolerance.or(stated_tolerance(&case.join(TOLERANCE))?);
    let session = Session::new(Model::load(model_of(case))?, backends.to_vec(), settings.options.clone())?;
    let mut stream = Stream::new(&session, &settings.state)?;
    if data_sets.is_empty() {
        return Err(Error::file(case, format!("it has no {DATA_SET}0")).into());
    }
    for (number, folder) in data_sets.iter() {
        run_data_set(&mut stream, folder, tolerance)
            .map_err(|Failure(status, message)| Failure(status, format!("data set {number}: {message}")))?;
    }
    Ok(session.report().unwrap_or_default())
}

fn stated_tolerance(path: &Path) -> Result<Tolerance> {
    match fs::read(path) {
        Ok(content) => serde_json::from_slice(&content).map_err(|error| Error::file(path, error)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Tolerance::default()),
        Err(error) => Err(Error::file(path, error)),
    }
}

fn run_data_set(stream: &mut Stream<'_>, folder: &Path, tolerance: Tolerance) -> Result<(), Failure> {
    let signature = stream.session().signature();
    let given = inputs::with_initial_state(stream, read_data_set(signature, folder)?)?;
    let outputs = stream.run(given)?.to_host()?;
    let expected = read_numbered(&signature.outputs, folder, "output")?;
    if expected.is_empty() {
        return Err(Error::file(folder, "it has no output_0.pb to compare with").into());
    }
    for (port, expected) in expected {
        let wrong = |name: &str, how: String| Failure(Status::Wrong, format!("output {name:?}: {how}"));
        // A sequence, or an optional output, may have any number of tensors.
        let got: Vec<_> =
            outputs.iter().filter(|(name, _)| *name == port.name || inputs::is_item(port, name)).collect();
        if got.len() != expected.len() {
            return Err(wrong(&port.name, format!("got {} tensors, expected {}", got.len(), expected.len())));
        }
        for ((name, got), (_, expected)) in got.into_iter().zip(&expected) {
            tolerance.difference(got, expected).map_or(Ok(()), |how| Err(wrong(name, how)))?;
        }
    }
    Ok(())
}
