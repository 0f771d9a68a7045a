//! Convolution and pooling.

use crate::{Algorithm, BinaryOp, DType, Op, PoolOp, ReduceOp, Result, Scalar, Size, Type, Var, Window, shape};

/// The most taps of a window that are written out, so that they fuse into maps.
pub(super) const MAX_SLICES: usize = 32;

/// The most channels that the planes under a window may have together, to be convolved as one image.
const MAX_STACKED_CHANNELS: i64 = 32;

/// im2col, then one matmul for each group: `[out_channels, taps] × [taps, positions]`.
pub(super) fn conv<'g>(
    x: Var<'g>,
    weights: Var<'g>,
    windows: &[Window],
    groups: usize,
    dtype: DType,
) -> Result<Var<'g>> {
    let unfolded = unfold(x, windows, Scalar::Int(0))?;
    let spatial = 0..windows.len();
    let taps_then_positions = spatial.clone().map(|i| 2 + 2 * i).chain(spatial.map(|i| 3 + 2 * i));
    let columns = unfolded.permute(&(0..2).chain(taps_then_positions).collect::<Vec<_>>())?;
    let positions = columns.shape()[2 + windows.len()..].to_vec();

    let batch = x.size(0)?;
    let out_channels = weights.size(0)?;
    let taps = Size::product(&weights.shape()[1..]);
    let columns = columns.reshape(shape![batch, groups, taps, Size::product(&positions)])?;
    let rows = weights.reshape(shape![groups, &out_channels / groups, taps])?;
    rows.matmul_as(columns, dtype)?.reshape([vec![batch, out_channels], positions].concat())
}

/// A convolution with one spatial axis fewer for each tap along the first, whose planes join the batch.
pub(super) fn conv_by_planes<'g>(
    x: Var<'g>,
    weights: Var<'g>,
    windows: &[Window],
    groups: usize,
    dtype: DType,
) -> Result<Var<'g>> {
    let g = x.builder();
    let rank = x.rank();
    let shape = x.shape();
    let window = &windows[0];
    let planes = window.outputs(&shape[2]);
    // With the channels last, as the kernels want them, the planes of a tap are a view.
    let plane = [&shape[3..], &shape[1..2]].concat();
    let channels_last = x.permute(&[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())?;
    let flat = channels_last.reshape(shape![shape[0], shape[2], Size::product(&plane)])?;
    let mut images = Vec::new();
    for tap in taps(flat, 1, window, Scalar::Int(0))? {
        let stacked = tap.reshape([&[&shape[0] * &planes], &plane[..]].concat())?;
        images.push(stacked.permute(&[0, rank - 2].into_iter().chain(1..rank - 2).collect::<Vec<_>>())?);
    }
    let kernel = |tap: usize| weights.slice(2, tap, 1, 1)?.squeeze(&[2]);
    let mut kernels = (0..window.size).map(kernel).collect::<Result<Vec<_>>>()?;
    if groups == 1 && (&shape[1] * window.size).known().is_some_and(|channels| channels <= MAX_STACKED_CHANNELS) {
        images = vec![g.concat(&images, 1)?];
        kernels = vec![g.concat(&kernels, 1)?];
    }
    let term = |tap: usize| images[tap].conv_as(kernels[tap], &windows[1..], groups, dtype);
    let mut sum = term(0)?;
    for tap in 1..images.len() {
        sum = (sum + term(tap))?;
    }
    sum.reshape([&[shape[0].clone(), planes], &sum.shape()[1..]].concat())?.transpose(1, 2)
}

/// One pass for each axis, so that the cost is the sum of the windows' sizes and not their product.
pub(super) fn separable_pool<'g>(x: Var<'g>, op: PoolOp, windows: &[Window]) -> Result<Var<'g>> {
    let mut pooled = if op == PoolOp::Sum { x.widened()? } else { x };
    for (axis, window) in (2..).zip(windows).filter(|(_, window)| **window != Window::new(1)) {
        for window in passes(op, window) {
            let mut shape = pooled.shape();
            shape[axis] = window.outputs(&shape[axis]);
            let pass = Op::Algorithm(Algorithm::Pool { op, axis, window });
            pooled = x.builder().push(pass, &[pooled], Type::new(pooled.dtype(), shape))?;
        }
    }
    Ok(pooled)
}

