//! Running a model on the next tokens of some sequences, with their caches.

mod exported;
mod graph;
mod paged;
mod pages;

use std::num::NonZeroUsize;

use ferrule_runtime::graph::DType;
use ferrule_runtime::{Data, Result, Session};

pub(crate) use exported::ExportedDecoder;
pub(crate) use paged::PagedDecoder;

/// How a [`LanguageModel`](crate::LanguageModel) runs. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The type of the KV cache: `F32`, `F16`, `BF16` or `I8`. By default it is `F16` for a GGUF file, and `F32` for
    /// safetensors or if `Precision::F32` is asked for. An ONNX model has its own.
    pub cache: Option<DType>,
    /// The most tokens in a sequence. The default, and the limit, is the model's own. The cache takes memory only as it fills.
    pub context: Option<usize>,
    /// The most tokens of a prompt that are read in one step.
    pub chunk: NonZeroUsize,
    /// The most sequences that run at once. Further ones wait.
    pub batch: NonZeroUsize,
}

impl Default for Settings {
    fn default() -> Self {
        let count = |count: usize| NonZeroUsize::new(count).expect("it is positive");
        Self { cache: None, context: None, chunk: count(512), batch: count(32) }
    }
}

/// A sequence that a decoder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SequenceId(u64);

pub(crate) struct Logits {
    /// On their device, with the vocabulary as the last axis.
    pub(crate) values: Data,
    /// For each sequence, its last token's row among those.
    pub(crate) rows: Vec<usize>,
    /// For each row, the likeliest token if the model has worked that out, which is negative if a logit is NaN.
    pub(crate) likeliest: Option<Vec<i64>>,
}

pub(crate) trait Decoder: Send {
    fn session(&self) -> &Session;

    /// The most sequences in one call of [`forward`](Self::forward).
    fn max_batch(&self) -> usize;

    /// A new sequence, and how many of the tokens of `prefix` it has taken over from others.
    fn start(&mut self, prefix: &[u32]) -> (SequenceId, usize);

    /// Appends as many tokens to each sequence. Their logits are given for the last ones, or for `all`.
    fn forward(&mut self, batch: &[(SequenceId, &[u32])], all: bool) -> Result<Logits>;

    /// Ends a sequence. If it `is_intact`, a later one may take over its cache.
    fn finish(&mut self, sequence: SequenceId, is_intact: bool);
}

fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
