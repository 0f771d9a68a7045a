//! Fourier transforms and their windows.

use std::f64::consts::TAU;

use ferrule_graph::{DType, Fourier, Result, Shape, Tensor, Var, limits};

use super::{Operator, formula, one};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", |c| formula(c, |x| dft(c, x))),
    one("STFT", |c| formula(c, |x| stft(c, x))),
    one("HannWindow", |c| cosine_window(c, &[0.5, -0.5])),
    one("HammingWindow", hamming_window),
    one("BlackmanWindow", |c| cosine_window(c, &[0.42, -0.5, 0.08])),
    one("MelWeightMatrix", mel_weight_matrix),
];

fn dft<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let axis = if c.has(2) { c.fixed_int(2)? } else { c.int("axis", if c.opset < 20 { 1 } else { -2 })? };
    let inverse = c.flag("inverse", false)?;
    let onesided = c.flag("onesided", false)?;
    let points = c.g.fix_size(&x.size(axis)?)?;
    let len = if c.has(1) {
        c.fixed_int(1)?
    } else if inverse && onesided {
        2 * (points - 1)
    } else {
        points
    };
    let transform = Fourier::new(len, inverse, onesided)?;
    let points = x.transpose(axis, -2)?;
    if inverse { points.fourier(transform)? } else { spectrum(points, transform)? }.transpose(axis, -2)
}

/// A forward transform, in which the angle of a real signal's negative real bins is `+π` by any formula.
///
/// The imaginary part of such a bin is exactly `+0`, whose angle is `+π`. But ONNX has no `atan2`, and what exporters
/// write for it asks whether that part is greater than 0. So it gets a value that is, far below the rounding error.
fn spectrum(signal: Var<'_>, transform: Fourier) -> Result<Var<'_>> {
    let bins = signal.fourier(transform)?;
    if signal.size(-1)? != 1 {
        return Ok(bins);
    }
    let tiny = if bins.dtype() == DType::F64 { 2f64.powi(-80) } else { 2f64.powi(-40) };
    let above_zero = (bins.slice(-1, 0, 1, 1)? * -tiny)?.relu()?;
    bins.equal(0)?.and(signal.builder().iota(2)?.equal(1))?.select(above_zero, bins)
}

fn stft<'g>(c: &Call<'_, 'g>, signal: Var<'g>) -> Result<Var<'g>> {
    let signal = if signal.rank() == 2 { signal.unsqueeze(2)? } else { signal };
    let hop = c.size(1)?;
    let window = c.optional(2)?;
    let len = if c.has(3) { c.fixed_int(3)? } else { c.g.fix_size(&window.map_or(signal.size(1), |w| w.size(0))?)? };
    ensure!(c.g.assume_at_most(1, &hop), "the step between frames must be positive");
    let starts = (c.g.iota((signal.size(1)? - len) / &hop + 1)? * hop)?;
    let frames = signal.gather(1, (starts.unsqueeze(1)? + c.g.iota(len))?)?;
    let frames = window.map_or(Ok(frames), |window| frames * window.widened()?.unsqueeze(1))?;
    spectrum(frames, Fourier::new(len, false, c.flag("onesided", true)?)?)
}

fn table<'g>(c: &Call<'_, 'g>, shape: &[i64], entry: impl FnMut(usize) -> f64) -> Result<Var<'g>> {
    ensure!(shape.iter().all(|&size| size >= 0), "cannot make a table of shape {shape:?}");
    let shape: Shape = shape.iter().map(|&size| size as usize).collect();
    limits::check_table(&shape)?;
    Ok(c.g.constant(Tensor::from_fn(c.dtype("output_datatype")?.unwrap_or(DType::F32), shape, entry)?))
}

/// The sum of the harmonics with these amplitudes.
fn cosine_window<'g>(c: &Call<'_, 'g>, amplitudes: &[f64]) -> Result<Var<'g>> {
    let len = c.fixed_int(0)?;
    let period = if c.flag("periodic", true)? { len } else { len.saturating_sub(1) }.max(1) as usize;
    let cosine = |steps: usize| (TAU * (steps % period) as f64 / period as f64).cos();
    table(c, &[len], |i| amplitudes.iter().enumerate().map(|(k, amplitude)| amplitude * cosine(k * i)).sum())
}

fn hamming_window<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let (alpha, beta) = if c.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(c, &[c.float("alpha", alpha)?, -c.float("beta", beta)?])
}

/// Triangles over the bins of the spectrum, whose corners are evenly spaced in mels.
fn mel_weight_matrix<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let bands = c.fixed_int(0)?;
    let len = c.fixed_int(1)?;
    let rate = c.fixed_float(2)?;
    let low = (c.fixed_float(3)? / 700.0).ln_1p();
    let high = (c.fixed_float(4)? / 700.0).ln_1p();
    let corner = |index: usize| {
        let hertz = 700.0 * (low + (high - low) * index as f64 / (bands as f64 + 2.0)).exp_m1();
        ((len as f64 + 1.0) * hertz / rate).floor()
    };
    table(c, &[len / 2 + 1, bands], |i| {
        let bin = (i / bands as usize) as f64;
        let band = i % bands as usize;
        let start = corner(band);
        let peak = corner(band + 1);
        let end = corner(band + 2);
        let slope = if bin < peak { (bin - start) / (peak - start) } else { (end - bin) / (end - peak) };
        if bin == peak { 1.0 } else { slope.max(0.0) }
    })
}
