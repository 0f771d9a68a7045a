//! The results of a call.

use std::ops::Index;
use std::sync::Arc;

use ferrule_graph::Tensor;

use crate::{Data, Result};

/// The outputs of one call, in the model's order. Index it by name or by position; a wrong one panics.
#[derive(Clone, Debug)]
pub struct Outputs<T = Tensor> {
    names: Arc<[String]>,
    values: Vec<T>,
}

impl<T> Outputs<T> {
    pub(super) fn new(names: Arc<[String]>, values: Vec<T>) -> Self {
        Self { names, values }
    }

    /// The same outputs, each converted by `map`, which also gets its name.
    pub fn try_map<U>(&self, mut map: impl FnMut(&str, &T) -> Result<U>) -> Result<Outputs<U>> {
        Ok(Outputs::new(self.names.clone(), self.iter().map(|(name, value)| map(name, value)).collect::<Result<_>>()?))
    }

    /// The output called `name`.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.iter().map(String::as_str).zip(&self.values)
    }

    /// The outputs without their names.
    pub fn into_vec(self) -> Vec<T> {
        self.values
    }
}

impl Outputs<Data> {
    /// Every output in host memory.
    pub fn to_host(&self) -> Result<Outputs> {
        self.try_map(|_, data| data.to_host())
    }
}

impl<T> Index<usize> for Outputs<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        &self.values[position]
    }
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    fn index(&self, name: &str) -> &T {
        self.get(name).unwrap_or_else(|| panic!("there is no output {name:?}, only {:?}", self.names))
    }
}
