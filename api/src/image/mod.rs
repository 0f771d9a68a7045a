//! Images as tensors: `[1, channels, height, width]` floats, in [0, 1] before normalisation.

mod decode;

use std::path::Path;

use ::image::{ExtendedColorType, ImageFormat};
use ferrule_tensor_core::replace_file;

use self::decode::DecodedImage;
use crate::{DType, Error, Result, Tensor};

/// The weights of red, green and blue in grey, as JPEG and most training code have it (BT.601).
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

/// What a model expects of a channel: `(value − mean) / std`. The default changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Normalization {
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Default for Normalization {
    fn default() -> Self {
        Self { mean: vec![0.0], std: vec![1.0] }
    }
}

impl Normalization {
    /// Each list has one value for all channels, or one for each.
    pub fn new(mean: &[f32], std: &[f32]) -> Result<Self> {
        if mean.is_empty()
            || std.is_empty()
            || !mean.iter().all(|m| m.is_finite())
            || !std.iter().all(|s| s.is_normal())
        {
            return Err(Error::Input(format!(
                "the mean {mean:?} and std {std:?} must be finite, and the std not zero"
            )));
        }
        Ok(Self { mean: mean.into(), std: std.into() })
    }

    /// The mean and the deviation of each channel, if the lists fit that many channels.
    fn per_channel(&self, channels: usize) -> Option<Vec<(f32, f32)>> {
        if ![1, channels].contains(&self.mean.len()) || ![1, channels].contains(&self.std.len()) {
            return None;
        }
        let pairs = self.mean.iter().copied().cycle().zip(self.std.iter().copied().cycle());
        Some(pairs.take(channels).collect())
    }
}

/// Whether the file's extension is that of an image format.
pub fn is_image(path: impl AsRef<Path>) -> bool {
    ImageFormat::from_path(path).is_ok()
}

/// Reads a PNG, JPEG, WebP, TIFF, GIF or BMP file, upright, as `f32` with 1 (grey), 3 (RGB) or 4 (RGBA) channels. 16-bit
/// samples keep their precision, and alpha is dropped unless there is a channel for it. Of an animation or of several
/// pages, it reads the first.
pub fn read(path: impl AsRef<Path>, channels: usize, normalization: &Normalization) -> Result<Tensor> {
    let path = path.as_ref();
    if ![1, 3, 4].contains(&channels) {
        return Err(Error::file(path, format!("an image has 1, 3 or 4 channels, but {channels} are needed")));
    }
    let Some(mean_and_std) = normalization.per_channel(channels) else {
        return Err(Error::Input(format!("the mean and std must fit {channels} channels")));
    };
    let decoded = DecodedImage::open(path)?;
    let [height, width] = decoded.size();
    let element = |i: usize| {
        let channel = i / width / height;
        let values = decoded.pixel(i / width % height, i % width);
        let is_grey = values[0] == values[1] && values[1] == values[2];
        let value = match channels {
            1 if !is_grey => LUMA.iter().zip(values).map(|(weight, value)| weight * value).sum(),
            _ => values[channel],
        };
        let (mean, std) = mean_and_std[channel];
        f64::from((value - mean) / std)
    };
    Ok(Tensor::from_fn(DType::F32, [1, channels, height, width], element)?)
}

/// The reverse of [`read`], with 8 bits a channel, replacing the file atomically. Leading axes of size 1 are optional.
///
/// A normalisation with values for another number of channels is not undone: it describes a model's RGB
/// input, say, and not the grey mask that comes out.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor, normalization: &Normalization) -> Result<()> {
    let path = path.as_ref();
    let dtype = tensor.dtype();
    let shape = tensor.shape();
    let not_an_image =
        || Error::file(path, format!("an image is floats [1, 1 or 3 or 4, height, width], not {dtype} {shape}"));
    let (channels, height, width) = match **shape {
        [1, channels, height, width] | [channels, height, width] => (channels, height, width),
        [height, width] => (1, height, width),
        _ => return Err(not_an_image()),
    };
    if !dtype.is_float() || tensor.is_empty() || u32::try_from(height.max(width)).is_err() {
        return Err(not_an_image());
    }
    let color = match channels {
        1 => ExtendedColorType::L8,
        3 => ExtendedColorType::Rgb8,
        4 => ExtendedColorType::Rgba8,
        _ => return Err(not_an_image()),
    };
    let mean_and_std = normalization.per_channel(channels).unwrap_or_else(|| vec![(0.0, 1.0); channels]);
    let planes = tensor.cast(DType::F32)?.to_vec::<f32>()?;
    let pixels: Vec<u8> = (0..height * width)
        .flat_map(|pixel| planes[pixel..].iter().step_by(height * width).zip(&mean_and_std))
        .map(|(value, (mean, std))| (255.0 * (value * std + mean)).round() as u8)
        .collect();
    let format = ImageFormat::from_path(path).map_err(|error| Error::file(path, error))?;
    let width = width as u32;
    let height = height as u32;
    Ok(replace_file(path, |out| Ok(::image::write_buffer_with_format(out, &pixels, width, height, color, format)?))?)
}

#[cfg(test)]
mod tests {
    use ::image::codecs::{bmp::BmpEncoder, jpeg::JpegEncoder};
    use ::image::{DynamicImage, ImageBuffer, ImageEncoder, Luma, LumaA, Rgba};

    use super::*;

