//! Resizing. Scales are read as the simplest fractions that they round from, so that coordinates are exact.

use ferrule_graph::{DType, Interpolation, Resampling, Result, Size, Var};

use super::slicing::positions;
use super::{Operator, axes_from, one, sizes::is_at_most};
use crate::error::ensure;
use crate::lower::{Call, Value};

pub(super) const OPERATORS: &[Operator] = &[one("Resize", resize), one("Upsample", resize)];

/// What becomes of one axis.
struct ResizedAxis {
    axis: i64,
    from: Size,
    to: Size,
    /// The scale is `up / down`, which need not be `to / from`.
    up: Size,
    down: Size,
}

#[derive(Clone, Copy, PartialEq)]
enum CoordinateMode {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop,
}

const COORDINATE_MODES: &[(&str, CoordinateMode)] = &[
    ("half_pixel", CoordinateMode::HalfPixel),
    ("half_pixel_symmetric", CoordinateMode::HalfPixelSymmetric),
    ("pytorch_half_pixel", CoordinateMode::PytorchHalfPixel),
    ("align_corners", CoordinateMode::AlignCorners),
    ("asymmetric", CoordinateMode::Asymmetric),
    ("tf_half_pixel_for_nn", CoordinateMode::HalfPixelForNearest),
    ("tf_crop_and_resize", CoordinateMode::Crop),
];

/// What is added to a coordinate before it is rounded down, in units of half an element, and whether a tie rounds down.
type Rounding = (i64, bool);

const FLOOR: Rounding = (0, false);
const CEIL: Rounding = (2, true);
const ROUNDINGS: &[(&str, Rounding)] =
    &[("round_prefer_floor", (1, true)), ("round_prefer_ceil", (1, false)), ("floor", FLOOR), ("ceil", CEIL)];

fn resize<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    use Interpolation::{Cubic, Floor, Linear};
    let input = c.input(0)?;
    let cubic = Cubic(c.float("cubic_coeff_a", -0.75)?);
    let filter = c.choice("mode", &[("nearest", Floor), ("linear", Linear), ("bilinear", Linear), ("cubic", cubic)])?;
    let mapping = if c.opset < 11 {
        CoordinateMode::Asymmetric
    } else {
        c.choice("coordinate_transformation_mode", COORDINATE_MODES)?
    };
    let rounding = c.choice("nearest_mode", ROUNDINGS)?;
    let filling = c.float("extrapolation_value", 0.0)?;
    let antialias = c.flag("antialias", false)?;
    let excludes_outside = c.flag("exclude_outside", false)?;

    let rounds = filter != Floor && !input.dtype().is_float();
    let mut x = if rounds {
        input.cast(if input.dtype().bits() < 32 { DType::F32 } else { DType::F64 })?
    } else if filter == Floor {
        input
    } else {
        input.widened()?
    };
    let axes = targets(c, input)?;
    let mut is_inside = c.g.scalar(DType::Bool, true)?;
    let region = if mapping == CoordinateMode::Crop {
        fractions(c, 1)?
    } else {
        [0, 1].map(|end| vec![(Size::from(end), Size::ONE); axes.len()]).concat()
    };
    ensure!(region.len() == 2 * axes.len(), "the region has {} numbers for {} axes", region.len(), axes.len());
    for (i, axis) in axes.iter().enumerate() {
        let ends = [&region[i], &region[axes.len() + i]];
        let is_whole = || {
            is_same(c, input, axis.axis, &ends[0].0, &Size::ZERO)
                && is_same(c, input, axis.axis, &ends[1].0, &ends[1].1)
        };
        if axis.up == axis.down && axis.from == axis.to && is_whole() {
            continue;
        }
        let exact = axis.grid(c, mapping, ends);
        let shrinks = c.opset < 11 && !is_at_most(c.g, &axis.down, &axis.up);
        let rounding = if c.opset >= 11 {
            rounding
        } else if shrinks {
            CEIL
        } else {
            FLOOR
        };
        let mut grid = if filter == Floor { rounded(&exact, rounding) } else { exact.clone() };
        if antialias {
            grid.widening = Some((axis.down.clone(), axis.up.clone()));
        }
        grid.excludes_outside = excludes_outside;
        x = x.resample(axis.axis, &grid, filter)?;
        if mapping == CoordinateMode::Crop {
            let scaled = ((positions(x, axis.axis)? * exact.step)? + exact.offset)?;
            is_inside = is_inside.and(scaled.equal(scaled.clamp(0, (&axis.from - 1) * exact.divisor)))?;
        }
    }
    if mapping == CoordinateMode::Crop {
        x = is_inside.select(x, c.g.scalar(x.dtype(), filling))?;
    }
    if rounds { x.round()? } else { x }.cast(input.dtype())
}

