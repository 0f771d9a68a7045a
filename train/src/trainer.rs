//! A training step as a graph, and taking it on a device.

use std::sync::Arc;

use ferrule_runtime::graph::module::Module;
use ferrule_runtime::graph::{self, Builder, DType, Graph, Tensor, Var};
use ferrule_runtime::tune::Tune;
use ferrule_runtime::{Backend, Data, Options, Outputs, Session, State};

use crate::net::Purpose;
use crate::replica::Exchanges;
use crate::update::{self, BATCHES, Entry, GRADIENT_NORM, LEARNING_RATE, LOSS, UPDATES, next};
use crate::{Error, Net, Recipe, Replica, Result, Weights};

/// One step of training as a graph, with the state that it starts from. Nothing is compiled yet.
#[derive(Clone, Debug)]
pub struct Training {
    graph: Graph,
    entries: Vec<Entry>,
    is_replica: bool,
}

impl Training {
    /// `describe` declares a batch and the parameters, and gives the batch's mean loss.
    pub fn new(recipe: &Recipe, describe: impl for<'g> FnOnce(&Net<'g>) -> graph::Result<Var<'g>>) -> Result<Self> {
        Self::build(recipe, None, describe)
    }

    /// The same for one of several trainers, each of which is given some rows of every batch.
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
        let exchanges = replica.map(Exchanges::new).transpose()?;
        let net = Net::new(&g, Purpose::Training { recipe, batches, exchanges });
        let entries = update::finish(&net, recipe, batches, describe(&net)?)?;
        drop(net);
        Ok(Self { graph: g.finish(), entries, is_replica })
    }

    /// A module by which any program can train without this crate.
    ///
    /// Its function `start` gives the state by name. `step` takes that and a batch, and gives `next.NAME` for each part of
    /// the state, `loss`, `gradient_norm`, `learning_rate` and `updates`.
    pub fn module(&self) -> Result<Module> {
        let g = Builder::new();
        let mut module = Module::default();
        for entry in self.entries.iter().filter(|entry| entry.changes) {
            g.output(&entry.name, g.constant(entry.initial.clone()))?;
        }
        module.insert("start", g.finish());
        module.insert("step", self.graph.clone());
        Ok(module)
    }

    /// Compiles the step for `backends`, as a [`Session`] does. A replica is never tuned, as all must run equally often.
    pub fn start(self, backends: impl IntoIterator<Item = Arc<dyn Backend>>, mut options: Options) -> Result<Trainer> {
        if self.is_replica {
            options.tune = Tune::Off;
        }
        let mut state = State::default();
        for entry in self.entries.iter().filter(|entry| entry.changes) {
            state.insert(&entry.name, Some(&next(&entry.name)), entry.initial.clone());
        }
        let held = |entry: Entry| Held {
            shape: (entry.initial.dtype(), entry.initial.shape().clone()),
            frozen: (!entry.changes).then_some(entry.initial),
            name: entry.name,
            is_weight: entry.is_weight,
        };
        Ok(Trainer {
            session: Session::new(self.graph, backends, options)?,
            state,
            held: self.entries.into_iter().map(held).collect(),
        })
    }
}

/// A model in training on a device, where its weights and the optimiser's state stay and are updated in place.
pub struct Trainer {
    session: Session,
    pub(crate) state: State,
    pub(crate) held: Vec<Held>,
}

/// An [`Entry`] without the value that it started from.
pub(crate) struct Held {
    pub(crate) name: String,
    pub(crate) shape: (DType, graph::Shape),
    pub(crate) frozen: Option<Tensor>,
    is_weight: bool,
}

/// What one batch has given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepResult {
    /// The loss before the update.
    pub loss: f64,
    /// The Euclidean norm, before clipping, of all gradients since the last update.
    pub gradient_norm: f64,
    /// The rate of this update.
    pub learning_rate: f64,
    /// The number of updates so far.
    pub updates: usize,
    /// These figures as tensors, and what [`Net::output`] has named.
    pub outputs: Outputs,
}

impl Trainer {
    /// Learns from a batch.
    ///
    /// # Errors
    /// [`Error::NotFinite`], and whatever is wrong with the batch. Neither changes the state.
    pub fn step(&mut self, batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>) -> Result<StepResult> {
        let outputs = self.session.step(&mut self.state, batch)?;
        // The step's own outputs come after the user's, which may have the same names.
        let figure = |name: &str| {
            outputs.iter().filter(|(own, _)| *own == name).last().map_or(f64::NAN, |(_, tensor)| tensor.at(0).to_f64())
        };
        let [loss, gradient_norm, learning_rate, updates] = [LOSS, GRADIENT_NORM, LEARNING_RATE, UPDATES].map(figure);
        let updates = updates as usize;
        if !(loss + gradient_norm).is_finite() {
            return Err(Error::NotFinite { loss, gradient_norm, updates });
        }
        Ok(StepResult { loss, gradient_norm, learning_rate, updates, outputs })
    }

    /// The number of batches that it has learnt from, those before a resumed checkpoint included.
    pub fn batches(&self) -> Result<usize> {
        Ok(self.state.get(BATCHES)?.at(0).to_i64() as usize)
    }

    /// A copy of the model's parameters, frozen or not, and of its running statistics.
    pub fn weights(&self) -> Result<Weights> {
        let value = |held: &Held| held.frozen.clone().map_or_else(|| self.state.get(&held.name), Ok);
        self.held.iter().filter(|held| held.is_weight).map(|held| Ok((held.name.clone(), value(held)?))).collect()
    }

    /// The compiled step, for its report.
    pub fn session(&self) -> &Session {
        &self.session
    }
}
