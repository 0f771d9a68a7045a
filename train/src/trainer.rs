//! A training step as a graph, and running it on a device.

use std::sync::Arc;

use ferrule_runtime::graph::module::Module;
use ferrule_runtime::graph::{self, Builder, DType, Graph, Tensor, Var};
use ferrule_runtime::tune::Tune;
use ferrule_runtime::{Backend, Data, Options, Outputs, Precision, Session, State};

use crate::loss_scale::LOSS_SCALE;
use crate::net::Phase;
use crate::replica::ReplicaContext;
use crate::update::{self, BATCHES, GRADIENT_NORM, LEARNING_RATE, LOSS, StateEntry, StepState, UPDATES, next_name};
use crate::{Error, NamedTensors, Net, Recipe, Replica, Result};

/// One step of training as a graph, with the state that it starts from. Nothing is compiled yet.
#[derive(Clone, Debug)]
pub struct Training {
    graph: Graph,
    /// The forward pass alone, as in inference.
    evaluation: Graph,
    entries: Vec<StateEntry>,
    foreign_parameters: Option<Vec<String>>,
    is_replica: bool,
    is_mixed: bool,
}

impl Training {
    /// `describe` declares a batch and the parameters, and gives the batch's mean loss.
    pub fn new(recipe: &Recipe, describe: impl for<'g> FnOnce(&Net<'g>) -> graph::Result<Var<'g>>) -> Result<Self> {
        Self::build(recipe, None, describe)
    }

    /// Like [`new`](Self::new), for one of several data-parallel trainers, each of which is given some rows of every
    /// batch.
    pub fn for_replica(
        recipe: &Recipe,
        replica: Replica,
        describe: impl for<'g> FnOnce(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        Self::build(recipe, Some(replica), describe)
    }

    fn build(
        recipe: &Recipe,
        replica: Option<Replica>,
        describe: impl for<'g> FnOnce(&Net<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        recipe.check()?;
        let g = Builder::new();
        let is_replica = replica.is_some();
        let batches = g.input(BATCHES, DType::I32, [0; 0])?;
        let replica = replica.map(ReplicaContext::new).transpose()?;
        let net = Net::new(&g, Phase::Training { recipe, batches, replica });
        let loss = describe(&net)?;
        g.output_taps();
        let evaluation = g.snapshot(&[(LOSS, loss)], &net.shared.in_evaluation.take())?;
        let StepState { entries, foreign_parameters } = update::finish(&net, recipe, batches, loss)?;
        drop(net);
        Ok(Self {
            graph: g.finish(),
            evaluation,
            entries,
            foreign_parameters,
            is_replica,
            is_mixed: recipe.mixed_precision,
        })
    }

    /// A module by which any program can train without this crate.
    ///
    /// Its function `start` gives the state by name. `step` takes that and a batch, and gives `next.NAME` for each
    /// tensor of the state, and then `loss`, `gradient_norm`, `learning_rate` and `updates`.
    pub fn module(&self) -> Result<Module> {
        let g = Builder::new();
        let mut module = Module::default();
        for entry in self.entries.iter().filter(|entry| !entry.is_frozen) {
            g.output(&entry.name, g.constant(entry.initial.clone()))?;
        }
        module.insert("start", g.finish());
        module.insert("step", self.graph.clone());
        Ok(module)
    }

    /// Compiles the step for `backends`, as a [`Session`] does. Replicas are never tuned, since all must make their
    /// update with the same kernels.
    pub fn start(self, backends: impl IntoIterator<Item = Arc<dyn Backend>>, mut options: Options) -> Result<Trainer> {
        if self.is_replica {
            options.tune = Tune::Off;
        }
        if self.is_mixed {
            options.precision = Precision::F16;
            options.allow_overflow = true;
        }
        let mut state = State::default();
        for entry in self.entries.iter().filter(|entry| !entry.is_frozen) {
            state.insert(&entry.name, Some(&next_name(&entry.name)), entry.initial.clone());
        }
        let tensors = self.entries.into_iter().map(TrainerTensor::from).collect();
        let session = Session::new(self.graph, backends, options.clone())?;
        let evaluator = Evaluator::Described(Box::new((self.evaluation, options)));
        Ok(Trainer { session, evaluator, state, tensors, foreign_parameters: self.foreign_parameters })
    }
}

/// A model in training on a device, where its weights and the optimiser's state stay and are updated in place.
pub struct Trainer {
    session: Session,
    evaluator: Evaluator,
    pub(crate) state: State,
    pub(crate) tensors: Vec<TrainerTensor>,
    /// If the optimiser's state is sharded, the parameters for which other replicas have it.
    pub(crate) foreign_parameters: Option<Vec<String>>,
}

/// The forward pass for [`Trainer::evaluate`], which is compiled when it is first needed.
enum Evaluator {
    Described(Box<(Graph, Options)>),
    Compiled(Session),
}

