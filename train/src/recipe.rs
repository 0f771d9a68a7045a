//! The hyperparameters of a training run: optimiser, learning rate, clipping, accumulation and frozen parameters.

use std::f64::consts::PI;
use std::sync::Arc;

use ferrule_runtime::graph::{Array, Result, Var};

use crate::error::ensure;
use crate::{CustomOptimizer, Update};

/// How parameters are updated. Start from one of the optimisers and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The update rule.
    pub optimizer: Optimizer,
    /// The learning rate, which the warm-up and the schedule scale.
    pub rate: f64,
    /// The number of updates over which the rate grows linearly to its full size.
    pub warmup: usize,
    /// How the rate decays after the warm-up.
    pub schedule: Schedule,
    /// The multiple of each parameter that is added to its gradient. With AdamW it is decoupled: it is scaled by the
    /// learning rate and subtracted from the parameter.
    pub weight_decay: f64,
    /// Gradient clipping: if the L2 norm of all gradients together exceeds this, they are scaled down to it.
    pub clip_norm: Option<f64>,
    /// Gradient accumulation: the number of batches whose mean gradient makes one update.
    pub accumulation: usize,
    /// The names of the parameters that are not trained. A `*` matches any text.
    pub frozen: Vec<String>,
    /// The seed of dropout and of a model's random operators.
    pub seed: u32,
    /// Other rates and weight decays for some parameters. Of the groups that match a name and set one, the first counts.
    pub groups: Vec<Group>,
    /// Mixed precision: a GPU multiplies matrices in `f16`, while the weights, the sums and the update stay in `f32`. The
    /// loss is scaled up, so that small gradients do not vanish.
    pub mixed_precision: bool,
    /// Whether replicas divide the optimiser's state, as in ZeRO's first stage. Each then updates only some parameters, and
    /// the new values take one more all-reduce. A single trainer ignores it.
    pub shard_optimizer: bool,
}

/// Parameters with settings of their own: `Group::new("*.bias").weight_decay(0.0)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub(crate) pattern: String,
    rate: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// The parameters whose names match `pattern`, in which a `*` stands for any text.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), rate: None, weight_decay: None }
    }

    /// Their learning rate, which the warm-up and the schedule scale.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// Their weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }
}

/// An update rule. Each follows PyTorch's optimiser of the same name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    /// Stochastic gradient descent.
    Sgd {
        /// The fraction of the previous update's direction that is kept.
        momentum: f64,
    },
    /// Adam.
    Adam {
        /// The decay rates of the first and the second moment of the gradient.
        betas: [f64; 2],
        /// What is added to the square root of the second moment.
        epsilon: f64,
    },
    /// Adam with decoupled weight decay, which does not enter the moments.
    AdamW {
        /// As Adam's.
        betas: [f64; 2],
        /// As Adam's.
        epsilon: f64,
    },
    /// A rule of your own.
    Custom(CustomOptimizer),
}

/// How the learning rate changes after the warm-up. Updates are counted from the start, warm-up included.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Schedule {
    /// It does not change.
    Constant,
    /// It falls linearly to zero.
    Linear {
        /// The update at which it reaches zero.
        end: usize,
    },
    /// It falls to zero along half a cosine.
    Cosine {
        /// The update at which it reaches zero.
        end: usize,
    },
    /// It is multiplied by a factor at regular intervals.
    Steps {
        /// The interval, in updates.
        every: usize,
        /// The factor.
        factor: f64,
    },
}

const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

impl Recipe {
    /// Plain gradient descent at a constant rate.
    pub fn sgd(rate: f64) -> Self {
        Self {
            optimizer: Optimizer::Sgd { momentum: 0.0 },
            rate,
            warmup: 0,
            schedule: Schedule::Constant,
            weight_decay: 0.0,
            clip_norm: None,
            accumulation: 1,
            frozen: Vec::new(),
            seed: 0,
            groups: Vec::new(),
            mixed_precision: false,
            shard_optimizer: false,
        }
    }

