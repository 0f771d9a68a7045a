//! Boundary values, at which code tends to break.

use fastrand::Rng;

/// An integer in the place of `old`: mostly a near or a small one, with which a file may stay valid.
pub(super) fn integer(old: i64, rng: &mut Rng) -> i64 {
    match rng.u8(..10) {
        0 | 1 => old.wrapping_add(rng.i64(-2..=2)),
        2 => 0,
        3..=5 => rng.i64(-3..=5),
        6 => [7, 8, 16, 17, 31, 32, 33, 64, 65, 100, 256][rng.usize(..11)],
        7 => [i64::MAX, i64::MIN, i64::MAX - 1, i64::MIN + 1, i32::MAX.into(), i32::MIN.into()][rng.usize(..6)],
        8 => large(rng),
        _ => (1i64 << rng.u8(..63)) * if rng.u8(..4) == 0 { -1 } else { 1 },
    }
}

/// A power of two near which types and limits end, or one less.
pub(super) fn large(rng: &mut Rng) -> i64 {
    const BITS: [u8; 15] = [8, 12, 15, 16, 20, 22, 24, 30, 31, 31, 32, 40, 46, 48, 62];
    (1 << BITS[rng.usize(..BITS.len())]) - rng.i64(0..=1)
}

pub(super) fn float(rng: &mut Rng) -> f64 {
    const EDGES: [f64; 12] = [f64::NAN, f64::INFINITY, 0.0, 1e-45, 1e-20, 1e-6, 0.3, 0.5, 1.5, 1e9, 1e19, 3e38];
    match rng.u8(..4) {
        0 => integer(1, rng) as f64,
        sign => EDGES[rng.usize(..EDGES.len())] * if sign == 1 { -1.0 } else { 1.0 },
    }
}

/// Gives one of the little-endian `elements` another value, or all of them.
pub(super) fn overwrite(elements: &mut [u8], width: usize, are_floats: bool, rng: &mut Rng) {
    let mut elements: Vec<_> = elements.chunks_exact_mut(width).collect();
    let chosen = rng.usize(..elements.len().max(1));
    let mut old = [0; 8];
    if let Some(element) = elements.get(chosen) {
        old[..width].copy_from_slice(element);
    }
    let new = match (are_floats, width) {
        (true, 8) => float(rng).to_le_bytes(),
        (true, 4) => u64::from((float(rng) as f32).to_bits()).to_le_bytes(),
        _ => integer(i64::from_le_bytes(old), rng).to_le_bytes(),
    };
    let (first, count) = if rng.u8(..4) == 0 { (0, elements.len()) } else { (chosen, 1) };
    for element in elements.iter_mut().skip(first).take(count) {
        element.copy_from_slice(&new[..width]);
    }
}
