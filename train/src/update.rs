//! The end of a training step's graph: the backward pass, gradient accumulation and clipping, and the optimiser's
//! update.
//!
//! The next value of every state tensor is selected from a new value and the old one, by whether the loss and the
//! gradient are finite. So one graph serves every step, and everything that can fail comes before the first change.

use std::cell::RefCell;

use ferrule_runtime::graph::{Array, Builder, DType, Op, Origin, Result, Tensor, Var, View};

use crate::autodiff::differentiate;
use crate::custom::StateUpdate;
use crate::error::ensure;
use crate::loss_scale::{FIRST_SCALE, LOSS_SCALE, next_scale};
use crate::net::{ModelTensor, Net, TensorRole};
use crate::recipe::matches_glob;
use crate::{CustomOptimizer, Group, Optimizer, Recipe, Update};

/// The input that counts the batches that were not skipped.
pub(crate) const BATCHES: &str = "ferrule.batches";

// The outputs that every step has.
pub(crate) const LOSS: &str = "loss";
pub(crate) const GRADIENT_NORM: &str = "gradient_norm";
pub(crate) const LEARNING_RATE: &str = "learning_rate";
pub(crate) const UPDATES: &str = "updates";

// The kinds of optimiser state. They are part of the keys in a checkpoint, and so never change.
const ACCUMULATED_GRADIENT: &str = "accumulated";
const MOMENTUM: &str = "momentum";
const FIRST_MOMENT: &str = "mean";
const SECOND_MOMENT: &str = "square";

/// The name of the output that holds the next value of a state tensor.
pub(crate) fn next_name(name: &str) -> String {
    format!("next.{name}")
}

fn optimizer_state_name(kind: &str, parameter: &ModelTensor<'_>) -> String {
    format!("ferrule.{kind}.{}", parameter.name)
}

/// A tensor of the model or of the optimiser, with its initial value.
#[derive(Clone, Debug)]
pub(crate) struct StateEntry {
    pub(crate) name: String,
    pub(crate) initial: Tensor,
    /// Whether it belongs to the model rather than to the optimiser.
    pub(crate) is_weight: bool,
    /// Whether it is a constant, rather than an input with a [next value](next_name).
    pub(crate) is_frozen: bool,
    /// Whether it is optimiser state that no other replica has.
    pub(crate) is_shard: bool,
}

/// What a step needs.
pub(crate) struct StepState {
    pub(crate) entries: Vec<StateEntry>,
    /// If the optimiser's state is sharded, the parameters for which other replicas have it.
    pub(crate) foreign_parameters: Option<Vec<String>>,
}

/// Whether `name` is that of some optimiser state of this parameter.
pub(crate) fn is_optimizer_state_of(name: &str, parameter: &str) -> bool {
    name.strip_prefix("ferrule.").and_then(|rest| rest.strip_suffix(parameter)).is_some_and(|kind| kind.ends_with('.'))
}

struct UpdateBuilder<'a, 'g> {
    g: &'g Builder,
    recipe: &'a Recipe,
    entries: RefCell<Vec<StateEntry>>,
}

/// The scalars that the updates of all parameters share.
#[derive(Clone, Copy)]
struct StepScalars<'g> {
    /// Whether the loss and the gradient are finite. If not, the batch is skipped.
    is_finite: Var<'g>,
    /// Whether this batch ends in an update, rather than only accumulating its gradient.
    does_update: Var<'g>,
    /// The factor of the gradient, if it is clipped or the loss is scaled.
    gradient_factor: Option<Var<'g>>,
    /// The factor of the learning rates, from the warm-up and the schedule.
    rate_factor: Var<'g>,
    /// The number of this update, from 1.
    update_number: Var<'g>,
}

