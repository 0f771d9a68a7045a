//! Trains the README's super-resolution model, and writes the weights into a copy of its ONNX file.
//!
//!     cargo run --release --example train_upscaler -- assets/upscaler.onnx trained.onnx --photos *.png

mod dataset;
mod drawings;
#[path = "../plot/mod.rs"]
mod plot;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use fastrand::Rng;
use ferrule_api::graph::shape;
use ferrule_api::train::{Mode, Network, Recipe, Schedule, Training};
use ferrule_api::{DType, Model, Options, Session, Tensor, backends};
use image::Rgb32FImage;
use image::imageops::{self, FilterType};
use indicatif::{ProgressBar, ProgressStyle};

use crate::dataset::{PATCH, Pair, SCALE, round_to_8_bits};
use crate::drawings::drawing;

/// The weights of the skip connection: a frozen layer that repeats each pixel. The other layers learn the residual.
const SKIP_PREFIX: &str = "copies";
const CHECKPOINT_EVERY: usize = 1000;

/// Trains a network that triples the size of a picture, on seeded drawings and on any photos.
#[derive(Parser)]
struct Arguments {
    /// The ONNX file that has the network. Training starts from random weights, unless --fine-tune is given.
    model: PathBuf,
    /// The ONNX file to write. Beside it go a plot of the loss, and a checkpoint from which an interrupted run resumes.
    output: PathBuf,
    /// Start from the file's weights, with a lower learning rate
    #[arg(long)]
    fine_tune: bool,
    /// Pictures to train on as well
    #[arg(long, num_args = 1..)]
    photos: Vec<PathBuf>,
    /// Pictures to evaluate the result on, besides drawings that it has not seen
    #[arg(long, num_args = 1..)]
    held_out: Vec<PathBuf>,
    /// The number of optimiser steps
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// The number of patches in a batch
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// The number of drawings to train on
    #[arg(long, default_value_t = 160, value_parser = clap::value_parser!(u16).range(1..))]
    drawings: u16,
    /// auto, cpu, vulkan or vulkan:N
    #[arg(long, default_value = "auto")]
    device: String,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let steps = arguments.steps as usize;
    let batch_size = usize::from(arguments.batch);
    let mut model = Model::load(&arguments.model)?;
    let mut network = model.network(Mode::Training, None)?;
    if !arguments.fine_tune {
        initialize_weights(&mut network)?;
    }
    let photos = arguments.photos.iter().map(Pair::read).collect::<Result<Vec<_>>>()?;
    let held_out = arguments.held_out.iter().map(Pair::read).collect::<Result<Vec<_>>>()?;
    let drawings: Vec<_> = (0..arguments.drawings).map(|seed| Pair::new(&drawing(seed.into()))).collect();

