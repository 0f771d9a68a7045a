//! The VJP of a convolution: its input gradient (dgrad) and its weight gradient (wgrad).
//!
//! Both are written as forward convolutions or matmuls, so a backend needs no backward kernels. A *tap* is one position
//! in the window.

use ferrule_runtime::graph::{Result, Size, Var, Window, shape};

#[derive(Clone, Copy)]
pub(super) struct ConvBackward<'a, 'g> {
    pub(super) x: Var<'g>,
    pub(super) weights: Var<'g>,
    pub(super) windows: &'a [Window],
    pub(super) groups: usize,
    /// The gradient of the convolution's result.
    pub(super) gradient: Var<'g>,
}

impl<'g> ConvBackward<'_, 'g> {
    /// At stride 1 this is a convolution with the flipped weights, and otherwise a transposed convolution.
    pub(super) fn input_gradient(&self) -> Result<Var<'g>> {
        let Self { x, weights, windows, groups, gradient } = *self;
        let flipped_windows: Vec<_> =
            windows.iter().map(|w| w.clone().padded(w.extent() - 1 - &w.before, w.extent() - 1 - &w.after)).collect();
        let is_non_negative = |size: &Size| *size.bounds().start() >= 0;
        if flipped_windows.iter().all(|w| w.stride == 1 && is_non_negative(&w.before) && is_non_negative(&w.after)) {
            let flipped = (2..weights.rank() as i64).try_fold(weights, Var::flip)?;
            // Swap the input and output channels within each group.
            let by_group =
                flipped.reshape([&shape![groups, weights.size(0)? / groups][..], &weights.shape()[1..]].concat())?;
            let shape = [&shape![x.size(1)?, by_group.size(1)?][..], &weights.shape()[2..]].concat();
            return gradient.conv(by_group.transpose(1, 2)?.reshape(shape)?, &flipped_windows, groups);
        }
        // Choose the padding at the end so that the result has exactly the shape of `x`.
        let mut exact_windows = Vec::new();
        for (axis, w) in (2usize..).zip(windows) {
            let covered = (&gradient.shape()[axis] - 1) * w.stride + w.extent();
            exact_windows.push(w.clone().padded(&w.before, covered - &w.before - &x.shape()[axis]));
        }
        gradient.conv_transpose(weights, &exact_windows, groups)
    }

    /// With the batch and the channels swapped, this is a convolution of `x` that has the gradient as its weights.
    pub(super) fn weight_gradient(&self) -> Result<Var<'g>> {
        let Self { x, weights, windows, groups, gradient } = *self;
        let is_depthwise = groups > 1 && weights.size(1)? == 1;
        let is_pointwise = !windows.iter().any(|window| window.size > 1);
        let pixels = gradient.size(0)? * Size::product(&gradient.shape()[2..]);
        let has_few_pixels =
            pixels.known().zip(weights.size(0)?.known()).is_some_and(|(pixels, outputs)| pixels <= 2 * outputs);
        if has_few_pixels && groups == 1 && !is_pointwise {
            return self.weight_gradient_by_columns();
        }
        // The output's sizes become those of a window, which must be known.
        let output_sizes: Option<Vec<i64>> =
            gradient.shape()[2..].iter().map(|size| size.known().filter(|&n| n > 0)).collect();
        let output_sizes = match output_sizes {
            Some(sizes) if !is_depthwise && !is_pointwise => sizes,
            _ => return self.weight_gradient_by_taps(is_depthwise),
        };
        let swapped_windows: Vec<_> = windows
            .iter()
            .zip(output_sizes)
            .map(|(w, size)| {
                Window::new(size as usize).strided(w.dilation).dilated(w.stride).padded(&w.before, &w.after)
            })
            .collect();
        let batch = x.size(0)?;
        let channels = weights.size(1)?;
        let spatial = &x.shape()[2..];
        let by_group = x.reshape([&shape![batch, groups, channels][..], spatial].concat())?.transpose(0, 2)?;
        let images = by_group.reshape([&shape![channels, &batch * groups][..], spatial].concat())?;
        let mut taps = images.conv(gradient.transpose(0, 1)?, &swapped_windows, groups)?;
        for (axis, window) in (2..).zip(windows) {
            taps = taps.slice(axis, 0, window.size, 1)?;
        }
        taps.transpose(0, 1)
    }

    /// im2col and one matmul, whose result has the layout of the weights. Deep layers have many weights and few pixels, so
    /// that costs less than reordering the result of a convolution.
    fn weight_gradient_by_columns(&self) -> Result<Var<'g>> {
        let taps = self.pixels_of_each_tap()?.into_iter().map(|pixels| pixels.permute(&channels_last(pixels.rank())));
        let columns =
            self.x.builder().stack(&taps.collect::<Result<Vec<_>>>()?, -1)?.flatten(-2, -1)?.flatten(0, -2)?;
        let rows = channels_last_by_group(self.gradient, 1)?.squeeze(&[0])?;
        rows.transpose(0, 1)?.matmul(columns)?.reshape(self.weights.shape())
    }

    /// The gradient of each tap is a matmul of the result's gradient with the pixels that the tap reads.
    fn weight_gradient_by_taps(&self, is_depthwise: bool) -> Result<Var<'g>> {
        let Self { x, weights, groups, gradient, .. } = *self;
        let pixel_axes: Vec<_> = [0].into_iter().chain(2..x.rank() as i64).collect();
        let tap_shape = shape![weights.size(0)?, weights.size(1)?, 1];
        let mut taps = Vec::new();
        for pixels in self.pixels_of_each_tap()? {
            let tap = if is_depthwise && weights.size(0)? == groups as i64 {
                (gradient * pixels)?.sum(&pixel_axes)?
            } else {
                channels_last_by_group(gradient, groups)?
                    .transpose(1, 2)?
                    .matmul(channels_last_by_group(pixels, groups)?)?
            };
            taps.push(tap.reshape(&tap_shape)?);
        }
        x.builder().concat(&taps, 2)?.reshape(weights.shape())
    }

    /// For each tap, a view of the pixels of `x` that it reads, with the spatial shape of the result.
    fn pixels_of_each_tap(&self) -> Result<Vec<Var<'g>>> {
        let mut padding = vec![(Size::ZERO, Size::ZERO); 2];
        padding.extend(self.windows.iter().map(|window| (window.before.clone(), window.after.clone())));
        let mut views = vec![self.x.pad(&padding, 0)?];
        for (axis, w) in (2..).zip(self.windows) {
            let mut sliced = Vec::new();
            for view in views {
                for tap in 0..w.size {
                    sliced.push(view.slice(axis, tap * w.dilation, self.gradient.size(axis)?, w.stride as i64)?);
                }
            }
            views = sliced;
        }
        Ok(views)
    }
}

/// The order of axes that moves the channels to the end.
fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Views `[batch, channels, spatial…]` as `[groups, pixels of the batch, channels of a group]`.
fn channels_last_by_group(images: Var<'_>, groups: usize) -> Result<Var<'_>> {
    let channels_last = images.permute(&channels_last(images.rank()))?;
    let pixels = Size::product(&channels_last.shape()[..images.rank() - 1]);
    channels_last.reshape(shape![pixels, groups, images.size(1)? / groups])?.transpose(0, 1)
}
