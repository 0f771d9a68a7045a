//! The gradients of convolution and pooling, in forms that run on the kernels of the forward pass.

use ferrule_runtime::graph::{PoolOp, Result, Size, Var, Window, shape};

use super::movement::padded;
use super::zeros_like;

/// The most taps along an axis for which a pool's gradient is spelled out tap by tap.
const MOST_TAPS: usize = 32;

pub(super) struct Conv<'a, 'g> {
    pub(super) x: Var<'g>,
    pub(super) weights: Var<'g>,
    pub(super) windows: &'a [Window],
    pub(super) groups: usize,
    pub(super) gradient: Var<'g>,
}

impl<'g> Conv<'_, 'g> {
    /// Without a stride it is a convolution with the mirrored filters.
    pub(super) fn of_picture(&self) -> Result<Var<'g>> {
        let Self { x, weights, windows, groups, gradient } = *self;
        let rest = |window: &Window, padding: &Size| window.extent() - 1 - padding;
        let mirrored: Vec<_> =
            windows.iter().map(|w| w.clone().padded(rest(w, &w.before), rest(w, &w.after))).collect();
        let is_padding = |size: &Size| *size.bounds().start() >= 0;
        if mirrored.iter().all(|w| w.stride == 1 && is_padding(&w.before) && is_padding(&w.after)) {
            let flipped = (2..weights.rank() as i64).try_fold(weights, Var::flip)?;
            let by_group =
                flipped.reshape([&shape![groups, weights.size(0)? / groups][..], &weights.shape()[1..]].concat())?;
            let shape = [&shape![x.size(1)?, by_group.size(1)?][..], &weights.shape()[2..]].concat();
            return gradient.conv(by_group.transpose(1, 2)?.reshape(shape)?, &mirrored, groups);
        }
        let exact = (2..).zip(windows).map(|(axis, w): (usize, _)| {
            let reach = (&gradient.shape()[axis] - 1) * w.stride + w.extent();
            w.clone().padded(&w.before, reach - &w.before - &x.shape()[axis])
        });
        gradient.conv_transpose(weights, &Vec::from_iter(exact), groups)
    }

    /// With the batch as channels, it is a convolution whose filters are the gradient's pictures.
    pub(super) fn of_weights(&self) -> Result<Var<'g>> {
        let Self { x, weights, windows, groups, gradient } = *self;
        let sizes: Option<Vec<i64>> =
            gradient.shape()[2..].iter().map(|size| size.known().filter(|&n| n > 0)).collect();
        let is_depthwise = groups > 1 && weights.size(1)? == 1;
        let Some(sizes) = sizes.filter(|_| !is_depthwise && windows.iter().any(|window| window.size > 1)) else {
            return self.tap_by_tap(is_depthwise);
        };
        let swapped = |(w, &size): (&Window, &i64)| {
            Window::new(size as usize).strided(w.dilation).dilated(w.stride).padded(&w.before, &w.after)
        };
        let batch = x.size(0)?;
        let channels = weights.size(1)?;
        let spatial = &x.shape()[2..];
        let by_group = x.reshape([&shape![batch, groups, channels][..], spatial].concat())?.transpose(0, 2)?;
        let pictures = by_group.reshape([&shape![channels, &batch * groups][..], spatial].concat())?;
        let taps = pictures.conv(
            gradient.transpose(0, 1)?,
            &windows.iter().zip(&sizes).map(swapped).collect::<Vec<_>>(),
            groups,
        )?;
        (2..).zip(windows).try_fold(taps, |taps, (axis, window)| taps.slice(axis, 0, window.size, 1))?.transpose(0, 1)
    }

    /// Each tap's gradient is a product of the gradient with the pixels that the tap reads.
    fn tap_by_tap(&self, is_depthwise: bool) -> Result<Var<'g>> {
        let Self { x, weights, windows, groups, gradient } = *self;
        let mut padding = vec![(Size::ZERO, Size::ZERO); 2];
        padding.extend(windows.iter().map(|window| (window.before.clone(), window.after.clone())));
        let mut views = vec![x.pad(&padding, 0)?];
        for (axis, w) in (2..).zip(windows) {
            let tap =
                |view: Var<'g>, tap: usize| view.slice(axis, tap * w.dilation, gradient.size(axis)?, w.stride as i64);
            views = views.iter().flat_map(|&view| (0..w.size).map(move |t| tap(view, t))).collect::<Result<_>>()?;
        }
        let pixels: Vec<_> = [0].into_iter().chain(2..x.rank()).collect();
        // `[groups, pixels, channels of a group]`
        let rows = |picture: Var<'g>| {
            let last = picture.permute(&[&pixels[..], &[1]].concat())?;
            let count = Size::product(&last.shape()[..pixels.len()]);
            last.reshape(shape![count, groups, picture.size(1)? / groups])?.transpose(0, 1)
        };
        let product = |view: Var<'g>| {
            if is_depthwise && weights.size(0)? == groups as i64 {
                (gradient * view)?.sum(&pixels.iter().map(|&axis| axis as i64).collect::<Vec<_>>())
            } else {
                rows(gradient)?.transpose(1, 2)?.matmul(rows(view)?)
            }
        };
        let column = shape![weights.size(0)?, weights.size(1)?, 1];
        let taps = views.into_iter().map(|view| product(view)?.reshape(&column)).collect::<Result<Vec<_>>>()?;
        x.builder().concat(&taps, 2)?.reshape(weights.shape())
    }
}