fn rounded(grid: &Resampling, (halves, stays_below): Rounding) -> Resampling {
    let offset = &grid.offset * 2 + &grid.divisor * halves - i64::from(stays_below);
    Resampling::new(grid.len.clone(), &grid.step * 2, offset, &grid.divisor * 2)
}

impl ResizedAxis {
    fn grid(&self, c: &Call<'_, '_>, mapping: CoordinateMode, region: [&Fraction; 2]) -> Resampling {
        let Self { from, to, up, down, .. } = self;
        let grid = |step: Size, offset: Size, divisor: Size| Resampling::new(to.clone(), step, offset, divisor);
        match mapping {
            CoordinateMode::PytorchHalfPixel if !c.g.assume_unequal(to, 1) => grid(Size::ZERO, Size::ZERO, Size::ONE),
            CoordinateMode::HalfPixel | CoordinateMode::PytorchHalfPixel => grid(down * 2, down - up, up * 2),
            CoordinateMode::HalfPixelSymmetric => grid(down * 2, (from - 1) * up - (to - 1) * down, up * 2),
            CoordinateMode::Asymmetric => grid(down.clone(), Size::ZERO, up.clone()),
            CoordinateMode::HalfPixelForNearest => grid(down * 2, down.clone(), up * 2),
            CoordinateMode::AlignCorners => grid(from - 1, Size::ZERO, (to - 1).max(1)),
            CoordinateMode::Crop => {
                let [(start, p), (end, q)] = region;
                let start = (from - 1) * start * q;
                let end = (from - 1) * end * p;
                let whole = p * q;
                if c.g.assume_unequal(to, 1) {
                    grid(end - &start, start * (to - 1), whole * (to - 1))
                } else {
                    grid(Size::ZERO, start + end, whole * 2)
                }
            }
        }
    }
}

/// A numerator and a positive denominator.
type Fraction = (Size, Size);

/// The floats of an input. Those that are not constant are read in each call.
fn fractions(c: &Call<'_, '_>, index: usize) -> Result<Vec<Fraction>> {
    if matches!(c.value(index)?, Value::Sizes(_)) || !c.input(index)?.is_constant() {
        return c.fractions(c.value(index)?);
    }
    Ok(c.fixed_floats(index)?.into_iter().map(constant_fraction).collect())
}

fn constant_fraction(value: f64) -> Fraction {
    let (numerator, denominator) = fraction(value);
    (numerator.into(), denominator.into())
}

/// Whether two sizes that describe an axis of `x` are equal. That is assumed only for the batch and the channels, which
/// are seldom resized.
fn is_same(c: &Call<'_, '_>, x: Var<'_>, axis: i64, a: &Size, b: &Size) -> bool {
    let is_leading = x.rank() > 2 && x.axis(axis).is_ok_and(|axis| axis < 2);
    a == b || (is_leading && c.g.speculates() && c.g.assume_equal(a, b))
}

