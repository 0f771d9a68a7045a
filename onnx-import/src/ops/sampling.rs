//! Operators that sample images at computed coordinates: GridSample, ROI pooling and deformable convolution.

use ferrule_graph::{DType, Interpolation, PadMode, PoolOp, Result, Size, Taps, Var, shape};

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

/// The start and the end of all regions along one axis, whose first coordinate stands in `column`, as `[regions, 1, 1]`.
fn region_edges<'g>(regions: Var<'g>, column: usize) -> Result<[Var<'g>; 2]> {
    let edge = |column: usize| select_index(regions, 1, column)?.unsqueeze(1)?.unsqueeze(1);
    Ok([edge(column)?, edge(column + 2)?])
}

/// The taps of RoiAlign's samples along an axis of `size`, as `[regions, bins, taps]`. Their weights make an average if
/// it `is_mean`.
fn roi_taps<'g>(c: &Call<'_, 'g>, column: usize, size: Size, bins: usize, is_mean: bool) -> Result<Taps<'g>> {
    let mappings = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centered = c.choice("coordinate_transformation_mode", &mappings)? && c.opset >= 16;
    let regions =
        ((c.ranked(1, 2)?.widened()? * c.float("spatial_scale", 1.0)?)? - if is_centered { 0.5 } else { 0.0 })?;
    let [start, end] = region_edges(regions, column)?;
    let extent = (end - start)?;
    let bin = (if is_centered { extent } else { extent.maximum(1)? } / bins as i64)?;
    let (count, max_count) = match c.int("sampling_ratio", 0)? {
        fixed @ 1.. => (c.g.scalar(bin.dtype(), fixed)?, fixed.into()),
        _ => (bin.ceil()?, bin.ceil()?.max(&[0, 1, 2])?.maximum(1)?.cast(DType::I64)?.to_size()?.max(1)),
    };
    let bins = c.g.iota(bins)?.unsqueeze(1)?.cast(bin.dtype())?;
    let steps = c.g.iota(max_count)?.cast(bin.dtype())?;
    let coordinates = ((start + bins * bin)? + ((steps + 0.5)? * bin)? / count.maximum(1))?;
    // A sample far outside the image counts as zero.
    let is_near = coordinates.equal(coordinates.clamp(-1, size.clone()))?;
    let is_used = if is_mean { steps.less(count)?.and(is_near) } else { steps.less(count) }?;
    let scale = is_near.select(if is_mean { count.maximum(1)?.recip() } else { c.g.scalar(bin.dtype(), 1) }?, 0)?;
    let taps = coordinates.clamp(0, &size - 1)?.taps(&size, Interpolation::Linear, Some(PadMode::Edge))?;
    Ok(Taps {
        offsets: is_used.unsqueeze(-1)?.select(taps.offsets, -1)?.flatten(2, 3)?,
        weights: (taps.weights * scale.unsqueeze(-1))?.flatten(2, 3)?,
    })
}

/// Pools the bins of regions, given their taps `down` and `across`. A bin without any gives zero.
fn pool_regions<'g>(c: &Call<'_, 'g>, images: Var<'g>, [down, across]: [Taps<'g>; 2], op: PoolOp) -> Result<Var<'g>> {
    let spread = |taps: Taps<'g>, axis: i64| -> Result<Taps<'g>> {
        Ok(Taps { offsets: taps.offsets.unsqueeze(axis)?, weights: taps.weights.unsqueeze(axis)? })
    };
    let x = c.ranked(0, 4)?;
    let images = images.unsqueeze(1)?.unsqueeze(1)?;
    let mut pooled = x.widened()?.sample_pixels(images, &[spread(down, 2)?, spread(across, 1)?], op)?;
    if op == PoolOp::Max {
        pooled = (!pooled.equal(f64::NEG_INFINITY)?)?.select(pooled, 0)?;
    }
    channels_first(pooled)?.cast(x.dtype())
}

/// Its mode `max` takes the greatest of the weighted terms of all samples.
fn roi_align<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 4)?;
    let op = c.choice("mode", &[("avg", PoolOp::Sum), ("max", PoolOp::Max)])?;
    let down = roi_taps(c, 1, x.size(2)?, c.count("output_height", Some(1))?, op == PoolOp::Sum)?;
    let across = roi_taps(c, 0, x.size(3)?, c.count("output_width", Some(1))?, op == PoolOp::Sum)?;
    pool_regions(c, c.input(2)?.reshape([down.offsets.size(0)?])?, [down, across], op)
}

fn max_roi_pool<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 4)?;
    let regions = c.ranked(1, 2)?.widened()?;
    let bins = c.ints("pooled_shape")?.unwrap_or_default();
    ensure!(bins.len() == 2, "the pooled_shape must have 2 sizes, not {}", bins.len());
    let scaled = (regions * c.float("spatial_scale", 1.0)?)?;
    let pixels = ((scaled.abs()? + 0.5)?.floor()? * scaled.sign())?;
    let taps = |column: usize, size: Size, bins: i64| -> Result<Taps<'g>> {
        let [start, end] = region_edges(pixels, column)?;
        let step = (((end - start)? + 1)?.maximum(1)? / bins)?;
        let bin = c.g.iota(bins)?.cast(step.dtype())?.unsqueeze(1)?;
        let first = ((bin * step)?.floor()? + start)?.clamp(0, size.clone())?.cast(DType::I64)?;
        let end = ((((bin + 1)? * step)?.ceil()? + start)?).clamp(0, size)?.cast(DType::I64)?;
        let indices = (first + c.g.iota((end - first)?.max(&[0, 1, 2])?.maximum(1)?.to_size()?.max(1)))?;
        Ok(Taps { offsets: indices.less(end)?.select(indices, -1)?, weights: c.g.full(step.dtype(), [1, 1, 1], 1)? })
    };
    let filter = [taps(2, x.size(2)?, bins[0])?, taps(1, x.size(3)?, bins[1])?];
    pool_regions(c, select_index(regions, 1, 0)?, filter, PoolOp::Max)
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
