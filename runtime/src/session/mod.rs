//! Sessions: a model, compiled for some backends, serving calls.

mod arguments;
mod backend_list;
mod control_flow;
mod counted_loop;
mod example;
mod kv_cache;
mod lru;
mod offload;
mod outputs;
mod plans;
mod prepare;
mod queued;
mod random;
mod report;
mod segment;
mod state;
mod steps;
mod stream;
mod substitute;
mod updates;
mod variant;

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_graph::tensor_core::limits;
use ferrule_graph::tensor_core::sync::{Mutex, WorkLock};
use ferrule_graph::{Bindings, Example, Graph, RandomState, Signature, Source};
use ferrule_tensor_core::system::Instant;

pub use backend_list::BackendList;
pub(crate) use kv_cache::CacheView;
pub use outputs::Outputs;
pub(crate) use prepare::prepare;
use queued::Delivery;
pub use queued::Submission;
pub use report::{Partition, Report};
pub(crate) use segment::{Donation, OutputBinding};
pub use state::State;
pub use stream::Stream;
pub(crate) use variant::Variant;

use self::arguments::{Arguments, Interface, PortKey};
use self::example::ExampleRunner;
use self::lru::Lru;
use self::queued::Queue;
use self::random::{LazyRandomState, RANDOM_STATE, RandomCallCounter};
use self::segment::Profiling;
use self::substitute::Substitute;
use self::variant::Outcome;
use crate::{Backend, Data, Error, ErrorKind, Options, Profile, Result, graph};

/// The most variants of a model that stay compiled.
const MAX_VARIANTS: usize = 8;

/// A model that is ready to run. Any number of threads may call it at once; they share its weights. Clones are cheap,
/// and are the same session.
///
/// New input sizes compile nothing, unless they break something that the graph assumes. Then the session asks
/// its [`Source`] for another variant, and keeps that too.
#[derive(Clone)]
pub struct Session {
    source: Arc<dyn Source>,
    interface: Arc<Interface>,
    backends: Arc<[Arc<dyn Backend>]>,
    options: Arc<Options>,
    variants: Arc<Mutex<Lru<Arc<CompiledVariant>>>>,
    /// One variant is made at a time, so that callers who need the same one wait for it.
    compiling: Arc<WorkLock>,
    random_calls: Arc<RandomCallCounter>,
    substitute: Arc<Substitute>,
}

struct CompiledVariant {
    variant: Variant,
    /// The key of each input of the variant, and the position of each key.
    inputs: Vec<PortKey>,
    positions: HashMap<PortKey, usize>,
    /// The position of the input that no caller gives.
    random_state: Option<usize>,
    outputs: Arc<[String]>,
}

/// What a call asks for besides its inputs.
struct RunOptions<'a> {
    /// Whether the output of this name stays on its device.
    keep: &'a dyn Fn(&str) -> bool,
    /// The input whose memory that output may take.
    replaces: &'a dyn Fn(&str) -> Option<PortKey>,
    donation: Donation,
    /// Where to leave the last segments, if the call is not to wait for them.
    queue: Option<&'a mut Queue>,
    /// The caller's memory for some outputs.
    buffers: Vec<(&'a str, &'a mut [u8])>,
    profiling: Profiling<'a>,
}

impl Default for RunOptions<'_> {
    fn default() -> Self {
        Self {
            keep: &|_| false,
            replaces: &|_| None,
            donation: Donation::Slots,
            queue: None,
            buffers: Vec::new(),
            profiling: None,
        }
    }
}

impl Session {
    /// Compiles `source` for `backends`: each node goes to the first one that runs it. If the weights do not fit that one,
    /// the others take the rest, and a warning is logged.
    ///
    /// A model whose form depends on its inputs is compiled in its first call instead.
    pub fn new(
        source: impl Source + 'static,
        backends: impl IntoIterator<Item = Arc<dyn Backend>>,
        options: Options,
    ) -> Result<Self> {
        let session = Self::uncompiled(Arc::new(source), backends.into_iter().collect(), options);
        if session.backends.is_empty() {
            return Err(Error::Unsupported("a session needs at least one backend".into()));
        }
        session.limited(|| match session.source.graph(None) {
            Err(error) if matches!(error.cause(), graph::Error::NeedsExample) => Ok(()),
            general => session.compile_or_substitute(&general?),
        })?;
        Ok(session)
    }

    /// A session that compiles each variant when a call first needs it.
    fn uncompiled(source: Arc<dyn Source>, backends: Arc<[Arc<dyn Backend>]>, options: Options) -> Self {
        options.tunings.extend(source.tunings());
        Self {
            interface: Arc::new(Interface::new(source.signature())),
            source,
            backends,
            options: Arc::new(options),
            variants: Arc::new(Mutex::new(Lru::new(MAX_VARIANTS))),
            compiling: Arc::default(),
            random_calls: Arc::default(),
            substitute: Arc::default(),
        }
    }

