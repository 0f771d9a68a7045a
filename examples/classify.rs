//! Image classification: says what pictures show. The model's own files give its labels and its preprocessing.
//!
//!     cargo run --release --example classify -- PICTURE...

mod pretrained;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferrule_api::image::Normalization;
use ferrule_api::{DType, Tensor, inputs};
use image::imageops::{self, FilterType};
use image::{ImageBuffer, Luma};
use serde::Deserialize;

use pretrained::{Pretrained, top_k};

/// Names the likeliest classes of each picture.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/resnet-50")))]
struct Arguments {
    /// PNG, JPEG or BMP files
    #[arg(required = true)]
    pictures: Vec<PathBuf>,
    /// The number of classes to show
    #[arg(long, default_value_t = 3)]
    top: usize,
    #[command(flatten)]
    pretrained: Pretrained,
}

/// From `config.json`.
#[derive(Deserialize)]
struct Config {
    id2label: HashMap<usize, String>,
}

/// From `preprocessor_config.json`.
#[derive(Deserialize)]
struct Preprocessor {
    size: Size,
    crop_size: Option<Size>,
    /// The fraction of the shorter side that is kept.
    crop_pct: Option<f32>,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

/// The forms in which such files give a size.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Size {
    Side(u32),
    Shortest { shortest_edge: u32 },
    Square { height: u32 },
}

impl Size {
    fn side(self) -> u32 {
        match self {
            Self::Side(side) => side,
            Self::Shortest { shortest_edge } => shortest_edge,
            Self::Square { height } => height,
        }
    }
}

impl Preprocessor {
    /// The side of the square that the model takes.
    fn input_side(&self) -> u32 {
        self.crop_size.unwrap_or(self.size).side()
    }

    /// The width and height of the centre crop: a square or, for a model that crops nothing, the whole picture.
    fn crop(&self, width: u32, height: u32) -> (u32, u32) {
        let fraction = match (self.crop_size, self.crop_pct) {
            (Some(crop_size), _) => crop_size.side() as f32 / self.size.side() as f32,
            (None, Some(fraction)) => fraction,
            (None, None) => return (width, height),
        };
        let shorter = width.min(height);
        let side = ((fraction * shorter as f32).round() as u32).clamp(1, shorter);
        (side, side)
    }

    /// Reads a picture, then crops, resizes and normalises it to `[1, 3, side, side]`.
    fn apply(&self, path: &Path) -> Result<Tensor> {
        let picture = ferrule_api::image::read(path, 3, &Normalization::default())?;
        let height = picture.shape()[2] as u32;
        let width = picture.shape()[3] as u32;
        let (crop_width, crop_height) = self.crop(width, height);
        let left = (width - crop_width) / 2;
        let top = (height - crop_height) / 2;
        let side = self.input_side();

        let mut values = Vec::new();
        for (channel, plane) in picture.values::<f32>()?.chunks(picture.len() / 3).enumerate() {
            let plane = ImageBuffer::<Luma<f32>, _>::from_raw(width, height, plane).context("a plane is too short")?;
            let cropped = imageops::crop_imm(&plane, left, top, crop_width, crop_height);
            let resized = imageops::resize(&*cropped, side, side, FilterType::CatmullRom);
            values.extend(resized.iter().map(|value| (value - self.image_mean[channel]) / self.image_std[channel]));
        }
        Ok(Tensor::new([1, 3, side as usize, side as usize], values)?)
    }
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - max).exp()).sum();
    logits.iter().map(|logit| (logit - max).exp() / total).collect()
}

fn main() -> Result<()> {
    let Arguments { pictures, top, pretrained } = Arguments::parse();
    let Config { id2label: labels } = pretrained.json("config.json")?;
    let preprocessor: Preprocessor = pretrained.json("preprocessor_config.json")?;
    let session = pretrained.session()?;
    // An empty name stands for the model's only input.
    let input = inputs::full_name(session.signature(), "")?;

    for picture in pictures {
        let outputs = session.run([(&input, preprocessor.apply(&picture)?)])?;
        let logits = outputs[0].cast(DType::F32)?.to_vec::<f32>()?;
        ensure!(logits.len() == labels.len(), "the model gives {} logits for {} labels", logits.len(), labels.len());
        let probabilities = softmax(&logits);
        println!("{}", picture.display());
        for (class, _) in top_k(&logits, top) {
            let label = labels.get(&class).with_context(|| format!("class {class} has no label"))?;
            println!("  {:5.1}%  {label}", 100.0 * probabilities[class]);
        }
    }
    Ok(())
}
