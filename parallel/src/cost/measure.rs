//! Microbenchmarks of a process group: small synthetic models for its devices, and all-reduces for its link.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_runtime::graph::{self, Builder, DType, QuantizedWeights, Size, Tensor, Var, Window};
use ferrule_runtime::tensor_core::blocks::BlockFormat;
use ferrule_runtime::{Backend, DeviceKind, EventKind, Options, Precision, Result, Session};
use serde::{Deserialize, Serialize};

use super::{Cluster, DeviceSpeed, Link};
use crate::collective::{Collectives, all_reduce_traffic};
use crate::process_group::{ProcessGroup, RankDevice, agree, all_gather_object, barrier};

/// A probe's batch doubles until one run takes this long.
const MIN_RUN_SECONDS: f64 = 4e-3;
/// How long a probe is timed in each round.
const ROUND_TIME: Duration = Duration::from_millis(30);
/// The probes are interleaved over this many rounds, since a machine's speed drifts.
const ROUNDS: usize = 5;
/// The number of kernels in the probe that measures their launch overhead.
const MANY_KERNELS: usize = 33;

/// What one rank has measured.
#[derive(Serialize, Deserialize)]
struct RankMeasurement {
    /// Its speed while all ranks work.
    concurrent: DeviceSpeed,
    /// Its speed while the others idle. Only rank 0 measures this.
    alone: Option<DeviceSpeed>,
    link: Link,
}

pub(crate) fn measure(group: &Arc<ProcessGroup>) -> Result<Cluster> {
    let shared = group.clone();
    let mut clusters = group.run(move |local, world| {
        agree(world, 0, &[])?;
        measure_rank(&shared, local, &**world)
    })?;
    Ok(clusters.swap_remove(0))
}

fn measure_rank(group: &ProcessGroup, local: usize, world: &dyn Collectives) -> Result<Cluster> {
    let device = &group.devices[world.rank()];
    let probes = Probes::new(&group.local_ranks[local].backends, device)?;
    let concurrent = probes.speed(device, Some(world))?;
    let alone = if world.rank() == 0 { Some(probes.speed(device, None)?) } else { None };
    barrier(world)?;
    let link = measure_link(world)?;

    let mut ranks = all_gather_object(world, &RankMeasurement { concurrent, alone, link })?;
    let alone = ranks[0].alone.take().expect("the first rank was timed alone");
    let link = ranks[0].link;
    let devices = ranks.into_iter().map(|rank| rank.concurrent).collect();
    Ok(Cluster {
        devices,
        alone,
        devices_per_node: world.size(),
        inside: link,
        between: link,
        sends_in_background: group.is_multi_process(),
        is_measured: true,
    })
}

/// A model that repeats one layer, and an input that keeps the device busy.
struct Probe {
    session: Session,
    input: Tensor,
}

/// One run of a probe.
#[derive(Clone, Copy, Default)]
struct Sample {
    seconds: f64,
    /// The part of `seconds` that was spent in kernels.
    kernel_seconds: f64,
    flops: f64,
    bytes: f64,
    /// The standard deviation of the probe's runs, as a part of their median.
    jitter: f64,
}

struct Probes {
    gemm: Probe,
    half_gemm: Probe,
    quantized_gemm: Probe,
    convolution: Probe,
    attention: Probe,
    /// GEMVs with more weights than a cache holds, for the memory bandwidth.
    gemv: Probe,
    /// A large input and output with little work, for the bandwidth to the host.
    host_copy: Probe,
    one_kernel: Probe,
    many_kernels: Probe,
}

fn filled(shape: &[usize], value: f32) -> graph::Result<Tensor> {
    Ok(Tensor::new(shape, vec![value; shape.iter().product()])?)
}

