//! Latency statistics, from inputs in host memory to outputs in host memory.

use std::num::NonZeroUsize;
use std::time::Duration;

use ferrule_runtime::graph::Shape;
use ferrule_runtime::tensor_core::system::Instant;
use ferrule_runtime::{PlanStats, Report, Result, Session, Stream};

use crate::inputs::{self, Inputs};

/// The times of a model on one set of inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The very first run, which plans memory and may compile.
    pub first_run: Duration,
    /// The number of timed runs, which the next five fields describe.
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
    /// The partitions and kernels that ran these inputs.
    pub report: Report,
    /// The compute dispatches in a run, if it uses a GPU.
    pub dispatches: Option<usize>,
    /// On a GPU, what the run holds there.
    pub device_memory: Option<DeviceMemory>,
    /// The tensors that the devices of a split send to each other in a run.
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
    /// All other buffers, except the staging buffers for transfers.
    pub scratch: usize,
    /// The peak size of the values that are live at once: a lower bound for `scratch`.
    pub live: usize,
}

impl Timing {
    /// Runs per second, from the mean time.
    pub fn fps(&self) -> f64 {
        self.mean.as_secs_f64().recip()
    }

    /// Adds the dispatches, memory and transfers of one partition's plan.
    fn add_plan(&mut self, stats: &PlanStats) {
        if let Some(dispatches) = stats.dispatches {
            self.dispatches = Some(self.dispatches.unwrap_or(0).saturating_add(dispatches));
        }
        if let Some(live_bytes) = stats.live_bytes {
            let memory = self.device_memory.get_or_insert_default();
            memory.weights += stats.weight_bytes;
            memory.scratch += stats.scratch_bytes;
            memory.live = memory.live.max(live_bytes);
        }
        self.transfers += stats.transfers;
        self.transfer_bytes += stats.transfer_bytes;
    }
}

/// Runs `warmup` times, then times `runs` runs.
pub fn time(session: &Session, inputs: &Inputs, warmup: usize, runs: NonZeroUsize) -> Result<Timing> {
    time_steps(&mut Stream::new(session, &[("", ""); 0])?, inputs, warmup, runs)
}

/// Like [`time`], with each run a step of `stream`, and `inputs` those of the first. Where the state grows, as a
/// decoder's KV cache does, integer inputs with `mask` or `position` in their names are advanced to match.
pub fn time_steps(stream: &mut Stream, inputs: &Inputs, warmup: usize, runs: NonZeroUsize) -> Result<Timing> {
    let mut times = Vec::new();
    let mut output_shapes = Vec::new();
    for _ in 0..warmup.saturating_add(runs.get()) {
        let given = next_inputs(stream, inputs)?;
        let started = Instant::now();
        let outputs = stream.run(given)?;
        times.push(started.elapsed());
        output_shapes = outputs.iter().map(|(name, data)| (name.into(), data.shape().clone())).collect();
    }
    let session = stream.session();
    let mut timing =
        Timing { output_shapes, report: session.report().unwrap_or_default(), ..statistics(&times, warmup) };
    let (_, profile) = session.profile(inputs.clone())?;
    for partition in &profile.splits {
        timing.add_plan(&partition.stats);
    }
    Ok(timing)
}

/// The inputs of a stream's next step, given those of its first.
pub(crate) fn next_inputs(stream: &Stream, first_inputs: &Inputs) -> Result<Inputs> {
    let tokens = cache_growth(stream, first_inputs);
    first_inputs.iter().map(|(name, tensor)| Ok((name.clone(), inputs::advance(name, tensor, tokens)?))).collect()
}

/// The tokens that a KV cache has gained: the most that any axis of the state has grown since the first step.
fn cache_growth(stream: &Stream, first_inputs: &Inputs) -> usize {
    let mut growth = 0;
    for (name, current) in stream.state() {
        if let Some(current) = current
            && let Some((_, initial)) = first_inputs.iter().find(|(input, _)| input == name)
        {
            for (now, before) in current.shape().iter().zip(initial.shape()) {
                growth = growth.max(now.saturating_sub(*before));
            }
        }
    }
    growth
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

/// The median of `times`, which must not be empty. It sorts them.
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
