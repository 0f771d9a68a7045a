//! Pairs of small and large pictures, and batches of augmented patches from them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ferrule_api::Tensor;
use image::Rgb32FImage;
use image::imageops::{self, FilterType};

/// The upscaling factor.
pub(crate) const SCALE: u32 = 3;
/// The side of a low-resolution patch in a batch.
pub(crate) const PATCH: u32 = 32;

/// A picture, and its version of a third the size.
pub(crate) struct Pair {
    pub(crate) small: Rgb32FImage,
    pub(crate) large: Rgb32FImage,
}

impl Pair {
    pub(crate) fn new(picture: &Rgb32FImage) -> Self {
        let width = picture.width() / SCALE;
        let height = picture.height() / SCALE;
        let large = imageops::crop_imm(picture, 0, 0, width * SCALE, height * SCALE).to_image();
        let mut small = imageops::resize(&large, width, height, FilterType::CatmullRom);
        for value in small.iter_mut() {
            *value = round_to_8_bits(*value);
        }
        Self { small, large }
    }

    pub(crate) fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let picture = image::open(path).with_context(|| format!("cannot read {}", path.display()))?.into_rgb32f();
        let min_side = PATCH * SCALE;
        ensure!(
            picture.width().min(picture.height()) >= min_side,
            "{} is under {min_side} pixels a side",
            path.display()
        );
        Ok(Self::new(&picture))
    }
}

/// The nearest value that a picture file can hold.
pub(crate) fn round_to_8_bits(value: f32) -> f32 {
    (value.clamp(0.0, 1.0) * 255.0).round() / 255.0
}

/// Random patches and their targets, by input name. A third are from the photos, if there are any.
pub(crate) fn batch(
    drawings: &[Pair],
    photos: &[Pair],
    size: usize,
    random: &mut Rng,
) -> Result<[(&'static str, Tensor); 2]> {
    let mut inputs = Vec::new();
    let mut targets = Vec::new();
    for _ in 0..size {
        let pairs = if !photos.is_empty() && random.u8(..3) == 0 { photos } else { drawings };
        let pair = &pairs[random.usize(..pairs.len())];
        let augmentation = Augmentation::random(&pair.small, random);
        augmentation.append_patch(&pair.small, 1, &mut inputs);
        augmentation.append_patch(&pair.large, SCALE, &mut targets);
    }
    let small = PATCH as usize;
    let large = (PATCH * SCALE) as usize;
    Ok([
        ("image", Tensor::new([size, 3, small, small], inputs)?),
        ("large", Tensor::new([size, 3, large, large], targets)?),
    ])
}

/// A crop, flips and an order of the colour channels, which apply to both pictures of a pair.
struct Augmentation {
    /// The crop's corner in the small picture.
    left: u32,
    top: u32,
    flip_x: bool,
    flip_y: bool,
    transpose: bool,
    channels: [usize; 3],
}

impl Augmentation {
    fn random(small: &Rgb32FImage, random: &mut Rng) -> Self {
        let mut augmentation = Self {
            left: random.u32(..=small.width() - PATCH),
            top: random.u32(..=small.height() - PATCH),
            flip_x: random.bool(),
            flip_y: random.bool(),
            transpose: random.bool(),
            channels: [0, 1, 2],
        };
        random.shuffle(&mut augmentation.channels);
        augmentation
    }

    /// Appends the patch as `[3, side, side]`, from a picture that is `scale` times the size of the small one.
    fn append_patch(&self, picture: &Rgb32FImage, scale: u32, values: &mut Vec<f32>) {
        let side = PATCH * scale;
        for channel in self.channels {
            for row in 0..side {
                for column in 0..side {
                    let (x, y) = if self.transpose { (row, column) } else { (column, row) };
                    let x = if self.flip_x { side - 1 - x } else { x };
                    let y = if self.flip_y { side - 1 - y } else { y };
                    values.push(picture.get_pixel(self.left * scale + x, self.top * scale + y)[channel]);
                }
            }
        }
    }
}
