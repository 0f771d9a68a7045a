//! Trains an LSTM that is written with `nn` on sequences of any length, and exports it as ONNX.
//!
//!     cargo run --release --example sequence_classifier -- --output classifier.onnx
//!
//! The task needs a memory: in a row of random symbols, which of the two markers comes first?

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use ferrule_api::graph::{Builder, shape};
use ferrule_api::nn::{self, Array, Recurrent, Scope, Weights};
use ferrule_api::tensor_core::files;
use ferrule_api::train::{Recipe, Training};
use ferrule_api::{DType, Model, Options, Tensor, backends};

/// The symbols 0 and 1 are the markers.
const SYMBOLS: usize = 8;
const BATCH: usize = 32;

#[derive(Parser)]
struct Arguments {
    /// The ONNX file to write
    #[arg(long, value_name = "FILE.onnx")]
    output: PathBuf,
    /// Also write a batch of `symbols`, with its `labels` and the model's `logits`
    #[arg(long, value_name = "FILE.npz")]
    sample: Option<PathBuf>,
    /// The number of optimiser steps
    #[arg(long, default_value_t = 400)]
    steps: usize,
    /// auto, cpu, vulkan or vulkan:N
    #[arg(long, default_value = "auto")]
    device: String,
}

/// The logits of the two classes for `[batch, time]` symbols.
fn classifier<'g>(symbols: Array<'g>, weights: Scope<'g>) -> Array<'g> {
    let embedded = nn::embedding(symbols, weights.at("embedding").rows(SYMBOLS).features(16));
    let hidden = nn::lstm(embedded, weights.at("lstm").features(32), &Recurrent::new()).outputs.max(&[1]);
    nn::linear(nn::dropout(hidden, weights.at("dropout"), 0.1), weights.at("head").features(2))
}

fn batch(random: &mut fastrand::Rng, len: usize) -> Result<[(&'static str, Tensor); 2]> {
    let mut rows = Vec::new();
    let mut labels = Vec::new();
    for _ in 0..BATCH {
        let mut row: Vec<i64> = (0..len).map(|_| random.i64(2..SYMBOLS as i64)).collect();
        let label = random.i64(0..2);
        row[random.usize(..len / 2)] = label;
        row[random.usize(len / 2..len)] = 1 - label;
        rows.push(Tensor::vector(row));
        labels.push(label);
    }
    Ok([("symbols", Tensor::stack(&rows, 0)?), ("labels", Tensor::vector(labels))])
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let mut recipe = Recipe::adamw(1e-2);
    recipe.clip_norm = Some(1.0);
    let training = Training::new(&recipe, |net| {
        let g = net.builder();
        let symbols = net.input("symbols", DType::I64, shape![g.symbol("batch"), g.symbol("time")])?;
        let logits = classifier(symbols.array(), net.scope(&Weights::seeded(0)));
        net.output("logits", logits)?;
        net.cross_entropy(logits, net.input("labels", DType::I64, [symbols.size(0)?])?)
    })?;
    let mut trainer = training.start(backends(&arguments.device, None)?, Options::default())?;
    let mut random = fastrand::Rng::with_seed(0);
    for step in 0..arguments.steps {
        trainer.step(batch(&mut random, [6, 12, 24, 48][step % 4])?)?;
    }

    let [symbols, labels] = batch(&mut random, 60)?;
    let evaluation = trainer.evaluate([symbols.clone(), labels.clone()])?;
    let logits = evaluation.outputs["logits"].clone();
    let correct = logits.argmax(-1)?.scalars().zip(labels.1.scalars()).filter(|(got, label)| got == label).count();
    println!("{correct} of {BATCH} new sequences are right, with a loss of {:.4}", evaluation.loss);

    let trained: Weights = trainer.weights()?.into_iter().collect();
    let g = Builder::new();
    let input = g.input("symbols", DType::I64, shape![g.symbol("batch"), g.symbol("time")])?;
    g.output("logits", classifier(input.array(), trained.scope(&g)))?;
    Model::from_graph(g.finish())?.export_onnx(&arguments.output)?;
    if let Some(path) = arguments.sample {
        files::write(path, &[symbols, labels, ("logits", logits)].map(|(name, tensor)| (name.into(), tensor)))?;
    }
    Ok(())
}
