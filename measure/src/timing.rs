//! How long a model takes, from inputs in host memory to outputs in host memory, and where the time goes.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use ferrule_runtime::graph::Shape;
use ferrule_runtime::{Data, DeviceKind, PlanStats, Report, Result, Session, Stream};

use crate::inputs::{self, Inputs};

/// The times of a model on one set of inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The very first run, which plans memory and may compile.
    pub first_run: Duration,
    /// The number of timed runs, which the next five figures describe.
    pub runs: usize,
    /// The median.
    pub median: Duration,
    /// The mean.
    pub mean: Duration,
    /// The shortest run.
    pub min: Duration,
    /// The longest run.
    pub max: Duration,
    /// The sample standard deviation.
    pub deviation: Duration,
    /// The shape of each output in the last run.
    pub output_shapes: Vec<(String, Shape)>,
    /// The splits and kernels that served these inputs.
    pub report: Report,
    /// The compute dispatches in a run, if it uses a GPU.
    pub dispatches: Option<usize>,
    /// On a GPU, what the run holds there.
    pub device_memory: Option<DeviceMemory>,
    /// The tensors that the devices of a split hand to each other in a run.
    pub transfers: usize,
    /// The bytes of those.
    pub transfer_bytes: usize,
}

/// The bytes of device memory that a run takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The weights, as the device holds them.
    pub weights: usize,
    /// All else but staging.
    pub scratch: usize,
    /// The most that values need at once, which is the least that `scratch` could be.
    pub live: usize,
}

impl Timing {
    /// Runs a second, by the mean.
    pub fn fps(&self) -> f64 {
        self.mean.as_secs_f64().recip()
    }
}

/// Runs `warmup` times, then times `runs` runs.
pub fn time(session: &Session, inputs: &Inputs, warmup: usize, runs: NonZeroUsize) -> Result<Timing> {
    time_steps(&mut Stream::new(session, &[("", ""); 0])?, inputs, warmup, runs)
}

/// Like [`time`], with each run a step of `stream`, and `inputs` those of the first. Where the state grows, as a
/// decoder's cache does, integer inputs with `mask` or `position` in their names follow it.
pub fn time_steps(stream: &mut Stream<'_>, inputs: &Inputs, warmup: usize, runs: NonZeroUsize) -> Result<Timing> {
    let mut times = Vec::new();
    let mut output_shapes = Vec::new();
    for _ in 0..warmup.saturating_add(runs.get()) {
        let tokens = growth(stream, inputs);
        let advanced = inputs.iter().map(|(name, tensor)| Ok((name, inputs::advance(name, tensor, tokens)?)));
        let given = advanced.collect::<Result<Vec<_>>>()?;
        let started = Instant::now();
        let outputs = stream.run(given)?;
        times.push(started.elapsed());
        output_shapes = outputs.iter().map(|(name, data)| (name.into(), data.shape().clone())).collect();
    }
    let session = stream.session();
    let report = stream.session().report().unwrap_or_default();
    let mut timing = Timing { output_shapes, report, ..statistics(&times, warmup) };
    if session.backends().iter().any(|backend| backend.device().kind != DeviceKind::Cpu) {
        for PlanStats { weight_bytes, scratch_bytes, live_bytes, dispatches, transfers, transfer_bytes, .. } in
            session.profile(inputs.clone())?.1.splits.iter().map(|split| split.stats)
        {
            timing.dispatches = dispatches.into_iter().chain(timing.dispatches).reduce(usize::saturating_add);
            if let Some(live_bytes) = live_bytes {
                let memory = timing.device_memory.get_or_insert_default();
                memory.weights += weight_bytes;
                memory.scratch += scratch_bytes;
                memory.live = memory.live.max(live_bytes);
            }
            timing.transfers += transfers;
            timing.transfer_bytes += transfer_bytes;
        }
    }
    Ok(timing)
}

/// The most that an axis of the state has grown since the first step.
fn growth(stream: &Stream<'_>, first: &Inputs) -> usize {
    let grown = |(name, now): (&str, Option<&Data>)| {
        let (_, then) = first.iter().find(|(own, _)| own == name)?;
        now?.shape().iter().zip(then.shape()).map(|(now, then)| now.saturating_sub(*then)).max()
    };
    stream.state().filter_map(grown).max().unwrap_or(0)
}

fn statistics(times: &[Duration], warmup: usize) -> Timing {
    let mut timed = times[warmup..].to_vec();
    let runs = timed.len();
    let mean = timed.iter().sum::<Duration>().div_f64(runs as f64);
    let squares: f64 = timed.iter().map(|time| time.abs_diff(mean).as_secs_f64().powi(2)).sum();
    Timing {
        first_run: times[0],
        runs,
        median: median(&mut timed),
        mean,
        min: timed[0],
        max: timed[runs - 1],
        deviation: Duration::from_secs_f64((squares / (runs - 1).max(1) as f64).sqrt()),
        output_shapes: Vec::new(),
        report: Report::default(),
        dispatches: None,
        device_memory: None,
        transfers: 0,
        transfer_bytes: 0,
    }
}

/// Sorts `times`, of which there is at least one.
pub(crate) fn median(times: &mut [Duration]) -> Duration {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_leave_out_the_warm_up() {
        let timing = statistics(&[900, 50, 16, 4, 12, 8].map(Duration::from_secs), 2);
        let figures = [timing.first_run, timing.median, timing.mean, timing.min, timing.max];
        assert_eq!((timing.runs, figures.map(|time| time.as_secs())), (4, [900, 10, 10, 4, 16]));
        assert_eq!((timing.deviation.as_millis(), timing.fps()), (5163, 0.1));
        assert_eq!(statistics(&[Duration::from_secs(1)], 0).deviation, Duration::ZERO);
    }
}
