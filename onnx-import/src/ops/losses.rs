//! Losses.

use ferrule_graph::{DType, Result, Var};

use super::{Operator, axes_from, formula, many, one};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", |c| formula(c, |x| negative_log_likelihood(c, x))),
    many("SoftmaxCrossEntropyLoss", softmax_cross_entropy),
];

#[derive(Clone, Copy)]
enum Reduction {
    Mean,
    Sum,
    Each,
}

fn negative_log_likelihood<'g>(c: &Call<'_, 'g>, log_probabilities: Var<'g>) -> Result<Var<'g>> {
    let labels = c.input(1)?.cast(DType::I64)?;
    let dtype = log_probabilities.dtype();
    let counts = match c.optional_int("ignore_index")? {
        Some(ignored) => (!labels.equal(ignored)?)?,
        None => c.g.full(DType::Bool, labels.shape(), true)?,
    };
    let labels = counts.select(labels, 0)?;
    let weights = c.optional(2)?.map_or(c.g.scalar(dtype, 1), |weights| weights.cast(dtype)?.gather(0, labels))?;
    let picked = log_probabilities.gather_elements(1, labels.unsqueeze(1)?)?.squeeze(&[1])?;
    let losses = counts.select(((-picked)? * weights)?, 0)?;
    let all = axes_from(labels, 0);
    match c.choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::Each)])? {
        Reduction::Mean => losses.sum(&all)? / counts.select(weights, 0)?.sum(&all),
        Reduction::Sum => losses.sum(&all),
        Reduction::Each => Ok(losses),
    }
}

fn softmax_cross_entropy<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let scores = c.input(0)?;
    let log_probabilities = scores.widened()?.log_softmax(1)?;
    [negative_log_likelihood(c, log_probabilities)?, log_probabilities].iter().map(|y| y.cast(scores.dtype())).collect()
}
