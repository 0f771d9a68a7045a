//! The special functions of form factors as formulas, and the rule that averages over directions.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, PI};

use ferrule_api::graph::Expr;

/// `3 (sin x − x cos x) / x³` for `x ≥ 0`. Near zero, where that cancels, it is Taylor's series.
pub(crate) fn sphere_amplitude(x: Expr<'_>) -> Expr<'_> {
    let series = (1..=7).scan(1.0, |term, k| Some(std::mem::replace(term, -*term / f64::from(2 * k * (2 * k + 3)))));
    let near = x.minimum(0.5);
    let far = x.maximum(0.25);
    x.less(0.4).select(
        near.square().polynomial(&Vec::from_iter(series)),
        (far.sin() - far * far.cos()) * 3 / (far * far.square()),
    )
}

/// Where [`disc_amplitude`] changes from a Chebyshev series to Hankel's expansion.
const HANKEL_FROM: f64 = 16.0;

/// `2 J₁(x) / x` for `x ≥ 0`.
pub(crate) fn disc_amplitude(x: Expr<'_>) -> Expr<'_> {
    // Clenshaw's recurrence, in x² scaled to −1..1.
    let t = x.minimum(HANKEL_FROM + 1.0).square() * (2.0 / (HANKEL_FROM * HANKEL_FROM)) - 1;
    let series = disc_series();
    let (last, before) =
        series[1..].iter().rev().fold((t.of(0), t.of(0)), |(last, before), &c| (t * 2 * last - before + c, last));
    let near = t * last - before + series[0];

    // Abramowitz and Stegun 9.2.5: the terms go to P and Q in turn, with the signs + + − −.
    let terms: Vec<_> = (1..=18)
        .scan(1.0, |term, k| {
            let sign = if k % 2 == 0 { -1.0 } else { 1.0 };
            Some(std::mem::replace(term, sign * *term * f64::from(4 - (2 * k - 1) * (2 * k - 1)) / f64::from(8 * k)))
        })
        .collect();
    let far = x.maximum(HANKEL_FROM - 1.0);
    let inverse = 1.0 / far;
    let angle = far - 3.0 * FRAC_PI_4;
    let [p, q] = [0, 1]
        .map(|first| inverse.square().polynomial(&terms.iter().copied().skip(first).step_by(2).collect::<Vec<_>>()));
    x.less(HANKEL_FROM)
        .select(near, (inverse * FRAC_2_PI).sqrt() * (p * angle.cos() - q * inverse * angle.sin()) * inverse * 2)
}

/// The Chebyshev coefficients of `2 J₁(x) / x`, from Poisson's integral `(2/π) ∫ cos(x cos τ) sin²τ dτ` over `0..π`.
fn disc_series() -> Vec<f64> {
    const POINTS: u32 = 48;
    let angles = || (0..POINTS).map(|i| PI * (f64::from(i) + 0.5) / f64::from(POINTS));
    let mean = |term: &dyn Fn(f64) -> f64| angles().map(term).sum::<f64>() / f64::from(POINTS);
    let exact = |x: f64| 2.0 * mean(&|tau| (x * tau.cos()).cos() * tau.sin().powi(2));
    let coefficient = |k: u32| {
        f64::from(1 + k.min(1)) * mean(&|angle| exact(HANKEL_FROM * (angle / 2.0).cos()) * (f64::from(k) * angle).cos())
    };
    (0..22).map(coefficient).collect()
}

/// The most points of one Gauss–Legendre rule. Longer rules are made of several.
const MOST_POINTS: usize = 512;

/// The points that average, over the angle to an axis, a function whose phase changes by up to `swing` radians. It is one
/// of a few numbers, so that neighbouring values of q share a rule.
pub(crate) fn points_for(swing: f64) -> usize {
    let needed = (0.4 * swing + 4.0 * swing.cbrt() + 6.0).ceil() as usize;
    match needed {
        0..=MOST_POINTS => needed.next_multiple_of((needed.next_power_of_two() / 8).max(4)),
        _ => needed.saturating_add(needed / 8).div_ceil(MOST_POINTS).saturating_mul(MOST_POINTS),
    }
}

/// Angles from 0 to π/2, with weights for the mean over all directions.
pub(crate) fn directions(points: usize) -> Vec<(f64, f64)> {
    let rule = gauss_legendre(points.min(MOST_POINTS));
    let panels = points.div_ceil(MOST_POINTS);
    let half = FRAC_PI_2 / (2 * panels) as f64;
    let angles = (0..panels)
        .flat_map(|panel| rule.iter().map(move |(x, weight)| (half * ((2 * panel + 1) as f64 + x), half * weight)));
    angles.map(|(angle, weight)| (angle, weight * angle.sin())).collect()
}

/// The roots of a Legendre polynomial by Newton's method, with their weights.
fn gauss_legendre(points: usize) -> Vec<(f64, f64)> {
    let n = points as f64;
    let value_and_slope = |x: f64| {
        let step = |(own, lower): (f64, f64), k: f64| (((2.0 * k - 1.0) * x * own - (k - 1.0) * lower) / k, own);
        let (own, lower) = (1..=points).map(|k| k as f64).fold((1.0, 0.0), step);
        (own, n * (x * own - lower) / (x * x - 1.0))
    };
    let point = |i: usize| {
        let x = (0..4).fold((PI * (i as f64 + 0.75) / (n + 0.5)).cos(), |x, _| {
            let (value, slope) = value_and_slope(x);
            x - value / slope
        });
        (x, 2.0 / ((1.0 - x * x) * value_and_slope(x).1.powi(2)))
    };
    (0..points).map(point).collect()
}
