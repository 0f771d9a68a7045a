//! Choices about how a model is compiled and run.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::cache::Cache;
use crate::tune::{Progress, Tune, Tunings};
use crate::{Budget, Interrupt};

/// How a model is compiled and run. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The accuracy that the user asks for.
    pub precision: Precision,
    /// Whether a result may be NaN because [`Precision::F16`] has rounded a value to infinity, as training with a loss
    /// scale expects. Otherwise that is an error which names the node.
    pub allow_overflow: bool,
    /// Whether it is an error for any work to fall back from the first backend to another.
    pub strict: bool,
    /// Whether nodes are fused and weights reworked as a graph is scheduled. Turning it off helps to find a fault.
    pub fuse: bool,
    /// Whether the memory of a large output goes back to its backend when it is dropped, for a later call to write.
    /// Turn it off to take that memory over with [`Tensor::into_bytes`](ferrule_graph::Tensor::into_bytes).
    pub reuse_outputs: bool,
    /// Makes random operators give the same sequence of calls in every session. Without it they draw afresh.
    pub seed: Option<u64>,
    /// How hard to search for kernels.
    pub tune: Tune,
    /// Results of tuning to start from. New ones are added to it.
    pub tunings: Tunings,
    /// Where compiled kernels and results of tuning are kept between processes.
    pub cache: Cache,
    /// A folder for the graph after each pass and for compiled kernels. The default is `FERRULE_DUMP`, if that is set.
    pub dump: Option<PathBuf>,
    /// Who hears how far tuning is.
    pub progress: Option<Progress>,
    /// The most memory that the session may allocate, on the host and its devices. Sessions may share one.
    pub budget: Option<Budget>,
    /// The longest that compiling may take, and each call.
    pub timeout: Option<Duration>,
    /// Stops the compiling and all calls. To stop one call, let an interrupt [watch](Interrupt::watch) it.
    pub interrupt: Option<Interrupt>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            precision: Precision::default(),
            allow_overflow: false,
            strict: false,
            fuse: true,
            reuse_outputs: true,
            seed: None,
            tune: Tune::default(),
            tunings: Tunings::default(),
            cache: Cache::default(),
            dump: env::var_os("FERRULE_DUMP").filter(|folder| !folder.is_empty()).map(PathBuf::from),
            progress: None,
            budget: None,
            timeout: None,
            interrupt: None,
        }
    }
}

impl Options {
    /// Does `work` within the budget, the timeout and the interrupt.
    pub fn limit<T>(&self, work: impl FnOnce() -> T) -> T {
        let timeout = self.timeout.map(Interrupt::after);
        let watched = || watch(timeout.as_ref(), || watch(self.interrupt.as_ref(), work));
        match &self.budget {
            Some(budget) => budget.cover(watched),
            None => watched(),
        }
    }
}

fn watch<T>(interrupt: Option<&Interrupt>, work: impl FnOnce() -> T) -> T {
    match interrupt {
        Some(interrupt) => interrupt.watch(work),
        None => work(),
    }
}

/// The accuracy of floating-point work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// What the model asks for: its own types, except that a quantised matmul may round its input to 8 bits where the
    /// format's own runtime does so (GGUF, and `MatMulNBits` with `accuracy_level=4`).
    #[default]
    Auto,
    /// The model's own types, with no such rounding.
    F32,
    /// Like `Auto`, and matrix work may use half-precision operands. A backend is free to be more accurate.
    F16,
    /// Like `Auto`, and matrix work may use `bf16` operands with `f32` sums. A backend is free to be more accurate.
    Bf16,
}
