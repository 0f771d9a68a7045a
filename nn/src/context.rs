//! What differs between inference and training.

use ferrule_graph::{Builder, Operator, Result, Tensor, Var};

use crate::BatchNorm;

/// The graph that a [`Scope`](crate::Scope) builds, and how weights and the layers that have a training mode enter it.
/// `ferrule-train` has the one for training.
pub trait Context<'g> {
    /// The graph.
    fn builder(&self) -> &'g Builder;

    /// The value of the weight `name`. A scope asks once for each.
    fn weight(&self, name: &str, initial: Tensor, is_frozen: bool) -> Result<Var<'g>>;

    /// Whether gradients will be taken. Only then may LoRA's adapters be missing from the weights.
    fn is_training(&self) -> bool;

    /// Dropout at this rate.
    fn dropout(&self, x: Var<'g>, rate: f64) -> Result<Var<'g>>;

    /// A batch norm of `[batch, channels, …]`.
    fn batch_norm(&self, x: Var<'g>, scale: Var<'g>, bias: Var<'g>, norm: &BatchNorm) -> Result<Var<'g>>;
}

pub(crate) struct Inference<'g>(pub(crate) &'g Builder);

impl<'g> Context<'g> for Inference<'g> {
    fn builder(&self) -> &'g Builder {
        self.0
    }

    fn weight(&self, _name: &str, initial: Tensor, _is_frozen: bool) -> Result<Var<'g>> {
        Ok(self.0.constant(initial))
    }

    fn is_training(&self) -> bool {
        false
    }

    fn dropout(&self, x: Var<'g>, _rate: f64) -> Result<Var<'g>> {
        Ok(x)
    }

    fn batch_norm(&self, x: Var<'g>, scale: Var<'g>, bias: Var<'g>, norm: &BatchNorm) -> Result<Var<'g>> {
        let statistics = [&norm.mean, &norm.variance].map(|(_, tensor)| self.0.constant(tensor.clone()));
        norm.apply(x, scale, bias, statistics)
    }
}

/// The kernel by which a backward pass knows the node that [`mark`](Self::mark) adds.
#[derive(Clone, Copy, Debug)]
pub struct Recomputed;

impl Recomputed {
    /// `result`, marked so that a backward pass computes the values between `input` and it again, instead of keeping them.
    pub fn mark<'g>(input: Var<'g>, result: Var<'g>) -> Result<Var<'g>> {
        let marker =
            Operator::new("Recomputed", |inputs| Ok(inputs[1].clone())).with_decomposition(|inputs| Ok(inputs[1]));
        input.builder().apply(&marker.with_kernel(Self), &[input, result])
    }
}
