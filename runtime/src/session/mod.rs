//! Sessions: a model, compiled for some backends, serving calls.

mod arguments;
mod outputs;
mod partition;
mod recent;
mod report;
mod variant;

use std::sync::Arc;
use std::time::Instant;

use ferrule_graph::{Bindings, Graph, Signature, Source, Tensor};
use parking_lot::Mutex;

pub use outputs::Outputs;
pub use report::{Report, Split};
pub(crate) use variant::Variant;

use self::recent::Recent;
use crate::{Backend, Data, Error, Options, Profile, Result, graph};

/// The most variants of a model that stay compiled. Each may hold its own packed weights.
const VARIANTS: usize = 8;

/// A model that is ready to run. Any number of threads may call it at once; they share its weights.
///
/// New input sizes compile nothing, unless they break something that the graph assumes. Then the session asks
/// its [`Source`] for another variant, and keeps that too.
pub struct Session {
    source: Box<dyn Source>,
    signature: Signature,
    output_names: Arc<[String]>,
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    variants: Mutex<Recent<Arc<Compiled>>>,
    /// Held while a variant is made, so that callers who need the same one wait for it.
    compiling: Mutex<()>,
}

struct Compiled {
    variant: Variant,
    /// For each input of the variant, its position in the signature.
    ports: Vec<usize>,
}

/// A variant that holds for a call, with that call's inputs and sizes.
struct Ready {
    compiled: Arc<Compiled>,
    inputs: Vec<Data>,
    sizes: Bindings,
}

impl Session {
    /// Compiles `source` for `backends`: each node goes to the first one that runs it.
    ///
    /// A model whose form depends on its inputs is compiled in its first call instead.
    pub fn new(
        source: impl Source + 'static,
        backends: impl IntoIterator<Item = Arc<dyn Backend>>,
        options: Options,
    ) -> Result<Self> {
        let signature = source.signature();
        let session = Self {
            output_names: signature.outputs.iter().map(|port| port.name.clone()).collect(),
            signature,
            source: Box::new(source),
            backends: backends.into_iter().collect(),
            options,
            variants: Mutex::new(Recent::new(VARIANTS)),
            compiling: Mutex::new(()),
        };
        if session.backends.is_empty() {
            return Err(Error::Unsupported("a session needs at least one backend".into()));
        }
        match session.source.graph(None) {
            Err(error) if matches!(error.cause(), graph::Error::NeedsExample) => {}
            general => drop(session.compile(&general?)?),
        }
        Ok(session)
    }

    /// The model's inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The backends, in order of preference.
    pub fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.backends
    }

    /// How the variant that was last used is split over the backends; `None` if none is compiled yet.
    pub fn report(&self) -> Option<Report> {
        self.variants.lock().iter().next().map(|compiled| compiled.variant.report())
    }

    /// Runs the model on named inputs, and gives all outputs in host memory.
    pub fn run(&self, inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Result<Outputs> {
        self.call(&arguments::arrange(&self.signature, inputs)?, &[], None)?.to_host()
    }

    /// Like [`run`](Self::run), but the outputs named in `keep` stay on their device, to be inputs of later calls.
    pub fn run_keeping(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
        keep: &[&str],
    ) -> Result<Outputs<Data>> {
        let keep = arguments::select_outputs(&self.signature, keep)?;
        self.call(&arguments::arrange(&self.signature, inputs)?, &keep, None)
    }

    /// Like [`run`](Self::run), and times each kernel and transfer, which slows the call a little.
    pub fn profile(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<(Outputs, Profile)> {
        let mut profile = Profile::default();
        let started = Instant::now();
        let outputs = self.call(&arguments::arrange(&self.signature, inputs)?, &[], Some(&mut profile))?.to_host()?;
        profile.duration = started.elapsed();
        Ok((outputs, profile))
    }

    fn call(&self, arguments: &[Option<Data>], keep: &[bool], profile: Option<&mut Profile>) -> Result<Outputs<Data>> {
        let ready = match self.find(arguments) {
            Some(ready) => ready,
            None => self.specialize(arguments)?,
        };
        let values = ready.compiled.variant.run(&ready.inputs, &ready.sizes, keep, profile)?;
        Ok(Outputs::new(self.output_names.clone(), values))
    }

    fn find(&self, arguments: &[Option<Data>]) -> Option<Ready> {
        self.variants.lock().find_map(|compiled| Self::ready(compiled, arguments).ok())
    }

    fn ready(compiled: &Arc<Compiled>, arguments: &[Option<Data>]) -> Result<Ready> {
        let inputs: Vec<Data> = compiled.ports.iter().filter_map(|&port| arguments[port].clone()).collect();
        if inputs.len() != arguments.iter().flatten().count() {
            return Err(Error::Input("the model's graph does not take all the inputs that were given".into()));
        }
        Ok(Ready { sizes: compiled.variant.bind(&inputs)?, compiled: compiled.clone(), inputs })
    }

    /// Makes a variant that holds for these arguments.
    fn specialize(&self, arguments: &[Option<Data>]) -> Result<Ready> {
        let _one_at_a_time = self.compiling.lock();
        if let Some(ready) = self.find(arguments) {
            return Ok(ready);
        }
        let given = self.signature.inputs.iter().zip(arguments).filter_map(|(port, data)| Some((port, data.as_ref()?)));
        let named = |(port, data): (&graph::Port, &Data)| -> Result<(String, Tensor)> {
            Ok((port.name.clone(), data.to_host()?))
        };
        let graph = self.source.graph(Some(&given.map(named).collect::<Result<_>>()?))?;
        Self::ready(&self.compile(&graph)?, arguments)
    }

    fn compile(&self, graph: &Graph) -> Result<Arc<Compiled>> {
        let ports = graph.inputs().map(|(name, _)| arguments::position(&self.signature.inputs, name, "input"));
        let ports = ports.collect::<Result<_>>()?;
        let backends: Vec<&dyn Backend> = self.backends.iter().map(Arc::as_ref).collect();
        let compiled = Arc::new(Compiled { variant: Variant::compile(graph, &backends, &self.options)?, ports });
        self.variants.lock().insert(compiled.clone());
        Ok(compiled)
    }
}
