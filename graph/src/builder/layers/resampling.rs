//! Interpolation: resizing along one axis, and sampling at arbitrary coordinates (grid sample).

use std::f64::consts::PI;

use super::PadMode;
use crate::error::ensure;
use crate::{BinaryOp, DType, ReduceOp, Result, Size, Var};

/// How a value between elements is interpolated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at or before the position.
    Floor,
    /// A straight line through two elements.
    Linear,
    /// Keys' cubic through four elements, with this coefficient: −0.75 in OpenCV and PyTorch, −0.5 in Pillow.
    Cubic(f64),
    /// Lanczos' windowed sinc through six elements. Its weights add up to 1 only where they are normalised.
    Lanczos3,
}

impl Interpolation {
    /// How far from a position elements have weight.
    fn radius(self) -> i64 {
        match self {
            Self::Floor | Self::Linear => 1,
            Self::Cubic(_) => 2,
            Self::Lanczos3 => 3,
        }
    }

    fn weight<'g>(self, offset: Var<'g>) -> Result<Var<'g>> {
        let x = offset.abs()?;
        if self == Self::Lanczos3 {
            let sinc = |angle: Var<'g>| (!angle.equal(0)?)?.select((angle.sin()? / angle)?, 1);
            return x.less(3)?.select((sinc((x * PI)?)? * sinc((x * (PI / 3.0))?))?, 0);
        }
        let Self::Cubic(a) = self else { return (1.0 - x)?.relu() };
        let near = (((((x * (a + 2.0))? - (a + 3.0))? * x)? * x)? + 1.0)?;
        let far = (((x - 1.0)? * (x - 2.0)?.pow(2))? * a)?;
        x.less(1)?.select(near, x.less(2)?.select(far, 0))
    }
}

/// The positions at which [`Var::resample`] reads an axis: output `i` lies at `(i·step + offset) / divisor`.
/// Integers keep that exact, so that rounding never picks the wrong neighbour.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resampling {
    /// The number of outputs.
    pub len: Size,
    /// The distance between outputs, times the divisor.
    pub step: Size,
    /// The position of the first output, times the divisor.
    pub offset: Size,
    /// Positive.
    pub divisor: Size,
    /// Against aliasing, the filter is widened by this numerator over this denominator, if that is above 1.
    pub widening: Option<(Size, Size)>,
    /// Whether positions beyond the ends have no weight. If not, they repeat the elements at the ends.
    pub excludes_outside: bool,
}

impl Resampling {
    /// The `len` positions `(i·step + offset) / divisor`.
    pub fn new(len: Size, step: Size, offset: Size, divisor: Size) -> Self {
        Self { len, step, offset, divisor, widening: None, excludes_outside: false }
    }

    /// The positions that scale an axis of size `from` to `to`, with elements as cells whose outer edges stay.
    pub fn scaling(from: &Size, to: &Size) -> Self {
        Self::new(to.clone(), from * 2, from - to, to * 2)
    }

    /// How often each element is repeated, if that is all that rounding these positions down does.
    fn repeats(&self, size: &Size) -> Option<i64> {
        let step = self.step.known()?;
        let offset = self.offset.known()?;
        let divisor = self.divisor.known()?;
        let times = divisor.checked_div(step).filter(|times| times * step == divisor)?;
        ((0..step).contains(&offset) && self.len == size * times).then_some(times)
    }
}

/// One of the elements that each sample is made from.
struct Tap<'g> {
    index: Var<'g>,
    weight: Var<'g>,
    /// False where it lies among the zeros around the tensor.
    is_inside: Var<'g>,
}

impl Tap<'_> {
    /// This tap together with one along the next axis, which has this size.
    fn combined(&self, next: &Self, size: &Size) -> Result<Self> {
        Ok(Self {
            index: ((self.index * size.clone())? + next.index)?,
            weight: (self.weight * next.weight.cast(self.weight.dtype()))?,
            is_inside: self.is_inside.and(next.is_inside)?,
        })
    }
}

impl<'g> Var<'g> {
    /// Scales one axis. Apply it to each in turn to resize an image.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![0.0f32, 4.0]));
    /// let doubled = x.resample(0, &Resampling::scaling(&2.into(), &4.into()), Interpolation::Linear)?;
    /// assert_eq!(doubled.fix_value()?.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("resize", "interpolate"))]
    pub fn resample(self, axis: i64, grid: &Resampling, interpolation: Interpolation) -> Result<Self> {
        let g = self.builder;
        let axis = self.axis(axis)? as i64;
        let size = self.size(axis)?;
        match grid.repeats(&size) {
            Some(1) if grid.offset == 0 && grid.widening.is_none() => return Ok(self),
            Some(times) if interpolation == Interpolation::Floor => return self.repeat_interleave(axis, times),
            _ => {}
        }
        let scaled = ((g.iota(&grid.len)? * grid.step.clone())? + grid.offset.clone())?;
        let rest = scaled.wrapped(grid.divisor.clone())?;
        let before = (scaled - rest)?.unchecked_binary(BinaryOp::Div, grid.divisor.clone())?;
        if interpolation == Interpolation::Floor {
            return self.gather(axis, before.clamp(0, size - 1)?);
        }
        self.check_is_float("interpolation")?;
        let fraction = (rest.cast(self.dtype())? / grid.divisor.clone())?;
        self.filtered(axis, before, fraction, grid, interpolation)
    }

