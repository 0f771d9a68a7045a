//! Describing the model that is trained: inputs, parameters and embedded networks.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use ferrule_nn::{BatchNorm, Context, Scope, Weights};
use ferrule_runtime::graph::{Array, Builder, DType, Error, Graph, Op, RandomState, Result, Size, Tensor, Var};

use crate::error::ensure;
use crate::recipe::matches_glob;
use crate::replica::ReplicaContext;
use crate::{Layer, Recipe};

/// Tensors by name.
pub type NamedTensors = Vec<(String, Tensor)>;

/// A graph some of whose inputs are weights, such as an imported model. It may hold [`Layer`]s.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Network {
    /// The computation.
    pub graph: Graph,
    /// The inputs that are weights, with the values that training starts from.
    pub weights: NamedTensors,
}

impl Network {
    /// A network in which the inputs that `weights` names are weights.
    pub fn new(graph: Graph, weights: NamedTensors) -> Self {
        Self { graph, weights }
    }
}

/// A model that is being described, for a [`Training`](crate::Training) or for [`inference`].
#[derive(Clone)]
pub struct Net<'g> {
    pub(crate) g: &'g Builder,
    pub(crate) shared: Rc<Description<'g>>,
}

/// What the clones of a [`Net`] share.
pub(crate) struct Description<'g> {
    pub(crate) phase: Phase<'g>,
    pub(crate) tensors: RefCell<Vec<ModelTensor<'g>>>,
    /// The position of each of `tensors`, by its name.
    pub(crate) positions: RefCell<HashMap<String, usize>>,
    /// The size of the first input's first axis.
    pub(crate) batch_size: RefCell<Option<Size>>,
    /// The values that only training has, each with the one that evaluation has in its place.
    pub(crate) in_evaluation: RefCell<Vec<(Var<'g>, Var<'g>)>>,
    /// The number of layers so far that draw random numbers.
    random_layers: Cell<u32>,
}

pub(crate) enum Phase<'g> {
    Training {
        recipe: &'g Recipe,
        /// The number of batches so far, as `I32`.
        batches: Var<'g>,
        replica: Option<ReplicaContext<'g>>,
    },
    Inference(HashMap<&'g str, &'g Tensor>),
}

/// A parameter or a running statistic.
pub(crate) struct ModelTensor<'g> {
    pub(crate) name: String,
    pub(crate) initial: Tensor,
    pub(crate) var: Var<'g>,
    pub(crate) role: TensorRole<'g>,
}

#[derive(Clone, Copy)]
pub(crate) enum TensorRole<'g> {
    Trainable,
    Frozen,
    /// A running statistic, with its value after this batch.
    RunningStatistic(Var<'g>),
}

/// The graph of a model with trained `weights` as constants, dropout off, and batch norms on their running statistics.
///
/// `describe` builds the same layers as in training, and declares its results with [`Net::output`].
pub fn inference(weights: &[(String, Tensor)], describe: impl for<'g> FnOnce(&Net<'g>) -> Result<()>) -> Result<Graph> {
    let g = Builder::new();
    let net = Net::new(&g, Phase::Inference(weights.iter().map(|(name, tensor)| (&**name, tensor)).collect()));
    describe(&net)?;
    drop(net);
    Ok(g.finish())
}

impl<'g> Net<'g> {
    pub(crate) fn new(g: &'g Builder, phase: Phase<'g>) -> Self {
        let description = Description {
            phase,
            tensors: RefCell::default(),
            positions: RefCell::default(),
            batch_size: RefCell::default(),
            in_evaluation: RefCell::default(),
            random_layers: Cell::new(0),
        };
        Self { g, shared: Rc::new(description) }
    }

