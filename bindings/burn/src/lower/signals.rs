//! Interpolation and Fourier transforms.

use burn_backend::ops::{InterpolateMode, InterpolateOptions};
use ferrule_api::graph::{Fourier, Interpolation, Resampling, Result, Size, Var};

use super::len;

pub(crate) fn interpolate<'g>(x: Var<'g>, size: [usize; 2], options: &InterpolateOptions) -> Result<Var<'g>> {
    let filter = match options.mode {
        InterpolateMode::Nearest => Interpolation::Floor,
        InterpolateMode::Bilinear => Interpolation::Linear,
        InterpolateMode::Bicubic => Interpolation::Cubic(-0.75),
        InterpolateMode::Lanczos3 => Interpolation::Lanczos3,
    };
    let resize_axis = |x: Var<'g>, axis: i64, to: Size| {
        let from = x.size(axis)?;
        let mut resampling = match filter {
            Interpolation::Floor => Resampling::new(to.clone(), from, Size::ZERO, to),
            _ if options.align_corners => Resampling::new(to.clone(), from - 1, Size::ZERO, (to - 1).max(1)),
            _ => Resampling::scaling(&from, &to),
        };
        resampling.excludes_outside = filter == Interpolation::Lanczos3;
        x.resample(axis, &resampling, filter)
    };
    x.in_full_precision(|x| resize_axis(resize_axis(x, 2, size[0].into())?, 3, size[1].into()))
}

/// The real FFT of `points` samples resize_axis `axis`, with the real and imaginary parts resize_axis a new last axis.
pub(crate) fn rfft(signal: Var<'_>, axis: i64, points: Option<usize>) -> Result<Var<'_>> {
    let transform = Fourier::new(points.unwrap_or(len(signal, axis)?) as i64, false, true)?;
    fourier_along(signal.unsqueeze(-1)?, axis, transform)
}

/// The inverse of [`rfft`].
pub(crate) fn irfft<'g>(real: Var<'g>, imaginary: Var<'g>, axis: i64, points: Option<usize>) -> Result<Var<'g>> {
    let transform = Fourier::new(points.unwrap_or(2 * len(real, axis)?.saturating_sub(1)) as i64, true, true)?;
    let parts = real.builder().concat(&[real.unsqueeze(-1)?, imaginary.unsqueeze(-1)?], -1)?;
    fourier_along(parts, axis, transform)?.squeeze(&[-1])
}

fn fourier_along(x: Var<'_>, axis: i64, transform: Fourier) -> Result<Var<'_>> {
    x.in_full_precision(|x| x.transpose(axis, -2)?.fourier(transform)?.transpose(axis, -2))
}
