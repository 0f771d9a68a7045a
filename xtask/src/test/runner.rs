//! Running steps: downloads beside the build, heavy steps one at a time, then light ones side by side.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::steps::{Scope, Step};
use crate::machine::{Machine, Need, Status};
use crate::shell;

/// More steps than this at once would gain little, and each may hold a model in memory.
const MAX_CONCURRENT_STEPS: usize = 4;

pub(super) enum Outcome {
    Passed,
    Failed(String),
    Skipped(String),
}

pub(super) struct StepResult {
    pub(super) name: &'static str,
    pub(super) outcome: Outcome,
    pub(super) time: Duration,
}

pub(super) struct Summary {
    /// Steps that never started, because an earlier one failed, have no result.
    pub(super) results: Vec<StepResult>,
    pub(super) chosen_steps: usize,
    pub(super) time: Duration,
}

pub(super) struct Runner<'a> {
    machine: &'a Machine<'a>,
    scope: Scope,
    /// Whether a missing tool fails a step instead of skipping it.
    is_ci: bool,
    keep_going: bool,
    is_stopped: AtomicBool,
    results: Mutex<Vec<StepResult>>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(machine: &'a Machine<'a>, scope: Scope, is_ci: bool, keep_going: bool) -> Self {
        Self { machine, scope, is_ci, keep_going, is_stopped: AtomicBool::new(false), results: Mutex::default() }
    }

    pub(super) fn run(self, steps: &[Step], needs: &BTreeSet<Need>) -> Summary {
        let start = Instant::now();
        let (concurrent, exclusive): (Vec<&Step>, Vec<&Step>) = steps.iter().partition(|step| step.is_concurrent);
        thread::scope(|threads| {
            threads.spawn(|| self.prefetch(steps, needs));
            for step in exclusive {
                self.run_step(step);
            }
            self.run_concurrently(&concurrent);
            self.is_stopped.store(true, Ordering::Relaxed);
        });
        let results = self.results.into_inner().expect("no step has panicked");
        Summary { results, chosen_steps: steps.len(), time: start.elapsed() }
    }

    fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    /// Installs and downloads what later steps will ask for. They meet any error again, and report it.
    fn prefetch(&self, steps: &[Step], needs: &BTreeSet<Need>) {
        for &need in needs {
            if !self.is_stopped() && matches!(self.machine.status(need), Status::Installable(_)) {
                // These two are installed along with lavapipe. Asking for them would start the build.
                let is_vulkan = matches!(need, Need::Vulkan | Need::Validation);
                self.machine.has(if is_vulkan { Need::TensorCores } else { need });
            }
        }
        for step in steps {
            if let Some(prefetch) = step.prefetch
                && !self.is_stopped()
                && step.needs.iter().all(|&need| self.machine.why_missing(need).is_none())
            {
                let (result, log) =
                    shell::logged(&format!("prefetch-{}", step.name), || prefetch(self.machine, self.scope));
                if result.is_err() {
                    eprint!("warning: cannot write the files of {}:\n{log}", step.name);
                }
            }
        }
    }

    fn run_concurrently(&self, steps: &[&Step]) {
        let next = AtomicUsize::new(0);
        let workers = thread::available_parallelism().map_or(1, usize::from).min(MAX_CONCURRENT_STEPS);
        thread::scope(|threads| {
            for _ in 0..workers {
                threads.spawn(|| {
                    while let Some(step) = steps.get(next.fetch_add(1, Ordering::Relaxed)) {
                        self.run_step(step);
                    }
                });
            }
        });
    }

    fn run_step(&self, step: &Step) {
        if self.is_stopped() {
            return;
        }
        eprintln!("\n==== {}", step.name);
        let start = Instant::now();
        let (outcome, log) = match self.check_needs(step) {
            Some(outcome) => (outcome, String::new()),
            None => self.perform(step),
        };
        let time = start.elapsed();
        let verdict = match &outcome {
            Outcome::Passed => format!("passed in {:.0} s", time.as_secs_f64()),
            Outcome::Failed(error) => format!("FAILED: {error}"),
            Outcome::Skipped(reason) => format!("skipped: {reason}"),
        };
        let heading = if log.is_empty() { String::new() } else { format!("\n---- output of {}\n", step.name) };
        // In one call, so that another step's output cannot come between the lines.
        eprintln!("{heading}{log}==== {}: {verdict}", step.name);
        if matches!(outcome, Outcome::Failed(_)) && !self.keep_going {
            self.is_stopped.store(true, Ordering::Relaxed);
        }
        self.results.lock().expect("no step has panicked").push(StepResult { name: step.name, outcome, time });
    }

    /// Sets up what the step needs. Returns the step's outcome if it cannot run.
    fn check_needs(&self, step: &Step) -> Option<Outcome> {
        if step.needs_build && self.machine.build().is_err() {
            return Some(Outcome::Skipped("the build failed".into()));
        }
        for need in step.all_needs() {
            let Err(error) = self.machine.provide(need) else { continue };
            let reason = format!("no {}: {error}", need.describe().name);
            if self.is_ci && need.is_required_in_ci() {
                return Some(Outcome::Failed(reason));
            }
            if step.needs.contains(&need) {
                return Some(Outcome::Skipped(reason));
            }
        }
        None
    }

    /// Runs the step's action. The output of a concurrent step is held back, and returned.
    fn perform(&self, step: &Step) -> (Outcome, String) {
        let action = || (step.action)(self.machine, self.scope);
        let (result, log) =
            if step.is_concurrent { shell::logged(step.name, action) } else { (action(), String::new()) };
        match result {
            Ok(()) => (Outcome::Passed, log),
            Err(error) => (Outcome::Failed(format!("{error:#}")), log),
        }
    }
}
