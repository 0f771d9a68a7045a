//! Trains the README's upscaler, and writes the weights into a copy of its ONNX file.
//!
//!     cargo run --release --example train_upscaler -- assets/upscaler.onnx trained.onnx --photos *.png

mod drawings;
#[path = "../plot/mod.rs"]
mod plot;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fastrand::Rng;
use ferrule_api::graph::shape;
use ferrule_api::train::{Mode, Network, Recipe, Schedule, Training};
use ferrule_api::{DType, Model, Options, Session, Tensor, backends};
use image::Rgb32FImage;
use image::imageops::{self, FilterType};
use indicatif::{ProgressBar, ProgressStyle};

const SCALE: u32 = 3;
/// The side of a small picture in a batch.
const PATCH: u32 = 32;
/// The layer that repeats each pixel, to which the others learn what to add.
const COPIES: &str = "copies*";
const CHECKPOINT_EVERY: usize = 1000;

/// Trains a network that triples the size of a picture, on seeded drawings and on any photos.
#[derive(Parser)]
struct Arguments {
    /// The ONNX file that has the network. Its weights are drawn anew, unless --fine-tune is given.
    model: PathBuf,
    /// The ONNX file to write. Beside it go a plot of the loss, and a checkpoint from which a stopped run goes on.
    output: PathBuf,
    #[arg(long)]
    fine_tune: bool,
    /// Pictures to learn from as well.
    #[arg(long, num_args = 1..)]
    photos: Vec<PathBuf>,
    /// Pictures to score the result on, beside drawings that it has not seen.
    #[arg(long, num_args = 1..)]
    held_out: Vec<PathBuf>,
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    #[arg(long, default_value_t = 160, value_parser = clap::value_parser!(u16).range(1..))]
    drawings: u16,
    #[arg(long, default_value = "auto")]
    device: String,
}

/// A picture, and its version of a third the size.
struct Pair {
    small: Rgb32FImage,
    large: Rgb32FImage,
}

impl Pair {
    fn of(picture: &Rgb32FImage) -> Self {
        let width = picture.width() / SCALE;
        let height = picture.height() / SCALE;
        let large = imageops::crop_imm(picture, 0, 0, width * SCALE, height * SCALE).to_image();
        let mut small = imageops::resize(&large, width, height, FilterType::CatmullRom);
        for value in small.iter_mut() {
            *value = in_eight_bits(*value);
        }
        Self { small, large }
    }

    fn read(path: &PathBuf) -> Result<Self> {
        let picture = image::open(path).with_context(|| format!("cannot read {}", path.display()))?.into_rgb32f();
        ensure!(
            picture.width().min(picture.height()) >= PATCH * SCALE,
            "{} is under {} pixels a side",
            path.display(),
            PATCH * SCALE
        );
        Ok(Self::of(&picture))
    }
}