/// A [`StateEntry`] without its initial value, whose memory can then be freed.
pub(crate) struct TrainerTensor {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: graph::Shape,
    /// The value of a frozen tensor. Those of the others are in the trainer's `state`.
    pub(crate) frozen: Option<Tensor>,
    is_weight: bool,
    pub(crate) is_shard: bool,
}

impl From<StateEntry> for TrainerTensor {
    fn from(entry: StateEntry) -> Self {
        Self {
            name: entry.name,
            dtype: entry.initial.dtype(),
            shape: entry.initial.shape().clone(),
            frozen: if entry.is_frozen { Some(entry.initial) } else { None },
            is_weight: entry.is_weight,
            is_shard: entry.is_shard,
        }
    }
}

/// The result of one training step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepResult {
    /// The loss before the update.
    pub loss: f64,
    /// The L2 norm, before clipping, of all gradients since the last update.
    pub gradient_norm: f64,
    /// The learning rate of this update.
    pub learning_rate: f64,
    /// The number of updates so far.
    pub updates: usize,
    /// These figures as tensors, and what [`Net::output`] has named.
    pub outputs: Outputs,
}

/// The result of [`Trainer::evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The loss.
    pub loss: f64,
    /// What [`Net::output`] has named, and then the loss as a tensor.
    pub outputs: Outputs,
}

/// The value of one of the step's own outputs. Those come after the user's, which may have the same names.
fn figure(outputs: &Outputs, wanted: &str) -> f64 {
    let output = outputs.iter().filter(|(name, _)| *name == wanted).last();
    output.map_or(f64::NAN, |(_, tensor)| tensor.at(0).to_f64())
}

fn owned(batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Vec<(String, Data)> {
    batch.into_iter().map(|(name, data)| (name.as_ref().into(), data.into())).collect()
}

impl Trainer {
    /// Runs one training step on a batch. In mixed precision, one whose gradient overflows is run again with a smaller
    /// loss scale.
    ///
    /// # Errors
    /// [`Error::NotFinite`], and whatever is wrong with the batch. Neither changes the state.
    pub fn step(&mut self, batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Result<StepResult> {
        let batch = owned(batch);
        // The loss scale before the first attempt, once one has overflowed.
        let mut first_scale: Option<f64> = None;
        let mut halvings = 0;
        loop {
            let outputs = self.session.step(&mut self.state, batch.iter().cloned())?;
            let loss = figure(&outputs, LOSS);
            let gradient_norm = figure(&outputs, GRADIENT_NORM);
            let updates = figure(&outputs, UPDATES) as usize;
            if (loss + gradient_norm).is_finite() {
                let learning_rate = figure(&outputs, LEARNING_RATE);
                return Ok(StepResult { loss, gradient_norm, learning_rate, updates, outputs });
            }
            if loss.is_finite() && self.state.value(LOSS_SCALE).is_some() {
                let first = *first_scale.get_or_insert(2.0 * self.state.get(LOSS_SCALE)?.at(0).to_f64());
                halvings += 1;
                if first >= 2f64.powi(halvings) {
                    continue;
                }
                // It is not the scale that is at fault.
                self.state.insert(LOSS_SCALE, Some(&next_name(LOSS_SCALE)), Tensor::scalar(first as f32));
            }
            return Err(Error::NotFinite { loss, gradient_norm, updates });
        }
    }

    /// The loss and the outputs for a batch, as in inference: without dropout, and with the running statistics. It reads
    /// the weights where they are, and changes nothing.
    pub fn evaluate(
        &mut self,
        batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Evaluation> {
        let session = match &self.evaluator {
            Evaluator::Compiled(session) => session.clone(),
            Evaluator::Described(described) => {
                let (graph, options) = (**described).clone();
                Session::new(graph, self.session.backends().to_vec(), options)?
            }
        };
        self.evaluator = Evaluator::Compiled(session.clone());
        let mut inputs = owned(batch);
        for port in &session.signature().inputs {
            inputs.extend(self.state.value(&port.name).map(|value| (port.name.clone(), value.clone())));
        }
        let outputs = session.run(inputs)?;
        Ok(Evaluation { loss: figure(&outputs, LOSS), outputs })
    }

    /// The number of batches that it has trained on, including those before a resumed checkpoint.
    pub fn batches(&self) -> Result<usize> {
        Ok(self.state.get(BATCHES)?.at(0).to_i64() as usize)
    }

    /// A copy of the model's parameters, frozen or not, and of its running statistics.
    pub fn weights(&self) -> Result<NamedTensors> {
        let mut weights = Vec::new();
        for tensor in self.tensors.iter().filter(|tensor| tensor.is_weight) {
            let value = match &tensor.frozen {
                Some(value) => value.clone(),
                None => self.state.get(&tensor.name)?,
            };
            weights.push((tensor.name.clone(), value));
        }
        Ok(weights)
    }

    /// The compiled step, for its report.
    pub fn session(&self) -> &Session {
        &self.session
    }
}