    /// The model's inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.interface.signature
    }

    /// The backends, in order of preference. An [optional](Backend::is_optional) one is left out while others stand in for it.
    pub fn backends(&self) -> &[Arc<dyn Backend>] {
        &self.active().backends
    }

    /// How the variant that was last used is split over the backends; `None` if none is compiled yet.
    pub fn report(&self) -> Option<Report> {
        self.active().variants.lock().iter().next().map(|compiled| compiled.variant.report())
    }

    /// Runs the model on named inputs, and gives all outputs in host memory.
    ///
    /// A sequence goes in and comes out as its tensors, called `name[0]`, `name[1]` and so on.
    pub fn run(&self, inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Result<Outputs> {
        let arguments = self.interface.arrange(inputs)?;
        self.limited(|| self.call(&arguments, RunOptions::default())?.to_host())
    }

    /// Like [`run`](Self::run), but the outputs named in `keep` stay on their device, to be inputs of later calls.
    pub fn run_keeping(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
        keep: &[&str],
    ) -> Result<Outputs<Data>> {
        for name in keep {
            self.interface.output(name)?;
        }
        let arguments = self.interface.arrange(inputs)?;
        self.limited(|| {
            self.call(&arguments, RunOptions { keep: &|name| keep.contains(&name), ..RunOptions::default() })
        })
    }

    /// Like [`run`](Self::run), and times each kernel and transfer, which slows the call a little.
    pub fn profile(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<(Outputs, Profile)> {
        let mut profiling = (Profile::default(), Instant::now());
        let run_options = RunOptions { profiling: Some(&mut profiling), ..RunOptions::default() };
        let arguments = self.interface.arrange(inputs)?;
        let outputs = self.limited(|| self.call(&arguments, run_options)?.to_host())?;
        Ok((outputs, Profile { duration: profiling.1.elapsed(), ..profiling.0 }))
    }

    /// Runs the body of a branch or a loop, whose values go by position and stay on their devices.
    fn call_body(&self, inputs: Vec<Data>, profiling: Profiling<'_>) -> Result<Vec<Data>> {
        let arguments = inputs.into_iter().enumerate().map(|(port, data)| ((port, 0), data)).collect();
        Ok(self.call(&arguments, RunOptions { keep: &|_| true, profiling, ..RunOptions::default() })?.into_vec())
    }

    /// Does `work` within the limits of the options.
    fn limited<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.options.limit(|| {
            limits::check()?;
            // Work that is cut short may fail in a way of its own.
            work().map_err(|error| match limits::check() {
                Err(stop) if error.kind() == ErrorKind::Invalid => stop.into(),
                _ => error,
            })
        })
    }

    fn call_variants(&self, arguments: &Arguments, run_options: &mut RunOptions<'_>) -> Result<Outputs<Data>> {
        // Sizes that depend on data may break a guard of a variant in mid-run, and then the next one is tried.
        let mut rejected = Vec::new();
        let mut has_retried = false;
        let random = LazyRandomState::new(self);
        loop {
            let (BoundCall { compiled, inputs, sizes }, is_new) = match self.find(arguments, &random, &rejected) {
                Some(ready) => (ready, false),
                None => self.specialize(arguments, &random, &rejected)?,
            };
            let keep: Vec<_> = compiled.outputs.iter().map(|name| (run_options.keep)(name)).collect();
            let replaced =
                |name: &String| (run_options.replaces)(name).and_then(|key| compiled.positions.get(&key).copied());
            let donates = compiled.outputs.iter().any(|name| replaced(name).is_some());
            let replaces = if donates { compiled.outputs.iter().map(replaced).collect() } else { Vec::new() };
            let overwrites = donates && run_options.donation != Donation::Slots;
            let binding =
                OutputBinding { keep: &keep, replaces: &replaces, donation: run_options.donation, recycles: &[] };
            let delivery = match run_options.queue.as_deref_mut() {
                Some(queue) => Delivery::Queue(queue),
                None => compiled.delivery(&mut run_options.buffers),
            };
            match compiled.variant.run(&inputs, sizes, binding, delivery, run_options.profiling.as_deref_mut()) {
                Ok(Outcome::GuardFailed(_)) if !is_new => rejected.push(compiled),
                // A call that may have overwritten state cannot be made again, but the next one finds the memory free.
                Err(error) if error.lacks_memory() && self.evict_variants(Some(&compiled)) && !overwrites => {
                    if std::mem::replace(&mut has_retried, true) {
                        return Err(error);
                    }
                }
                outcome => return Ok(Outputs::new(compiled.outputs.clone(), outcome?.into_result()?)),
            }
        }
    }

    fn find(
        &self,
        arguments: &Arguments,
        random: &LazyRandomState<'_>,
        rejected: &[Arc<CompiledVariant>],
    ) -> Option<BoundCall> {
        let is_rejected = |compiled: &Arc<CompiledVariant>| rejected.iter().any(|other| Arc::ptr_eq(compiled, other));
        let ready = |compiled: &Arc<CompiledVariant>| BoundCall::new(compiled, arguments, random).ok();
        self.variants.lock().find_map(|compiled| if is_rejected(compiled) { None } else { ready(compiled) })
    }

    /// A variant that holds for these arguments, and whether it was made for them.
    fn specialize(
        &self,
        arguments: &Arguments,
        random: &LazyRandomState<'_>,
        rejected: &[Arc<CompiledVariant>],
    ) -> Result<(BoundCall, bool)> {
        let _one_at_a_time = self.compiling.lock()?;
        if let Some(ready) = self.find(arguments, random, rejected) {
            return Ok((ready, false));
        }
        let make = || {
            // While the runner lives, so do the weights that it has packed, which the variant then shares.
            let runner = ExampleRunner::new(self);
            self.compile(&runner.graph(&*self.source, &self.example(arguments, random)?)?)
        };
        let compiled = match make() {
            Err(error) if error.lacks_memory() && self.evict_variants(None) => make(),
            compiled => compiled,
        };
        Ok((BoundCall::new(&compiled?, arguments, random)?, true))
    }

    fn example(&self, arguments: &Arguments, random: &LazyRandomState<'_>) -> Result<Example> {
        let mut example = Example::new();
        for (key, data) in arguments {
            example.insert(arguments::name(&self.signature().inputs, *key), data.to_host()?);
        }
        if self.signature().is_random {
            example.insert(RandomState::INPUT.into(), random.state()?);
        }
        Ok(example)
    }

    /// Frees the weights of all variants but the one that is `needed`, and says whether there were any.
    fn evict_variants(&self, needed: Option<&Arc<CompiledVariant>>) -> bool {
        if !self.backends.iter().all(|backend| backend.can_retry()) {
            return false;
        }
        let is_unused = |compiled: &Arc<CompiledVariant>| needed.is_none_or(|needed| !Arc::ptr_eq(compiled, needed));
        let evicted = self.variants.lock().remove(is_unused);
        !evicted.is_empty()
    }

    fn compile(&self, graph: &Graph) -> Result<Arc<CompiledVariant>> {
        let key = |name: &str| if name == RandomState::INPUT { Ok(RANDOM_STATE) } else { self.interface.input(name) };
        let inputs: Vec<PortKey> = graph.inputs().map(|(name, _)| key(name)).collect::<Result<_>>()?;
        let compiled = Arc::new(CompiledVariant {
            positions: inputs.iter().copied().zip(0..).collect(),
            inputs,
            random_state: graph.random_state_position(),
            outputs: graph.outputs().map(|(name, _)| name.to_owned()).collect(),
            variant: Variant::compile(graph, &self.backends, &self.options)?,
        });
        let _outside_the_lock = self.variants.lock().insert(compiled.clone());
        Ok(compiled)
    }
}

