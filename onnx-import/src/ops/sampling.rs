//! Operators that sample images at computed coordinates: GridSample, ROI pooling and deformable convolution.

use ferrule_graph::{DType, Interpolation, PadMode, Result, Size, Var, shape};

use super::conv_pool::{explicit_windows, kernel_of, with_channel_bias};
use super::slicing::positions;
use super::{Operator, formula, one};
use crate::error::ensure;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("GridSample", grid_sample),
    one("com.microsoft.GridSample", grid_sample),
    one("AffineGrid", affine_grid),
    one("RoiAlign", roi_align),
    one("MaxRoiPool", max_roi_pool),
    one("DeformConv", deform_conv),
];

/// Element `index` along `axis`, without that axis.
pub(super) fn select_index(x: Var<'_>, axis: i64, index: impl Into<Size>) -> Result<Var<'_>> {
    x.slice(axis, index, 1, 1)?.squeeze(&[axis])
}

/// Moves the last axis to just after the first.
pub(super) fn channels_first(x: Var<'_>) -> Result<Var<'_>> {
    let last = x.axis(-1)?;
    x.permute(&[0, last].into_iter().chain(1..last).collect::<Vec<_>>())
}

/// Applies a `layer` that wants its channels first to a tensor that has them last.
pub(super) fn in_channels_last<'g>(x: Var<'g>, layer: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    let y = layer(channels_first(x)?)?;
    y.permute(&[0].into_iter().chain(2..y.rank()).chain([1]).collect::<Vec<_>>())
}

fn grid_sample<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    use Interpolation::{Cubic, Floor, Linear};
    let x = c.input(0)?;
    let grid = c.input(1)?.widened()?;
    let aligns = c.flag("align_corners", false)?;
    let cubic = Cubic(-0.75);
    let modes = [("linear", Linear), ("bilinear", Linear), ("nearest", Floor), ("cubic", cubic), ("bicubic", cubic)];
    let filter = c.choice("mode", &modes)?;
    let mirror = if aligns { PadMode::Reflect } else { PadMode::Symmetric };
    let border =
        c.choice("padding_mode", &[("zeros", None), ("border", Some(PadMode::Edge)), ("reflection", Some(mirror))])?;
    let fits = x.rank() > 2 && grid.rank() == x.rank() && c.g.assume_equal(grid.size(-1)?, x.rank() - 2);
    ensure!(
        fits && c.g.assume_equal(grid.size(0)?, x.size(0)?),
        "the grid {} does not fit {}",
        grid.shape(),
        x.shape()
    );

    let coordinate = |axis: usize| {
        let unit = (select_index(grid, -1, x.rank() - 1 - axis)? + 1)?;
        let size = x.size(axis as i64)?;
        let position = if aligns { (unit * 0.5)? * (size - 1) } else { ((unit * size)? - 1)? * 0.5 }?;
        if filter == Floor { position.round() } else { Ok(position) }
    };
    let coordinates = (2..x.rank()).map(coordinate).collect::<Result<Vec<_>>>()?;
    let wide = if x.dtype().is_float() { x.widened()? } else { x.cast(DType::F64)? };
    channels_first(wide.grid_sample(positions(coordinates[0], 0)?, &coordinates, filter, border)?)?.cast(x.dtype())
}

fn affine_grid<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let sizes = c.sizes(1)?;
    let aligns = c.flag("align_corners", false)?;
    ensure!(matches!(sizes.len(), 4 | 5), "the size must have 4 or 5 elements, not {}", sizes.len());
    let spatial = &sizes[2..];
    let rank = sizes.len() - 2;
    formula(c, |theta| {
        let matrices = theta.reshape([&sizes[..1], &vec![Size::ONE; rank], &shape![rank, rank + 1]].concat())?;
        let points = c.g.full(DType::Bool, [spatial, &[Size::ONE]].concat(), false)?;
        spatial.iter().enumerate().try_fold(select_index(matrices, -1, rank)?, |sum, (axis, size)| {
            let twice = (positions(points, axis as i64)? * 2)?;
            let (from_start, span) = if aligns { (twice, (size - 1).max(1)) } else { ((twice + 1)?, size.clone()) };
            let unit = ((from_start - span.clone())?.cast(theta.dtype())? / span)?;
            sum + select_index(matrices, -1, rank - 1 - axis)? * unit
        })
    })
}

/// The samples of all regions along one axis, as `[regions, bins, samples]`.
struct Samples<'g> {
    /// Limited to the image.
    coordinates: Var<'g>,
    /// False for a sample far outside the image, which counts as zero, and for one beyond the region's number.
    is_read: Var<'g>,
    is_used: Var<'g>,
}

impl<'g> Samples<'g> {
    /// `column` is where the regions' first coordinate along the axis stands.
    fn along(c: &Call<'_, 'g>, column: usize, size: Size, bins: usize) -> Result<Self> {
        let mappings = [("half_pixel", true), ("output_half_pixel", false)];
        let is_centered = c.choice("coordinate_transformation_mode", &mappings)? && c.opset >= 16;
        let regions = (c.ranked(1, 2)?.widened()? * c.float("spatial_scale", 1.0)?)?;
        let edge =
            |column| (select_index(regions, 1, column)? - if is_centered { 0.5 } else { 0.0 })?.reshape([-1, 1, 1]);
        let extent = (edge(column + 2)? - edge(column))?;
        let bin = (if is_centered { extent } else { extent.maximum(1)? } / bins as i64)?;
        let (count, max_count) = match c.int("sampling_ratio", 0)? {
            fixed @ 1.. => (c.g.scalar(bin.dtype(), fixed)?, fixed.into()),
            _ => (bin.ceil()?, bin.ceil()?.max(&[0, 1, 2])?.maximum(1)?.cast(DType::I64)?.to_size()?),
        };
        let bins = c.g.iota(bins)?.unsqueeze(1)?.cast(bin.dtype())?;
        let steps = c.g.iota(max_count)?.cast(bin.dtype())?;
        let coordinates = ((edge(column)? + bins * bin)? + ((steps + 0.5)? * bin)? / count.maximum(1))?;
        let is_used = steps.less(count)?.broadcast_to(coordinates.shape())?;
        let is_read = coordinates.equal(coordinates.clamp(-1, size.clone()))?.and(is_used)?;
        Ok(Self { coordinates: coordinates.clamp(0, size - 1)?, is_read, is_used })
    }
}

