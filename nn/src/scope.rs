//! Finding a layer's weights by their prefix.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::{self, Display};
use std::rc::Rc;

use ferrule_graph::{Array, BlockFormat, Builder, DType, Error, Origin, Result, Shape, Size, Tensor, Var};

use crate::{Context, Init, Lora, PagedCache, Recomputed, Weights, ensure};

/// A place in a model: a prefix of its weights' names, and settings that the layers beneath it inherit.
///
/// A layer's nodes are named after its scope, so errors and profiles say `layers.3.q_proj`.
#[derive(Clone)]
#[doc(alias = "VarBuilder")]
pub struct Scope<'g> {
    shared: Rc<Shared<'g>>,
    path: String,
    pub(crate) features: Option<usize>,
    pub(crate) rows: Option<usize>,
    has_bias: Option<bool>,
    /// If a weight that is missing is made, the seed for it.
    seed: Option<u64>,
    is_frozen: bool,
    dtype: DType,
    pub(crate) lora: Option<Rc<Lora>>,
    /// The type of the KV cache, and the number of positions in it.
    pub(crate) cache: Option<(DType, Size)>,
    pub(crate) paged_cache: Option<PagedCache<'g>>,
}

struct Shared<'g> {
    context: Box<dyn Context<'g> + 'g>,
    weights: Weights,
    /// Each weight that is in the graph.
    values: RefCell<HashMap<String, Var<'g>>>,
}

/// What a layer knows of a weight's shape: `None` for a size that the stored weight decides.
pub(crate) type Pattern<'a> = &'a [Option<usize>];

impl<'g> Scope<'g> {
    /// The root of `weights` in a context of your own. [`Weights::scope`] and `Net::scope` give the usual ones.
    pub fn new(weights: &Weights, context: impl Context<'g> + 'g) -> Self {
        Self {
            shared: Rc::new(Shared {
                context: Box::new(context),
                weights: weights.clone(),
                values: RefCell::default(),
            }),
            path: String::new(),
            features: None,
            rows: None,
            has_bias: None,
            seed: weights.seed,
            is_frozen: false,
            dtype: DType::F32,
            lora: None,
            cache: None,
            paged_cache: None,
        }
    }

    /// The scope beneath this one that has `name`, which may be a number or a path with dots.
    #[doc(alias("pp", "push_prefix"))]
    pub fn at(&self, name: impl Display) -> Self {
        Self { path: self.name_of(name), features: None, rows: None, ..self.clone() }
    }