/// Adds the backward pass of `loss`, the update and the outputs of a step.
pub(crate) fn finish<'g>(net: &Net<'g>, recipe: &Recipe, batches: Var<'g>, loss: Var<'g>) -> Result<StepState> {
    let g = net.g;
    let tensors = net.shared.tensors.take();
    for pattern in &recipe.frozen {
        let is_used = tensors.iter().any(|tensor| matches_glob(pattern, &tensor.name));
        ensure!(is_used, "no parameter to freeze is called {pattern:?}");
    }
    for Group { pattern, .. } in &recipe.groups {
        ensure!(
            tensors.iter().any(|tensor| matches_glob(pattern, &tensor.name)),
            "no parameter is in the group {pattern:?}"
        );
    }
    let is_scalar = loss.shape().iter().all(|size| *size == 1);
    ensure!(loss.dtype().is_float() && is_scalar, "a loss must be one float, not {}", loss.ty());
    let is_double = loss.dtype() == DType::F64 || tensors.iter().any(|tensor| tensor.var.dtype() == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    let local_loss = (loss.reshape([0; 0])?.cast(dtype)? * net.batch_fraction(dtype))?;

    let builder = UpdateBuilder { g, recipe, entries: RefCell::default() };
    let scale = if recipe.mixed_precision {
        Some(builder.declare(LOSS_SCALE.into(), Tensor::scalar(FIRST_SCALE))?)
    } else {
        None
    };
    let seed = scale.map(|scale| scale.cast(dtype)).transpose()?;
    let (parameters, mut local_values) = backward(local_loss, seed, &tensors)?;
    g.set_origin(Origin::new("update", "Optimizer"));
    // The loss goes with the first bucket.
    local_values.push(local_loss);
    let mut gradients = net.all_reduce_gradients(local_values, dtype)?;
    let loss = gradients.remove(parameters.len());

    // The scale is undone where the gradients are read anyway: as they are accumulated, or else by the update.
    let mut unscale = seed.map(Var::recip).transpose()?;
    let accumulators = builder.accumulators(&parameters)?;
    for (gradient, accumulator) in gradients.iter_mut().zip(&accumulators) {
        *gradient = (*accumulator + times(*gradient, unscale)? / recipe.accumulation as f64)?;
    }
    unscale = unscale.filter(|_| accumulators.is_empty());
    let norm = times(global_norm(&gradients, dtype)?, unscale)?;
    let clip_factor = recipe.clip_norm.map(|max_norm| (max_norm / (norm + 1e-6)?)?.minimum(1)).transpose()?;
    let is_finite = (loss.abs()? + norm)?.less(f64::INFINITY)?;
    let batches_per_update = recipe.accumulation as i64;
    let next_batches = (batches + is_finite.cast(DType::I32))?;
    let updates_done = (batches / batches_per_update)?.cast(dtype)?;
    let scalars = StepScalars {
        is_finite,
        does_update: is_finite.and((next_batches % batches_per_update)?.equal(0))?,
        gradient_factor: clip_factor.map(|factor| times(factor, unscale)).transpose()?.or(unscale),
        rate_factor: recipe.rate_factor_after(updates_done)?,
        update_number: (updates_done + 1)?,
    };
    g.output(LOSS, loss)?;
    g.output(GRADIENT_NORM, norm)?;
    g.output(LEARNING_RATE, (scalars.rate_factor * recipe.rate)?)?;
    g.output(UPDATES, (next_batches / batches_per_update)?)?;

    let mut shared_updates = None;
    let mut foreign_parameters = None;
    let vars: Vec<_> = parameters.iter().map(|parameter| parameter.var).collect();
    if let Some(is_owned) = net.owned(&vars).filter(|_| recipe.shard_optimizer) {
        let updated = builder.updated_shard(&parameters, &is_owned, &gradients, scalars)?;
        shared_updates = Some(net.share_updates(&vars, &updated, scalars.does_update, dtype)?);
        let foreign = parameters.iter().zip(is_owned).filter(|(_, is_owned)| !is_owned);
        foreign_parameters = Some(foreign.map(|(parameter, _)| parameter.name.clone()).collect());
    }

    // `parameters` is a subsequence of `tensors`.
    let mut position = 0;
    for tensor in &tensors {
        let has_gradient = parameters.get(position).is_some_and(|parameter| parameter.name == tensor.name);
        let next = match tensor.role {
            TensorRole::Trainable if has_gradient => {
                let next = match &shared_updates {
                    Some(all) => all[position],
                    None => builder.updated_parameter(tensor, gradients[position], scalars)?,
                };
                if let Some(&accumulator) = accumulators.get(position) {
                    builder.update_accumulator(tensor, accumulator, gradients[position], scalars)?;
                }
                position += 1;
                Some(next)
            }
            TensorRole::Trainable => Some(tensor.var),
            TensorRole::RunningStatistic(next) => Some(is_finite.select(next, tensor.var)?),
            TensorRole::Frozen => None,
        };
        if let Some(next) = next {
            g.output(&next_name(&tensor.name), next)?;
        }
        builder.entries.borrow_mut().push(StateEntry {
            name: tensor.name.clone(),
            initial: tensor.initial.clone(),
            is_weight: true,
            is_frozen: next.is_none(),
            is_shard: false,
        });
    }
    if let Some(scale) = scale {
        g.output(&next_name(LOSS_SCALE), next_scale(scale, loss, is_finite, next_batches)?)?;
    }
    g.output(&next_name(BATCHES), next_batches)?;
    builder.entries.borrow_mut().push(StateEntry::of_optimizer(BATCHES.into(), Tensor::scalar(0i32)));
    Ok(StepState { entries: builder.entries.into_inner(), foreign_parameters })
}

impl StateEntry {
    fn of_optimizer(name: String, initial: Tensor) -> Self {
        Self { name, initial, is_weight: false, is_frozen: false, is_shard: false }
    }
}

fn times<'g>(x: Var<'g>, factor: Option<Var<'g>>) -> Result<Var<'g>> {
    factor.map_or(Ok(x), |factor| x * factor.cast(x.dtype()))
}

/// The trainable parameters that `loss` depends on, and their gradients.
fn backward<'a, 'g>(
    loss: Var<'g>,
    seed: Option<Var<'g>>,
    tensors: &'a [ModelTensor<'g>],
) -> Result<(Vec<&'a ModelTensor<'g>>, Vec<Var<'g>>)> {
    let trainable: Vec<_> = tensors.iter().filter(|tensor| matches!(tensor.role, TensorRole::Trainable)).collect();
    let vars: Vec<_> = trainable.iter().map(|tensor| tensor.var).collect();
    let mut parameters = Vec::new();
    let mut gradients = Vec::new();
    for (parameter, gradient) in trainable.into_iter().zip(differentiate(loss, seed, &vars)?) {
        if let Some(gradient) = gradient {
            parameters.push(parameter);
            gradients.push(gradient);
        }
    }
    ensure!(!parameters.is_empty(), "the loss depends on no parameter that is not frozen");
    Ok((parameters, gradients))
}