/// Works on `[regions, bins down, samples down, bins across, samples across, channels]`.
fn roi_align<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 4)?.widened()?;
    let batch_indices = c.input(2)?.reshape([-1, 1, 1, 1, 1])?;
    let down = Samples::along(c, 1, x.size(2)?, c.count("output_height", Some(1))?)?;
    let across = Samples::along(c, 0, x.size(3)?, c.count("output_width", Some(1))?)?;
    let rows = |v: Var<'g>| v.unsqueeze(3)?.unsqueeze(4);
    let columns = |v: Var<'g>| v.unsqueeze(1)?.unsqueeze(2);
    let coordinates = [rows(down.coordinates)?, columns(across.coordinates)?];
    let is_read = rows(down.is_read)?.and(columns(across.is_read))?.unsqueeze(-1)?;
    let is_used = rows(down.is_used)?.and(columns(across.is_used))?.unsqueeze(-1)?;

    let count = is_used.cast(x.dtype())?.sum(&[2, 4])?;
    let pooled = if c.choice("mode", &[("avg", true), ("max", false)])? {
        let samples = x.grid_sample(batch_indices, &coordinates, Interpolation::Linear, Some(PadMode::Edge))?;
        (is_read.select(samples, 0)?.sum(&[2, 4])? / count.maximum(1))?
    } else {
        let samples = is_read.select(greatest_corner(x, batch_indices, coordinates)?, 0)?;
        count.greater(0)?.select(is_used.select(samples, f64::NEG_INFINITY)?.max(&[2, 4])?, 0)?
    };
    channels_first(pooled)?.cast(c.input(0)?.dtype())
}

/// The greatest of the four weighted terms of a linear interpolation, which is what RoiAlign's `max` takes.
fn greatest_corner<'g>(x: Var<'g>, batch_indices: Var<'g>, [row, column]: [Var<'g>; 2]) -> Result<Var<'g>> {
    let term = |down: i32, across: i32| {
        let corner = [(row.floor()? + down)?, (column.floor()? + across)?];
        let weight = ((1.0 - (row - corner[0])?.abs()?)? * (1.0 - (column - corner[1])?.abs()?))?;
        x.grid_sample(batch_indices, &corner, Interpolation::Floor, Some(PadMode::Edge))? * weight.unsqueeze(-1)
    };
    term(0, 0)?.maximum(term(0, 1))?.maximum(term(1, 0))?.maximum(term(1, 1))
}

/// Masks each bin out of the whole image, one axis after the other.
fn max_roi_pool<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 4)?;
    let regions = c.ranked(1, 2)?.widened()?;
    let bins = c.ints("pooled_shape")?.unwrap_or_default();
    let scale = c.float("spatial_scale", 1.0)?;
    ensure!(bins.len() == 2, "the pooled_shape must have 2 sizes, not {}", bins.len());
    let edge = |column: usize| {
        let position = (select_index(regions, 1, column)? * scale)?.reshape([-1, 1, 1, 1, 1])?;
        (position.abs()? + 0.5)?.floor()? * position.sign()
    };
    // Turns `[regions, channels, a, b]` into `[regions, channels, b, bins of a]`.
    let pool = |x: Var<'g>, column: usize, bins: i64| {
        let step = (((edge(column + 2)? - edge(column))? + 1)?.maximum(1)? / bins)?;
        let bin = c.g.iota(bins)?.cast(step.dtype())?.unsqueeze(1)?;
        let index = (c.g.iota(x.size(2)?)?.cast(step.dtype())? - edge(column))?;
        let is_inside = index.greater_or_equal((bin * step)?.floor())?.and(index.less(((bin + 1)? * step)?.ceil()))?;
        is_inside.select(x.transpose(2, 3)?.unsqueeze(3)?, f64::NEG_INFINITY)?.max(&[4])
    };
    let images = x.gather(0, select_index(regions, 1, 0)?.cast(DType::I64)?)?;
    let greatest = pool(pool(images, 2, bins[0])?, 1, bins[1])?;
    (!greatest.equal(f64::NEG_INFINITY)?)?.select(greatest, 0)
}

fn deform_conv<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?.widened()?;
    let weights = c.input(1)?.widened()?;
    let offsets = c.input(2)?.widened()?;
    let groups = c.count("group", Some(1))?;
    let offset_groups = c.count("offset_group", Some(1))?;
    let windows = explicit_windows(c, &kernel_of(c, weights)?)?;
    let mask = c.optional(4)?.map(Var::widened).transpose()?;
    let y = x.deformed_taps(offsets, mask, &windows, offset_groups)?.conv_taps(weights, groups)?;
    with_channel_bias(y, c.optional(3)?)?.cast(c.input(0)?.dtype())
}
