//! Where a graph's random numbers come from.
//!
//! A graph is a pure function, so one that draws numbers has one more input, which its signature does not show. A
//! session gives it a new value in each call.

use std::hash::{BuildHasher, RandomState as SystemKeys};

use crate::{Graph, Tensor};

/// The extra input of a graph that draws random numbers: a seed, and the number of the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RandomState {
    /// Tells one sequence of calls from another.
    pub seed: u64,
    /// The calls before this one.
    pub call: u32,
}

impl RandomState {
    /// The name of the input.
    pub const INPUT: &str = "ferrule.random_state";

    /// The input's value: the seed's low and high words, and the call, as `U32`.
    pub fn to_tensor(self) -> Tensor {
        Tensor::vector(vec![self.seed as u32, (self.seed >> 32) as u32, self.call])
    }

    /// A state with a seed that no other call has.
    pub(crate) fn fresh() -> Self {
        Self { seed: SystemKeys::new().hash_one(ferrule_tensor_core::system::process_id()), call: 0 }
    }
}

impl Graph {
    /// The position of the [`RandomState`] among its inputs, if it draws random numbers.
    pub fn random_state_position(&self) -> Option<usize> {
        self.inputs().position(|(name, _)| name == RandomState::INPUT)
    }
}
