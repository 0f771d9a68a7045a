//! Times a team's devices on small models of our own, and its link on sums.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_runtime::graph::{self, Builder, DType, Size, Tensor, Var, Window};
use ferrule_runtime::{Backend, EventKind, Options, Result, Session};

use super::{Cluster, DeviceSpeed, Link};
use crate::collective::Collectives;
use crate::process_group::{Description, Team, barrier, share_with_all};

/// A probe grows until a run takes this long, and is then timed for that long.
const LONG_ENOUGH: f64 = 4e-3;
const TIMING: Duration = Duration::from_millis(30);
/// The probes take turns so many times, since a machine's speed drifts.
const ROUNDS: usize = 5;

pub(crate) fn measure(team: &Team) -> Result<Cluster> {
    let on_rank = |member: usize, all: &dyn Collectives| {
        let backends = &team.members[member].backends;
        let description = &team.devices[all.rank()];
        let probes = Probes::new(backends)?;
        let together = probes.speed(description, &|| barrier(all))?;
        let alone = (all.rank() == 0).then(|| probes.speed(description, &|| Ok(()))).transpose()?;
        barrier(all)?;
        let mut figures = share_with_all(all, &(together, alone, link(all)?))?;
        let alone = figures[0].1.take().expect("the first rank was timed alone");
        let link = figures[0].2;
        let devices = figures.into_iter().map(|(together, ..)| together).collect();
        Ok(Cluster { devices, alone, devices_per_node: all.size(), inside: link, between: link, is_measured: true })
    };
    Ok(team.run(|| 0, on_rank)?.swap_remove(0))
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
    /// Those in kernels, and their work.
    kernel_seconds: f64,
    flops: f64,
    bytes: f64,
}

struct Probes {
    product: Probe,
    convolution: Probe,
    attention: Probe,
    /// A row by more weights than a cache holds.
    memory: Probe,
    copy: Probe,
    one_kernel: Probe,
    many_kernels: Probe,
}

const MANY: usize = 33;

fn filled(shape: &[usize], value: f32) -> graph::Result<Tensor> {
    Ok(Tensor::new(shape, vec![value; shape.iter().product()])?)
}

impl Probe {
    /// `layers` layers on an input of this shape, whose first axis may grow to `most`.
    fn new(
        backends: &[Arc<dyn Backend>],
        (shape, most): (&[usize], usize),
        layers: usize,
        layer: impl for<'g> Fn(Var<'g>) -> graph::Result<Var<'g>>,
    ) -> Result<Self> {
        let g = Builder::new();
        let sizes = [g.symbol("rows")].into_iter().chain(shape[1..].iter().map(Size::from));
        g.output("y", (0..layers).try_fold(g.input("x", DType::F32, sizes)?, |x, _| layer(x))?)?;
        let session = Session::new(g.finish(), backends.to_vec(), Options::default())?;
        let mut probe = Self { session, input: filled(shape, 1.0)? };
        let mut shape = shape.to_vec();
        while probe.run().and_then(|_| probe.run())?.seconds < LONG_ENOUGH && shape[0] < most {
            shape[0] *= 2;
            probe.input = filled(&shape, 1.0)?;
        }
        Ok(probe)
    }

    fn run(&self) -> Result<Sample> {
        let (_, profile) = self.session.profile([("x", &self.input)])?;
        let mut sample = Sample { seconds: profile.duration.as_secs_f64(), ..Sample::default() };
        let events = profile.splits.iter().flat_map(|split| &split.events);
        for kernel in events.filter(|event| matches!(event.kind, EventKind::Kernel(_))) {
            sample.kernel_seconds += kernel.duration.as_secs_f64();
            (sample.flops, sample.bytes) = (sample.flops + kernel.flops as f64, sample.bytes + kernel.bytes as f64);
        }
        Ok(sample)
    }

    fn time(&self) -> Result<Vec<Sample>> {
        let mut samples = vec![self.run()?];
        let started = Instant::now();
        while started.elapsed() < TIMING {
            samples.push(self.run()?);
        }
        Ok(samples)
    }
}

