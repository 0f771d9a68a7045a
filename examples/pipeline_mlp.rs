//! The MLP y = W2ᵀ·relu(W1ᵀ·x) on two devices: first with pipeline parallelism, which puts one layer on each, then
//! with tensor parallelism, which puts half of both layers on each.
//!
//! ```sh
//! cargo run --release --example pipeline_mlp
//! ```

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrule_api::graph::{Builder, Graph, Var, interpret};
use ferrule_api::parallel::{Strategy, pipeline};
use ferrule_api::{Backend, DType, Options, Session, Tensor, backends, devices, measure, split};

const FEATURES: usize = 64;
const BATCH_SIZE: usize = 8;
const WARMUP_RUNS: usize = 3;
const TIMED_RUNS: NonZeroUsize = NonZeroUsize::new(20).unwrap();

fn main() -> Result<()> {
    let names = two_devices();
    let x = noise([BATCH_SIZE, FEATURES], 0)?;
    let whole = graph("x", "y", |x| layer(layer(x, 1)?.relu()?, 2))?;
    let reference = interpret(&whole, std::slice::from_ref(&x))?.remove(0);

    println!("\nOne layer to a stage");
    let first = graph("x", "hidden", |x| Ok(layer(x, 1)?.relu()?))?;
    let second = graph("hidden", "y", |hidden| layer(hidden, 2))?;
    let mut stages = Vec::new();
    for (stage, (name, graph)) in names.iter().zip([first, second]).enumerate() {
        let device = backends(name, None)?.remove(0);
        println!("  stage {stage}: {} ({})", device.device().id, device.device().name);
        stages.push((device, graph));
    }
    let session = pipeline(stages, Options::default())?;
    report(&session, "hand-offs", &x, &reference)?;

    println!("\nSplit by tensor: columns of W1, rows of W2, and one all-reduce");
    let both: Arc<dyn Backend> = Arc::new(split(&names.join(","), None, Strategy::Tensor)?);
    let session = Session::new(whole, [both], Options::default())?;
    report(&session, "transfers", &x, &reference)
}

/// Two Vulkan devices, or the only one twice, or else the CPU twice.
fn two_devices() -> [String; 2] {
    let ids = devices().into_iter().flatten().map(|(device, _)| device.id);
    let gpus: Vec<_> = ids.filter(|id| id.starts_with("vulkan") && backends(id, None).is_ok()).collect();
    println!("Vulkan devices: {}", gpus.len());
    match &gpus[..] {
        [] => {
            println!("There is no Vulkan device, so the CPU stands in for both.");
            ["cpu".into(), "cpu".into()]
        }
        [only] => [only.clone(), only.clone()],
        [first, second, ..] => [first.clone(), second.clone()],
    }
}

/// Made-up values that are the same on every run.
fn noise(shape: [usize; 2], seed: usize) -> Result<Tensor> {
    Ok(Tensor::from_fn(DType::F32, shape, |i| ((i * i + 1000 * seed) as f64).sin() / 4.0)?)
}

/// Each row of `x` is one sample, so `x·W` is Wᵀ·x for each.
fn layer(x: Var<'_>, seed: usize) -> Result<Var<'_>> {
    Ok(x.matmul(x.builder().constant(noise([FEATURES, FEATURES], seed)?))?)
}

/// A graph with one input and one output.
fn graph(input: &str, output: &str, forward: impl for<'g> Fn(Var<'g>) -> Result<Var<'g>>) -> Result<Graph> {
    let g = Builder::new();
    let x = g.input(input, DType::F32, [BATCH_SIZE, FEATURES])?;
    g.output(output, forward(x)?)?;
    Ok(g.finish())
}

/// Times a session, and compares its result with the reference interpreter's.
fn report(session: &Session, transfers_label: &str, x: &Tensor, reference: &Tensor) -> Result<()> {
    let timing = measure::time(session, &vec![("x".into(), x.clone())], WARMUP_RUNS, TIMED_RUNS)?;
    let y = session.run([("x", x)])?.into_vec().remove(0);
    let errors = y.scalars().zip(reference.scalars()).map(|(a, b)| (a.to_f64() - b.to_f64()).abs());
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    println!("  time: {:.1?}", timing.median);
    println!("  {transfers_label}: {} ({} bytes)", timing.transfers, timing.transfer_bytes);
    println!("  max |Y - reference| = {error:.1e}");
    ensure!(error < 1e-4, "the split gives another result");
    Ok(())
}
