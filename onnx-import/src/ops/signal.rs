//! Fourier transforms, as products with tables of the waves, and their windows.

use std::f64::consts::TAU;

use ferrule_graph::{Builder, DType, Result, Size, Tensor, Var, shape};

use super::{Operator, formula, one, widened};
use crate::error::{ensure, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", |c| formula(c, |x| dft(c, x))),
    one("STFT", |c| formula(c, |x| stft(c, x))),
    one("HannWindow", |c| cosine_window(c, &[0.5, -0.5])),
    one("HammingWindow", hamming_window),
    one("BlackmanWindow", |c| cosine_window(c, &[0.42, -0.5, 0.08])),
    one("MelWeightMatrix", mel_weight_matrix),
];

/// The longest transform that is one product by choice. Its table has four times the square of this many elements.
const DIRECT: usize = 512;

/// The greatest prime factor of a length, which cannot be split.
const GREATEST_FACTOR: usize = 8192;

/// The longest transform.
const LONGEST: i64 = 1 << 26;

/// The cosine of `numerator / denominator` of a turn, exactly 0 at the odd quarters.
fn cosine(numerator: usize, denominator: usize) -> f64 {
    let phase = numerator % denominator;
    if 4 * phase == denominator || 4 * phase == 3 * denominator {
        0.0
    } else {
        (TAU * phase as f64 / denominator as f64).cos()
    }
}

#[derive(Clone, Copy)]
struct Transform {
    len: usize,
    inverse: bool,
    /// The spectrum of a real signal is given by its first half.
    onesided: bool,
}

impl Transform {
    fn new(len: i64, inverse: bool, onesided: bool) -> Result<Self> {
        ensure!(len > 0, "a transform cannot have the length {len}");
        if len > LONGEST {
            return Err(unsupported!("a transform of more than {LONGEST} points"));
        }
        Ok(Self { len: len as usize, inverse, onesided })
    }

    /// Transforms `[…, points, 1 or 2]`, where the last axis has the real and the imaginary part.
    fn apply<'g>(self, g: &'g Builder, x: Var<'g>) -> Result<Var<'g>> {
        let (half, is_real) = (self.len / 2 + 1, self.inverse && self.onesided);
        let (points, parts) = (g.fix_size(&x.size(-2)?)? as usize, g.fix_size(&x.size(-1)?)? as usize);
        ensure!(parts == 1 || parts == 2, "the last axis of {} is not a real or complex number", x.shape());
        let points = points.min(if is_real { half } else { self.len });
        if self.len > DIRECT {
            match (2..=self.len.isqrt()).rev().find(|&factor| self.len.is_multiple_of(factor)) {
                Some(factor) => return self.in_two_stages(g, x.slice(-2, 0, points, 1)?, factor),
                None if self.len > GREATEST_FACTOR => {
                    return Err(unsupported!("a transform whose length has the prime factor {}", self.len));
                }
                None => {}
            }
        }
        let results = [if self.onesided && !self.inverse { half } else { self.len }, if is_real { 1 } else { 2 }];
        let columns = results[0] * results[1];
        let entry = |i: usize| {
            let (row, column) = (i / columns, i % columns);
            self.factor([row / parts, row % parts], [column / results[1], column % results[1]])
        };
        let table = g.constant(Tensor::from_fn(x.dtype(), [points * parts, columns], entry)?);
        let outer = &x.shape()[..x.rank() - 2];
        let rows = x.slice(-2, 0, points, 1)?.reshape([Size::product(outer), (points * parts).into()])?;
        rows.matmul(table)?.reshape([outer, &results.map(Size::from)].concat())
    }

    /// Cooley and Tukey's way: the points as a matrix of `rows`, transformed down, turned, and transformed across.
    fn in_two_stages<'g>(self, g: &'g Builder, mut x: Var<'g>, rows: usize) -> Result<Var<'g>> {
        let (columns, outer) = (self.len / rows, x.shape()[..x.rank() - 2].to_vec());
        let (points, parts) = (x.size(-2)?, x.size(-1)?);
        if self.inverse && self.onesided {
            let index = g.iota(&points)?.unsqueeze(1)?;
            x = index.equal(0)?.or((index * 2)?.equal(self.len as i64))?.select(x, x * 2)?;
        }
        let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
        padding[outer.len()].1 = -points + self.len;
        let matrix = x.pad(&padding, 0)?.reshape(shape![Size::product(&outer), rows, columns, parts])?;
        let stage = |len: usize, x: Var<'g>| Self { len, onesided: false, ..self }.apply(g, x.transpose(1, 2)?);

        let down = stage(rows, matrix)?;
        let turn = |to: usize| {
            let entry = |i: usize| self.wave([i / rows, 0], [i % rows, to]);
            Result::<_>::Ok(g.constant(Tensor::from_fn(x.dtype(), [columns, rows, 1], entry)?))
        };
        let (cos, sin, real, imaginary) = (turn(0)?, turn(1)?, down.slice(3, 0, 1, 1)?, down.slice(3, 1, 1, 1)?);
        let turned = g.concat(&[((real * cos)? - imaginary * sin)?, ((real * sin)? + imaginary * cos)?], 3)?;
        let all = stage(columns, turned)?.transpose(1, 2)?.reshape([&outer[..], &shape![self.len, 2]].concat())?;
        match (self.onesided, self.inverse) {
            (false, _) => Ok(all),
            (true, false) => all.slice(-2, 0, self.len / 2 + 1, 1),
            (true, true) => all.slice(-1, 0, 1, 1),
        }
    }

