//! The table of tensors that the functions of a module share.

use std::collections::HashMap;

use crate::Tensor;

/// The tensors that stored functions refer to by position. Equal ones are kept once.
#[derive(Debug, Default)]
pub(super) struct Tensors {
    all: Vec<Tensor>,
    positions: HashMap<Tensor, usize>,
}

impl Tensors {
    /// Each tensor, at its position.
    pub(super) fn all(&self) -> &[Tensor] {
        &self.all
    }

    pub(super) fn position(&mut self, tensor: &Tensor) -> usize {
        *self.positions.entry(tensor.clone()).or_insert_with(|| {
            self.all.push(tensor.clone());
            self.all.len() - 1
        })
    }
}
