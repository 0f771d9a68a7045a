//! Says what pictures show. The model's own files give its labels and how to prepare a picture.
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

use pretrained::{Pretrained, best};

/// Names the likeliest classes of each picture.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/resnet-50")))]
struct Flags {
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
struct Preparation {
    size: Size,
    crop_size: Option<Size>,
    /// The share of the shorter side that is kept.
    crop_pct: Option<f32>,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Size {
    Side(u32),
    Shortest { shortest_edge: u32 },
    Square { height: u32 },
}

impl Size {
    fn side(self) -> u32 {
        let (Self::Side(side) | Self::Shortest { shortest_edge: side } | Self::Square { height: side }) = self;
        side
    }
}

impl Preparation {
    /// The picture's central square or, for a model that crops nothing, all of it, as `[1, 3, side, side]`.
    fn apply(&self, path: &Path) -> Result<Tensor> {
        let picture = ferrule_api::image::read(path, 3, &Normalization::default())?;
        let height = picture.shape()[2] as u32;
        let width = picture.shape()[3] as u32;
        let side = self.crop_size.unwrap_or(self.size).side();
        let share = self.crop_size.map(|_| side as f32 / self.size.side() as f32).or(self.crop_pct);
        let square = share.map(|share| ((share * height.min(width) as f32).round() as u32).clamp(1, height.min(width)));
        let kept_width = square.unwrap_or(width);
        let kept_height = square.unwrap_or(height);

        let mut values = Vec::new();
        for (channel, plane) in picture.values::<f32>()?.chunks(picture.len() / 3).enumerate() {
            let plane = ImageBuffer::<Luma<f32>, _>::from_raw(width, height, plane).context("a plane is too short")?;
            let kept = imageops::crop_imm(
                &plane,
                (width - kept_width) / 2,
                (height - kept_height) / 2,
                kept_width,
                kept_height,
            );
            let resized = imageops::resize(&*kept, side, side, FilterType::CatmullRom);
            values.extend(resized.iter().map(|value| (value - self.image_mean[channel]) / self.image_std[channel]));
        }
        Ok(Tensor::new([1, 3, side as usize, side as usize], values)?)
    }
}

fn main() -> Result<()> {
    let Flags { pictures, top, pretrained } = Flags::parse();
    let Config { id2label: labels } = pretrained.json("config.json")?;
    let preparation: Preparation = pretrained.json("preprocessor_config.json")?;
    let session = pretrained.session()?;
    let input = inputs::full_name(session.signature(), "")?;

    for picture in pictures {
        let logits = session.run([(&input, preparation.apply(&picture)?)])?[0].cast(DType::F32)?.to_vec::<f32>()?;
        ensure!(logits.len() == labels.len(), "the model gives {} scores for {} labels", logits.len(), labels.len());
        let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = logits.iter().map(|logit| (logit - greatest).exp()).sum();
        println!("{}", picture.display());
        for (class, logit) in best(&logits, top) {
            let label = labels.get(&class).with_context(|| format!("class {class} has no label"))?;
            println!("  {:5.1}%  {label}", 100.0 * (logit - greatest).exp() / total);
        }
    }
    Ok(())
}
