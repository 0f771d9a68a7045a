//! Seeded drawings to learn from: overlapping shapes, lines and letters of all sizes, unevenly lit.

use fastrand::Rng;
use image::imageops::{self, FilterType};
use image::{Rgb, Rgb32FImage};

const SIDE: u32 = 288;
/// A drawing is made this much larger and shrunk, which smooths its edges.
const OVERSAMPLE: u32 = 3;

pub(crate) fn drawing(seed: u64) -> Rgb32FImage {
    let mut random = Rng::with_seed(seed);
    let side = SIDE * OVERSAMPLE;
    let mut picture = Rgb32FImage::from_pixel(side, side, colour(&mut random));
    let mut sizes: Vec<_> =
        (0..random.usize(40..160)).map(|_| 12.0 * (side as f32 / 24.0).powf(random.f32())).collect();
    sizes.sort_by(|a, b| b.total_cmp(a));
    for size in sizes {
        paint(&mut picture, size, &mut random);
    }
    let mut picture = imageops::resize(&picture, SIDE, SIDE, FilterType::Lanczos3);
    let light = Rgb32FImage::from_fn(4, 4, |_, _| Rgb([(); 3].map(|()| random.f32())));
    let share = 0.35 * random.f32();
    for (own, light) in picture.iter_mut().zip(imageops::resize(&light, SIDE, SIDE, FilterType::CatmullRom).iter()) {
        *own += (light - *own) * share;
    }
    if seed % 8 == 7 { imageops::blur(&picture, 0.5 + 1.5 * random.f32()) } else { picture }
}

fn colour(random: &mut Rng) -> Rgb<f32> {
    let grey = 1.15 * random.f32() - 0.075;
    Rgb([(); 3].map(|()| (grey + 0.7 * (random.f32() - 0.5)).clamp(0.0, 1.0)))
}

/// Adds one figure that reaches about `size` from its centre.
fn paint(picture: &mut Rgb32FImage, size: f32, random: &mut Rng) {
    let centre = [(); 2].map(|()| random.f32() * picture.width() as f32);
    let colour = colour(random);
    let (sin, cos) = if random.u8(..3) == 0 { 0.0 } else { random.f32() * std::f32::consts::TAU }.sin_cos();
    let height = size * (0.3 + 0.7 * random.f32());
    let stroke = 1.5 + 6.5 * random.f32();
    let kind = random.u8(..6);
    let glyph = font8x8::legacy::BASIC_LEGACY[random.usize(48..123)];
    let span = |middle: f32| (middle - 1.5 * size).max(0.0) as u32..((middle + 1.5 * size) as u32).min(picture.width());
    let columns = span(centre[0]);
    let rows = span(centre[1]);
    for (x, y) in rows.flat_map(|y| columns.clone().map(move |x| (x, y))) {
        let dx = x as f32 - centre[0];
        let dy = y as f32 - centre[1];
        let u = (dx * cos + dy * sin) / size;
        let v = (dy * cos - dx * sin) / height;
        let is_in_box = u.abs() < 1.0 && v.abs() < 1.0;
        let is_inside = match kind {
            0 => u * u + v * v < 1.0,
            1 => is_in_box,
            2 => is_in_box && 2.0 * u.abs() < v + 1.0,
            3 => is_in_box && v.abs() * height < stroke,
            4 => ((u * u + v * v).sqrt() - 1.0).abs() * height < stroke,
            _ => is_in_box && glyph[(4.0 * (v + 1.0)) as usize & 7] >> ((4.0 * (u + 1.0)) as usize & 7) & 1 == 1,
        };
        if is_inside {
            picture.put_pixel(x, y, colour);
        }
    }
}