/// Multiplies by a square matrix of weights.
fn linear(x: Var<'_>, width: usize) -> graph::Result<Var<'_>> {
    x.matmul(x.builder().constant(filled(&[width, width], 1.0 / width as f32)?))
}

/// The same for quantised weights, all of which are zero.
fn quantized_linear(x: Var<'_>, width: usize) -> graph::Result<Var<'_>> {
    // A block has a scale and 32 codes, of which 8 stands for zero.
    let block = [0x00, 0x3c].into_iter().chain([0x88u8; 16]);
    let row_bytes = width / 32 * 18;
    let blocks = Tensor::new([width, row_bytes], block.cycle().take(width * row_bytes).collect())?;
    x.matmul_quantized(&QuantizedWeights::blocks(x.builder().constant(blocks), BlockFormat::Q4_0)?.rounding_input())
}

impl Probe {
    /// Applies `layer` `layers` times to an input of this shape, whose first axis may grow to `max_rows`.
    fn new(
        (backends, precision): (&[Arc<dyn Backend>], Precision),
        shape: &[usize],
        max_rows: usize,
        layers: usize,
        layer: impl for<'g> Fn(Var<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let g = Builder::new();
        let mut sizes: Vec<_> = shape.iter().map(Size::from).collect();
        sizes[0] = g.symbol("rows");
        let mut x = g.input("x", DType::F32, sizes)?;
        for _ in 0..layers {
            x = layer(x)?;
        }
        g.output("y", x)?;
        let mut options = Options::default();
        options.precision = precision;
        let session = Session::new(g.finish(), backends.to_vec(), options)?;

        let mut probe = Self { session, input: filled(shape, 1.0)? };
        let mut shape = shape.to_vec();
        loop {
            // The first run at each size is a warm-up.
            probe.run()?;
            if probe.run()?.seconds >= MIN_RUN_SECONDS || shape[0] >= max_rows {
                return Ok(probe);
            }
            shape[0] *= 2;
            probe.input = filled(&shape, 1.0)?;
        }
    }

    fn run(&self) -> Result<Sample> {
        let (_, profile) = self.session.profile([("x", &self.input)])?;
        let mut sample = Sample { seconds: profile.duration.as_secs_f64(), ..Sample::default() };
        let events = profile.splits.iter().flat_map(|partition| &partition.events);
        for kernel in events.filter(|event| matches!(event.kind, EventKind::Kernel(_))) {
            sample.kernel_seconds += kernel.duration.as_secs_f64();
            sample.flops += kernel.flops as f64;
            sample.bytes += kernel.bytes as f64;
        }
        Ok(sample)
    }

    fn time_one_round(&self) -> Result<Vec<Sample>> {
        let mut samples = vec![self.run()?];
        let started = Instant::now();
        while started.elapsed() < ROUND_TIME {
            samples.push(self.run()?);
        }
        Ok(samples)
    }
}

impl Probes {
    fn new(backends: &[Arc<dyn Backend>], device: &RankDevice) -> Result<Self> {
        let exact = (backends, Precision::Auto);
        let half = (backends, if device.is_cpu { Precision::Bf16 } else { Precision::F16 });
        // A GPU reaches its rate only on large matrices.
        let is_gpu = backends[0].device().kind == DeviceKind::DiscreteGpu;
        let width = if is_gpu { 2048 } else { 768 };
        let gemv_width = if is_gpu { 4096 } else { 2048 };
        let windows = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
        Ok(Self {
            gemm: Probe::new(exact, &[128, width], 2 * width, 4, |x| linear(x, width))?,
            half_gemm: Probe::new(half, &[128, width], 2 * width, 4, |x| linear(x, width))?,
            quantized_gemm: Probe::new(half, &[128, width], width / 4, 4, |x| quantized_linear(x, width))?,
            convolution: Probe::new(exact, &[1, 128, 28, 28], 8, 4, |x| {
                x.conv(x.builder().constant(filled(&[128, 128, 3, 3], 1e-3)?), &windows, 1)
            })?,
            attention: Probe::new(exact, &[1, 8, 192, 64], 8, 2, |x| x.attention(x, x, 0.125, None))?,
            gemv: Probe::new(exact, &[1, gemv_width], 1, 6, |x| linear(x, gemv_width))?,
            host_copy: Probe::new(exact, &[1 << 19], 0, 1, |x| x + 1.0)?,
            one_kernel: Probe::new(exact, &[1, 8], 1, 1, |x| linear(x, 8))?,
            many_kernels: Probe::new(exact, &[1, 8], 1, MANY_KERNELS, |x| linear(x, 8))?,
        })
    }

    /// Times the device. With `in_step_with`, all of those ranks run each probe at the same time.
    fn speed(&self, device: &RankDevice, in_step_with: Option<&dyn Collectives>) -> Result<DeviceSpeed> {
        let Self { gemm, half_gemm, quantized_gemm, convolution, attention, gemv, host_copy, one_kernel, many_kernels } =
            self;
        let all = [gemm, half_gemm, quantized_gemm, convolution, attention, gemv, host_copy, one_kernel, many_kernels];
        let [gemm, half_gemm, quantized_gemm, convolution, attention, gemv, host_copy, one_kernel, many_kernels] =
            median_samples(all, in_step_with)?;
        let gbps = giga_per_second(gemv.bytes, gemv.kernel_seconds);
        let copy_seconds = host_copy.seconds - host_copy.kernel_seconds - one_kernel.seconds;
        let launch_seconds = (many_kernels.seconds - one_kernel.seconds).max(0.0) / (MANY_KERNELS - 1) as f64;
        Ok(DeviceSpeed {
            name: device.name.clone(),
            gflops: gemm.gflops(gbps),
            conv_gflops: Some(convolution.gflops(gbps)),
            attention_gflops: Some(attention.gflops(gbps)),
            half_gflops: Some(half_gemm.gflops(gbps)),
            quantized_gflops: Some(quantized_gemm.gflops(gbps)),
            gbps,
            memory_gib: device.memory_bytes / f64::from(1 << 30),
            host_gbps: if device.is_cpu { None } else { Some(giga_per_second(host_copy.bytes, copy_seconds)) },
            kernel_us: 1e6 * launch_seconds,
            call_us: 1e6 * (one_kernel.seconds - launch_seconds).max(0.0),
            jitter: gemm.jitter,
        })
    }
}

impl Sample {
    /// The rate of arithmetic for which the estimate's roofline model gives this sample's time, at a bandwidth of
    /// `gbps`.
    fn gflops(self, gbps: f64) -> f64 {
        let memory_seconds = (1e-9 * self.bytes / gbps).min(0.8 * self.kernel_seconds);
        giga_per_second(self.flops, (self.kernel_seconds.powi(2) - memory_seconds.powi(2)).sqrt())
    }
}

fn giga_per_second(amount: f64, seconds: f64) -> f64 {
    (1e-9 * amount / seconds.max(1e-9)).max(1e-6)
}

/// The run of each probe with the median time.
fn median_samples<const N: usize>(probes: [&Probe; N], in_step_with: Option<&dyn Collectives>) -> Result<[Sample; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for (probe, samples) in probes.iter().zip(&mut samples) {
            if let Some(world) = in_step_with {
                barrier(world)?;
            }
            samples.extend(probe.time_one_round()?);
        }
    }
    Ok(samples.map(|mut samples: Vec<Sample>| {
        samples.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        // Half of a normal distribution lies within 1.35 deviations. Outliers do not move that span.
        let median = samples[samples.len() / 2];
        let span = samples[samples.len() * 3 / 4].seconds - samples[samples.len() / 4].seconds;
        Sample { jitter: span / 1.35 / median.seconds.max(1e-9), ..median }
    }))
}

fn measure_link(world: &dyn Collectives) -> Result<Link> {
    let len = 1 << 21;
    let latency = median_all_reduce_seconds(world, 1, 31)?;
    let seconds = median_all_reduce_seconds(world, len, 9)?;
    let sent_bytes = all_reduce_traffic(len * size_of::<f32>(), world.size().max(2)).1 as f64;
    Ok(Link { gbps: 1e-9 * sent_bytes / (seconds - latency).max(1e-9), latency_us: 1e6 * latency })
}

fn median_all_reduce_seconds(world: &dyn Collectives, len: usize, runs: usize) -> Result<f64> {
    let tensor = filled(&[len], 1.0)?;
    let mut times = Vec::new();
    for _ in 0..runs {
        let start = Instant::now();
        let _sum = world.all_reduce(&tensor)?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[runs / 2].as_secs_f64())
}
