//! The choices of a training: optimiser, learning rate, clipping, accumulation and frozen parameters.

use std::f64::consts::PI;

use ferrule_runtime::graph::{Result, Var};

use crate::error::ensure;

/// How parameters are updated. Start from one of the optimisers and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The rule of an update.
    pub optimizer: Optimizer,
    /// The learning rate, which the warm-up and the schedule scale.
    pub rate: f64,
    /// The number of updates over which the rate grows evenly to its full size.
    pub warmup: usize,
    /// How the rate falls after those.
    pub schedule: Schedule,
    /// The share of each parameter that is added to its gradient or, with AdamW, taken off at the learning rate.
    pub weight_decay: f64,
    /// The greatest Euclidean norm of all gradients together. Longer ones are scaled down.
    pub clip_norm: Option<f64>,
    /// The number of batches whose mean gradient makes one update.
    pub accumulation: usize,
    /// The names of the parameters that stay as they are, in which `*` stands for any text.
    pub frozen: Vec<String>,
    /// Where dropout's random numbers start.
    pub seed: u32,
}

/// The rule of an update, as PyTorch's optimiser of the name has it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    /// Stochastic gradient descent.
    Sgd {
        /// The share of the last step's direction that is kept.
        momentum: f64,
    },
    /// Adam.
    Adam {
        /// The shares that the mean gradient and the mean square keep.
        betas: [f64; 2],
        /// What is added to the root of the mean square.
        epsilon: f64,
    },
    /// Adam whose weight decay goes past the means.
    AdamW {
        /// As Adam's.
        betas: [f64; 2],
        /// As Adam's.
        epsilon: f64,
    },
}

/// How the learning rate changes after the warm-up. Updates count from the very first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Schedule {
    /// It stays.
    Constant,
    /// It falls evenly to zero.
    Linear {
        /// The update at which it gets there.
        end: usize,
    },
    /// It falls to zero along half a cosine.
    Cosine {
        /// The update at which it gets there.
        end: usize,
    },
    /// It is scaled now and then.
    Steps {
        /// The updates from one scaling to the next.
        every: usize,
        /// What it is multiplied by.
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
        }
    }

    /// Adam with the betas 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn adam(rate: f64) -> Self {
        Self { optimizer: Optimizer::Adam { betas: BETAS, epsilon: EPSILON }, ..Self::sgd(rate) }
    }

    /// AdamW with those, and a weight decay of 0.01.
    pub fn adamw(rate: f64) -> Self {
        Self { optimizer: Optimizer::AdamW { betas: BETAS, epsilon: EPSILON }, weight_decay: 0.01, ..Self::sgd(rate) }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_size = |x: f64| x.is_finite() && x >= 0.0;
        let is_share = |x: &f64| (0.0..1.0).contains(x);
        ensure!(is_size(self.rate), "the learning rate cannot be {}", self.rate);
        ensure!(is_size(self.weight_decay), "the weight decay cannot be {}", self.weight_decay);
        ensure!(self.clip_norm.is_none_or(|norm| norm > 0.0), "gradients cannot be clipped to {:?}", self.clip_norm);
        ensure!((1..1 << 24).contains(&self.accumulation), "{} batches cannot make an update", self.accumulation);
        let is_sound = match self.optimizer {
            Optimizer::Sgd { momentum } => is_share(&momentum),
            Optimizer::Adam { betas, epsilon } | Optimizer::AdamW { betas, epsilon } => {
                betas.iter().all(is_share) && is_size(epsilon) && epsilon > 0.0
            }
        };
        ensure!(is_sound, "{:?} needs shares from 0 to under 1, and an epsilon above 0", self.optimizer);
        let is_sound = match self.schedule {
            Schedule::Constant => true,
            Schedule::Linear { end } | Schedule::Cosine { end } => end > self.warmup,
            Schedule::Steps { every, factor } => every > 0 && is_size(factor),
        };
        ensure!(is_sound, "{:?} cannot follow a warm-up of {} updates", self.schedule, self.warmup);
        Ok(())
    }

    /// The learning rate after `done` updates, which is a float.
    pub(crate) fn rate_after<'g>(&self, done: Var<'g>) -> Result<Var<'g>> {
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
        (scale * ((done + 1)? / warmup.max(1.0))?.minimum(1))? * self.rate
    }
}

/// Whether `name` is `pattern` with some text in the place of each `*`.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inside.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
}
