//! Synthetic training data: seeded drawings of overlapping shapes, lines and letters of all sizes, unevenly lit.

use fastrand::Rng;
use image::imageops::{self, FilterType};
use image::{Rgb, Rgb32FImage};

const SIDE: u32 = 288;
/// A drawing is made this much larger and shrunk, which smooths its edges.
const OVERSAMPLE: u32 = 3;

/// The same seed always gives the same drawing.
pub(crate) fn drawing(seed: u64) -> Rgb32FImage {
    let mut random = Rng::with_seed(seed);
    let side = SIDE * OVERSAMPLE;
    let mut picture = Rgb32FImage::from_pixel(side, side, colour(&mut random));
    let mut sizes: Vec<_> =
        (0..random.usize(40..160)).map(|_| 12.0 * (side as f32 / 24.0).powf(random.f32())).collect();
    // Small figures go on top of large ones.
    sizes.sort_by(|a, b| b.total_cmp(a));
    for size in sizes {
        paint(&mut picture, size, &mut random);
    }
    let mut picture = imageops::resize(&picture, SIDE, SIDE, FilterType::Lanczos3);

    let light = Rgb32FImage::from_fn(4, 4, |_, _| Rgb([random.f32(), random.f32(), random.f32()]));
    let light = imageops::resize(&light, SIDE, SIDE, FilterType::CatmullRom);
    let opacity = 0.35 * random.f32();
    for (value, light) in picture.iter_mut().zip(light.iter()) {
        *value += (light - *value) * opacity;
    }
    if seed % 8 == 7 { imageops::blur(&picture, 0.5 + 1.5 * random.f32()) } else { picture }
}

fn colour(random: &mut Rng) -> Rgb<f32> {
    let grey = 1.15 * random.f32() - 0.075;
    Rgb(std::array::from_fn(|_| (grey + 0.7 * (random.f32() - 0.5)).clamp(0.0, 1.0)))
}

#[derive(Clone, Copy)]
enum Figure {
    Ellipse,
    Rectangle,
    Triangle,
    Line,
    Ring,
    Letter,
}

const FIGURES: [Figure; 6] =
    [Figure::Ellipse, Figure::Rectangle, Figure::Triangle, Figure::Line, Figure::Ring, Figure::Letter];

/// Adds one figure that reaches about `size` from its centre.
fn paint(picture: &mut Rgb32FImage, size: f32, random: &mut Rng) {
    let side = picture.width();
    let centre_x = random.f32() * side as f32;
    let centre_y = random.f32() * side as f32;
    let colour = colour(random);
    let angle = if random.u8(..3) == 0 { 0.0 } else { random.f32() * std::f32::consts::TAU };
    let (sin, cos) = angle.sin_cos();
    let height = size * (0.3 + 0.7 * random.f32());
    let stroke = 1.5 + 6.5 * random.f32();
    let figure = FIGURES[usize::from(random.u8(..FIGURES.len() as u8))];
    let glyph = font8x8::legacy::BASIC_LEGACY[random.usize(48..123)];

    let span = |centre: f32| (centre - 1.5 * size).max(0.0) as u32..((centre + 1.5 * size) as u32).min(side);
    for y in span(centre_y) {
        for x in span(centre_x) {
            let dx = x as f32 - centre_x;
            let dy = y as f32 - centre_y;
            // The figure's own coordinates, in which it fills the box from -1 to 1.
            let u = (dx * cos + dy * sin) / size;
            let v = (dy * cos - dx * sin) / height;
            let is_in_box = u.abs() < 1.0 && v.abs() < 1.0;
            let is_inside = match figure {
                Figure::Ellipse => u * u + v * v < 1.0,
                Figure::Rectangle => is_in_box,
                Figure::Triangle => is_in_box && 2.0 * u.abs() < v + 1.0,
                Figure::Line => is_in_box && v.abs() * height < stroke,
                Figure::Ring => ((u * u + v * v).sqrt() - 1.0).abs() * height < stroke,
                Figure::Letter => {
                    let row = (4.0 * (v + 1.0)) as usize % 8;
                    let column = (4.0 * (u + 1.0)) as usize % 8;
                    is_in_box && (glyph[row] >> column) & 1 == 1
                }
            };
            if is_inside {
                picture.put_pixel(x, y, colour);
            }
        }
    }
}
