//! The end of a training step's graph: from the loss to the next state.
//!
//! Every part of the state has a next value that is chosen between a new one and the old, by whether the loss and the
//! gradient are finite. So one graph serves every step, and all that can fail comes before the first change.

use ferrule_runtime::graph::{Builder, DType, Origin, Result, Tensor, Var};

use crate::autodiff::differentiate;
use crate::error::ensure;
use crate::net::{Net, Role, Slot};
use crate::recipe::matches;
use crate::{Optimizer, Recipe};

/// The input that counts the batches which were not skipped.
pub(crate) const BATCHES: &str = "ferrule.batches";

/// The outputs that every step has.
pub(crate) const LOSS: &str = "loss";
pub(crate) const GRADIENT_NORM: &str = "gradient_norm";
pub(crate) const LEARNING_RATE: &str = "learning_rate";
pub(crate) const UPDATES: &str = "updates";

/// The output that replaces an input of the state.
pub(crate) fn next(name: &str) -> String {
    format!("next.{name}")
}

/// A named tensor of a training, with the value that it starts from.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) initial: Tensor,
    /// Whether it belongs to the model, and not to the optimiser.
    pub(crate) is_weight: bool,
    /// Whether it is an input with a [`next`] value, and not a constant.
    pub(crate) changes: bool,
}

struct Update<'a, 'g> {
    g: &'g Builder,
    recipe: &'a Recipe,
    entries: Vec<Entry>,
}

/// What all parameters' updates share. Each has no axes.
#[derive(Clone, Copy)]
struct Shared<'g> {
    /// Whether this batch ends in an update.
    applies: Var<'g>,
    /// The factor of the gradient, if it is clipped.
    clip: Option<Var<'g>>,
    rate: Var<'g>,
    /// The number of this update, from 1.
    number: Var<'g>,
}

/// Adds the gradients of `loss` and the outputs of a step, and gives the state.
pub(crate) fn finish<'g>(net: &Net<'g>, recipe: &Recipe, batches: Var<'g>, loss: Var<'g>) -> Result<Vec<Entry>> {
    let g = net.g;
    let slots = net.slots.take();
    for pattern in &recipe.frozen {
        ensure!(slots.iter().any(|slot| matches(pattern, &slot.name)), "no parameter to freeze is called {pattern:?}");
    }
    ensure!(
        loss.dtype().is_float() && loss.shape().iter().all(|size| *size == 1),
        "a loss must be one float, not {}",
        loss.ty()
    );
    let is_double = loss.dtype() == DType::F64 || slots.iter().any(|slot| slot.var.dtype() == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    let own_loss = (loss.reshape([0; 0])?.cast(dtype)? * net.share(dtype))?;

    let learnt: Vec<_> = slots.iter().filter(|slot| matches!(slot.role, Role::Learnt)).collect();
    let found = differentiate(own_loss, None, &learnt.iter().map(|slot| slot.var).collect::<Vec<_>>())?;
    let (learnt, gradients): (Vec<&Slot<'g>>, Vec<_>) =
        learnt.into_iter().zip(found).filter_map(|(slot, own)| Some((slot, own?))).unzip();
    ensure!(!learnt.is_empty(), "the loss depends on no parameter that is not frozen");
    g.set_origin(Origin::new("update", "Optimizer"));
    let mut gradients = net.totals([gradients, vec![own_loss]].concat(), dtype)?;
    let loss = gradients.remove(learnt.len());

    let mut update = Update { g, recipe, entries: Vec::new() };
    let sums = update.accumulators(&learnt)?;
    for (gradient, sum) in gradients.iter_mut().zip(&sums) {
        *gradient = (*sum + (*gradient / recipe.accumulation as f64))?;
    }
    let norm = norm(&gradients, dtype)?;
    let is_finite = (loss.abs()? + norm)?.less(f64::INFINITY)?;
    let per_update = recipe.accumulation as i64;
    let after = (batches + is_finite.cast(DType::I32))?;
    let done = (batches / per_update)?.cast(dtype)?;
    let shared = Shared {
        applies: is_finite.and((after % per_update)?.equal(0))?,
        clip: recipe.clip_norm.map(|most| (most / (norm + 1e-6)?)?.minimum(1)).transpose()?,
        rate: recipe.rate_after(done)?,
        number: (done + 1)?,
    };
    let reports = [(LOSS, loss), (GRADIENT_NORM, norm), (LEARNING_RATE, shared.rate), (UPDATES, (after / per_update)?)];
    for (name, value) in reports {
        g.output(name, value)?;
    }

    let mut positions = learnt.iter().enumerate().peekable();
    for slot in &slots {
        let position = positions.next_if(|(_, own)| own.name == slot.name).map(|(position, _)| position);
        let new = match (slot.role, position) {
            (Role::Statistic(new), _) => Some(is_finite.select(new, slot.var)?),
            (Role::Learnt, Some(position)) => Some(update.parameter(slot, gradients[position], shared)?),
            (Role::Learnt, None) => Some(slot.var),
            (Role::Frozen, _) => None,
        };
        if let Some((&sum, position)) = position.and_then(|position| Some((sums.get(position)?, position))) {
            let kept = shared.applies.select(g.scalar(sum.dtype(), 0)?, is_finite.select(gradients[position], sum))?;
            g.output(&next(&beside("accumulated", slot)), kept)?;
        }
        if let Some(new) = new {
            g.output(&next(&slot.name), new)?;
        }
        update.entries.push(Entry {
            name: slot.name.clone(),
            initial: slot.initial.clone(),
            is_weight: true,
            changes: new.is_some(),
        });
    }
    g.output(&next(BATCHES), after)?;
    update.entries.push(Entry { name: BATCHES.into(), initial: Tensor::scalar(0i32), is_weight: false, changes: true });
    Ok(update.entries)
}

/// The Euclidean norm of all `gradients` together.
fn norm<'g>(gradients: &[Var<'g>], dtype: DType) -> Result<Var<'g>> {
    let square = |x: &Var<'g>| x.pow(2)?.sum(&(0..x.rank() as i64).collect::<Vec<_>>())?.cast(dtype)?.reshape([1]);
    let squares = gradients.iter().map(square).collect::<Result<Vec<_>>>()?;
    gradients[0].builder().concat(&squares, 0)?.sum(&[0])?.sqrt()
}

