//! Custom operators, which users register with a lowering of their own.

use std::sync::Arc;

use ferrule_graph::{Builder, Result, Tensor, Var};

use crate::file::StoredTensor;
use crate::lower::Call;

/// Builds the outputs of a node.
pub(crate) type CustomLowering = Arc<dyn for<'g> Fn(&Node<'_, 'g>) -> Result<Vec<Var<'g>>> + Send + Sync>;

/// A node whose operator has been [registered](crate::Model::register).
///
/// An attribute that the lowering never reads might change the result, so it is an error. See [`ignore`](Self::ignore).
pub struct Node<'a, 'g>(pub(crate) &'a Call<'a, 'g>);

impl<'g> Node<'_, 'g> {
    /// The graph that is being built.
    pub fn builder(&self) -> &'g Builder {
        self.0.g
    }

    /// All inputs, of which none may be left out.
    pub fn inputs(&self) -> Result<Vec<Var<'g>>> {
        self.0.inputs()
    }

    /// An input, unless it is left out.
    pub fn input(&self, index: usize) -> Result<Option<Var<'g>>> {
        self.0.optional(index)
    }

    /// The name of an input in the model.
    pub fn input_name(&self, index: usize) -> Option<&'g str> {
        self.0.input_name(index)
    }

    /// The number of outputs that the node lists.
    pub fn output_count(&self) -> usize {
        self.0.output_count()
    }

    /// An attribute that is an integer.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.0.optional_int(name)
    }

    /// An attribute that is a float.
    pub fn float(&self, name: &str) -> Result<Option<f64>> {
        self.0.optional_float(name)
    }

    /// An attribute that is a string.
    pub fn text(&self, name: &str) -> Result<Option<&'g str>> {
        self.0.optional_text(name)
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<Option<&'g [i64]>> {
        self.0.ints(name)
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Result<Option<&'g [f32]>> {
        self.0.floats(name)
    }

    /// An attribute that is a tensor.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.0.tensor(name)?.map(StoredTensor::tensor).transpose()
    }

    /// Accepts attributes that have no bearing on the result.
    pub fn ignore(&self, names: &[&str]) {
        self.0.ignore(names);
    }
}