impl Probes {
    fn new(backends: &[Arc<dyn Backend>]) -> Result<Self> {
        let product = |size: usize, shape: (usize, usize), layers: usize| {
            Probe::new(backends, (&[shape.0, size], shape.1), layers, |x| {
                x.matmul(x.builder().constant(filled(&[size, size], 1.0 / size as f32)?))
            })
        };
        let same = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
        Ok(Self {
            product: product(768, (128, 512), 4)?,
            convolution: Probe::new(backends, (&[1, 128, 28, 28], 8), 4, |x| {
                x.conv(x.builder().constant(filled(&[128, 128, 3, 3], 1e-3)?), &same, 1)
            })?,
            attention: Probe::new(backends, (&[1, 8, 192, 64], 8), 2, |x| x.attention(x, x, 0.125, None))?,
            memory: product(2048, (1, 1), 6)?,
            copy: Probe::new(backends, (&[1 << 19], 0), 1, |x| x + 1.0)?,
            one_kernel: product(8, (1, 1), 1)?,
            many_kernels: product(8, (1, 1), MANY)?,
        })
    }

    /// `start` is called before each probe, so that all ranks can run it at once.
    fn speed(&self, device: &Description, start: &dyn Fn() -> Result<()>) -> Result<DeviceSpeed> {
        let Self { product, convolution, attention, memory, copy, one_kernel, many_kernels } = self;
        let mut timed =
            [product, convolution, attention, memory, copy, one_kernel, many_kernels].map(|own| (own, vec![]));
        for _ in 0..ROUNDS {
            for (probe, samples) in &mut timed {
                samples.extend(start().and_then(|()| probe.time())?);
            }
        }
        let [product, convolution, attention, memory, copy, one, many] = timed.map(|(_, mut samples)| {
            samples.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            samples[samples.len() / 2]
        });
        let giga = |work: f64, seconds: f64| (1e-9 * work / seconds.max(1e-9)).max(1e-6);
        let gbps = giga(memory.bytes, memory.kernel_seconds);
        // The inverse of the estimate's roofline.
        let gflops = |sample: Sample| {
            let reading = (1e-9 * sample.bytes / gbps).min(0.8 * sample.kernel_seconds);
            giga(sample.flops, (sample.kernel_seconds.powi(2) - reading.powi(2)).sqrt())
        };
        let kernel = (many.seconds - one.seconds).max(0.0) / (MANY - 1) as f64;
        Ok(DeviceSpeed {
            name: device.name.clone(),
            gflops: gflops(product),
            conv_gflops: Some(gflops(convolution)),
            attention_gflops: Some(gflops(attention)),
            gbps,
            memory_gib: device.memory_bytes / f64::from(1 << 30),
            host_gbps: (!device.is_cpu).then(|| giga(copy.bytes, copy.seconds - copy.kernel_seconds - one.seconds)),
            kernel_us: 1e6 * kernel,
            call_us: 1e6 * (one.seconds - kernel).max(0.0),
        })
    }
}

fn link(all: &dyn Collectives) -> Result<Link> {
    let time = |len: usize, runs: usize| -> Result<f64> {
        let tensor = filled(&[len], 1.0)?;
        let run = |_| {
            let start = Instant::now();
            all.all_reduce(&tensor).map(|_| start.elapsed())
        };
        let mut times = (0..runs).map(run).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[runs / 2].as_secs_f64())
    };
    let len = 1 << 19;
    let ranks = all.size() as f64;
    let latency = time(1, 31)?;
    let large = time(len, 9)?;
    let sent = 4.0 * len as f64 * 2.0 * (ranks - 1.0).max(1.0) / ranks;
    Ok(Link { gbps: 1e-9 * sent / (large - latency).max(1e-9), latency_us: 1e6 * latency })
}