fn in_eight_bits(value: f32) -> f32 {
    (value.clamp(0.0, 1.0) * 255.0).round() / 255.0
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let steps = arguments.steps as usize;
    let rows = usize::from(arguments.batch);
    let mut model = Model::load(&arguments.model)?;
    let mut network = model.network(Mode::Training, None)?;
    if !arguments.fine_tune {
        draw_weights(&mut network)?;
    }
    let photos = arguments.photos.iter().map(Pair::read).collect::<Result<Vec<_>>>()?;
    let held_out = arguments.held_out.iter().map(Pair::read).collect::<Result<Vec<_>>>()?;
    let drawings: Vec<_> = (0..arguments.drawings).map(|seed| Pair::of(&drawings::drawing(seed.into()))).collect();

    let mut recipe = Recipe::adam(if arguments.fine_tune { 2e-4 } else { 2e-3 });
    (recipe.warmup, recipe.schedule, recipe.clip_norm) = (steps / 50, Schedule::Cosine { end: steps }, Some(0.5));
    recipe.frozen = vec![COPIES.into()];
    let training = Training::new(&recipe, |net| {
        let small = net.input("image", DType::F32, shape![rows, 3, PATCH as usize, PATCH as usize])?;
        let upscaled = net.embed(&network, &[("image", small)])?[0];
        // Charbonnier's loss is a rounded absolute error, which keeps edges sharper than the squared one does.
        ((upscaled - net.input("large", DType::F32, upscaled.shape()))?.pow(2)? + 1e-4)?.sqrt()?.mean(&[0, 1, 2, 3])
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
        let step = trainer.step(batch(&drawings, &photos, rows, &mut Rng::with_seed(number as u64))?)?;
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
    let unseen: Vec<_> = (0..10).map(|number| Pair::of(&drawings::drawing(u64::from(u32::MAX) + number))).collect();
    score(&session, "ten drawings", &unseen)?;
    arguments
        .held_out
        .iter()
        .zip(held_out)
        .try_for_each(|(path, pair)| score(&session, &path.display().to_string(), &[pair]))
}

/// He's initialisation, with a last layer that starts near zero.
fn draw_weights(network: &mut Network) -> Result<()> {
    let mut random = Rng::with_seed(0);
    for (_, weights) in network.weights.iter_mut().filter(|(name, _)| !name.starts_with(COPIES.trim_end_matches('*'))) {
        let reach = match weights.shape()[..] {
            [filters, channels, height, width] => {
                (6.0 / (channels * height * width) as f64).sqrt()
                    * if filters == (3 * SCALE * SCALE) as usize { 0.02 } else { 1.0 }
            }
            _ => 0.0,
        };
        *weights = Tensor::from_fn(DType::F32, weights.shape(), |_| reach * (2.0 * random.f64() - 1.0))?;
    }
    Ok(())
}

/// Random patches with their targets, turned, mirrored and with their colours shuffled. A third are of photos.
fn batch(drawings: &[Pair], photos: &[Pair], rows: usize, random: &mut Rng) -> Result<[(&'static str, Tensor); 2]> {
    let mut smalls = Vec::new();
    let mut larges = Vec::new();
    for _ in 0..rows {
        let pairs = if !photos.is_empty() && random.u8(..3) == 0 { photos } else { drawings };
        let Pair { small, large } = &pairs[random.usize(..pairs.len())];
        let mut colours = [0, 1, 2];
        let left = random.u32(..=small.width() - PATCH);
        let top = random.u32(..=small.height() - PATCH);
        let [mirrors, flips, turns] = [(); 3].map(|()| random.bool());
        random.shuffle(&mut colours);
        for (picture, scale, values) in [(small, 1, &mut smalls), (large, SCALE, &mut larges)] {
            let along = |at: u32, is_reversed: bool| if is_reversed { PATCH * scale - 1 - at } else { at };
            for (colour, y) in colours.into_iter().flat_map(|colour| (0..PATCH * scale).map(move |y| (colour, y))) {
                values.extend((0..PATCH * scale).map(|x| {
                    let (x, y) = if turns { (y, x) } else { (x, y) };
                    picture.get_pixel(left * scale + along(x, mirrors), top * scale + along(y, flips))[colour]
                }));
            }
        }
    }
    let tensor = |side: u32, values: Vec<f32>| Tensor::new([rows, 3, side as usize, side as usize], values);
    Ok([("image", tensor(PATCH, smalls)?), ("large", tensor(PATCH * SCALE, larges)?)])
}

/// Prints the mean PSNR of bicubic interpolation and of the model.
fn score(session: &Session, name: &str, pairs: &[Pair]) -> Result<()> {
    let planes = |picture: &Rgb32FImage| {
        (0..3).flat_map(|colour| picture.pixels().map(move |pixel| pixel[colour])).collect::<Vec<_>>()
    };
    let mut totals = [0.0; 2];
    for Pair { small, large } in pairs {
        let input = Tensor::new([1, 3, small.height() as usize, small.width() as usize], planes(small))?;
        let bicubic = planes(&imageops::resize(small, large.width(), large.height(), FilterType::CatmullRom));
        for (total, result) in totals.iter_mut().zip([bicubic, session.run([("image", input)])?[0].to_vec()?]) {
            let squares =
                result.iter().zip(planes(large)).map(|(&got, truth)| f64::from(in_eight_bits(got) - truth).powi(2));
            *total -= 10.0 * (squares.sum::<f64>() / result.len() as f64).log10() / pairs.len() as f64;
        }
    }
    println!("{name}: bicubic {:.1} dB, the model {:.1} dB", totals[0], totals[1]);
    Ok(())
}
