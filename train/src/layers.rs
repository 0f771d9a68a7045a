//! The layers that differ between training and inference.

use ferrule_nn::{BatchNorm, Recomputed};
use ferrule_runtime::graph::{DType, Operator, ReduceOp, Result, Size, Var};

use crate::error::ensure;
use crate::net::{Net, Phase, TensorRole};

/// A placeholder for one of these layers in the graph of a [`Network`](crate::Network), until a [`Net`] embeds the
/// network.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Layer {
    /// [`Net::dropout`] of its input at this rate.
    Dropout(f64),
    /// [`Net::batch_norm`] of its input, scale and bias.
    BatchNorm(Box<BatchNorm>),
}

impl Layer {
    /// Adds the layer to the graph of `x`.
    pub fn apply<'g>(self, x: Var<'g>, parameters: &[Var<'g>]) -> Result<Var<'g>> {
        let (name, count) = match self {
            Self::Dropout(_) => ("Dropout", 0),
            Self::BatchNorm(_) => ("BatchNorm", 2),
        };
        ensure!(parameters.len() == count, "{name} takes {count} parameters, not {}", parameters.len());
        let placeholder = Operator::new(name, |inputs| Ok(inputs[0].clone())).with_kernel(self);
        x.builder().apply(&placeholder, &[&[x], parameters].concat())
    }

    pub(crate) fn build<'g>(&self, net: &Net<'g>, inputs: &[Var<'g>]) -> Result<Var<'g>> {
        match self {
            Self::Dropout(rate) => net.dropout(inputs[0], *rate),
            Self::BatchNorm(norm) => net.batch_norm(inputs[0], inputs[1], inputs[2], norm),
        }
    }
}

impl<'g> Net<'g> {
    /// In training, zeroes each element with the probability `rate` and scales the others up.
    ///
    /// The mask depends only on the recipe's seed, the number of batches so far and the element's position in the whole
    /// batch. So it is the same on any device, on any number of devices, and after resuming a checkpoint.
    pub fn dropout(&self, x: Var<'g>, rate: f64) -> Result<Var<'g>> {
        ensure!((0.0..1.0).contains(&rate), "dropout needs a rate from 0 to under 1, not {rate}");
        let Phase::Training { recipe, batches, .. } = self.shared.phase else { return Ok(x) };
        if rate == 0.0 {
            return Ok(x);
        }
        let layer = self.next_random_layer();
        let key = (self.g.scalar(DType::U32, i64::from(recipe.seed))?.hash32()? + i64::from(layer))?.hash32()?;
        let offset = self.first_element(&x.shape())?;
        let is_kept = (batches.cast(DType::U32)? + key)?.uniform(&x.shape(), offset)?.greater_or_equal(rate)?;
        Ok(self.only_in_training(is_kept.select((x * (1.0 / (1.0 - rate)))?, 0)?, x))
    }

    /// `block(x)`, whose inner values are not kept, but computed again in the backward pass. That trades time for memory,
    /// and is also called gradient checkpointing.
    pub fn recomputed(&self, x: Var<'g>, block: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
        Recomputed::mark(x, block(x)?)
    }

    /// Normalises each channel of `[batch, channels, …]`, then applies its `scale` and `bias`.
    ///
    /// Training uses the statistics of the whole batch, over all replicas, and updates the running ones as PyTorch
    /// does. Inference uses the running ones, and so does a training whose recipe freezes them.
    pub fn batch_norm(&self, x: Var<'g>, scale: Var<'g>, bias: Var<'g>, norm: &BatchNorm) -> Result<Var<'g>> {
        let running_mean = self.tensor(&norm.mean.0, norm.mean.1.clone(), false)?;
        let running_variance = self.tensor(&norm.variance.0, norm.variance.1.clone(), false)?;
        let plain = norm.apply(x, scale, bias, [running_mean, running_variance])?;
        if running_mean.is_constant() && running_variance.is_constant() {
            return Ok(plain);
        }
        let wide = x.widened()?;
        let axes: Vec<_> = [0].into_iter().chain(2..x.rank() as i64).collect();
        let local_count = self.g.size(Size::product(&x.shape()[2..]) * x.size(0)?)?.cast(wide.dtype())?;
        let count = self.all_reduce(local_count)?;
        let average = |terms: Var<'g>| self.all_reduce(terms.reduce(ReduceOp::Sum, &axes)?)? / count;
        // The mean is refined in a second pass, since a channel without variance would magnify its rounding error.
        let estimate = average(wide)?;
        let mean = (estimate + average((wide - estimate)?)?)?;
        let variance = average((wide - mean)?.pow(2)?)?;
        let unbiased = (variance * (count / (count - 1)?.maximum(1)))?;
        self.update_statistic(&norm.mean.0, mean, norm.momentum)?;
        self.update_statistic(&norm.variance.0, unbiased, norm.momentum)?;
        Ok(self.only_in_training(norm.apply(x, scale, bias, [mean, variance])?, plain))
    }

    /// Moves the running statistic called `name` towards the batch's, unless it is frozen.
    fn update_statistic(&self, name: &str, batch: Var<'g>, momentum: f64) -> Result<()> {
        let tensor = &mut self.shared.tensors.borrow_mut()[self.shared.positions.borrow()[name]];
        let old = match tensor.role {
            TensorRole::Frozen => return Ok(()),
            TensorRole::Trainable => tensor.var,
            TensorRole::RunningStatistic(updated) => updated,
        };
        let batch = batch.reshape(old.shape())?.cast(old.dtype())?;
        tensor.role = TensorRole::RunningStatistic((old + ((batch - old)? * momentum))?);
        Ok(())
    }
}