fn beside(kind: &str, parameter: &Slot<'_>) -> String {
    format!("ferrule.{kind}.{}", parameter.name)
}

impl<'g> Update<'_, 'g> {
    /// The sums of earlier batches' gradients, if there are such.
    fn accumulators(&mut self, learnt: &[&Slot<'g>]) -> Result<Vec<Var<'g>>> {
        let wanted = if self.recipe.accumulation > 1 { learnt } else { &[] };
        wanted.iter().map(|slot| self.zeros("accumulated", slot)).collect()
    }

    /// A part of the state that is shaped like a parameter.
    fn zeros(&mut self, kind: &str, parameter: &Slot<'g>) -> Result<Var<'g>> {
        let name = beside(kind, parameter);
        let initial = Tensor::zeros(parameter.initial.dtype(), parameter.initial.shape())?;
        let var = self.g.input(&name, initial.dtype(), initial.shape());
        self.entries.push(Entry { name, initial, is_weight: false, changes: true });
        var
    }

    /// Such a part that keeps `share` of itself and takes `term`. Gives its next value.
    fn running(
        &mut self,
        kind: &str,
        parameter: &Slot<'g>,
        share: f64,
        term: Var<'g>,
        applies: Var<'g>,
    ) -> Result<Var<'g>> {
        let old = self.zeros(kind, parameter)?;
        let new = applies.select(((old * share)? + term)?, old)?;
        self.g.output(&next(&beside(kind, parameter)), new).map(|()| new)
    }

    /// The next value of a parameter. What has no axes is worked out first, so that the rest is one kernel.
    fn parameter(&mut self, slot: &Slot<'g>, gradient: Var<'g>, shared: Shared<'g>) -> Result<Var<'g>> {
        let old = slot.var;
        let decay = self.recipe.weight_decay;
        let Shared { applies, rate, number, .. } = shared;
        let own = |scalar: Result<Var<'g>>| scalar?.cast(old.dtype());
        let mut gradient = shared.clip.map_or(Ok(gradient), |clip| gradient * own(Ok(clip)))?;
        let is_decoupled = matches!(self.recipe.optimizer, Optimizer::AdamW { .. });
        if decay > 0.0 && !is_decoupled {
            gradient = (gradient + old * decay)?;
        }
        let new = match self.recipe.optimizer {
            Optimizer::Sgd { momentum: 0.0 } => (old - gradient * own(Ok(rate)))?,
            Optimizer::Sgd { momentum } => {
                (old - self.running("momentum", slot, momentum, gradient, applies)? * own(Ok(rate)))?
            }
            Optimizer::Adam { betas, epsilon } | Optimizer::AdamW { betas, epsilon } => {
                // `1 − βⁿ`, by which each mean falls short for having started at zero.
                let grown = |beta: f64| -(number * beta.max(f64::from(f32::MIN_POSITIVE)).ln())?.expm1()?;
                let root = grown(betas[1])?.sqrt()?;
                let step = own((rate * root)? / grown(betas[0]))?;
                let floor = own(root * epsilon)?;
                let kept = (is_decoupled && decay > 0.0).then(|| own(1.0 - (rate * decay)?)).transpose()?;
                let mean = self.running("mean", slot, betas[0], (gradient * (1.0 - betas[0]))?, applies)?;
                let square = self.running("square", slot, betas[1], (gradient.pow(2)? * (1.0 - betas[1]))?, applies)?;
                (kept.map_or(Ok(old), |kept| old * kept)? - (mean * step)? / (square.sqrt()? + floor))?
            }
        };
        applies.select(new, old)
    }
}