/// The L2 norm of all `gradients` together.
fn global_norm<'g>(gradients: &[Var<'g>], dtype: DType) -> Result<Var<'g>> {
    let mut squares = Vec::new();
    for mut gradient in gradients.iter().copied() {
        // The order of the elements does not matter, so they are read as they lie.
        while matches!(gradient.op(), Op::View(View::Reshape | View::Permute(_))) {
            gradient = gradient.inputs()[0];
        }
        let axes: Vec<_> = (0..gradient.rank() as i64).collect();
        squares.push(gradient.pow(2)?.sum(&axes)?.cast(dtype)?.reshape([1])?);
    }
    gradients[0].builder().concat(&squares, 0)?.sum(&[0])?.sqrt()
}

/// Adam's `1 − βⁿ`: the factor by which a moment is too small after `n` updates, having started at zero.
fn bias_correction(beta: f64, n: Var<'_>) -> Result<Var<'_>> {
    let log_beta = beta.max(f64::from(f32::MIN_POSITIVE)).ln();
    let power_minus_one = (n * log_beta)?.expm1()?;
    -power_minus_one
}

impl<'g> UpdateBuilder<'_, 'g> {
    /// The accumulated gradient of each parameter. There are none without gradient accumulation.
    fn accumulators(&self, parameters: &[&ModelTensor<'g>]) -> Result<Vec<Var<'g>>> {
        if self.recipe.accumulation <= 1 {
            return Ok(Vec::new());
        }
        parameters.iter().map(|parameter| self.optimizer_state(ACCUMULATED_GRADIENT, parameter)).collect()
    }

    /// Outputs an accumulator's next value: zero after an update, and otherwise the `total` that includes this batch.
    fn update_accumulator(
        &self,
        parameter: &ModelTensor<'g>,
        old: Var<'g>,
        total: Var<'g>,
        scalars: StepScalars<'g>,
    ) -> Result<()> {
        let next = scalars.does_update.select(self.g.scalar(old.dtype(), 0)?, scalars.is_finite.select(total, old))?;
        self.g.output(&next_name(&optimizer_state_name(ACCUMULATED_GRADIENT, parameter)), next)
    }

    /// Declares a state tensor with the shape of a parameter, which starts at zero.
    fn optimizer_state(&self, kind: &str, parameter: &ModelTensor<'g>) -> Result<Var<'g>> {
        let initial = Tensor::zeros(parameter.initial.dtype(), parameter.initial.shape())?;
        self.declare(optimizer_state_name(kind, parameter), initial)
    }

    fn declare(&self, name: String, initial: Tensor) -> Result<Var<'g>> {
        let var = self.g.input(&name, initial.dtype(), initial.shape())?;
        self.entries.borrow_mut().push(StateEntry::of_optimizer(name, initial));
        Ok(var)
    }

    /// The next value of each parameter that this replica owns. It has the optimiser's state of no others.
    fn updated_shard(
        &self,
        parameters: &[&ModelTensor<'g>],
        is_owned: &[bool],
        gradients: &[Var<'g>],
        scalars: StepScalars<'g>,
    ) -> Result<Vec<Option<Var<'g>>>> {
        let shared_entries = self.entries.borrow().len();
        let mut updated = vec![None; parameters.len()];
        for position in (0..parameters.len()).filter(|&position| is_owned[position]) {
            updated[position] = Some(self.updated_parameter(parameters[position], gradients[position], scalars)?);
        }
        for entry in &mut self.entries.borrow_mut()[shared_entries..] {
            entry.is_shard = true;
        }
        Ok(updated)
    }

    /// The next value of a parameter by a user's rule, whose state this outputs.
    fn by_custom_rule(
        &self,
        rule: &CustomOptimizer,
        parameter: &ModelTensor<'g>,
        gradient: Var<'g>,
        scalars: StepScalars<'g>,
    ) -> Result<Var<'g>> {
        let (rate, weight_decay) = self.recipe.settings_of(&parameter.name);
        let dtype = parameter.var.dtype();
        let update = Update {
            name: &parameter.name,
            parameter: parameter.var.array(),
            gradient: gradient.array(),
            rate: (scalars.rate_factor.array() * rate).cast(dtype),
            number: scalars.update_number.array().cast(dtype),
            weight_decay,
            declare: &|kind| self.optimizer_state(kind, parameter),
            states: RefCell::default(),
        };
        let like_parameter = |value: Array<'g>| -> Result<Var<'g>> {
            let value = value.var()?;
            ensure!(value.ty() == parameter.var.ty(), "the optimiser turns {:?} into {}", parameter.name, value.ty());
            Ok(value)
        };
        let new = like_parameter(rule.0(&update))?;
        for StateUpdate { kind, old, new } in update.states.take() {
            let next = scalars.does_update.select(like_parameter(new)?, old.var())?;
            self.g.output(&next_name(&optimizer_state_name(&kind, parameter)), next)?;
        }
        Ok(new)
    }

    /// Declares a state tensor that becomes `decay · old + term` at each update, and returns its next value.
    fn moving_average(
        &self,
        kind: &str,
        parameter: &ModelTensor<'g>,
        decay: f64,
        term: Var<'g>,
        does_update: Var<'g>,
    ) -> Result<Var<'g>> {
        let old = self.optimizer_state(kind, parameter)?;
        let next = does_update.select(((old * decay)? + term)?, old)?;
        self.g.output(&next_name(&optimizer_state_name(kind, parameter)), next)?;
        Ok(next)
    }

    /// The next value of a parameter. Scalars are computed first, so that the rest fuses into one kernel.
    fn updated_parameter(
        &self,
        parameter: &ModelTensor<'g>,
        mut gradient: Var<'g>,
        scalars: StepScalars<'g>,
    ) -> Result<Var<'g>> {
        let StepScalars { does_update, update_number, .. } = scalars;
        let old = parameter.var;
        let dtype = old.dtype();
        let (rate, decay) = self.recipe.settings_of(&parameter.name);
        let learning_rate = (scalars.rate_factor * rate)?;
        let is_decoupled = matches!(self.recipe.optimizer, Optimizer::AdamW { .. } | Optimizer::Custom(_));
        gradient = times(gradient, scalars.gradient_factor)?;
        if decay > 0.0 && !is_decoupled {
            gradient = (gradient + old * decay)?;
        }
        let new = match self.recipe.optimizer {
            Optimizer::Custom(ref rule) => self.by_custom_rule(rule, parameter, gradient, scalars)?,
            Optimizer::Sgd { momentum: 0.0 } => (old - gradient * learning_rate.cast(dtype))?,
            Optimizer::Sgd { momentum } => {
                let velocity = self.moving_average(MOMENTUM, parameter, momentum, gradient, does_update)?;
                (old - velocity * learning_rate.cast(dtype))?
            }
            Optimizer::Adam { betas, epsilon } | Optimizer::AdamW { betas, epsilon } => {
                let [beta1, beta2] = betas;
                // Both bias corrections are folded into the step size and epsilon.
                let root_correction = bias_correction(beta2, update_number)?.sqrt()?;
                let step_size =
                    ((learning_rate * root_correction)? / bias_correction(beta1, update_number))?.cast(dtype)?;
                let epsilon = (root_correction * epsilon)?.cast(dtype)?;
                let decay_factor = if is_decoupled && decay > 0.0 {
                    Some((1.0 - (learning_rate * decay)?)?.cast(dtype)?)
                } else {
                    None
                };

                let term = (gradient * (1.0 - beta1))?;
                let first_moment = self.moving_average(FIRST_MOMENT, parameter, beta1, term, does_update)?;
                // Not the square, which the norm has too and which would then be stored.
                let term = (gradient * (1.0 - beta2) * gradient)?;
                let second_moment = self.moving_average(SECOND_MOMENT, parameter, beta2, term, does_update)?;
                let decayed = match decay_factor {
                    Some(factor) => (old * factor)?,
                    None => old,
                };
                (decayed - (first_moment * step_size)? / (second_moment.sqrt()? + epsilon))?
            }
        };
        does_update.select(new, old)
    }
}
