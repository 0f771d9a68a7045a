#![doc = include_str!("../README.md")]

mod architectures;
pub mod bench;
mod checkpoint;
mod decoder;
mod generation;
pub mod gguf;
mod quantize;
mod tokenizer;

use std::path::Path;

use ferrule_runtime::Error;

pub use checkpoint::Checkpoint;
pub use decoder::Settings;
pub use generation::{Finish, Generation, LanguageModel, Piece, Request, RequestId, Sampling};
pub use quantize::{Quantization, TensorError, quantize};
pub use tokenizer::{Message, Tokenizer};

fn in_file(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}
