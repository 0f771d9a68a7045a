//! Compiling a model into a function of a module.

use std::sync::Arc;

use super::{Model, Summary, summary};
use crate::graph::module::Module;
use crate::graph::{self, Source};
use crate::runtime::compiler::Recorder;
use crate::{Backend, Options, Result, Session};

/// Collects what a module needs to hold a model. It starts with the model's most general variant, and records each
/// variant and each tuning result that its sessions use.
///
/// ```
/// # #[cfg(all(feature = "onnx", feature = "cpu"))] {
/// use ferrule_api::{Compilation, DType, Model, Module, Options, Tensor, backends};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let onnx = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx");
/// # let path = folder.path().join("a.ferrule");
/// let mut compilation = Compilation::new(&Model::load(onnx)?)?;
/// let inputs = [("image", Tensor::zeros(DType::F32, [1, 3, 8, 8])?)];
/// let before = compilation.session(backends("cpu", None)?, Options::default())?.run(inputs.clone())?;
///
/// let mut module = Module::default();
/// compilation.add_to(&mut module, "upscale")?;
/// module.save(&path)?;
/// assert_eq!(Model::load(&path)?.session("cpu")?.run(inputs)?[0], before[0]);
/// # }
/// # Ok::<(), ferrule_api::Error>(())
/// ```
pub struct Compilation {
    recorder: Arc<Recorder>,
    summary: Summary,
    /// The options of each session, through which its tuning results are read.
    options: Vec<Options>,
}

impl Compilation {
    /// Starts with the variants that `model` can build without example inputs, in canonical form.
    pub fn new(model: &Model) -> Result<Self> {
        let recorder = Arc::new(Recorder::new(Arc::new(model.clone()))?);
        Ok(Self { recorder, summary: model.summary().clone(), options: Vec::new() })
    }

    /// A session for the model. Whatever it runs, the module will be able to run too, on any device.
    pub fn session(&mut self, backends: Vec<Arc<dyn Backend>>, options: Options) -> Result<Session> {
        self.options.push(options.clone());
        Session::new(self.recorder.clone(), backends, options)
    }

    /// Makes the model the function `name` of `module`.
    ///
    /// # Errors
    /// [`graph::Error::NeedsExample`] if the model's graph depends on its inputs, and no session has run it.
    pub fn add_to(self, module: &mut Module, name: &str) -> Result<()> {
        if self.recorder.variants()?.is_empty() {
            return Err(graph::Error::NeedsExample.into());
        }
        summary::store(&self.summary, module, name);
        module.insert(name, self.recorder);
        module.tunings.extend(self.options.iter().flat_map(|options| options.tunings.entries()));
        Ok(())
    }
}
