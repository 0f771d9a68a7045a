//! y = W2ᵀ·relu(W1ᵀ·x) on two devices: first with one layer on each, then with half of both layers on each.
//!
//! ```sh
//! cargo run --release --example pipeline_mlp
//! ```

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrule_api::graph::{Builder, Graph, Var, interpret};
use ferrule_api::parallel::{Strategy, pipeline};
use ferrule_api::{DType, Options, Session, Tensor, backends, devices, measure, split};

const FEATURES: usize = 64;
const BATCH: usize = 8;

fn main() -> Result<()> {
    let names = two_devices();
    let x = noise([BATCH, FEATURES], 0)?;
    let whole = graph("x", "y", |x| layer(layer(x, 1)?.relu()?, 2))?;
    let reference = interpret(&whole, std::slice::from_ref(&x))?.remove(0);

    println!("\nOne layer to a stage");
    let layers =
        [graph("x", "hidden", |x| Ok(layer(x, 1)?.relu()?))?, graph("hidden", "y", |hidden| layer(hidden, 2))?];
    let mut stages = Vec::new();
    for (stage, (name, graph)) in names.iter().zip(layers).enumerate() {
        let device = backends(name, None)?.remove(0);
        println!("  stage {stage}: {} ({})", device.device().id, device.device().name);
        stages.push((device, graph));
    }
    report(&pipeline(stages, Options::default())?, "hand-offs", &x, &reference)?;

    println!("\nSplit by tensor: columns of W1, rows of W2, and one all-reduce");
    let both = split(&names.join(","), None, Strategy::Tensor)?;
    report(&Session::new(whole, [Arc::new(both) as _], Options::default())?, "transfers", &x, &reference)
}

/// Two Vulkan devices, or the only one twice, or else the CPU twice.
fn two_devices() -> [String; 2] {
    let ids = devices().into_iter().flatten().map(|(device, _)| device.id);
    let gpus: Vec<_> = ids.filter(|id| id.starts_with("vulkan") && backends(id, None).is_ok()).collect();
    println!("Vulkan devices: {}", gpus.len());
    match &gpus[..] {
        [] => {
            println!("There is no Vulkan device, so the CPU stands in for both.");
            ["cpu", "cpu"].map(String::from)
        }
        [only] => [only.clone(), only.clone()],
        [first, second, ..] => [first.clone(), second.clone()],
    }
}

fn noise(shape: [usize; 2], seed: usize) -> Result<Tensor> {
    Ok(Tensor::from_fn(DType::F32, shape, |i| ((i * i + 1000 * seed) as f64).sin() / 4.0)?)
}

/// Each row of `x` is one sample, so `x·W` is Wᵀ·x for each.
fn layer(x: Var<'_>, seed: usize) -> Result<Var<'_>> {
    Ok(x.matmul(x.builder().constant(noise([FEATURES, FEATURES], seed)?))?)
}

fn graph(input: &str, output: &str, formula: impl for<'g> Fn(Var<'g>) -> Result<Var<'g>>) -> Result<Graph> {
    let g = Builder::new();
    g.output(output, formula(g.input(input, DType::F32, [BATCH, FEATURES])?)?)?;
    Ok(g.finish())
}

fn report(session: &Session, transfers: &str, x: &Tensor, reference: &Tensor) -> Result<()> {
    let timing = measure::time(session, &vec![("x".into(), x.clone())], 3, NonZeroUsize::new(20).unwrap())?;
    let y = session.run([("x", x)])?.into_vec().remove(0);
    let errors = y.scalars().zip(reference.scalars()).map(|(a, b)| (a.to_f64() - b.to_f64()).abs());
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    println!("  time: {:.1?}", timing.median);
    println!("  {transfers}: {} ({} bytes)", timing.transfers, timing.transfer_bytes);
    println!("  max |Y - reference| = {error:.1e}");
    ensure!(error < 1e-4, "the split gives another result");
    Ok(())
}
