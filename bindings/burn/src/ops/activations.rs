//! The activations for which ferrule has its own operations.

use burn_backend::ops::ActivationOps;

use crate::{Ferrule, FerruleTensor as Tensor};

impl ActivationOps<Self> for Ferrule {
    operations! {
        relu(x: Tensor) => x.relu();
        gelu(x: Tensor) => x.gelu();
        sigmoid(x: Tensor) => x.sigmoid();
        softmax(x: Tensor, axis: usize) => x.softmax(axis as i64);
    }
}
