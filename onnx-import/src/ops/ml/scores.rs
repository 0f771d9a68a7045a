//! From a model's raw scores, `[rows, classes]`, to its outputs.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use ferrule_graph::{DType, ReduceOp, Result, Tensor, Var};

use super::list;
use crate::lower::Call;

/// What the attribute `post_transform` says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which scores of zero take no part.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of their codes.
    pub(super) const ALL: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    pub(super) fn of(c: &Call<'_, '_>) -> Result<Self> {
        c.choice("post_transform", &Self::ALL)
    }

    pub(super) fn apply(self, scores: Var<'_>) -> Result<Var<'_>> {
        match self {
            Self::None => Ok(scores),
            Self::Softmax => scores.softmax(-1),
            Self::Logistic => scores.sigmoid(),
            Self::SoftmaxZero => {
                let powers = (scores - scores.reduce(ReduceOp::Max, &[-1]))?.exp()?;
                let powers = scores.abs()?.greater(1e-7)?.select(powers, 0)?;
                powers / powers.reduce(ReduceOp::Sum, &[-1])
            }
            Self::Probit => inverse_erf(((scores * 2.0)? - 1.0)?)? * SQRT_2,
        }
    }

    /// The scores of both classes, from that of the second. If it `is_probability`, they add up to 1, and else to 0.
    pub(super) fn apply_to_binary(self, score: Var<'_>, is_probability: bool) -> Result<Var<'_>> {
        let other = if is_probability { 1.0 - score } else { -score }?;
        self.apply(score.builder().concat(&[other, score], 1)?)
    }
}

/// Winitzki's approximation (2008), by which ONNX's reference defines the probit.
fn inverse_erf(x: Var<'_>) -> Result<Var<'_>> {
    const A: f64 = 0.147;
    let log = ((1.0 - x)? * (1.0 + x))?.log()?;
    let mean = ((log * 0.5)? + FRAC_2_PI / A)?;
    (((mean * mean)? - log / A)?.sqrt()? - mean)?.relu()?.sqrt()? * x.sign()
}

pub(super) fn class_labels(c: &Call<'_, '_>) -> Result<Tensor> {
    list(c, &["classlabels_strings", "classlabels_int64s", "classlabels_ints"])
}

/// A classifier's outputs: the label of each row's class, and the scores.
pub(super) fn labelled<'g>(labels: Tensor, classes: Var<'g>, scores: Var<'g>) -> Result<Vec<Var<'g>>> {
    Ok(vec![classes.builder().constant(labels).gather(0, classes.cast(DType::I64)?)?, scores.cast(DType::F32)?])
}
