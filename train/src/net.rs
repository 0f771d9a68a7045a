//! Describing what is trained: inputs, parameters and embedded networks.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use ferrule_runtime::graph::{Builder, DType, Graph, Op, RandomState, Result, Size, Tensor, Var};

use crate::error::ensure;
use crate::recipe::matches;
use crate::replica::Exchanges;
use crate::{Layer, Recipe};

/// Tensors by name.
pub type Weights = Vec<(String, Tensor)>;

/// A graph some of whose inputs are weights, such as an imported model. It may hold [`Layer`]s.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Network {
    /// The computation.
    pub graph: Graph,
    /// The inputs that are weights, with the values that training starts from.
    pub weights: Weights,
}

impl Network {
    /// A network whose inputs called as in `weights` are those.
    pub fn new(graph: Graph, weights: Weights) -> Self {
        Self { graph, weights }
    }
}

/// A model that is being described, for a [`Training`](crate::Training) or for [`inference`].
pub struct Net<'g> {
    pub(crate) g: &'g Builder,
    pub(crate) purpose: Purpose<'g>,
    pub(crate) slots: RefCell<Vec<Slot<'g>>>,
    /// The position of each slot, by its name.
    pub(crate) positions: RefCell<HashMap<String, usize>>,
    /// The size of the first input's first axis.
    pub(crate) rows: RefCell<Option<Size>>,
    /// The number of layers so far that draw random numbers.
    pub(crate) draws: Cell<u32>,
}

pub(crate) enum Purpose<'g> {
    Training {
        recipe: &'g Recipe,
        /// The number of batches so far, as `I32`.
        batches: Var<'g>,
        exchanges: Option<Exchanges<'g>>,
    },
    Inference(HashMap<&'g str, &'g Tensor>),
}

/// A tensor of the model that has a name.
pub(crate) struct Slot<'g> {
    pub(crate) name: String,
    pub(crate) initial: Tensor,
    pub(crate) var: Var<'g>,
    pub(crate) role: Role<'g>,
}

#[derive(Clone, Copy)]
pub(crate) enum Role<'g> {
    Learnt,
    Frozen,
    /// A running statistic, with its value after this batch.
    Statistic(Var<'g>),
}

/// The graph of a model with trained `weights` as constants, dropout off, and batch norms on their running statistics.
///
/// `describe` calls what the training's own description did, and names results with [`Net::output`].
pub fn inference(weights: &[(String, Tensor)], describe: impl for<'g> FnOnce(&Net<'g>) -> Result<()>) -> Result<Graph> {
    let g = Builder::new();
    let net = Net::new(&g, Purpose::Inference(weights.iter().map(|(name, tensor)| (&**name, tensor)).collect()));
    describe(&net)?;
    drop(net);
    Ok(g.finish())
}

impl<'g> Net<'g> {
    pub(crate) fn new(g: &'g Builder, purpose: Purpose<'g>) -> Self {
        Self {
            g,
            purpose,
            slots: Default::default(),
            positions: Default::default(),
            rows: Default::default(),
            draws: Default::default(),
        }
    }

    /// The graph that is being built, for constants, symbols and formulas.
    pub fn builder(&self) -> &'g Builder {
        self.g
    }

    /// Adds a part of a batch. The first axis of the first one counts the batch's rows.
    pub fn input(&self, name: &str, dtype: DType, shape: impl IntoIterator<Item: Into<Size>>) -> Result<Var<'g>> {
        let input = self.g.input(name, dtype, shape)?;
        self.rows.borrow_mut().get_or_insert_with(|| input.size(0).unwrap_or(Size::ONE));
        Ok(input)
    }

    /// Makes a value an output, which in training each [`StepResult`](crate::StepResult) then has.
    pub fn output(&self, name: &str, value: Var<'g>) -> Result<()> {
        self.g.output(name, value)
    }

    /// A tensor that is learnt, starting from `initial`, unless the recipe freezes it. The same name gives the same
    /// parameter. One of half precision is kept and updated in `F32`.
    pub fn parameter(&self, name: &str, initial: Tensor) -> Result<Var<'g>> {
        let dtype = initial.dtype();
        ensure!(dtype.is_float(), "parameter {name:?} must be of floats, not {dtype}");
        self.slot(name, initial)?.cast(dtype)
    }

    /// Adds a network on these inputs, with its weights as parameters, and gives its outputs.
    pub fn embed(&self, network: &Network, inputs: &[(&str, Var<'g>)]) -> Result<Vec<Var<'g>>> {
        let mut given: HashMap<&str, Var<'g>> = inputs.iter().copied().collect();
        let taken: HashSet<&str> = network.graph.inputs().map(|(name, _)| name).collect();
        for (name, _) in inputs {
            ensure!(taken.contains(name), "the network has no input {name:?}");
        }
        for (name, initial) in &network.weights {
            given.entry(name).or_insert(self.parameter(name, initial.clone())?);
        }
        if network.graph.random_state_position().is_some() {
            given.extend(self.random_state()?.map(|state| (RandomState::INPUT, state)));
        }
        let given = |name: &str| given.get(name).copied();
        self.g.inline_replacing(&network.graph, "", given, |op, inputs| match op {
            Op::Custom(operator) => operator.kernel::<Layer>().map(|layer| layer.build(self, inputs)).transpose(),
            _ => Ok(None),
        })
    }

    /// In training, the state for an embedded network's random operators. As for a dropout, it follows from the recipe's
    /// seed and the number of batches, so that a resumed run repeats it.
    fn random_state(&self) -> Result<Option<Var<'g>>> {
        let Purpose::Training { recipe, batches, .. } = self.purpose else { return Ok(None) };
        let layer = self.draws.replace(self.draws.get() + 1);
        let words = self.g.constant(Tensor::vector(vec![recipe.seed, !recipe.seed, 0]));
        let own = words.hash_combine(self.g.size(layer as usize)?)?.hash_combine(self.g.size(self.rank())?)?;
        own.hash_combine(batches).map(Some)
    }

    /// The value of a named tensor: an input where it changes, and else a constant.
    pub(crate) fn slot(&self, name: &str, initial: Tensor) -> Result<Var<'g>> {
        if let Some(&position) = self.positions.borrow().get(name) {
            let known = &self.slots.borrow()[position];
            ensure!(
                known.initial.shape() == initial.shape(),
                "{name:?} is {} and {}",
                known.initial.shape(),
                initial.shape()
            );
            return Ok(known.var);
        }
        let (initial, role) = match &self.purpose {
            Purpose::Inference(weights) => {
                let trained = weights.get(name).filter(|tensor| tensor.shape() == initial.shape());
                ensure!(trained.is_some(), "there is no weight {name:?} of the shape {}", initial.shape());
                (trained.map_or(initial, |&tensor| tensor.clone()), Role::Frozen)
            }
            Purpose::Training { recipe, .. } if recipe.frozen.iter().any(|pattern| matches(pattern, name)) => {
                (initial, Role::Frozen)
            }
            Purpose::Training { .. } if initial.dtype().is_half() => (initial.cast(DType::F32)?, Role::Learnt),
            Purpose::Training { .. } => (initial, Role::Learnt),
        };
        let var = match role {
            Role::Frozen => self.g.constant(initial.clone()),
            _ => self.g.input(name, initial.dtype(), initial.shape())?,
        };
        self.positions.borrow_mut().insert(name.into(), self.slots.borrow().len());
        self.slots.borrow_mut().push(Slot { name: name.into(), initial, var, role });
        Ok(var)
    }
}
