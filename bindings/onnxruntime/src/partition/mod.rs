//! A partition of ONNX Runtime's graph, as a session of ferrule's.

#![allow(unsafe_code, reason = "weights, inputs and outputs lie in ONNX Runtime's memory")]

mod input;
mod run;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_api::graph::{self, Example, Port, Signature, Source};
use ferrule_api::onnx::{self, GraphDefinition, Model};
use ferrule_api::tensor_core::sync::{Mutex, WorkLock};
use ferrule_api::{Backend, Session};

use self::input::Input;
use crate::error::{Error, Result};
use crate::memory::Gpu;
use crate::memory::transit::Destination;
use crate::options::ProviderOptions;
use crate::ort::{Graph, Logger, Node};
use crate::translate::{Translator, names};
use crate::weights;

/// What the partitions of one of ONNX Runtime's sessions share.
pub(crate) struct Target {
    options: ProviderOptions,
    backends: Vec<Arc<dyn Backend>>,
    /// Whether their inputs and outputs lie in [our GPU memory](crate::memory).
    pub(crate) has_gpu_memory: bool,
    pub(crate) logger: Logger,
}

impl Target {
    pub(crate) fn open(options: ProviderOptions, memory: Option<Gpu>, logger: Logger) -> Result<Self> {
        let backends = options.open_backends()?;
        if memory.is_some() {
            Gpu::adopt(&backends[0]);
        }
        let device = backends[0].device();
        logger.info(&format!("running on {} ({})", device.id, device.name));
        Ok(Self { options, backends, has_gpu_memory: memory.is_some(), logger })
    }
}

pub(crate) struct Partition {
    target: Arc<Target>,
    inputs: Vec<Input>,
    outputs: Vec<String>,
    /// For each output, if they lie in GPU memory.
    destinations: Vec<Destination>,
    /// For inputs of the shapes that ONNX Runtime expects.
    declared: LazySession,
    /// For any others. The shapes that a model states for its inner values may be wrong, which ONNX Runtime tolerates.
    undeclared: LazySession,
    has_reported_fallback: AtomicBool,
}

impl Partition {
    /// `node` is the one that replaces `graph`.
    pub(crate) fn new(graph: Graph<'_>, node: Node<'_>, target: &Arc<Target>) -> Result<Self> {
        let outputs = names(node.outputs()?)?;
        // SAFETY: `take_over` replaces every weight that lies in the graph's memory.
        let mut translator = unsafe { Translator::new(graph) }?;
        let mut definition = translator.partition(&graph.nodes()?, &outputs)?;
        let inputs = inputs(&definition, &names(node.inputs()?)?)?;
        let options = &target.options;
        let is_in_scratch_file =
            weights::take_over(&mut definition, &translator.files, &options.scratch_dir, target.logger)?;
        let inputs = inputs.into_iter().map(|input| input.with_default(&definition)).collect();
        let opsets = graph.opsets()?;
        let declared = LazySession::new(Model::from_definition(&definition, &opsets)?);
        for port in &mut definition.inputs {
            port.shape = None;
        }
        let partition = Self {
            target: target.clone(),
            inputs,
            destinations: outputs.iter().map(|_| Destination::default()).collect(),
            outputs,
            declared,
            undeclared: LazySession::new(Model::from_definition(&definition, &opsets)?),
            has_reported_fallback: AtomicBool::new(false),
        };
        // Later, ONNX Runtime has freed its copy of the weights, but only logs the cause of an error.
        let may_be_refused =
            options.session.strict || options.session.budget.is_some() || options.session.timeout.is_some();
        if may_be_refused || !is_in_scratch_file {
            partition.compile()?;
        }
        Ok(partition)
    }

    /// Compiles it, unless that has been done.
    pub(crate) fn compile(&self) -> Result<()> {
        self.report_fallback(&self.declared.get(&self.target)?);
        Ok(())
    }

    /// Says once which operators the first device leaves to another.
    fn report_fallback(&self, session: &Session) {
        if self.has_reported_fallback.load(Relaxed) {
            return;
        }
        let Some(report) = session.report() else { return };
        let operators = report.fallback_operators();
        if !self.has_reported_fallback.swap(true, Relaxed) && !operators.is_empty() {
            let device = self.target.backends[0].device().id;
            self.target.logger.warn(&format!("some nodes fall back from {device}: {}", list_operators(&operators)));
        }
    }
}

/// The inputs of a partition, each with its position among those that ONNX Runtime passes.
fn inputs(definition: &GraphDefinition, passed: &[String]) -> Result<Vec<Input>> {
    let positions: BTreeMap<&String, usize> = passed.iter().zip(0..).collect();
    let input = |port: &Port| match positions.get(&port.name) {
        Some(&position) => Ok(Input::new(port, position, definition.initializers.get(&port.name))),
        None => Err(Error::failure(format!("ONNX Runtime does not pass {:?} to the nodes that read it", port.name))),
    };
    definition.inputs.iter().map(input).collect()
}

/// Such as `2 Conv, 1 Relu`.
pub(crate) fn list_operators(counts: &BTreeMap<String, usize>) -> String {
    let entries: Vec<String> = counts.iter().map(|(operator, count)| format!("{count} {operator}")).collect();
    entries.join(", ")
}

/// A model that is compiled when it is first needed.
struct LazySession {
    model: Model,
    session: Mutex<Option<Session>>,
    compiling: WorkLock,
}

impl LazySession {
    fn new(model: Model) -> Self {
        Self { model, session: Mutex::default(), compiling: WorkLock::default() }
    }

    fn get(&self, target: &Target) -> Result<Session> {
        if let Some(session) = self.session.lock().clone() {
            return Ok(session);
        }
        let _one_at_a_time = self.compiling.lock().map_err(ferrule_api::Error::from)?;
        if let Some(session) = self.session.lock().clone() {
            return Ok(session);
        }
        let source = LentInputs(self.model.clone());
        let session = Session::new(source, target.backends.clone(), target.options.session.clone())?;
        *self.session.lock() = Some(session.clone());
        Ok(session)
    }
}

/// A model whose variants keep nothing of a call's inputs.
struct LentInputs(Model);

impl Source for LentInputs {
    fn signature(&self) -> Signature {
        self.0.signature()
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<graph::Graph> {
        self.0.graph(example.map(onnx::copy_example).transpose()?.as_ref())
    }
}
