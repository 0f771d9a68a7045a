//! The search itself.
//!
//! Candidates are timed where they will run, in the whole plan with its real inputs and cold caches. Trial `i` gives
//! every problem its `i`th candidate, so a search takes as many trials as one problem has candidates. A winner must
//! then pass its [check](super::check), and all winners together must beat the untuned plan.

use std::time::Duration;

use ferrule_graph::Bindings;
use ferrule_tensor_core::system::Instant;

use super::check::Checker;
use super::problem::Problem;
use super::{Choices, Tunable};
use crate::{Call, Data, EventKind, Options, Plan, Result};

/// A plan is run until this much time has passed, within these counts.
const TIMING: Duration = Duration::from_millis(60);
const RUNS: std::ops::RangeInclusive<usize> = 3..=20;

/// A device is warm when its runs have not become faster for this long.
const WARM_AFTER: Duration = Duration::from_millis(400);

/// What is left of the first choice's time when another one is faster beyond noise.
const MARGIN: f64 = 0.97;

/// One search, over the problems that have no result yet.
pub(super) struct Search<'a> {
    pub(super) model: &'a dyn Tunable,
    pub(super) sizes: &'a Bindings,
    pub(super) inputs: &'a [Data],
    /// The results that are known, by kernel.
    pub(super) known: &'a [Option<String>],
    pub(super) open: &'a [(Problem, Vec<String>)],
}

impl Search<'_> {
    /// The position of each problem's winner among its candidates.
    pub(super) fn run(&self, options: &Options) -> Result<Vec<usize>> {
        let untuned = vec![0; self.open.len()];
        let trials = self.open.iter().map(|(_, names)| names.len()).max().unwrap_or(0);
        if trials < 2 {
            return Ok(untuned);
        }
        let report = |done: usize| {
            if let Some(progress) = &options.progress {
                (progress.0)(done, 2 * trials);
            }
        };
        let plan_of = |trial: usize| self.plan(&vec![trial; self.open.len()]);
        // A GPU lowers its clock while it waits, so all that has to be compiled is compiled before anything is timed.
        for trial in 0..trials {
            report(trial);
            drop(plan_of(trial));
        }
        let mut first = plan_of(0)?;
        self.warm_up(&mut *first)?;
        let mut times = vec![self.time(&mut *first)?];
        for trial in 1..trials {
            report(trials + trial - 1);
            let timed = plan_of(trial).and_then(|mut plan| self.time(&mut *plan));
            let failed = |error| {
                log::warn!("tuning trial {trial} failed: {error}");
                vec![Duration::MAX; self.open.len()]
            };
            times.push(timed.unwrap_or_else(failed));
        }
        report(2 * trials - 1);
        times[0] = self.time(&mut *first)?.into_iter().zip(&times[0]).map(|(a, b)| a.min(*b)).collect();
        let winners: Vec<usize> = (0..self.open.len()).map(|problem| self.winner(problem, &times)).collect();
        let is_gain = winners != untuned && self.is_faster(&mut *self.plan(&winners)?, &mut *first)?;
        report(2 * trials);
        Ok(if is_gain { winners } else { untuned })
    }

    /// The plan in which each problem has the candidate at this position, or else its first.
    fn plan(&self, positions: &[usize]) -> Result<Box<dyn Plan>> {
        let mut requests = self.known.to_vec();
        for ((problem, names), &position) in self.open.iter().zip(positions) {
            if let Some(name) = names.get(position) {
                problem.request(name, &mut requests);
            }
        }
        self.model.bind_with(self.sizes, &Choices::requesting(requests))
    }

    /// Runs the plan until it has stopped getting faster.
    fn warm_up(&self, plan: &mut dyn Plan) -> Result<()> {
        let started = Instant::now();
        let mut improved = Instant::now();
        let mut fastest = Duration::from_secs(u32::MAX.into());
        while improved.elapsed() < WARM_AFTER && started.elapsed() < 10 * WARM_AFTER {
            let start = Instant::now();
            plan.run(Call::new(self.inputs))?;
            if start.elapsed() < fastest.mul_f64(MARGIN) {
                fastest = start.elapsed();
                improved = Instant::now();
            }
        }
        Ok(())
    }

    /// The time of each problem: the sum of the shortest times of its kernels.
    fn time(&self, plan: &mut dyn Plan) -> Result<Vec<Duration>> {
        let mut fastest = vec![None::<Duration>; self.known.len()];
        let started = Instant::now();
        for _ in (0..*RUNS.end()).take_while(|run| run < RUNS.start() || started.elapsed() < TIMING) {
            let mut events = Vec::new();
            plan.run(Call { events: Some(&mut events), ..Call::new(self.inputs) })?;
            for event in events {
                let EventKind::Kernel(info) = event.kind else { continue };
                fastest[info.position()] =
                    Some(fastest[info.position()].map_or(event.duration, |fastest| fastest.min(event.duration)));
            }
        }
        Ok(self
            .open
            .iter()
            .map(|(problem, _)| problem.kernels.iter().filter_map(|&kernel| fastest[kernel]).sum())
            .collect())
    }

    /// The fastest candidate that is right. `times` has each trial's.
    fn winner(&self, index: usize, times: &[Vec<Duration>]) -> usize {
        let (problem, names) = &self.open[index];
        let time = |trial: usize| times[trial][index];
        let label = problem.key.rsplit(": ").next().unwrap_or_default();
        for (trial, name) in names.iter().enumerate() {
            log::info!("{label}: {name} takes {:.1?}", time(trial));
        }
        let mut faster: Vec<usize> = (1..names.len()).filter(|&trial| time(trial) < time(0).mul_f64(MARGIN)).collect();
        faster.sort_by_key(|&trial| time(trial));
        if faster.is_empty() {
            return 0;
        }
        let checker = match Checker::new(self.model, problem.kernels[0], self.sizes) {
            Ok(checker) => checker,
            Err(error) => {
                log::warn!("{label} cannot be checked: {error}");
                return 0;
            }
        };
        let is_right = |&trial: &usize| {
            let passes = checker.passes(&names[trial]);
            if passes {
                log::info!("{label}: {} wins", names[trial]);
            } else {
                log::warn!("{label}: {} gives other results, and is rejected", names[trial]);
            }
            passes
        };
        faster.into_iter().find(is_right).unwrap_or(0)
    }

    /// Compares whole runs, alternately. Kernels that were timed one by one overlap there.
    fn is_faster<'p>(&self, tuned: &'p mut dyn Plan, untuned: &'p mut dyn Plan) -> Result<bool> {
        let mut plans = [(tuned, Duration::MAX), (untuned, Duration::MAX)];
        let started = Instant::now();
        for _ in (0..).take_while(|&run| run < 2 * RUNS.start() || started.elapsed() < 4 * TIMING) {
            for (plan, fastest) in &mut plans {
                let start = Instant::now();
                plan.run(Call::new(self.inputs))?;
                *fastest = start.elapsed().min(*fastest);
            }
        }
        log::info!("a run takes {:.1?} tuned and {:.1?} untuned", plans[0].1, plans[1].1);
        Ok(plans[0].1 < plans[1].1)
    }
}