/// The first convergent of the continued fraction that is the same `f32`, or the last with a modest denominator.
fn fraction(value: f64) -> (i64, i64) {
    let value = value.clamp(-1e9, 1e9);
    let mut earlier = (1, 0);
    let mut best = (value.floor() as i64, 1);
    let mut rest = value;
    while (best.0 as f64 / best.1 as f64) as f32 != value as f32 {
        rest = (rest - rest.floor()).recip();
        let term = rest.min(1e6) as i64;
        let next = (term * best.0 + earlier.0, term * best.1 + earlier.1);
        if term == 0 || next.1 > 1 << 16 {
            break;
        }
        earlier = best;
        best = next;
    }
    best
}

fn targets(c: &Call<'_, '_>, x: Var<'_>) -> Result<Vec<ResizedAxis>> {
    let axes = c.ints("axes")?.map_or_else(|| axes_from(x, 0), <[i64]>::to_vec);
    let policies = [("stretch", None), ("not_larger", Some(false)), ("not_smaller", Some(true))];
    let covers = c.choice("keep_aspect_ratio_policy", &policies)?;
    let sizes = if c.has(3) { c.sizes(3)? } else { Vec::new() };
    if sizes.is_empty() {
        return by_scales(c, x, &axes);
    }
    ensure!(sizes.len() == axes.len(), "{} sizes do not fit {} axes", sizes.len(), axes.len());
    let target = |(&axis, to): (&i64, Size)| {
        let from = x.size(axis)?;
        let to = followed(c, to, &from)?;
        let ratio = to.div_exact(&from).map(|up| (up, Size::ONE)).or(from.div_exact(&to).map(|down| (Size::ONE, down)));
        let (up, down) = ratio.unwrap_or((to.clone(), from.clone()));
        Ok(ResizedAxis { axis, from, to, up, down })
    };
    let mut targets = axes.iter().zip(sizes).map(target).collect::<Result<Vec<_>>>()?;
    if let Some(covers) = covers {
        let better =
            |a: (Size, Size), b: (Size, Size)| if is_at_most(c.g, &a.0 * &b.1, &b.0 * &a.1) == covers { b } else { a };
        let scales = targets.iter().map(|axis| (axis.up.clone(), axis.down.clone()));
        let (up, down) = scales.reduce(better).unwrap_or((Size::ONE, Size::ONE));
        for axis in &mut targets {
            axis.to = (&axis.from * &up * 2 + &down) / (&down * 2);
            axis.up = up.clone();
            axis.down = down.clone();
        }
    }
    Ok(targets)
}

/// A constant size that is a whole multiple of an overridden one stays that multiple.
fn followed(c: &Call<'_, '_>, to: Size, from: &Size) -> Result<Size> {
    let overrides = c.overrides();
    if !overrides.is_freed(from) || to.known().is_none() {
        return Ok(to);
    }
    let declared = overrides.declared(from);
    let refuse = || overrides.ambiguous(format_args!("it scales an axis of {declared} to the fixed size {to}"));
    Ok(from * to.div_exact(&declared).ok_or_else(refuse)?)
}

fn by_scales(c: &Call<'_, '_>, x: Var<'_>, axes: &[i64]) -> Result<Vec<ResizedAxis>> {
    let scales = match c.floats("scales")? {
        Some(scales) => scales.iter().map(|&scale| constant_fraction(scale.into())).collect(),
        None => fractions(c, if c.opset < 11 { 1 } else { 2 })?,
    };
    ensure!(scales.len() == axes.len(), "{} scales do not fit {} axes", scales.len(), axes.len());
    let target = |(&axis, (up, down)): (&i64, Fraction)| {
        ensure!(c.g.assume_at_most(1, &up), "the scale of axis {axis} must be positive");
        let from = x.size(axis)?;
        if is_same(c, x, axis, &up, &down) {
            return Ok(ResizedAxis { axis, to: from.clone(), from, up: Size::ONE, down: Size::ONE });
        }
        Ok(ResizedAxis { axis, to: &from * &up / &down, from, up, down })
    };
    axes.iter().zip(scales).map(target).collect()
}