    /// The root of `weights`, for the layers of `ferrule-nn`. Each weight that they use becomes a parameter.
    pub fn scope(&self, weights: &Weights) -> Scope<'g> {
        Scope::new(weights, self.clone())
    }

    /// The graph that is being built, for constants, symbols and formulas.
    pub fn builder(&self) -> &'g Builder {
        self.g
    }

    /// Adds an input, such as the images or the labels of a batch. The first axis of the first input is the batch size.
    pub fn input(&self, name: &str, dtype: DType, shape: impl IntoIterator<Item: Into<Size>>) -> Result<Var<'g>> {
        let input = self.g.input(name, dtype, shape)?;
        self.shared.batch_size.borrow_mut().get_or_insert_with(|| input.size(0).unwrap_or(Size::ONE));
        Ok(input)
    }

    /// Declares an output. In training, each [`StepResult`](crate::StepResult) has its value.
    pub fn output(&self, name: &str, value: impl Into<Array<'g>>) -> Result<()> {
        self.g.output(name, value)
    }

    /// A trainable tensor that starts from `initial`, unless the recipe freezes it. The same name gives the same
    /// parameter. A half-precision parameter is kept and updated as an `F32` master copy.
    pub fn parameter(&self, name: &str, initial: Tensor) -> Result<Var<'g>> {
        let dtype = initial.dtype();
        ensure!(dtype.is_float(), "parameter {name:?} must be of floats, not {dtype}");
        self.tensor(name, initial, false)?.cast(dtype)
    }

    /// Applies a network to these inputs, with its weights as parameters, and returns its outputs.
    pub fn embed(&self, network: &Network, inputs: &[(&str, Var<'g>)]) -> Result<Vec<Var<'g>>> {
        let mut given: HashMap<&str, Var<'g>> = inputs.iter().copied().collect();
        let input_names: HashSet<&str> = network.graph.inputs().map(|(name, _)| name).collect();
        for (name, _) in inputs {
            ensure!(input_names.contains(name), "the network has no input {name:?}");
        }
        for (name, initial) in &network.weights {
            given.entry(name).or_insert(self.parameter(name, initial.clone())?);
        }
        if network.graph.random_state_position().is_some()
            && let Some(state) = self.random_state()?
        {
            given.insert(RandomState::INPUT, state);
        }
        let given = |name: &str| given.get(name).copied();
        self.g.inline_replacing(&network.graph, "", given, |node, copy| match node.op() {
            Op::Custom(operator) if let Some(layer) = operator.kernel::<Layer>() => layer.build(self, &copy.inputs()),
            _ => Ok(copy),
        })
    }

    /// In training, the state for an embedded network's random operators. As with dropout, it is derived from the
    /// recipe's seed and the number of batches, so that a resumed run repeats it.
    fn random_state(&self) -> Result<Option<Var<'g>>> {
        let Phase::Training { recipe, batches, .. } = self.shared.phase else { return Ok(None) };
        let layer = self.next_random_layer();
        let words = self.g.constant(Tensor::vector(vec![recipe.seed, !recipe.seed, 0]));
        let key = words.hash_combine(self.g.size(layer as usize)?)?.hash_combine(self.g.size(self.rank())?)?;
        key.hash_combine(batches).map(Some)
    }

    /// Numbers the layers that draw random numbers, so that each gets different ones.
    pub(crate) fn next_random_layer(&self) -> u32 {
        self.shared.random_layers.replace(self.shared.random_layers.get() + 1)
    }

    /// Notes that evaluation has `plain`, which is the older value, in place of `value`.
    pub(crate) fn only_in_training(&self, value: Var<'g>, plain: Var<'g>) -> Var<'g> {
        self.shared.in_evaluation.borrow_mut().push((value, plain));
        value
    }

    /// The value of a named tensor: a constant if it is frozen, here or by the recipe, and otherwise an input of the graph.
    pub(crate) fn tensor(&self, name: &str, initial: Tensor, is_frozen: bool) -> Result<Var<'g>> {
        if let Some(&position) = self.shared.positions.borrow().get(name) {
            let known = &self.shared.tensors.borrow()[position];
            ensure!(
                known.initial.shape() == initial.shape(),
                "{name:?} is {} and {}",
                known.initial.shape(),
                initial.shape()
            );
            return Ok(known.var);
        }
        let (initial, role) = match &self.shared.phase {
            Phase::Inference(weights) => {
                let Some(&trained) = weights.get(name).filter(|tensor| tensor.shape() == initial.shape()) else {
                    return Err(Error::Invalid(format!(
                        "there is no weight {name:?} of the shape {}",
                        initial.shape()
                    )));
                };
                (trained.clone(), TensorRole::Frozen)
            }
            Phase::Training { recipe, .. }
                if is_frozen || recipe.frozen.iter().any(|pattern| matches_glob(pattern, name)) =>
            {
                (initial, TensorRole::Frozen)
            }
            Phase::Training { .. } if initial.dtype().is_half() => (initial.cast(DType::F32)?, TensorRole::Trainable),
            Phase::Training { .. } => (initial, TensorRole::Trainable),
        };
        let var = match role {
            TensorRole::Frozen => self.g.constant(initial.clone()),
            _ => self.g.input(name, initial.dtype(), initial.shape())?,
        };
        self.shared.positions.borrow_mut().insert(name.into(), self.shared.tensors.borrow().len());
        self.shared.tensors.borrow_mut().push(ModelTensor { name: name.into(), initial, var, role });
        Ok(var)
    }
}

impl<'g> Context<'g> for Net<'g> {
    fn builder(&self) -> &'g Builder {
        self.g
    }

    fn weight(&self, name: &str, initial: Tensor, is_frozen: bool) -> Result<Var<'g>> {
        self.tensor(name, initial, is_frozen)
    }

    fn is_training(&self) -> bool {
        matches!(self.shared.phase, Phase::Training { .. })
    }

    fn dropout(&self, x: Var<'g>, rate: f64) -> Result<Var<'g>> {
        Net::dropout(self, x, rate)
    }

    fn batch_norm(&self, x: Var<'g>, scale: Var<'g>, bias: Var<'g>, norm: &BatchNorm) -> Result<Var<'g>> {
        Net::batch_norm(self, x, scale, bias, norm)
    }
}