impl CompiledVariant {
    fn delivery<'a>(&self, buffers: &'a mut [(&str, &mut [u8])]) -> Delivery<'a> {
        if buffers.is_empty() {
            return Delivery::Return;
        }
        let mut named: HashMap<&str, &mut [u8]> = buffers.iter_mut().map(|(name, own)| (*name, &mut **own)).collect();
        Delivery::Buffers(self.outputs.iter().map(|name| named.remove(name.as_str())).collect())
    }
}

/// A variant that holds for a call, with that call's inputs and sizes.
struct BoundCall {
    compiled: Arc<CompiledVariant>,
    inputs: Vec<Data>,
    sizes: Bindings,
}

impl BoundCall {
    fn new(compiled: &Arc<CompiledVariant>, arguments: &Arguments, random: &LazyRandomState<'_>) -> Result<Self> {
        let given =
            |key: &PortKey| Some(arguments[arguments.binary_search_by_key(key, |(key, _)| *key).ok()?].1.clone());
        let mut inputs: Vec<Data> = compiled.inputs.iter().filter_map(given).collect();
        if inputs.len() != arguments.len() {
            return Err(Error::Input("the model's graph does not take all the inputs that were given".into()));
        }
        if let Some(position) = compiled.random_state {
            inputs.insert(position.min(inputs.len()), random.state()?.into());
        }
        Ok(Self { sizes: compiled.variant.bind(&inputs)?, compiled: compiled.clone(), inputs })
    }
}
