//! Writes a graph, or any other [`Source`], as an ONNX model with its free sizes and its control flow.
//!
//! ```
//! use ferrule_graph::{Builder, DType, shape};
//! use ferrule_onnx_export::Export;
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("batch"), 4])?;
//! g.output("y", x.softmax(-1)?)?;
//! let bytes = Export::new(&g.finish())?.to_bytes()?;
//! assert!(bytes.windows(7).any(|text| text == b"Softmax"));
//! # Ok::<(), ferrule_graph::Error>(())
//! ```
//!
//! | In the graph | In the file |
//! | --- | --- |
//! | A symbolic size | Arithmetic on the shapes of the inputs |
//! | A guard | A lookup that fails where the guard does not hold. The node is named after the guard. |
//! | Several variants | An `If` on the guards of each |
//! | A branch, a loop | `If`, `Loop` |
//! | A type for which runtimes lack operators | A wider one, which is wrapped or rounded where the graph's own would be |
//! | A quantised matmul | `MatMulNBits` of the domain `com.microsoft`, where that can say it |
//! | Any other composite that ONNX lacks, a formula, a custom operator | Its decomposition |

mod control_flow;
mod file;
mod layers;
mod lower;
mod model;
mod movement;
mod programs;
mod proto;
mod sizes;
mod types;
mod writer;

use ferrule_graph::{Result, Source, Tensor};

/// An ONNX model that is ready to be written. It shares the weights of the graph that it was made from.
#[derive(Clone, Debug)]
pub struct Export {
    /// Without its initialisers.
    model: proto::Model,
    initializers: Vec<(String, Tensor)>,
    forces_external_data: bool,
}

impl Export {
    /// Translates the [variants](Source::variants) of `source`. The model's outputs are those of the first, and an input
    /// that only some take is optional.
    ///
    /// # Errors
    /// If there is no variant without an example, if a custom operator has no decomposition, or if two ports share a name.
    pub fn new(source: &dyn Source) -> Result<Self> {
        let (model, initializers) = model::translate(source)?;
        Ok(Self { model, initializers, forces_external_data: false })
    }

    /// Puts the weights in a file of their own even if the model stays under ONNX's limit of 2 GiB.
    pub fn with_external_data(self) -> Self {
        Self { forces_external_data: true, ..self }
    }
}
