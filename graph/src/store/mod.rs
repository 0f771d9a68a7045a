//! Graphs in the form in which modules store them.
//!
//! The stored form is a set of types of its own, so that the IR can change while old files still load: a new
//! release changes only how the form is decoded. Decoding checks every node again, since kernels trust their graphs.
//!
//! ```
//! use ferrule_graph::store::{Function, Tensors};
//! use ferrule_graph::{Builder, DType, Source, Tensor, shape};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("n"), 2])?;
//! g.output("y", (x * g.constant(Tensor::vector(vec![2.0f32, 3.0])))?)?;
//! let graph = g.finish();
//!
//! let mut tensors = Tensors::default();
//! let stored = Function::encode(&graph, &mut tensors)?;
//! assert_eq!(stored.decode(tensors.all())?.graph(None)?.to_string(), graph.to_string());
//! # Ok::<(), ferrule_graph::Error>(())
//! ```

mod decode;
mod encode;
mod form;
mod validate;
mod variants;
mod words;

use std::collections::HashMap;

pub use form::{Function, TensorType};
pub(crate) use validate::requirements;
pub use variants::Recorder;

use crate::Tensor;

/// The tensors that stored functions refer to by position. Equal ones are kept once.
#[derive(Debug, Default)]
pub struct Tensors {
    all: Vec<Tensor>,
    positions: HashMap<Tensor, usize>,
}

impl Tensors {
    /// Each tensor, at its position.
    pub fn all(&self) -> &[Tensor] {
        &self.all
    }

    fn position(&mut self, tensor: &Tensor) -> usize {
        *self.positions.entry(tensor.clone()).or_insert_with(|| {
            self.all.push(tensor.clone());
            self.all.len() - 1
        })
    }
}

#[cfg(test)]
mod tests;
