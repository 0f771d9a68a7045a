//! Interpolation: resizing along one axis, and sampling at arbitrary coordinates (grid sample).

use std::f64::consts::PI;

use super::PadMode;
use crate::error::ensure;
use crate::{Algorithm, BinaryOp, DType, PoolOp, ReduceOp, Result, Size, Var, shape};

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

/// One dimension of a separable filter, for [`Var::interpolate`]. Both parts broadcast to `[points…, taps]`.
#[derive(Clone, Copy, Debug)]
pub struct Taps<'g> {
    /// Integers: what each tap adds to the index. A negative one leaves the tap out.
    pub offsets: Var<'g>,
    /// What each tap multiplies by.
    pub weights: Var<'g>,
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
    #[doc(alias = "resize")]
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
        let offsets = (g.iota(&radius * 2)? - (&radius - 1))?;
        let taps = (index.unsqueeze(1)? + offsets)?;
        let mut inside = taps.clamp(0, size - 1)?;

        let distances = (offsets.cast(self.dtype())? - fraction.unsqueeze(1))?;
        let mut weights = interpolation.weight(((distances * narrow)? / wide)?)?;
        if grid.excludes_outside {
            weights = taps.equal(inside)?.select(weights, 0)?;
        }
        if grid.excludes_outside || grid.widening.is_some() {
            weights = (weights / weights.reduce(ReduceOp::Sum, &[1]))?;
        }
        // A widened filter has taps beyond its reach, whose elements must not matter even if they are not finite.
        if grid.widening.is_some() {
            inside = (!weights.equal(0)?)?.select(inside, -1)?;
        }
        self.interpolate(axis, &[Taps { offsets: inside, weights }], PoolOp::Sum)
    }

    /// Samples `axis` with a separable `filter`, whose points take its place. See [`Algorithm::Interpolate`].
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![2.0f32, 4.0, 8.0]));
    /// let offsets = g.constant(Tensor::new([2, 2], vec![0, 1, 2, -1])?);
    /// let means = x.interpolate(0, &[Taps { offsets, weights: g.scalar(DType::F32, 0.5)? }], PoolOp::Sum)?;
    /// assert_eq!(means.fix_value()?.to_vec::<f32>()?, [3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn interpolate(self, axis: i64, filter: &[Taps<'g>], op: PoolOp) -> Result<Self> {
        let g = self.builder;
        let axis = self.axis(axis)?;
        self.check_is_float("interpolation")?;
        let mut counts = Vec::new();
        let mut shapes = Vec::new();
        for taps in filter {
            let mut shape = g.broadcast_shapes(&[taps.offsets.shape(), taps.weights.shape()])?.to_vec();
            counts.push(shape.pop().unwrap_or(Size::ONE));
            shapes.push(shape.into());
        }
        let points = g.broadcast_shapes(&shapes)?;
        let mut inputs = vec![self];
        for (taps, count) in filter.iter().zip(counts) {
            for part in [taps.offsets.cast(DType::I32)?, taps.weights.cast(self.dtype())?] {
                let whole = part.broadcast_to([&points[..], &shape![count]].concat())?;
                inputs.push(whole.reshape(shape![Size::product(&points), count])?);
            }
        }
        let shape = |points: &[Size]| [&self.shape()[..axis], points, &self.shape()[axis + 1..]].concat();
        let flat = shape(&[Size::product(&points)]);
        g.algorithm(Algorithm::Interpolate { op, axis }, &inputs, self.dtype(), flat)?.reshape(shape(&points))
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
        let mut filter = Vec::new();
        for (coordinate, size) in coordinates.iter().zip(&self.shape()[2..]) {
            filter.push(coordinate.taps(size, interpolation, border)?);
        }
        self.sample_pixels(batch_indices, &filter, PoolOp::Sum)
    }

    /// Like [`grid_sample`](Self::grid_sample) with any separable `filter`, which has the indices along each spatial
    /// axis.
    pub fn sample_pixels(self, batch_indices: Self, filter: &[Taps<'g>], op: PoolOp) -> Result<Self> {
        let shape = self.shape();
        let fits = !filter.is_empty() && self.rank() == filter.len() + 2;
        ensure!(fits, "a filter of {} axes does not fit {}", filter.len(), self.display_shape());
        let channels_last = self.permute(&[0].into_iter().chain(2..self.rank()).chain([1]).collect::<Vec<_>>())?;
        let rows = channels_last.reshape([&shape[0] * Size::product(&shape[2..]), shape[1].clone()])?;
        // The gather makes an index outside the batch an error.
        let images = self.builder.iota(&shape[0])?.gather(0, batch_indices.cast(DType::I64)?)?.unsqueeze(-1)?;
        let mut flat = Vec::new();
        for (axis, taps) in (2..).zip(filter) {
            let mut offsets = (taps.offsets.cast(DType::I64)? * Size::product(&shape[axis + 1..]))?;
            if axis == 2 {
                offsets = offsets.less(0)?.select(offsets, offsets + images * Size::product(&shape[2..]))?;
            }
            flat.push(Taps { offsets, ..*taps });
        }
        rows.interpolate(0, &flat, op)
    }

    /// The elements around each of these coordinates along an axis of `size`. Without a `border`, those outside are
    /// left out.
    pub fn taps(self, size: &Size, interpolation: Interpolation, border: Option<PadMode>) -> Result<Taps<'g>> {
        const FAR: f64 = 1e15;
        let g = self.builder;
        let coordinates = self.unsqueeze(-1)?;
        let before = coordinates.floor()?;
        let fraction = (coordinates - before)?;
        let radius = interpolation.radius();
        let steps = (g.iota(if interpolation == Interpolation::Floor { 1 } else { 2 * radius })? + (1 - radius))?;
        let indices = (before.clamp(-FAR, FAR)?.cast(DType::I64)? + steps)?;
        let inside = indices.map_inside(size.clone(), border.unwrap_or(PadMode::Edge))?;
        let weights = match interpolation {
            Interpolation::Floor => g.scalar(self.dtype(), 1),
            // Without a kink at whole coordinates, the gradient there is that towards the next element.
            Interpolation::Linear => steps.equal(1)?.select(fraction, 1.0 - fraction),
            _ => interpolation.weight((fraction - steps.cast(self.dtype()))?),
        }?;
        let offsets = if border.is_some() { inside } else { indices.equal(inside)?.select(inside, -1)? };
        Ok(Taps { offsets, weights })
    }
}
