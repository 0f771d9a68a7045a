//! Choices about how a model is compiled.

use crate::Interrupt;
use crate::cache::Cache;
use crate::tune::{Progress, Tune, Tunings};

/// How a model is compiled. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The accuracy that the user asks for.
    pub precision: Precision,
    /// Whether it is an error for any work to fall back from the first backend to another.
    pub strict: bool,
    /// Whether nodes are fused and weights reworked as a graph is scheduled. Turning it off helps to find a fault.
    pub fuse: bool,
    /// Whether the memory of a large output goes back to its backend when it is dropped, for a later call to write.
    /// Turn it off to take that memory over with [`Tensor::into_bytes`](ferrule_graph::Tensor::into_bytes).
    pub reuse_outputs: bool,
    /// How hard to search for kernels.
    pub tune: Tune,
    /// Results of tuning to start from. New ones are added to it.
    pub tunings: Tunings,
    /// Where compiled kernels and results of tuning are kept between processes.
    pub cache: Cache,
    /// Who hears how far tuning is.
    pub progress: Option<Progress>,
    /// What may stop a call before it is done.
    pub interrupt: Interrupt,
}

impl Default for Options {
    fn default() -> Self {
        let (precision, tune, tunings, cache, interrupt) = Default::default();
        Self {
            precision,
            strict: false,
            fuse: true,
            reuse_outputs: true,
            tune,
            tunings,
            cache,
            progress: None,
            interrupt,
        }
    }
}

/// The accuracy of floating-point work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The model's own types.
    #[default]
    F32,
    /// Matrix work may use half-precision operands. A backend is free to be more accurate.
    F16,
}