    /// Each element `times` over along `axis`: `a a b b`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 2]));
    /// assert_eq!(x.repeat_interleave(0, 2)?.fix_value()?.to_vec::<i32>()?, [1, 1, 2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn repeat_interleave(self, axis: i64, times: impl Into<Size>) -> Result<Self> {
        let axis = self.axis(axis)?;
        let times = times.into();
        let mut spread = self.shape().to_vec();
        let mut merged = self.shape();
        merged[axis] = &merged[axis] * &times;
        spread.insert(axis + 1, times);
        self.unsqueeze(axis as i64 + 1)?.broadcast_to(spread)?.reshape(merged)
    }

    /// The weighted sum of the taps around each position, which is an index and a fraction.
    fn filtered(
        self,
        axis: i64,
        index: Self,
        fraction: Self,
        grid: &Resampling,
        interpolation: Interpolation,
    ) -> Result<Self> {
        let g = self.builder;
        let size = self.size(axis)?;
        let (wide, narrow) = grid.widening.clone().map_or((Size::ONE, Size::ONE), |(a, b)| (a.max(&b), b));
        let radius = (&wide * interpolation.radius()).div_ceil(&narrow);
        let offsets = (g.iota(&radius * 2)? - (&radius - 1))?.unsqueeze(1)?;
        let taps = (index + offsets)?;
        let inside = taps.clamp(0, size - 1)?;

        let mut weights = interpolation.weight((((offsets.cast(self.dtype())? - fraction)? * narrow)? / wide)?)?;
        if grid.excludes_outside {
            weights = taps.equal(inside)?.select(weights, 0)?;
        }
        if grid.excludes_outside || grid.widening.is_some() {
            weights = (weights / weights.reduce(ReduceOp::Sum, &[0]))?;
        }
        let weights = (axis + 1..self.rank() as i64).try_fold(weights, |weights, _| weights.unsqueeze(-1))?;
        // A widened filter has taps beyond its reach, whose elements must not matter even if they are not finite.
        let weighted = |values: Self, weights: Self| match grid.widening {
            Some(_) => (!weights.equal(0)?)?.select((values * weights)?, 0),
            None => values * weights,
        };
        let Some(few @ 1..=2) = radius.known() else {
            return weighted(self.gather(axis, inside)?, weights)?.sum(&[axis]);
        };
        // A few terms written out fuse into one map, and make no tensor of all the taps.
        let row = |table: Self, tap: i64| table.slice(0, tap, 1, 1)?.squeeze(&[0]);
        let term = |tap: i64| weighted(self.gather(axis, row(inside, tap)?)?, row(weights, tap)?);
        (1..2 * few).try_fold(term(0)?, |sum, tap| sum + term(tap))
    }

    /// The channels of `[batch, channels, spatial…]` at arbitrary points, as `[points…, channels]`.
    ///
    /// `batch_indices` gives each point's index in the batch, and `coordinates` its position along each spatial axis,
    /// counted in elements; all of them broadcast. Without a `border`, the tensor is surrounded by zeros.
    pub fn grid_sample(
        self,
        batch_indices: Self,
        coordinates: &[Self],
        interpolation: Interpolation,
        border: Option<PadMode>,
    ) -> Result<Self> {
        ensure!(
            self.rank() == coordinates.len() + 2,
            "{} coordinates do not fit {}",
            coordinates.len(),
            self.display_shape()
        );
        ensure!(coordinates.len() <= 5, "cannot interpolate along {} axes", coordinates.len());
        let g = self.builder;
        let shape = self.shape();
        let channels_last = self.permute(&[0].into_iter().chain(2..self.rank()).chain([1]).collect::<Vec<_>>())?;
        let rows = channels_last.reshape([&shape[0] * Size::product(&shape[2..]), shape[1].clone()])?;

        let is_inside = g.scalar(DType::Bool, true)?;
        let mut corners =
            vec![Tap { index: batch_indices.cast(DType::I64)?, weight: g.scalar(self.dtype(), 1)?, is_inside }];
        for (coordinate, size) in coordinates.iter().zip(&shape[2..]) {
            let taps = coordinate.taps(size, interpolation, border)?;
            let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
            corners = pairs.map(|(corner, tap)| corner.combined(tap, size)).collect::<Result<_>>()?;
        }
        // Select the zeros outside rather than multiply by 0, since the element that is read instead may be infinite.
        let term = |corner: &Tap<'g>| {
            let values = corner.is_inside.unsqueeze(-1)?.select(rows.gather(0, corner.index)?, 0)?;
            values * corner.is_inside.select(corner.weight, 0)?.unsqueeze(-1)
        };
        corners[1..].iter().try_fold(term(&corners[0])?, |sum, corner| sum + term(corner))
    }

    /// The elements around each of these coordinates.
    fn taps(self, size: &Size, interpolation: Interpolation, border: Option<PadMode>) -> Result<Vec<Tap<'g>>> {
        const FAR: f64 = 1e15;
        let before = self.floor()?;
        let is_single = interpolation == Interpolation::Floor;
        let fraction = (self - before)?;
        let tap = |offset: i64| {
            let index = (before.clamp(-FAR, FAR)?.cast(DType::I64)? + offset)?;
            let inside = index.map_inside(size.clone(), border.unwrap_or(PadMode::Edge))?;
            let weight = match (interpolation, offset) {
                (Interpolation::Floor, _) => self.builder.scalar(self.dtype(), 1),
                // Without a kink at whole coordinates, the gradient there is that towards the next element.
                (Interpolation::Linear, 0) => 1.0 - fraction,
                (Interpolation::Linear, _) => Ok(fraction),
                _ => interpolation.weight((fraction - offset)?),
            }?;
            let is_inside =
                if border.is_some() { self.builder.scalar(DType::Bool, true) } else { index.equal(inside) }?;
            Ok(Tap { index: inside, weight, is_inside })
        };
        let radius = interpolation.radius();
        (1 - radius..=if is_single { 0 } else { radius }).map(tap).collect()
    }
}