pub(super) fn is_small(windows: &[Window]) -> bool {
    windows.iter().all(|window| window.size.max(window.stride) <= MOST_TAPS)
}

/// A pool is one pool along each axis, the last first. A maximum's gradient then goes to the first of equal elements.
pub(super) fn pool<'g>(x: Var<'g>, op: PoolOp, windows: &[Window], gradient: Var<'g>) -> Result<Var<'g>> {
    let mut stages = vec![x];
    for (axis, window) in windows.iter().enumerate().rev() {
        let mut alone = vec![Window::new(1); windows.len()];
        alone[axis] = window.clone();
        stages.insert(0, if *window == Window::new(1) { stages[0] } else { stages[0].pool(op, &alone)? });
    }
    let active = windows.iter().enumerate().filter(|(_, window)| **window != Window::new(1));
    active.into_iter().try_fold(gradient, |gradient, (axis, window)| {
        let y = stages[axis];
        let x = stages[axis + 1];
        let winners = (op == PoolOp::Max).then(|| winning_taps(x, y, axis + 2, window)).transpose()?;
        spread(gradient, winners, axis + 2, window, &x.shape()[axis + 2])
    })
}

/// For each window, the first tap that holds its maximum `y`.
fn winning_taps<'g>(x: Var<'g>, y: Var<'g>, axis: usize, window: &Window) -> Result<Var<'g>> {
    let len = &x.shape()[axis] + &window.before + &window.after;
    let g = x.builder();
    let x = padded(x, axis, window.before.clone(), len, f64::NAN)?;
    (0..window.size).rev().try_fold(g.scalar(y.dtype(), -1)?, |later, tap| {
        let values = x.slice(axis as i64, tap * window.dilation, &y.shape()[axis], window.stride as i64)?;
        values.equal(y)?.select(g.scalar(y.dtype(), tap as i64)?, later)
    })
}

/// Hands each window's gradient to its taps, or to its winning one. Inputs that lie a stride apart get the same taps of
/// neighbouring windows, so each such phase is one map, and nothing is scattered.
fn spread<'g>(
    gradient: Var<'g>,
    winners: Option<Var<'g>>,
    axis: usize,
    window: &Window,
    len: &Size,
) -> Result<Var<'g>> {
    let along = axis as i64;
    let reach = (window.size - 1) * window.dilation / window.stride;
    let cells = (&gradient.shape()[axis] + reach).max((len + &window.before).div_ceil(window.stride));
    let shifted = |x: Var<'g>, tap: usize| {
        padded(x, axis, reach.into(), &cells + reach, 0.0)?.slice(
            along,
            reach - tap * window.dilation / window.stride,
            &cells,
            1,
        )
    };
    let phase = |phase: usize| {
        let mut taps =
            (0..window.size).filter(|tap| tap * window.dilation % window.stride == phase).map(|tap| match winners {
                Some(winners) => shifted(winners, tap)?.equal(tap as i64)?.select(shifted(gradient, tap)?, 0),
                None => shifted(gradient, tap),
            });
        let first = taps.next().unwrap_or_else(|| zeros_like(shifted(gradient, 0)?))?;
        taps.try_fold(first, |sum, share| sum + share)?.unsqueeze(along + 1)
    };
    let phases = (0..window.stride).map(phase).collect::<Result<Vec<_>>>()?;
    let mut shape = gradient.shape();
    shape[axis] = &cells * window.stride;
    gradient.builder().concat(&phases, along + 1)?.reshape(shape)?.slice(along, &window.before, len, 1)
}
