//! Normalisation and dropout.

use ferrule_graph::{Array, DType, Result, Size, Tensor, Var, shape};

use crate::conv::per_channel;
use crate::scope::fixed_size;
use crate::{Init, Scope, ensure};

/// A batch norm's running statistics and settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The name of the running mean, and the value that it starts from.
    pub mean: (String, Tensor),
    /// The name of the running variance, and the value that it starts from.
    pub variance: (String, Tensor),
    /// The weight of each new batch in the running statistics.
    pub momentum: f64,
    /// What is added to the variance.
    pub epsilon: f64,
}

impl BatchNorm {
    /// PyTorch's defaults, with the statistics `NAME.running_mean` and `NAME.running_var`.
    pub fn new(name: &str, channels: usize) -> Result<Self> {
        let statistic = |kind: &str, value: f64| {
            Tensor::from_fn(DType::F32, [channels], |_| value).map(|all| (format!("{name}.{kind}"), all))
        };
        Ok(Self {
            mean: statistic("running_mean", 0.0)?,
            variance: statistic("running_var", 1.0)?,
            momentum: 0.1,
            epsilon: 1e-5,
        })
    }

    /// Normalises each channel of `[batch, channels, …]` by a given mean and variance, then applies its `scale` and `bias`.
    pub fn apply<'g>(
        &self,
        x: Var<'g>,
        scale: Var<'g>,
        bias: Var<'g>,
        [mean, variance]: [Var<'g>; 2],
    ) -> Result<Var<'g>> {
        x.in_full_precision(|x| {
            let of_channel = |values: Var<'g>| per_channel(values.cast(x.dtype())?, x);
            let gain = (of_channel(scale)? / (of_channel(variance)? + self.epsilon)?.sqrt())?;
            ((x - of_channel(mean))? * gain)? + of_channel(bias)
        })
    }
}

/// The scale and perhaps the bias of a norm of so many features.
fn parameters<'g>(scope: &Scope<'g>, features: usize) -> Result<(Var<'g>, Option<Var<'g>>)> {
    let has_bias = scope.wants_bias("bias", "weight", true);
    let scale = scope.find("weight", &[Some(features)], Init::Constant(1.0))?;
    let bias = if has_bias { Some(scope.find("bias", &[Some(features)], Init::Constant(0.0))?) } else { None };
    Ok((scale, bias))
}

fn scaled<'g>(x: Var<'g>, scale: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    bias.map_or(x * scale, |bias| x * scale + bias)
}

/// Layer normalisation along the last axis.
pub fn layer_norm<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, epsilon: f64) -> Array<'g> {
    scope.layer("LayerNorm", || {
        let x = x.into().var()?;
        let (scale, bias) = parameters(&scope, fixed_size(x, -1)?)?;
        scaled(x.layer_norm(-1, epsilon)?, scale, bias)
    })
}

/// RMS normalisation along the last axis.
pub fn rms_norm<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, epsilon: f64) -> Array<'g> {
    scope.layer("RmsNorm", || {
        let x = x.into().var()?;
        x.rms_norm(-1, epsilon)? * scope.find("weight", &[Some(fixed_size(x, -1)?)], Init::Constant(1.0))
    })
}

/// Normalises each of so many groups of the channels of `[batch, channels, …]`. With a group for each channel it is an
/// instance norm.
#[doc(alias = "instance_norm")]
pub fn group_norm<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, groups: usize, epsilon: f64) -> Array<'g> {
    scope.layer("GroupNorm", || {
        let x = x.into().var()?;
        let channels = fixed_size(x, 1)?;
        ensure!(groups > 0 && channels % groups == 0, "{channels} channels are not {groups} equal groups");
        let (scale, bias) = parameters(&scope, channels)?;
        let rows = x.reshape(shape![x.size(0)?, groups, Size::product(&x.shape()[2..]) * (channels / groups)])?;
        let bias = bias.map(|bias| per_channel(bias, x)).transpose()?;
        scaled(rows.layer_norm(-1, epsilon)?.reshape(x.shape())?, per_channel(scale, x)?, bias)
    })
}

/// Normalises each channel of `[batch, channels, …]`. Training uses the batch's statistics, and moves the running ones a
/// tenth of the way to them. Inference and a frozen scope use the running ones.
pub fn batch_norm<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, epsilon: f64) -> Array<'g> {
    scope.layer("BatchNorm", || {
        let x = x.into().var()?;
        let channels = fixed_size(x, 1)?;
        let scale = scope.find("weight", &[Some(channels)], Init::Constant(1.0))?;
        let bias = scope.find("bias", &[Some(channels)], Init::Constant(0.0))?;
        let statistic = |name: &str, initial: f64| -> Result<(String, Tensor)> {
            let tensor = scope.tensor(name, &[Some(channels)], Init::Constant(initial))?;
            // The context learns here whether it is frozen.
            scope.value(name, tensor.clone())?;
            Ok((scope.name_of(name), tensor))
        };
        let mean = statistic("running_mean", 0.0)?;
        let norm = BatchNorm { mean, variance: statistic("running_var", 1.0)?, epsilon, ..BatchNorm::new("", 0)? };
        scope.context().batch_norm(x, scale, bias, &norm)
    })
}

/// In training, zeroes each element with the probability `rate` and scales the others up. In inference it does nothing.
pub fn dropout<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, rate: f64) -> Array<'g> {
    scope.layer("Dropout", || {
        ensure!((0.0..1.0).contains(&rate), "dropout needs a rate from 0 to under 1, not {rate}");
        scope.context().dropout(x.into().var()?, rate)
    })
}