    /// What one part of one input adds to one part of one output.
    fn factor(self, [input, from]: [usize; 2], output: [usize; 2]) -> f64 {
        let wave = self.wave([input, from], output);
        let has_mirror_image = self.inverse && self.onesided && input != 0 && 2 * input != self.len;
        wave * if has_mirror_image { 2.0 } else { 1.0 } / if self.inverse { self.len as f64 } else { 1.0 }
    }

    fn wave(self, [input, from]: [usize; 2], [output, to]: [usize; 2]) -> f64 {
        let turned = input * output % self.len;
        let turned = if self.inverse { turned } else { self.len - turned };
        // An imaginary input is a quarter of a turn ahead, and an imaginary output sees a quarter less.
        cosine(4 * turned + (from + 3 * to) * self.len, 4 * self.len)
    }
}

fn dft<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let axis = if c.has(2) { c.fixed_int(2)? } else { c.int("axis", if c.opset < 20 { 1 } else { -2 })? };
    let (inverse, onesided) = (c.flag("inverse", false)?, c.flag("onesided", false)?);
    let points = c.g.fix_size(&x.size(axis)?)?;
    let len = if c.has(1) {
        c.fixed_int(1)?
    } else if inverse && onesided {
        2 * (points - 1)
    } else {
        points
    };
    Transform::new(len, inverse, onesided)?.apply(c.g, x.transpose(axis, -2)?)?.transpose(axis, -2)
}

fn stft<'g>(c: &Call<'_, 'g>, signal: Var<'g>) -> Result<Var<'g>> {
    let signal = if signal.rank() == 2 { signal.unsqueeze(2)? } else { signal };
    let (hop, window) = (c.size(1)?, c.optional(2)?);
    let len = if c.has(3) { c.fixed_int(3)? } else { c.g.fix_size(&window.map_or(signal.size(1), |w| w.size(0))?)? };
    ensure!(c.g.assume_at_most(1, &hop), "the step between frames must be positive");
    let starts = (c.g.iota((signal.size(1)? - len) / &hop + 1)? * hop)?;
    let frames = signal.gather(1, (starts.unsqueeze(1)? + c.g.iota(len))?)?;
    let frames = window.map_or(Ok(frames), |window| frames * widened(window)?.unsqueeze(1))?;
    Transform::new(len, false, c.flag("onesided", true)?)?.apply(c.g, frames)
}

fn table<'g>(c: &Call<'_, 'g>, shape: &[i64], entry: impl FnMut(usize) -> f64) -> Result<Var<'g>> {
    let elements = shape.iter().try_fold(1i64, |product, &size| product.checked_mul(size).filter(|_| size >= 0));
    ensure!(elements.is_some_and(|elements| elements < 1 << 28), "cannot make a table of shape {shape:?}");
    let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
    Ok(c.g.constant(Tensor::from_fn(c.dtype("output_datatype")?.unwrap_or(DType::F32), shape, entry)?))
}

/// The sum of the harmonics with these amplitudes.
fn cosine_window<'g>(c: &Call<'_, 'g>, amplitudes: &[f64]) -> Result<Var<'g>> {
    let len = c.fixed_int(0)?;
    let period = if c.flag("periodic", true)? { len } else { len.saturating_sub(1) }.max(1) as usize;
    table(c, &[len], |i| amplitudes.iter().enumerate().map(|(k, amplitude)| amplitude * cosine(k * i, period)).sum())
}

fn hamming_window<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (alpha, beta) = if c.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(c, &[c.float("alpha", alpha)?, -c.float("beta", beta)?])
}

/// Triangles over the bins of the spectrum, whose corners are evenly spaced in mels.
fn mel_weight_matrix<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (bands, len, rate) = (c.fixed_int(0)?, c.fixed_int(1)?, c.fixed_float(2)?);
    let (low, high) = ((c.fixed_float(3)? / 700.0).ln_1p(), (c.fixed_float(4)? / 700.0).ln_1p());
    let corner = |index: usize| {
        let hertz = 700.0 * (low + (high - low) * index as f64 / (bands as f64 + 2.0)).exp_m1();
        ((len as f64 + 1.0) * hertz / rate).floor()
    };
    table(c, &[len / 2 + 1, bands], |i| {
        let (bin, band) = ((i / bands as usize) as f64, i % bands as usize);
        let (start, peak, end) = (corner(band), corner(band + 1), corner(band + 2));
        let slope = if bin < peak { (bin - start) / (peak - start) } else { (end - bin) / (end - peak) };
        if bin == peak { 1.0 } else { slope.max(0.0) }
    })
}