/// The maximum of a wide window is that of a few shorter ones, which may overlap, and which its neighbours share.
fn passes(op: PoolOp, window: &Window) -> Vec<Window> {
    const MIN_SIZE: usize = 16;
    if op != PoolOp::Max || window.stride > 1 || window.size < MIN_SIZE {
        return vec![window.clone()];
    }
    let parts = window.size.isqrt();
    let step = window.size / parts;
    vec![
        Window { size: window.size - (parts - 1) * step, ..window.clone() },
        Window { dilation: step * window.dilation, ..Window::new(parts) },
    ]
}

pub(super) fn pool_by_slices<'g>(x: Var<'g>, op: PoolOp, axis: usize, window: &Window) -> Result<Var<'g>> {
    let combine = if op == PoolOp::Max { BinaryOp::Max } else { BinaryOp::Add };
    let taps = taps(x, axis, window, identity(op, x.dtype()))?;
    taps[1..].iter().try_fold(taps[0].widened()?, |total, tap| total.binary(combine, tap.widened()))
}

pub(super) fn pool<'g>(x: Var<'g>, op: PoolOp, windows: &[Window]) -> Result<Var<'g>> {
    let axes: Vec<i64> = (0..windows.len() as i64).map(|i| 2 + 2 * i).collect();
    unfold(x, windows, identity(op, x.dtype()))?.reduce(reduction(op), &axes)?.squeeze(&axes)
}

pub(super) fn pool_along<'g>(x: Var<'g>, op: PoolOp, axis: usize, window: &Window) -> Result<Var<'g>> {
    let axes = [axis as i64];
    unfold_axis(x, axis, window, identity(op, x.dtype()))?.reduce(reduction(op), &axes)?.squeeze(&axes)
}

pub(super) fn arg_max_pool<'g>(x: Var<'g>, windows: &[Window]) -> Result<Var<'g>> {
    let spatial = &x.shape()[2..];
    let positions = x.builder().iota(Size::product(spatial))?.reshape([&shape![1, 1], spatial].concat())?;
    let positions = positions.unfold(windows, -1)?;
    let greatest = x.pool(PoolOp::Max, windows)?.unsqueeze(2)?;
    let taps = x.unfold(windows, Scalar::lowest(x.dtype()))?;
    let is_greatest = taps.equal(greatest)?.or(!taps.equal(taps)?)?.and(positions.greater_or_equal(0))?;
    let first = is_greatest.select(positions, i64::MAX)?.min(&[2])?;
    first.less(i64::MAX)?.select(first, -1)
}

pub(super) fn identity(op: PoolOp, dtype: DType) -> Scalar {
    if op == PoolOp::Max { Scalar::lowest(dtype) } else { Scalar::Int(0) }
}

pub(super) fn reduction(op: PoolOp) -> ReduceOp {
    if op == PoolOp::Max { ReduceOp::Max } else { ReduceOp::Sum }
}

fn padded<'g>(x: Var<'g>, axis: usize, window: &Window, fill_value: Scalar) -> Result<Var<'g>> {
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    padding[axis] = (window.before.clone(), window.after.clone());
    x.pad(&padding, fill_value)
}

/// For each tap, what it reads at all positions of the window.
fn taps<'g>(x: Var<'g>, axis: usize, window: &Window, fill_value: Scalar) -> Result<Vec<Var<'g>>> {
    let positions = window.outputs(&x.shape()[axis]);
    let padded = padded(x, axis, window, fill_value)?;
    let tap = |tap: usize| padded.slice(axis as i64, tap * window.dilation, &positions, window.stride as i64);
    (0..window.size).map(tap).collect()
}

/// Replaces an axis by two: the taps of a window, and the window's positions.
fn unfold_axis<'g>(x: Var<'g>, axis: usize, window: &Window, fill_value: Scalar) -> Result<Var<'g>> {
    let g = x.builder();
    let taps = (g.iota(window.size)? * window.dilation as i64)?.unsqueeze(1)?;
    let starts = g.iota(window.outputs(&x.shape()[axis]))? * g.size(window.stride)?;
    padded(x, axis, window, fill_value)?.gather(axis as i64, (taps + starts)?)
}

/// Does that to each spatial axis.
fn unfold<'g>(x: Var<'g>, windows: &[Window], fill_value: Scalar) -> Result<Var<'g>> {
    windows.iter().enumerate().rev().try_fold(x, |x, (i, window)| unfold_axis(x, i + 2, window, fill_value))
}
