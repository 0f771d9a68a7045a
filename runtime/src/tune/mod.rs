//! Autotuning: choosing among a backend's ways to run a kernel, by timing them.
//!
//! As a backend binds a kernel it offers its candidates to a [`Chooser`], the one that it expects to be best first.
//! A candidate is all of a kernel's work: where split-K cannot apply the epilogue, it is the bare matmul and the
//! pointwise kernel after it. Kernels with equal work, types and sizes are one *problem*, and share their result.

mod check;
mod chooser;
mod problem;
mod search;
mod tuner;
mod tunings;

use std::fmt;
use std::sync::Arc;

use ferrule_graph::Bindings;

pub use chooser::{Choices, Chooser};
pub(crate) use tuner::Tuner;
pub use tunings::Tunings;

use crate::schedule::Schedule;
use crate::{Plan, Result};

/// How hard to search for kernels. A search happens in the first call with new sizes, on that call's inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tune {
    /// Takes what [`Options::tunings`](crate::Options::tunings) has, and else what the backend expects to be best.
    #[default]
    Off,
    /// Times a few candidates for each problem.
    Quick,
    /// Times them all.
    Exhaustive,
}

/// An [`Executable`](crate::Executable) that has candidates for its kernels.
pub trait Tunable: Send + Sync {
    /// Its kernels, whose [`info`](crate::schedule::Kernel::info) its plans' events carry.
    fn schedule(&self) -> &Schedule;

    /// Like [`bind`](crate::Executable::bind), but asks `choices` how to run each kernel.
    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>>;

    /// Compiles another schedule for the same device. Candidates are checked in one that holds a single kernel.
    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>>;
}

/// Hears how far a search is: the steps that are done, and how many there are.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(usize, usize) + Send + Sync>);

impl Progress {
    /// Calls `report` before the first step of each search, and after every one.
    pub fn new(report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self(Arc::new(report))
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

#[cfg(test)]
mod tests;