    let mut recipe = Recipe::adam(if arguments.fine_tune { 2e-4 } else { 2e-3 });
    recipe.warmup = steps / 50;
    recipe.schedule = Schedule::Cosine { end: steps };
    recipe.clip_norm = Some(0.5);
    recipe.frozen = vec![format!("{SKIP_PREFIX}*")];
    let training = Training::new(&recipe, |net| {
        let small = net.input("image", DType::F32, shape![batch_size, 3, PATCH as usize, PATCH as usize])?;
        let upscaled = net.embed(&network, &[("image", small)])?[0];
        let target = net.input("large", DType::F32, upscaled.shape())?;
        // The Charbonnier loss is a smoothed L1 loss, which keeps edges sharper than the squared error does.
        let squared_error = (upscaled - target)?.pow(2)?;
        (squared_error + 1e-4)?.sqrt()?.mean(&[0, 1, 2, 3])
    })?;
    let mut trainer = training.start(backends(&arguments.device, None)?, Options::default())?;
    let checkpoint = arguments.output.with_extension("checkpoint.safetensors");
    if checkpoint.exists() {
        trainer.resume(&checkpoint)?;
        eprintln!("going on from {}", checkpoint.display());
    }

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left, {msg}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style);
    let mut losses = Vec::new();
    for number in trainer.batches()?..steps {
        // A seed for each step gives a resumed run the same batches.
        let batch = dataset::batch(&drawings, &photos, batch_size, &mut Rng::with_seed(number as u64))?;
        let step = trainer.step(batch)?;
        bar.set_position(step.updates as u64);
        bar.set_message(format!("loss {:.4}", step.loss));
        losses.push(step.loss);
        if step.updates % CHECKPOINT_EVERY == 0 && step.updates < steps {
            trainer.save(&checkpoint)?;
        }
    }
    bar.finish();
    model.set_weights(&trainer.weights()?)?;
    model.save_onnx(&arguments.output)?;
    if checkpoint.exists() {
        std::fs::remove_file(checkpoint)?;
    }
    plot::losses(&arguments.output.with_extension("loss.png"), &losses)?;

    let session = model.session(&arguments.device)?;
    let unseen: Vec<_> = (0..10).map(|number| Pair::new(&drawing(u64::from(u32::MAX) + number))).collect();
    evaluate(&session, "ten drawings", &unseen)?;
    for (path, pair) in arguments.held_out.iter().zip(held_out) {
        evaluate(&session, &path.display().to_string(), &[pair])?;
    }
    Ok(())
}

/// He (Kaiming) uniform initialisation, with biases of zero and a last layer that starts near zero.
fn initialize_weights(network: &mut Network) -> Result<()> {
    let mut random = Rng::with_seed(0);
    for (name, weights) in &mut network.weights {
        if name.starts_with(SKIP_PREFIX) {
            continue;
        }
        let bound = match weights.shape()[..] {
            [out_channels, in_channels, height, width] => {
                let fan_in = in_channels * height * width;
                let is_last_layer = out_channels == (3 * SCALE * SCALE) as usize;
                let gain = if is_last_layer { 0.02 } else { 1.0 };
                (6.0 / fan_in as f64).sqrt() * gain
            }
            _ => 0.0,
        };
        *weights = Tensor::from_fn(DType::F32, weights.shape(), |_| bound * (2.0 * random.f64() - 1.0))?;
    }
    Ok(())
}

/// Prints the mean PSNR of bicubic interpolation and of the model.
fn evaluate(session: &Session, name: &str, pairs: &[Pair]) -> Result<()> {
    let mut bicubic_psnr = 0.0;
    let mut model_psnr = 0.0;
    for Pair { small, large } in pairs {
        let target = planes(large);
        let bicubic = imageops::resize(small, large.width(), large.height(), FilterType::CatmullRom);
        bicubic_psnr += psnr(&planes(&bicubic), &target) / pairs.len() as f64;

        let input = Tensor::new([1, 3, small.height() as usize, small.width() as usize], planes(small))?;
        let upscaled = session.run([("image", input)])?[0].to_vec()?;
        model_psnr += psnr(&upscaled, &target) / pairs.len() as f64;
    }
    println!("{name}: bicubic {bicubic_psnr:.1} dB, the model {model_psnr:.1} dB");
    Ok(())
}

/// A picture's values as `[3, height, width]`.
fn planes(picture: &Rgb32FImage) -> Vec<f32> {
    let mut values = Vec::new();
    for channel in 0..3 {
        values.extend(picture.pixels().map(|pixel| pixel[channel]));
    }
    values
}

/// The peak signal-to-noise ratio in dB, of a result that is saved with 8 bits.
fn psnr(result: &[f32], target: &[f32]) -> f64 {
    let errors = result.iter().zip(target).map(|(&value, target)| f64::from(round_to_8_bits(value) - target));
    let mean_squared_error = errors.map(|error| error * error).sum::<f64>() / result.len() as f64;
    -10.0 * mean_squared_error.log10()
}
