//! Takes AdamW steps on one batch, and prints the losses, the time of a step and the peak memory as JSON.
//! `xtask/scripts/training.py` holds those against PyTorch's.
//!
//!     cargo run --release --example train_steps -- MODEL.onnx BATCH.safetensors --device cpu,cpu

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use ferrule_api::graph::{self, Size, Var};
use ferrule_api::tensor_core::files;
use ferrule_api::train::{Mode, Net, Network, Recipe, Replicas, Training};
use ferrule_api::{Model, Options, Tensor, backends};

/// Trains a model on a batch of its inputs and either a `target` for its first output or `labels` for it.
#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    batch: PathBuf,
    #[arg(long, default_value_t = 10)]
    steps: usize,
    #[arg(long, default_value_t = 1e-4)]
    rate: f64,
    /// Several share the rows.
    #[arg(long, default_value = "cpu")]
    device: String,
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// The MPI ranks share the rows.
    #[cfg(feature = "mpi")]
    #[arg(long)]
    mpi: bool,
}

fn loss<'g>(net: &Net<'g>, network: &Network, batch: &[(&str, Tensor)], rows: &Size) -> graph::Result<Var<'g>> {
    let declare = |(name, tensor): &(&str, Tensor)| {
        net.input(name, tensor.dtype(), [rows.clone()].into_iter().chain(tensor.shape().iter().skip(1).map(Size::from)))
    };
    let vars = batch.iter().map(|part| Ok((part.0, declare(part)?))).collect::<graph::Result<Vec<_>>>()?;
    let (truth, inputs): (Vec<_>, Vec<_>) = vars.into_iter().partition(|(name, _)| ["target", "labels"].contains(name));
    let output = net.embed(network, &inputs)?[0];
    match truth[..] {
        [("target", target)] => net.mean_squared_error(output, target),
        [(_, labels)] => net.cross_entropy(output, labels),
        _ => Err(graph::Error::Invalid("the batch needs either a target or labels".into())),
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let stored = files::read(&arguments.batch)?;
    let batch: Vec<_> = stored.iter().map(|(name, tensor)| (&**name, tensor.clone())).collect();
    let network = Model::load(&arguments.model)?.network(Mode::Training, None)?;
    let recipe = Recipe::adamw(arguments.rate);
    let Arguments { device, threads, steps, .. } = &arguments;
    let rows = batch.first().and_then(|(_, tensor)| tensor.shape().first().copied()).unwrap_or(1);

    #[cfg(feature = "mpi")]
    if arguments.mpi {
        let mpi = ferrule_api::parallel::collective::Mpi::init()?;
        let mut replicas = Replicas::across(&mpi, backends(device, *threads)?, &recipe, |net| {
            loss(net, &network, &batch, &net.builder().symbol("rows"))
        })?;
        let own =
            |(name, tensor): &(_, Tensor)| Ok((*name, ferrule_api::train::rows_of(tensor, mpi.rank(), mpi.size())?));
        let own = batch.iter().map(own).collect::<Result<Vec<_>>>()?;
        let report = report(*steps, || Ok(replicas.step(&own)?.loss))?;
        (mpi.rank() == 0).then(|| println!("{report}"));
        return Ok(());
    }
    let report = if device.contains(',') {
        let mut replicas =
            Replicas::new(device, *threads, &recipe, |net| loss(net, &network, &batch, &net.builder().symbol("rows")))?;
        report(*steps, || Ok(replicas.step(&batch)?.loss))?
    } else {
        let training = Training::new(&recipe, |net| loss(net, &network, &batch, &rows.into()))?;
        let mut trainer = training.start(backends(device, *threads)?, Options::default())?;
        report(*steps, || Ok(trainer.step(batch.clone())?.loss))?
    };
    println!("{report}");
    Ok(())
}

fn report(steps: usize, mut step: impl FnMut() -> Result<f64>) -> Result<serde_json::Value> {
    let timed = |_| {
        let started = Instant::now();
        step().map(|loss| (loss, started.elapsed().as_secs_f64() * 1e3))
    };
    let (losses, mut times): (Vec<f64>, Vec<f64>) = (0..steps).map(timed).collect::<Result<_>>()?;
    times.sort_by(f64::total_cmp);
    let peak = backends("cpu", NonZeroUsize::new(1))?[0].memory().peak;
    Ok(serde_json::json!({ "losses": losses, "median_ms": times.get(steps / 2), "peak_memory_bytes": peak }))
}