    /// Adam with the betas 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn adam(rate: f64) -> Self {
        Self { optimizer: Optimizer::Adam { betas: BETAS, epsilon: EPSILON }, ..Self::sgd(rate) }
    }

    /// AdamW with the same betas and epsilon, and a weight decay of 0.01.
    pub fn adamw(rate: f64) -> Self {
        Self { optimizer: Optimizer::AdamW { betas: BETAS, epsilon: EPSILON }, weight_decay: 0.01, ..Self::sgd(rate) }
    }

    /// An optimiser of your own: `rule` gives a parameter's next value. It is compiled with the step, and the recipe's
    /// schedule, clipping, accumulation and checkpoints all apply.
    ///
    /// ```
    /// let rmsprop = ferrule_train::Recipe::custom(1e-2, |update| {
    ///     let gradient = update.gradient;
    ///     let square = update.state("square", |old| old * 0.99 + gradient * gradient * 0.01);
    ///     update.parameter - update.rate * gradient / (square.sqrt() + 1e-8)
    /// });
    /// assert_eq!(rmsprop.rate, 1e-2);
    /// ```
    pub fn custom(rate: f64, rule: impl for<'g> Fn(&Update<'_, 'g>) -> Array<'g> + Send + Sync + 'static) -> Self {
        Self { optimizer: Optimizer::Custom(CustomOptimizer(Arc::new(rule))), ..Self::sgd(rate) }
    }

    /// The learning rate and the weight decay of a parameter.
    pub(crate) fn settings_of(&self, name: &str) -> (f64, f64) {
        let groups = || self.groups.iter().filter(|group| matches_glob(&group.pattern, name));
        let rate = groups().find_map(|group| group.rate).unwrap_or(self.rate);
        (rate, groups().find_map(|group| group.weight_decay).unwrap_or(self.weight_decay))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_non_negative = |x: f64| x.is_finite() && x >= 0.0;
        let is_fraction = |x: &f64| (0.0..1.0).contains(x);
        ensure!(is_non_negative(self.rate), "the learning rate cannot be {}", self.rate);
        ensure!(is_non_negative(self.weight_decay), "the weight decay cannot be {}", self.weight_decay);
        for group in &self.groups {
            ensure!(
                group.rate.into_iter().chain(group.weight_decay).all(is_non_negative),
                "{group:?} has a negative setting"
            );
        }
        ensure!(self.clip_norm.is_none_or(|norm| norm > 0.0), "gradients cannot be clipped to {:?}", self.clip_norm);
        ensure!((1..1 << 24).contains(&self.accumulation), "{} batches cannot make an update", self.accumulation);
        let is_valid = match self.optimizer {
            Optimizer::Custom(_) => true,
            Optimizer::Sgd { momentum } => is_fraction(&momentum),
            Optimizer::Adam { betas, epsilon } | Optimizer::AdamW { betas, epsilon } => {
                betas.iter().all(is_fraction) && is_non_negative(epsilon) && epsilon > 0.0
            }
        };
        ensure!(is_valid, "{:?} needs a momentum or betas from 0 to under 1, and an epsilon above 0", self.optimizer);
        let is_valid = match self.schedule {
            Schedule::Constant => true,
            Schedule::Linear { end } | Schedule::Cosine { end } => end > self.warmup,
            Schedule::Steps { every, factor } => every > 0 && is_non_negative(factor),
        };
        ensure!(is_valid, "{:?} cannot follow a warm-up of {} updates", self.schedule, self.warmup);
        Ok(())
    }

    /// The factor of the learning rates after `done` updates. `done` is a float scalar.
    pub(crate) fn rate_factor_after<'g>(&self, done: Var<'g>) -> Result<Var<'g>> {
        let warmup = self.warmup as f64;
        let progress = |end: usize| ((done - warmup)? / (end as f64 - warmup))?.clamp(0, 1);
        let scale = match self.schedule {
            Schedule::Constant => done.builder().scalar(done.dtype(), 1)?,
            Schedule::Linear { end } => (1.0 - progress(end)?)?,
            Schedule::Cosine { end } => (((progress(end)? * PI)?.cos()? + 1)? / 2)?,
            Schedule::Steps { every, factor } => {
                done.builder().scalar(done.dtype(), factor)?.pow(((done + 0.5)? / every as f64)?.floor())?
            }
        };
        scale * ((done + 1)? / warmup.max(1.0))?.minimum(1)
    }
}

/// Whether `name` matches `pattern`, in which each `*` stands for any text.
pub(crate) fn matches_glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut remaining) = name.strip_prefix(prefix).and_then(|name| name.strip_suffix(suffix)) else {
        return false;
    };
    for literal in middle.split('*') {
        let Some((_, after)) = remaining.split_once(literal) else { return false };
        remaining = after;
    }
    true
}
