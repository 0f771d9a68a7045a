//! Takes AdamW steps on one batch, and prints the losses, the time of a step and the peak memory as JSON.
//! `xtask/scripts/training.py` compares those with PyTorch's.
//!
//!     cargo run --release --example train_steps -- MODEL.onnx BATCH.safetensors --device cpu,cpu

#[path = "llama/model.rs"]
mod llama;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use ferrule_api::graph::{self, Dim, Size, Var};
use ferrule_api::nn::{Lora, Weights};
use ferrule_api::tensor_core::files;
use ferrule_api::train::{Mode, Net, Network, Recipe, Replicas, Training};
use ferrule_api::{DType, Model, Options, Session, Tensor, backends};

/// Trains a model on a batch of its inputs and either a `target` for its first output or `labels` for it.
#[derive(Parser)]
struct Arguments {
    /// The model to train: an ONNX file, or the folder of a Llama, of which only LoRA's adapters are trained
    model: PathBuf,
    /// A file of named tensors
    batch: PathBuf,
    /// On one device, also list the slowest kernels of a step on standard error
    #[arg(long)]
    profile: bool,
    /// The number of optimiser steps
    #[arg(long, default_value_t = 10)]
    steps: usize,
    /// The learning rate
    #[arg(long, default_value_t = 1e-4)]
    rate: f64,
    /// Multiply matrices in f16
    #[arg(long)]
    mixed_precision: bool,
    /// One device, or several with commas between them for data parallelism
    #[arg(long, default_value = "cpu")]
    device: String,
    /// The threads of a CPU device
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Data parallelism over the MPI ranks
    #[cfg(feature = "mpi")]
    #[arg(long)]
    mpi: bool,
}

impl Arguments {
    fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::adamw(self.rate);
        recipe.mixed_precision = self.mixed_precision;
        recipe
    }
}

enum Trained {
    Onnx(Network),
    Llama(Weights, llama::Config),
}

type Batch<'a> = [(&'a str, Tensor)];

/// What the program prints, as JSON.
#[derive(serde::Serialize)]
struct Report {
    losses: Vec<f64>,
    median_ms: Option<f64>,
    peak_memory_bytes: Option<u64>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let tensors = files::read(&arguments.batch)?;
    let batch: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
    let network = if arguments.model.is_dir() {
        let config = serde_json::from_slice(&std::fs::read(arguments.model.join("config.json"))?)?;
        Trained::Llama(Weights::open(&arguments.model)?, config)
    } else {
        Trained::Onnx(Model::load(&arguments.model)?.network(Mode::Training, None)?)
    };

    #[cfg(feature = "mpi")]
    if arguments.mpi {
        return train_over_mpi(&arguments, &network, &batch);
    }
    if arguments.device.contains(',') {
        train_on_replicas(&arguments, &network, &batch)
    } else {
        train_on_one_device(&arguments, &network, &batch)
    }
}

fn train_on_one_device(arguments: &Arguments, network: &Trained, batch: &Batch<'_>) -> Result<()> {
    let rows = batch.first().and_then(|(_, tensor)| tensor.shape().first().copied()).unwrap_or(1);
    let recipe = arguments.recipe();
    let training = Training::new(&recipe, |net| loss(net, network, batch, &rows.into()))?;
    let mut trainer = training.start(backends(&arguments.device, arguments.threads)?, Options::default())?;
    let report = time_steps(arguments.steps, || Ok(trainer.step(batch.to_vec())?.loss))?;
    println!("{report}");
    if arguments.profile { print_slowest_kernels(trainer.session(), batch) } else { Ok(()) }
}

/// Adds up the kernels of each name. The state is zeros, which changes no kernel's time.
fn print_slowest_kernels(session: &Session, batch: &Batch<'_>) -> Result<()> {
    let mut inputs: Vec<(String, Tensor)> =
        batch.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    for port in session.signature().inputs.iter().filter(|port| batch.iter().all(|(name, _)| *name != port.name)) {
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 1 };
        let shape: Vec<usize> = port.shape.iter().flatten().map(size).collect();
        inputs.push((port.name.clone(), Tensor::zeros(port.dtype.unwrap_or(DType::F32), shape)?));
    }
    let mut totals = BTreeMap::<String, (Duration, usize)>::new();
    for kernel in ferrule_api::measure::breakdown(session, &inputs)?.kernels {
        let (time, count) = totals.entry(kernel.kernel.name).or_default();
        *time += kernel.time;
        *count += 1;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(_, (time, _))| Reverse(*time));
    for (name, (time, count)) in totals.iter().take(15) {
        eprintln!("{time:>10.2?} {count:>4} × {name}");
    }
    Ok(())
}

