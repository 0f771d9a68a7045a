//! Losses. Each is a scalar: the mean over the batch.

use ferrule_runtime::graph::{Array, DType, ReduceOp, Result, Var};

use crate::error::ensure;
use crate::{Net, without_gradient};

/// The label that [`Net::cross_entropy`] leaves out, as PyTorch's does.
pub const IGNORED_LABEL: i64 = -100;

fn all_axes(x: Var<'_>) -> Vec<i64> {
    (0..x.rank() as i64).collect()
}

impl<'g> Net<'g> {
    /// The mean squared error (MSE) between two tensors of the same shape.
    pub fn mean_squared_error(&self, predicted: impl Into<Array<'g>>, target: impl Into<Array<'g>>) -> Result<Var<'g>> {
        let predicted = predicted.into().var()?;
        let target = target.into().var()?;
        let fits = predicted.rank() == target.rank() && self.leading_axes_match(predicted, target);
        ensure!(fits, "cannot compare {} with {}", predicted.ty(), target.ty());
        (predicted.widened()? - target.widened())?.pow(2)?.mean(&all_axes(target))
    }

    /// The mean cross-entropy between the softmax of `logits`, along their last axis, and the integer `labels`. A step
    /// fails if a label is neither a class nor [`IGNORED_LABEL`].
    pub fn cross_entropy(&self, logits: impl Into<Array<'g>>, labels: impl Into<Array<'g>>) -> Result<Var<'g>> {
        let logits = logits.into().var()?;
        let labels = labels.into().var()?;
        let fits = labels.dtype().is_integer()
            && labels.rank() + 1 == logits.rank()
            && self.leading_axes_match(logits, labels);
        ensure!(fits, "{} are not the labels for the logits {}", labels.ty(), logits.ty());
        let logits = logits.widened()?;
        let labels = labels.cast(DType::I64)?;
        let is_ignored = labels.equal(IGNORED_LABEL)?;
        // A negative index would count from the end, so it is moved out of range.
        let classes = is_ignored
            .select(self.g.scalar(DType::I64, 0)?, labels.less(0)?.select((labels - logits.size(-1)?)?, labels))?;

        let shifted = (logits - without_gradient(logits.reduce(ReduceOp::Max, &[-1])?))?;
        let picked = shifted.gather_elements(-1, classes.unsqueeze(-1)?)?.squeeze(&[-1])?;
        let losses = (!is_ignored)?.select((shifted.exp()?.sum(&[-1])?.log()? - picked)?, 0)?;
        let counted = (!is_ignored)?.cast(logits.dtype())?.sum(&all_axes(labels))?;
        // Replicas may ignore different numbers of labels, so divide by the count over all of them. The update weights
        // each replica's loss by its fraction of the batch, which this cancels.
        losses.sum(&all_axes(labels))? / (self.all_reduce(counted)? * self.batch_fraction(logits.dtype()))
    }

    fn leading_axes_match(&self, a: Var<'g>, b: Var<'g>) -> bool {
        a.shape().iter().zip(b.shape()).all(|(a, b)| self.g.assume_equal(a, b))
    }
}
