//! A soak test. It serves one model from eight threads with changing shapes, and then loads and drops it many times.
//! It fails if a result is not bit-identical to a single thread's, or if memory, threads, files or mappings leak.
//!
//!     cargo run --release --example soak -- vulkan --seconds 600

mod gauges;
mod model;

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use ferrule_api::{Backend, ErrorKind, Interrupt, Model, Options, Session, Tensor, backends};

use crate::gauges::Series;
use crate::model::Inputs;

const CALLERS: u64 = 8;

/// The number of input shapes in a round: more than a session caches plans for.
const SHAPES_PER_ROUND: u64 = 20;

/// The fewest rounds that can show a trend.
const MIN_ROUNDS: u64 = 8;

/// The device is reopened after at most so many loads.
const LOADS_PER_DEVICE: usize = 25;

#[derive(Parser)]
struct Soak {
    /// auto, cpu, vulkan or vulkan:N
    device: String,
    /// How long to serve.
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// How often to load the model, run it and drop it.
    #[arg(long, default_value_t = 1000)]
    loads: usize,
    /// The threads of the CPU device.
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Use the same shapes in each round, so that a short run compiles only in its first round.
    #[arg(long)]
    same_shapes: bool,
}

/// Inputs, and the outputs that a single thread gets for them.
struct Case {
    inputs: Inputs,
    expected: Vec<Tensor>,
}

fn main() -> Result<()> {
    Soak::parse().run()
}

impl Soak {
    fn run(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("soak.ferrule");
        Model::from_graph(model::build()?)?.save(&file)?;
        let serving_is_level = self.serve(&file)?.report();
        let loading_is_level = self.reload(&file)?.report();
        ensure!(serving_is_level && loading_is_level, "a resource leaks: see the rows marked GROWS");
        Ok(())
    }

    fn open(&self) -> Result<Vec<Arc<dyn Backend>>> {
        Ok(backends(&self.device, self.threads)?)
    }

    fn serve(&self, file: &Path) -> Result<Series> {
        let session = load(file, self.open()?)?;
        let started = Instant::now();
        let mut series = Series::new();
        let mut rounds = 0;
        let mut timed_out = 0;
        while rounds < MIN_ROUNDS || started.elapsed().as_secs() < self.seconds {
            let first = if self.same_shapes { 0 } else { rounds * SHAPES_PER_ROUND };
            let mut cases = Vec::new();
            for seed in first..first + SHAPES_PER_ROUND {
                let inputs = model::inputs(seed)?;
                let expected = session.run(inputs.clone())?.into_vec();
                cases.push(Case { inputs, expected });
            }
            timed_out += call_concurrently(&session, &cases, rounds)?;
            drop(cases);
            series.record(&*session.backends()[0]);
            rounds += 1;
        }
        let device = session.backends()[0].device();
        let calls = rounds * CALLERS * SHAPES_PER_ROUND;
        println!("{} ({}): {calls} calls from {CALLERS} threads in {:.0?}", device.id, device.name, started.elapsed());
        println!("{timed_out} were stopped by their own deadlines, and all others gave the bits of one thread");
        Ok(series)
    }

    fn reload(&self, file: &Path) -> Result<Series> {
        let started = Instant::now();
        let mut series = Series::new();
        let inputs = model::inputs(0)?;
        let per_device = LOADS_PER_DEVICE.min(self.loads.div_ceil(MIN_ROUNDS as usize)).max(1);
        for first in (0..self.loads).step_by(per_device) {
            let device = self.open()?;
            for _ in first..self.loads.min(first + per_device) {
                load(file, device.clone())?.run(inputs.clone())?;
            }
            series.record(&*device[0]);
        }
        println!(
            "\n{} loads and drops in {:.0?}, on a new device after each {per_device}",
            self.loads,
            started.elapsed()
        );
        Ok(series)
    }
}

fn load(file: &Path, device: Vec<Arc<dyn Backend>>) -> Result<Session> {
    let mut options = Options::default();
    options.strict = true;
    Ok(Session::new(Model::load(file)?, device, options)?)
}

/// Runs all cases on each of several threads at once, and counts the calls that time out.
fn call_concurrently(session: &Session, cases: &[Case], round: u64) -> Result<u64> {
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for caller in 0..CALLERS {
            threads.push(scope.spawn(move || call_all(session, cases, round * CALLERS + caller)));
        }
        threads.into_iter().map(|thread| thread.join().expect("no call panics")).sum()
    })
}

/// Runs the cases in a random order, the first with a tight deadline, and counts the calls that time out.
fn call_all(session: &Session, cases: &[Case], seed: u64) -> Result<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut order: Vec<&Case> = cases.iter().collect();
    random.shuffle(&mut order);
    let mut timed_out = 0;
    for (position, Case { inputs, expected }) in order.into_iter().enumerate() {
        let has_deadline = position == 0;
        let timeout = if has_deadline { Duration::from_micros(random.u64(..2000)) } else { Duration::MAX };
        match Interrupt::after(timeout).watch(|| session.run(inputs.clone())) {
            Err(error) if has_deadline && error.kind() == ErrorKind::DeadlinePassed => timed_out += 1,
            outputs => ensure!(outputs?.into_vec() == *expected, "a result differs for {inputs:?}"),
        }
    }
    Ok(timed_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn briefly(device: &str, loads: &str) -> Result<()> {
        // The gauges measure the whole process, so the tests must not overlap.
        static ALONE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _alone = ALONE.lock();
        Soak::parse_from(["soak", device, "--seconds=0", "--threads=2", "--same-shapes", "--loads", loads]).run()
    }

    #[test]
    fn nothing_differs_or_piles_up_on_the_cpu() -> Result<()> {
        briefly("cpu", "1000")
    }

    #[test]
    fn nothing_differs_or_piles_up_on_vulkan() -> Result<()> {
        briefly("vulkan", "16")
    }
}
