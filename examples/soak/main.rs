//! Serves one model from eight threads with ever new shapes, and then loads and drops it many times. It fails if a
//! result differs by a bit from that of one thread alone, or if memory, threads, files or mappings pile up.
//!
//! `cargo run --release --example soak -- vulkan --seconds 600`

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

/// The shapes of a round, which are more than a session keeps plans for.
const SHAPES: u64 = 20;

/// The fewest rounds that can show a trend.
const ROUNDS: u64 = 8;

/// The loads after which the device is opened anew.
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
    /// Use the same shapes in each round, so that a short run is over its compiling at once.
    #[arg(long)]
    same_shapes: bool,
}

fn main() -> Result<()> {
    Soak::parse().run()
}

impl Soak {
    fn run(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("soak.ferrule");
        Model::from_graph(model::build()?)?.save(&file)?;
        let flat = [self.serve(&file)?.report(), self.reload(&file)?.report()];
        ensure!(flat == [true; 2], "something has piled up");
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
        let mut stopped = 0;
        while rounds < ROUNDS || started.elapsed().as_secs() < self.seconds {
            let first = if self.same_shapes { 0 } else { rounds * SHAPES };
            let alone = |seed: u64| {
                let inputs = model::inputs(seed)?;
                Ok((inputs.clone(), session.run(inputs)?.into_vec()))
            };
            let cases = (first..first + SHAPES).map(alone).collect::<Result<Vec<_>>>()?;
            stopped += std::thread::scope(|scope| {
                let session = &session;
                let cases = &cases;
                let start = |caller| scope.spawn(move || call_all(session, cases, rounds * CALLERS + caller));
                let callers: Vec<_> = (0..CALLERS).map(start).collect();
                callers.into_iter().map(|caller| caller.join().expect("no call panics")).sum::<Result<u64>>()
            })?;
            drop(cases);
            series.read(&*session.backends()[0]);
            rounds += 1;
        }
        let device = session.backends()[0].device();
        let calls = rounds * CALLERS * SHAPES;
        println!("{} ({}): {calls} calls from {CALLERS} threads in {:.0?}", device.id, device.name, started.elapsed());
        println!("{stopped} were stopped by their own deadlines, and all others gave the bits of one thread");
        Ok(series)
    }

    fn reload(&self, file: &Path) -> Result<Series> {
        let started = Instant::now();
        let mut series = Series::new();
        let inputs = model::inputs(0)?;
        let each = LOADS_PER_DEVICE.min(self.loads.div_ceil(ROUNDS as usize)).max(1);
        for first in (0..self.loads).step_by(each) {
            let device = self.open()?;
            for _ in first..self.loads.min(first + each) {
                load(file, device.clone())?.run(inputs.clone())?;
            }
            series.read(&*device[0]);
        }
        println!("\n{} loads and drops in {:.0?}, on a new device after each {each}", self.loads, started.elapsed());
        Ok(series)
    }
}

fn load(file: &Path, device: Vec<Arc<dyn Backend>>) -> Result<Session> {
    let mut options = Options::default();
    options.strict = true;
    Ok(Session::new(Model::load(file)?, device, options)?)
}

/// Makes each call in an order of its own, one of them with a tight deadline, and counts those that it stops.
fn call_all(session: &Session, cases: &[(Inputs, Vec<Tensor>)], seed: u64) -> Result<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut order = Vec::from_iter(cases);
    let mut stopped = 0;
    random.shuffle(&mut order);
    for (position, (inputs, expected)) in order.into_iter().enumerate() {
        let is_hurried = position == 0;
        let timeout = if is_hurried { Duration::from_micros(random.u64(..2000)) } else { Duration::MAX };
        match Interrupt::after(timeout).watch(|| session.run(inputs.clone())) {
            Err(error) if is_hurried && error.kind() == ErrorKind::DeadlinePassed => stopped += 1,
            outputs => ensure!(outputs?.into_vec() == *expected, "a result differs for {inputs:?}"),
        }
    }
    Ok(stopped)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn briefly(device: &str, loads: &str) -> Result<()> {
        // The gauges are those of the whole process.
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
