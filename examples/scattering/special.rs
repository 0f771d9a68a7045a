//! The special functions of form factors as formulas, and the quadrature rule for the orientational average.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, PI};

use ferrule_api::graph::Expr;

/// `3 (sin x − x cos x) / x³` for `x ≥ 0`. Near zero, where that cancels, it is a Taylor series.
pub(crate) fn sphere_amplitude(x: Expr<'_>) -> Expr<'_> {
    let mut taylor = vec![1.0];
    for k in 1..7 {
        taylor.push(-taylor[k - 1] / (2 * k * (2 * k + 3)) as f64);
    }
    // Both branches are evaluated, so each gets an argument at which it is finite.
    let small = x.minimum(0.5);
    let large = x.maximum(0.25);
    let is_small = x.less(0.4);
    let series = small.square().polynomial(&taylor);
    let closed_form = (large.sin() - large * large.cos()) * 3 / (large * large.square());
    is_small.select(series, closed_form)
}

/// Where [`disc_amplitude`] changes from a Chebyshev series to Hankel's expansion.
const HANKEL_FROM: f64 = 16.0;

/// `2 J₁(x) / x` for `x ≥ 0`.
pub(crate) fn disc_amplitude(x: Expr<'_>) -> Expr<'_> {
    let near = disc_by_chebyshev(x.minimum(HANKEL_FROM + 1.0));
    let far = disc_by_hankel(x.maximum(HANKEL_FROM - 1.0));
    x.less(HANKEL_FROM).select(near, far)
}

/// Clenshaw's recurrence, in x² scaled to −1..1.
fn disc_by_chebyshev(x: Expr<'_>) -> Expr<'_> {
    let t = x.square() * (2.0 / (HANKEL_FROM * HANKEL_FROM)) - 1;
    let coefficients = disc_series();
    let mut current = t.of(0);
    let mut previous = t.of(0);
    for &coefficient in coefficients[1..].iter().rev() {
        let next = t * 2 * current - previous + coefficient;
        previous = current;
        current = next;
    }
    t * current - previous + coefficients[0]
}

/// Abramowitz and Stegun 9.2.5: the terms go to P and Q in turn, with the signs + + − −.
fn disc_by_hankel(x: Expr<'_>) -> Expr<'_> {
    let mut p_terms = Vec::new();
    let mut q_terms = Vec::new();
    let mut term = 1.0;
    for k in 1..=18 {
        let factor = f64::from(4 - (2 * k - 1) * (2 * k - 1));
        if k % 2 == 1 {
            p_terms.push(term);
        } else {
            q_terms.push(term);
            term = -term;
        }
        term = term * factor / f64::from(8 * k);
    }
    let inverse = 1.0 / x;
    let angle = x - 3.0 * FRAC_PI_4;
    let p = inverse.square().polynomial(&p_terms);
    let q = inverse.square().polynomial(&q_terms);
    (inverse * FRAC_2_PI).sqrt() * (p * angle.cos() - q * inverse * angle.sin()) * inverse * 2
}

/// The Chebyshev coefficients of `2 J₁(x) / x`, from Poisson's integral `(2/π) ∫ cos(x cos τ) sin²τ dτ` over `0..π`.
fn disc_series() -> Vec<f64> {
    let exact = |x: f64| 2.0 * midpoint_mean(|tau| (x * tau.cos()).cos() * tau.sin().powi(2));
    let mut coefficients = Vec::new();
    for k in 0..22 {
        let mean = midpoint_mean(|angle| exact(HANKEL_FROM * (angle / 2.0).cos()) * (f64::from(k) * angle).cos());
        coefficients.push(if k == 0 { mean } else { 2.0 * mean });
    }
    coefficients
}

/// The mean of a function over `0..π`, by the midpoint rule.
fn midpoint_mean(function: impl Fn(f64) -> f64) -> f64 {
    const POINTS: u32 = 48;
    let angles = (0..POINTS).map(|i| PI * (f64::from(i) + 0.5) / f64::from(POINTS));
    angles.map(function).sum::<f64>() / f64::from(POINTS)
}

/// The maximum order of one Gauss–Legendre rule. More points than that are split into panels.
const MAX_ORDER: usize = 512;

/// The number of quadrature points that average, over the angle to an axis, a function whose phase changes by up to
/// `phase` radians. It is rounded up to one of a few numbers, so that neighbouring values of q share a rule.
pub(crate) fn quadrature_points(phase: f64) -> usize {
    let needed = (0.4 * phase + 4.0 * phase.cbrt() + 6.0).ceil() as usize;
    match needed {
        0..=MAX_ORDER => needed.next_multiple_of((needed.next_power_of_two() / 8).max(4)),
        _ => needed.saturating_add(needed / 8).div_ceil(MAX_ORDER).saturating_mul(MAX_ORDER),
    }
}

/// Angles from 0 to π/2, each with its weight in the average over all directions.
pub(crate) fn directions(points: usize) -> Vec<(f64, f64)> {
    let rule = gauss_legendre(points.min(MAX_ORDER));
    let panels = points.div_ceil(MAX_ORDER);
    let half_width = FRAC_PI_2 / (2 * panels) as f64;
    let mut directions = Vec::new();
    for panel in 0..panels {
        for (node, weight) in &rule {
            let angle = half_width * ((2 * panel + 1) as f64 + node);
            directions.push((angle, half_width * weight * angle.sin()));
        }
    }
    directions
}

/// The nodes and weights of a Gauss–Legendre rule. The nodes are a Legendre polynomial's roots, by Newton's method.
fn gauss_legendre(order: usize) -> Vec<(f64, f64)> {
    let mut rule = Vec::new();
    for i in 0..order {
        let mut x = (PI * (i as f64 + 0.75) / (order as f64 + 0.5)).cos();
        for _ in 0..4 {
            let (value, derivative) = legendre(order, x);
            x -= value / derivative;
        }
        let (_, derivative) = legendre(order, x);
        rule.push((x, 2.0 / ((1.0 - x * x) * derivative.powi(2))));
    }
    rule
}

/// The value and the derivative of a Legendre polynomial, by the three-term recurrence.
fn legendre(order: usize, x: f64) -> (f64, f64) {
    let mut current = 1.0;
    let mut previous = 0.0;
    for k in 1..=order {
        let k = k as f64;
        let next = ((2.0 * k - 1.0) * x * current - (k - 1.0) * previous) / k;
        previous = current;
        current = next;
    }
    (current, order as f64 * (x * current - previous) / (x * x - 1.0))
}