    /// The scopes `0` to `count − 1` beneath this one, as in a `ModuleList`.
    pub fn each(&self, count: usize) -> impl Iterator<Item = Self> + use<'g> {
        let scope = self.clone();
        (0..count).map(move |number| scope.at(number))
    }

    /// Says how many features the layer gives: the outputs of a linear layer, the channels of a convolution, or the width
    /// of an embedding, a recurrent layer or the inside of an MLP. A new weight needs that, and a stored one is checked.
    pub fn features(self, features: usize) -> Self {
        Self { features: Some(features), ..self }
    }

    /// Likewise, says how many rows an embedding has.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Says whether layers have a bias. Otherwise a stored layer has one if the weights do, and a new one as in PyTorch.
    pub fn bias(self, has_bias: bool) -> Self {
        Self { has_bias: Some(has_bias), ..self }
    }

    /// Makes each weight that is missing, as for a new head on a pretrained model.
    pub fn or_new(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Keeps training from changing the weights.
    pub fn frozen(self) -> Self {
        Self { is_frozen: true, ..self }
    }

    /// Casts the weights to `dtype`, where the default is `F32`. Widening a stored weight costs no memory.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Freezes the weights, and gives low-rank adapters to the linear layers that `lora` targets.
    pub fn with_lora(self, lora: &Lora) -> Self {
        Self { lora: Some(Rc::new(lora.clone())), ..self.frozen() }
    }

    /// Gives each [`attention`](crate::attention) a KV cache of `dtype`: the inputs `past.NAME.key` and `past.NAME.value`,
    /// and the outputs `present.NAME.key` and `present.NAME.value`. See [`CACHE_TIES`](crate::CACHE_TIES).
    pub fn with_cache(self, dtype: DType) -> Self {
        Self { cache: Some((dtype, self.builder().symbol("past"))), ..self }
    }

    /// Likewise gives each a part of `cache`, for a batch of sequences that differ in length.
    pub fn with_paged_cache(self, cache: PagedCache<'g>) -> Self {
        Self { paged_cache: Some(cache), ..self }
    }

    /// The paged cache, if there is one.
    pub fn paged_cache(&self) -> Option<PagedCache<'g>> {
        self.paged_cache
    }

    /// The graph that the layers are added to.
    pub fn builder(&self) -> &'g Builder {
        self.shared.context.builder()
    }

    /// The prefix, such as `layers.3`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The number of positions in the KV cache before this call, or 0 without a cache.
    pub fn past(&self) -> Size {
        self.cache.as_ref().map_or(Size::ZERO, |(_, past)| past.clone())
    }

    /// Whether the weight `name` exists already.
    pub fn has(&self, name: &str) -> bool {
        self.stored(name).is_some()
    }

    /// The stored weight `name`, whatever its shape.
    pub fn get(&self, name: &str) -> Array<'g> {
        self.layer("Weight", || {
            let tensor = self.stored_floats(name)?.ok_or_else(|| self.missing(name))?;
            self.value(name, tensor)
        })
    }

    /// The weight `name`, for a layer of your own. A stored one must have `shape`, and a new one is filled by `init`.
    pub fn weight(&self, name: &str, shape: &[usize], init: Init) -> Array<'g> {
        self.layer("Weight", || self.find(name, &shape.iter().copied().map(Some).collect::<Vec<_>>(), init))
    }

    /// Runs `build`, with its nodes and its errors named after this scope and `operator`.
    pub fn layer(&self, operator: &str, build: impl FnOnce() -> Result<Var<'g>>) -> Array<'g> {
        let g = self.builder();
        g.with_origin(Origin::new(&*self.path, operator), || g.array(build()))
    }

    /// `block(x)`, whose inner values training does not keep, but computes again in the backward pass. That trades time
    /// for memory, and is also called gradient checkpointing.
    #[doc(alias = "checkpoint")]
    pub fn recomputed(&self, x: Array<'g>, block: impl FnOnce(Array<'g>) -> Array<'g>) -> Array<'g> {
        let result = block(x);
        if !self.context().is_training() {
            return result;
        }
        self.layer("Recomputed", || Recomputed::mark(x.var()?, result.var()?))
    }

    pub(crate) fn maybe_features(self, features: Option<usize>) -> Self {
        Self { features, ..self }
    }

    pub(crate) fn context(&self) -> &dyn Context<'g> {
        &*self.shared.context
    }

    pub(crate) fn name_of(&self, name: impl Display) -> String {
        if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) }
    }

    pub(crate) fn stored(&self, name: &str) -> Option<Tensor> {
        self.shared.weights.get(&self.name_of(name))
    }

    /// The same, with any blocks decoded.
    fn stored_floats(&self, name: &str) -> Result<Option<Tensor>> {
        match (self.stored(name), self.shared.weights.format(&self.name_of(name))) {
            (Some(blocks), Some(format)) => Ok(Some(format.decode(&blocks)?)),
            (tensor, _) => Ok(tensor),
        }
    }

    /// The stored weight `name` as a constant with its format, if it holds blocks.
    pub(crate) fn blocks(&self, name: &str) -> Option<(Var<'g>, BlockFormat)> {
        let format = self.shared.weights.format(&self.name_of(name))?;
        Some((self.builder().constant(self.stored(name)?), format))
    }

    /// The scope of an adapter, which is trained although its layer is frozen.
    pub(crate) fn adapter(&self, name: &str, seed: u64) -> Self {
        let seed = if self.context().is_training() { Some(seed) } else { self.seed };
        Self { is_frozen: false, seed, ..self.at(name) }
    }

    /// Whether a layer has the bias `name`. Ask before its main `weight` is made.
    pub(crate) fn wants_bias(&self, name: &str, weight: &str, by_default: bool) -> bool {
        self.has_bias.unwrap_or(self.has(name) || (by_default && !self.has(weight)))
    }

    pub(crate) fn find(&self, name: &str, shape: Pattern<'_>, init: Init) -> Result<Var<'g>> {
        self.value(name, self.tensor(name, shape, init)?)
    }

    /// The stored tensor, or else a new one.
    pub(crate) fn tensor(&self, name: &str, shape: Pattern<'_>, init: Init) -> Result<Tensor> {
        let full_name = self.name_of(name);
        let Some(tensor) = self.stored_floats(name)? else {
            let seed = self.seed.ok_or_else(|| self.missing(name))?;
            let unknown = || {
                Error::Invalid(format!(
                    "the new weight {full_name:?} needs its sizes: give its scope `features` or `rows`"
                ))
            };
            let tensor =
                init.draw(shape.iter().copied().collect::<Option<Shape>>().ok_or_else(unknown)?, seed, &full_name)?;
            self.shared.weights.insert(full_name, tensor.clone());
            return Ok(tensor);
        };
        let fits = |tensor: &Tensor| {
            let mut sizes = shape.iter().zip(tensor.shape());
            tensor.shape().rank() == shape.len()
                && sizes.all(|(wanted, size)| wanted.is_none_or(|wanted| wanted == *size))
        };
        if !fits(&tensor) {
            let wanted: Shape<String> =
                shape.iter().map(|size| size.map_or("any".into(), |size| size.to_string())).collect();
            let others = suggestion("; of that shape, ", &self.shared.weights.near_matches(&full_name, fits));
            return Err(Error::Invalid(format!(
                "the weight {full_name:?} is {}, not {wanted}{others}",
                tensor.shape()
            )));
        }
        Ok(tensor)
    }

    pub(crate) fn value(&self, name: &str, tensor: Tensor) -> Result<Var<'g>> {
        let name = self.name_of(name);
        ensure!(tensor.dtype().is_float(), "the weight {name:?} is {}, which is no float", tensor.dtype());
        let known = self.shared.values.borrow().get(&name).copied();
        let value = known.map_or_else(|| self.context().weight(&name, tensor, self.is_frozen), Ok)?;
        self.shared.values.borrow_mut().insert(name, value);
        value.cast(self.dtype)
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        let name = self.name_of(name);
        let others = suggestion("; ", &self.shared.weights.near_matches(&name, |_| true));
        Error::Invalid(format!("there is no weight {name:?}{others}"))
    }
}

fn suggestion(opening: &str, names: &[String]) -> String {
    let quoted: Vec<String> = names.iter().map(|name| format!("{name:?}")).collect();
    if names.is_empty() { String::new() } else { format!("{opening}the nearest are {}", quoted.join(", ")) }
}

/// The size of an axis of `x`, which a weight has too.
pub(crate) fn fixed_size(x: Var<'_>, axis: i64) -> Result<usize> {
    Ok(x.builder()
        .fix_size(&x.size(axis)?)
        .map_err(|_| Error::Invalid(format!("axis {axis} of {} must have a fixed size", x.shape())))? as usize)
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({:?})", self.path)
    }
}