    #[test]
    fn pixels_become_normalised_planes_and_come_back() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["a.png", "b.png"].map(|name| folder.path().join(name));
        let bitmap = ::image::RgbImage::from_raw(2, 1, vec![255, 0, 0, 0, 255, 255]).unwrap();
        bitmap.save(&first).unwrap();

        let normalization = Normalization::new(&[0.5, 0.0, 1.0], &[0.25]).unwrap();
        let tensor = read(&first, 3, &normalization).unwrap();
        assert_eq!(tensor, Tensor::new([1, 3, 1, 2], vec![2.0f32, -2.0, 0.0, 4.0, -4.0, 0.0]).unwrap());
        write(&second, &tensor, &normalization).unwrap();
        assert_eq!(::image::open(&second).unwrap().into_rgb8(), bitmap);

        let grey = read(&first, 1, &Normalization::default()).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(grey, [0.299, 0.587 + 0.114]);
        assert!(read(&first, 1, &normalization).unwrap_err().to_string().contains("fit 1 channels"));
    }

    #[test]
    fn grey_deep_and_transparent_images_keep_their_values() {
        let folder = tempfile::tempdir().unwrap();
        let deep = 1000.0 / 65535.0;
        let cases: [(DynamicImage, [f32; 4]); 4] = [
            (ImageBuffer::from_pixel(1, 1, Luma([51u8])).into(), [0.2, 0.2, 0.2, 1.0]),
            (ImageBuffer::from_pixel(1, 1, LumaA([51u8, 0])).into(), [0.2, 0.2, 0.2, 0.0]),
            (ImageBuffer::from_pixel(1, 1, Luma([1000u16])).into(), [deep, deep, deep, 1.0]),
            (ImageBuffer::from_pixel(1, 1, Rgba([1000u16, 0, 65535, 0])).into(), [deep, 0.0, 1.0, 0.0]),
        ];
        for (bitmap, expected) in cases {
            let path = folder.path().join("À la mer.PNG");
            bitmap.save(&path).unwrap();
            let values = |channels| read(&path, channels, &Normalization::default()).unwrap().to_vec::<f32>().unwrap();
            assert_eq!((values(3), values(4)), (expected[..3].to_vec(), expected.to_vec()));
            assert!(bitmap.color().has_color() || values(1) == expected[..1]);
        }
    }

    #[test]
    fn a_palette_is_looked_up() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut content = Vec::new();
        let palette = [[255, 0, 0], [0, 0, 51]];
        BmpEncoder::new(&mut content)
            .encode_with_palette(&[1, 0], 2, 1, ExtendedColorType::L8, Some(&palette))
            .unwrap();
        std::fs::write(&file, content).unwrap();
        let values = read(&file, 3, &Normalization::default()).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(values, [0.0, 1.0, 0.0, 0.0, 0.2, 0.0]);
    }

    #[test]
    fn a_photo_that_was_taken_sideways_is_rotated_upright() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut content = Vec::new();
        // One tag: the orientation 6, which is a quarter turn clockwise.
        let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
        let mut encoder = JpegEncoder::new(&mut content);
        encoder.set_exif_metadata(exif.to_vec()).unwrap();
        encoder.encode_image(&ImageBuffer::from_fn(16, 8, |x, _| Luma([if x < 8 { 255u8 } else { 0 }]))).unwrap();
        std::fs::write(&file, content).unwrap();
        let upright = read(&file, 1, &Normalization::default()).unwrap();
        assert_eq!(upright, Tensor::from_fn(DType::F32, [1, 1, 16, 8], |i| i64::from(i < 64)).unwrap());
    }

    #[test]
    fn each_lossless_format_gives_the_same_pixels() {
        let folder = tempfile::tempdir().unwrap();
        let tensor = Tensor::from_fn(DType::F32, [1, 3, 2, 5], |i| f64::from(i as f32 * 8.0 / 255.0)).unwrap();
        for extension in ["bmp", "gif", "png", "tiff", "webp"] {
            let path = folder.path().join("a").with_extension(extension);
            write(&path, &tensor, &Normalization::default()).unwrap();
            assert_eq!(read(&path, 3, &Normalization::default()).unwrap(), tensor, "{extension}");
        }
    }

    #[test]
    fn a_header_that_promises_too_many_pixels_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut content = Vec::new();
        BmpEncoder::new(&mut content).encode(&[0], 1, 1, ExtendedColorType::L8).unwrap();
        content[18..26].copy_from_slice([30_000u32.to_le_bytes(); 2].as_flattened());
        std::fs::write(&file, content).unwrap();
        let error = read(&file, 3, &Normalization::default()).unwrap_err().to_string();
        assert!(error.contains("30000 × 30000 pixels are more than the limit"), "{error}");
    }

    #[test]
    fn values_are_clamped_and_other_tensors_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.png");
        let plain = Normalization::default();
        write(&path, &Tensor::new([1, 3], vec![-1.0f32, 0.5, 7.0]).unwrap(), &plain).unwrap();
        assert_eq!(::image::open(&path).unwrap().as_bytes(), [0, 128, 255]);
        for (dtype, shape) in [(DType::F32, [2, 3, 4, 4]), (DType::F32, [1, 2, 4, 4]), (DType::I64, [1, 3, 4, 4])] {
            let error = write(&path, &Tensor::zeros(dtype, shape).unwrap(), &plain).unwrap_err().to_string();
            assert!(error.contains("an image is floats"), "{error}");
        }
    }
}
