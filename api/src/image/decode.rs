//! A decoded image. Its samples are held once, in the file's format, and each pixel is rotated and converted as it is
//! read.

use std::path::Path;

use ::image::metadata::Orientation;
use ::image::{ColorType, ImageDecoder, ImageFormat, ImageReader};
use ferrule_tensor_core::HostBuffer;
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::{Error, Result};

/// More than any camera has. A small file can describe an image that would fill the memory.
const MAX_PIXELS: u64 = 1 << 28;

pub(super) struct DecodedImage {
    samples: HostBuffer,
    color: ColorType,
    orientation: Orientation,
    /// Its height and width before it is rotated.
    stored_size: [usize; 2],
}

impl DecodedImage {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (mut decoder, format) = decoder(path).map_err(|error| Error::file(path, error))?;
        let (width, height) = decoder.dimensions();
        let color = decoder.color_type();
        let orientation = decoder.orientation().map_err(|error| Error::file(path, error))?;
        let mut samples = HostBuffer::zeroed(usize::try_from(decoder.total_bytes()).unwrap_or(usize::MAX))?;
        if format == Some(ImageFormat::Jpeg) {
            drop(decoder);
            read_jpeg(path, color, &mut samples)?;
        } else {
            decoder.read_image(&mut samples).map_err(|error| Error::file(path, error))?;
        }
        Ok(Self { samples, color, orientation, stored_size: [height as usize, width as usize] })
    }

    /// Whether it is stored transposed, and whether the stored rows and the stored columns are reversed.
    fn axis_mapping(&self) -> (bool, [bool; 2]) {
        match self.orientation {
            Orientation::NoTransforms => (false, [false, false]),
            Orientation::FlipHorizontal => (false, [false, true]),
            Orientation::FlipVertical => (false, [true, false]),
            Orientation::Rotate180 => (false, [true, true]),
            Orientation::Rotate90FlipH => (true, [false, false]),
            Orientation::Rotate270 => (true, [false, true]),
            Orientation::Rotate90 => (true, [true, false]),
            Orientation::Rotate270FlipH => (true, [true, true]),
        }
    }

    /// Its height and width when it is upright.
    pub(super) fn size(&self) -> [usize; 2] {
        if self.axis_mapping().0 { [self.stored_size[1], self.stored_size[0]] } else { self.stored_size }
    }

    /// Red, green, blue and alpha at a position in the upright image, each from 0 to 1.
    pub(super) fn pixel(&self, row: usize, column: usize) -> [f32; 4] {
        let (is_transposed, is_reversed) = self.axis_mapping();
        let place = if is_transposed { [column, row] } else { [row, column] };
        let y = if is_reversed[0] { self.stored_size[0] - 1 - place[0] } else { place[0] };
        let x = if is_reversed[1] { self.stored_size[1] - 1 - place[1] } else { place[1] };
        let bytes = usize::from(self.color.bytes_per_pixel());
        let channels = usize::from(self.color.channel_count());
        let pixel = &self.samples[(y * self.stored_size[1] + x) * bytes..];
        let sample_bytes = bytes / channels;
        let sample = |channel: usize| match pixel[channel * sample_bytes..][..sample_bytes] {
            [a, b, c, d] => f32::from_ne_bytes([a, b, c, d]),
            [a, b] => f32::from(u16::from_ne_bytes([a, b])) / f32::from(u16::MAX),
            ref byte => f32::from(byte[0]) / f32::from(u8::MAX),
        };
        let [red, green, blue] = if self.color.has_color() { [0, 1, 2].map(sample) } else { [sample(0); 3] };
        [red, green, blue, if self.color.has_alpha() { sample(channels - 1) } else { 1.0 }]
    }
}

fn decoder(path: &Path) -> Result<(impl ImageDecoder, Option<ImageFormat>), Box<dyn std::error::Error>> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let format = reader.format();
    if let Some(format) = format
        && !format.reading_enabled()
    {
        return Err(
            format!("the format {format:?} is not supported: save it as PNG, JPEG, WebP, TIFF, GIF or BMP").into()
        );
    }
    let decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(format!("{width} × {height} pixels are more than the limit of {MAX_PIXELS}").into());
    }
    Ok((decoder, format))
}

/// Decodes a JPEG's pixels strictly: the `image` crate paints what is missing or damaged grey.
fn read_jpeg(path: &Path, color: ColorType, samples: &mut [u8]) -> Result<()> {
    let space = match color {
        ColorType::L8 => ColorSpace::Luma,
        ColorType::La8 => ColorSpace::LumaA,
        ColorType::Rgba8 => ColorSpace::RGBA,
        _ => ColorSpace::RGB,
    };
    let any_size = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = any_size.jpeg_set_out_colorspace(space);
    let content = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    // Cameras write stray bytes between the headers, which do no harm.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(&content), options.set_strict_mode(false));
    decoder.decode_headers().map_err(|error| Error::file(path, error))?;
    decoder.set_options(options.set_strict_mode(true));
    decoder.decode_into(samples).map_err(|error| match error {
        DecodeErrors::ExhaustedData => Error::file(path, "the JPEG is truncated: it ends before its last row"),
        _ => Error::file(path, format!("the JPEG is truncated or damaged: {error}")),
    })
}

#[cfg(test)]
mod tests {
    use ::image::{DynamicImage, GrayImage};
    use ferrule_tensor_core::limits::Budget;

    use super::*;

    #[test]
    fn every_orientation_is_rotated_upright() {
        let stored = GrayImage::from_raw(3, 2, vec![0, 1, 2, 3, 4, 5]).unwrap();
        for orientation in (1..=8).map(|tag| Orientation::from_exif(tag).unwrap()) {
            let samples = HostBuffer::copy_of(&stored).unwrap();
            let bitmap = DecodedImage { samples, color: ColorType::L8, orientation, stored_size: [2, 3] };
            let mut upright = DynamicImage::from(stored.clone());
            upright.apply_orientation(orientation);
            assert_eq!(bitmap.size(), [upright.height() as usize, upright.width() as usize]);
            for (x, y, value) in upright.into_luma8().enumerate_pixels() {
                assert_eq!(bitmap.pixel(y as usize, x as usize)[0], f32::from(value[0]) / 255.0, "{orientation:?}");
            }
        }
    }

    #[test]
    fn a_jpeg_that_ends_early_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("waves.jpg");
        ::image::RgbImage::from_fn(96, 96, |x, y| [(x * y) as u8, x as u8, y as u8].into()).save(&path).unwrap();
        assert_eq!(*DecodedImage::open(&path).unwrap().samples, *::image::open(&path).unwrap().into_bytes());
        let whole = std::fs::read(&path).unwrap();
        let half = &whole[..whole.len() / 2];
        for content in [half.to_vec(), [half, &[0xff, 0xd9]].concat(), whole[..whole.len() - 40].to_vec()] {
            std::fs::write(&path, content).unwrap();
            assert!(DecodedImage::open(&path).err().unwrap().to_string().contains("truncated"));
        }
    }

    #[test]
    fn its_samples_count_against_the_budget() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("black.png");
        GrayImage::new(1000, 1000).save(&path).unwrap();
        let error = |bytes| Budget::new(bytes).cover(|| DecodedImage::open(&path)).err();
        assert!(error(1_100_000).is_none() && error(900_000).unwrap().to_string().contains("budget"));
    }
}
