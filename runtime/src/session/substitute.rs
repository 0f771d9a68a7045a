//! Runs a model on a session's other backends, if the first is [optional](crate::Backend::is_optional) and cannot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::arguments::Arguments;
use super::segment::Donation;
use super::{Outputs, RunOptions, Session};
use crate::{Data, Error, Result};

/// The same model without the first backend. It is made when that one first fails.
#[derive(Default)]
pub(super) struct Substitute {
    session: OnceLock<Session>,
    /// Whether it takes all calls. Otherwise it takes those for which the first backend lacks memory.
    is_permanent: AtomicBool,
    has_last_call: AtomicBool,
}

impl Session {
    /// The session that has taken the last call.
    pub(super) fn active(&self) -> &Self {
        match self.substitute.session.get() {
            Some(other) if self.substitute.has_last_call.load(Relaxed) => other,
            _ => self,
        }
    }

    /// Compiles the variant for all sizes, on the backends that can.
    pub(super) fn compile_or_substitute(&self, graph: &ferrule_graph::Graph) -> Result<()> {
        match self.compile(graph) {
            Err(error) if self.is_first_backends_fault(&error) => self.give_way(&error, true).compile(graph).map(drop),
            outcome => outcome.map(drop),
        }
    }

    pub(super) fn call(&self, arguments: &Arguments, mut run_options: RunOptions<'_>) -> Result<Outputs<Data>> {
        if let Some(other) = self.substitute.session.get() {
            let is_permanent = self.substitute.is_permanent.load(Relaxed);
            self.substitute.has_last_call.store(is_permanent, Relaxed);
            if is_permanent {
                return other.call(arguments, run_options);
            }
        }
        let overwrites = run_options.donation != Donation::Slots;
        let error = match self.call_variants(arguments, &mut run_options) {
            // The driver's own memory may run out in mid-run, when state has been overwritten.
            Err(error @ Error::OutOfMemory { bytes: None, .. }) if overwrites => return Err(error),
            Err(error) if self.is_first_backends_fault(&error) => error,
            outcome => return outcome,
        };
        // Smaller inputs may still fit. State that a call overwrites, such as a training step's weights, has one size.
        let is_permanent = !error.lacks_memory() || overwrites;
        self.give_way(&error, is_permanent).call(arguments, run_options)
    }

    fn is_first_backends_fault(&self, error: &Error) -> bool {
        let (Error::NoF64 { device, .. } | Error::Kernel { device, .. } | Error::OutOfMemory { device, .. }) = error
        else {
            return false;
        };
        let first = &self.backends[0];
        self.backends.len() > 1 && !self.options.strict && first.is_optional() && *device == first.device().id
    }

    fn give_way(&self, error: &Error, is_permanent: bool) -> &Self {
        let mut is_news = false;
        let other = self.substitute.session.get_or_init(|| {
            is_news = true;
            let own = Self::uncompiled(self.source.clone(), self.backends[1..].into(), (*self.options).clone());
            Self { random_calls: Arc::clone(&self.random_calls), ..own }
        });
        self.substitute.has_last_call.store(true, Relaxed);
        if is_permanent {
            is_news |= !self.substitute.is_permanent.swap(true, Relaxed);
            self.evict_variants(None);
        }
        if is_news {
            let what = if is_permanent { "the model" } else { "each call that does not fit" };
            log::warn!("{error}, so {what} runs on {}", other.backends[0].device().id);
        }
        other
    }
}