/// Each device has a replica of the model, and gets a part of the batch's rows.
fn train_on_replicas(arguments: &Arguments, network: &Trained, batch: &Batch<'_>) -> Result<()> {
    let recipe = arguments.recipe();
    let mut replicas = Replicas::new(&arguments.device, arguments.threads, &recipe, |net| {
        loss(net, network, batch, &net.builder().symbol("rows"))
    })?;
    let report = time_steps(arguments.steps, || Ok(replicas.step(batch)?.loss))?;
    println!("{report}");
    Ok(())
}

/// Each process has a replica of the model, and takes its own shard of the batch.
#[cfg(feature = "mpi")]
fn train_over_mpi(arguments: &Arguments, network: &Trained, batch: &Batch<'_>) -> Result<()> {
    let mpi = ferrule_api::parallel::collective::Mpi::init()?;
    let recipe = arguments.recipe();
    let mut replicas = Replicas::across(&mpi, backends(&arguments.device, arguments.threads)?, &recipe, |net| {
        loss(net, network, batch, &net.builder().symbol("rows"))
    })?;
    let mut shard = Vec::new();
    for (name, tensor) in batch {
        shard.push((*name, ferrule_api::train::rows_of(tensor, mpi.rank(), mpi.size())?));
    }
    let report = time_steps(arguments.steps, || Ok(replicas.step(&shard)?.loss))?;
    if mpi.rank() == 0 {
        println!("{report}");
    }
    Ok(())
}

/// Declares an input with so many `rows` for each tensor of the batch, and builds the forward pass and the loss.
fn loss<'g>(net: &Net<'g>, network: &Trained, batch: &Batch<'_>, rows: &Size) -> graph::Result<Var<'g>> {
    let mut inputs = Vec::new();
    let mut targets = Vec::new();
    for (name, tensor) in batch {
        let mut shape = vec![rows.clone()];
        shape.extend(tensor.shape().iter().skip(1).map(Size::from));
        let input = net.input(name, tensor.dtype(), shape)?;
        match *name {
            "target" | "labels" => targets.push((*name, input)),
            _ => inputs.push((*name, input)),
        }
    }
    let output = match (network, &inputs[..]) {
        (Trained::Onnx(network), _) => net.embed(network, &inputs)?[0],
        (Trained::Llama(weights, config), [(_, tokens)]) => {
            let scope = net.scope(weights).with_lora(&Lora::new(8, 16.0, &["q_proj", "v_proj"]));
            llama::llama(tokens.array(), &scope, config).var()?
        }
        _ => return Err(graph::Error::Invalid("a Llama's batch has its tokens and its labels".into())),
    };
    match targets[..] {
        [("target", target)] => net.mean_squared_error(output, target),
        [("labels", labels)] => net.cross_entropy(output, labels),
        _ => Err(graph::Error::Invalid("the batch needs either a target or labels".into())),
    }
}

/// Calls `step`, which returns the loss, so many times.
fn time_steps(steps: usize, mut step: impl FnMut() -> Result<f64>) -> Result<String> {
    let mut losses = Vec::new();
    let mut milliseconds = Vec::new();
    for _ in 0..steps {
        let started = Instant::now();
        losses.push(step()?);
        milliseconds.push(started.elapsed().as_secs_f64() * 1e3);
    }
    milliseconds.sort_by(f64::total_cmp);
    // The CPU device's peak is that of the whole process.
    let peak = backends("cpu", NonZeroUsize::new(1))?[0].memory().peak;
    let report = Report { losses, median_ms: milliseconds.get(steps / 2).copied(), peak_memory_bytes: peak };
    Ok(serde_json::to_string(&report)?)
}
