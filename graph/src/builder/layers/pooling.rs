//! Average pooling, max-pool indices, unfolding (im2col) and folding (col2im).

use crate::error::ensure;
use crate::{Algorithm, DType, PoolOp, Result, Scalar, Size, Taps, Var, Window, shape};

impl Var<'_> {
    /// The mean of each window of `[batch, channels, spatial…]`. `counted` says how much of the padding before and
    /// after each spatial axis counts as zeros; the rest is left out of the mean.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([1, 1, 4], vec![1.0f32, 3.0, 5.0, 9.0])?);
    /// let pooled = x.average_pool(&[Window::new(2).strided(2)], &[(0.into(), 0.into())])?;
    /// assert_eq!(pooled.fix_value()?.to_vec::<f32>()?, [2.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "avg_pool")]
    pub fn average_pool(self, windows: &[Window], counted: &[(Size, Size)]) -> Result<Self> {
        self.check_is_float("an average")?;
        ensure!(
            counted.len() == windows.len(),
            "{} pairs of padding do not fit {} windows",
            counted.len(),
            windows.len()
        );
        let g = self.builder;
        let sums = self.widened()?.pool(PoolOp::Sum, windows)?;
        let mut count = g.size(1)?;
        for (axis, (window, (before, after))) in (2..).zip(windows.iter().zip(counted)) {
            if window.before == *before && window.after == *after {
                count = (count * window.size as i64)?;
                continue;
            }
            // Each window starts `first` into the counted range.
            let first = ((sums.axis_indices(axis)? * window.stride as i64)? + (before - &window.before))?;
            let taps_below = |index: Size| {
                let distance = (g.size(index + (window.dilation - 1))? - first)?.relu()?;
                (distance / window.dilation as i64)?.minimum(window.size as i64)
            };
            count = (count * (taps_below(self.size(axis as i64)? + before + after)? - taps_below(Size::ZERO)))?;
        }
        (sums / count.cast(sums.dtype()))?.cast(self.dtype())
    }

    /// For each window of `[batch, channels, spatial…]`, the `I64` position of its first maximum, counted row by row
    /// within the spatial axes.
    pub fn max_pool_indices(self, windows: &[Window]) -> Result<Self> {
        let shape = self.pool(PoolOp::Max, windows)?.shape();
        if let [window] = windows {
            return self.unsqueeze(2)?.max_pool_indices(&[Window::new(1), window.clone()])?.squeeze(&[2]);
        }
        self.builder.algorithm(Algorithm::ArgMaxPool { windows: windows.into() }, &[self], DType::I64, shape)
    }

    /// Adds each tap of `[batch, channels, taps, windows]`, floats, to the place that [`unfold`](Self::unfold) would
    /// have read it from, in images of these `sizes`.
    #[doc(alias("col2im", "overlap_add"))]
    pub fn fold_windows(self, windows: &[Window], sizes: &[Size]) -> Result<Self> {
        let g = self.builder;
        ensure!(windows.len() == sizes.len(), "{} windows do not fit {} axes", windows.len(), sizes.len());
        let images = g.full(DType::I32, [&shape![self.size(0)?, self.size(1)?], sizes].concat(), 0)?;
        let positions = images.pool(PoolOp::Max, windows)?.shape()[2..].to_vec();
        let kernel: Vec<Size> = windows.iter().map(|window| window.size.into()).collect();
        let columns =
            self.reshape([&images.shape()[..2], &[Size::product(&kernel) * Size::product(&positions)]].concat())?;
        let tiles = |((window, count), size): ((&Window, &Size), &Size)| {
            *window == Window { stride: window.size, ..Window::new(window.size) } && count * window.size == *size
        };
        if windows.iter().zip(&positions).zip(sizes).all(tiles) {
            let interleaved = (2..2 + windows.len()).flat_map(|tap| [tap + windows.len(), tap]);
            let patches = columns.reshape([&images.shape()[..2], &kernel, &positions].concat())?;
            return patches
                .permute(&[0, 1].into_iter().chain(interleaved).collect::<Vec<_>>())?
                .reshape(images.shape());
        }
        let mut filter = Vec::new();
        for (i, window) in windows.iter().enumerate() {
            let stride = window.stride as i64;
            // The last window that starts at or before a place, and those before it that may still reach it.
            let place = (images.axis_indices(2 + i)? + window.before.clone())?.unsqueeze(-1)?;
            let position = ((place / stride)? - g.iota(window.extent().div_ceil(stride)))?;
            let distance = (place - position * stride)?;
            let tap = (distance / window.dilation as i64)?;
            let is_tap = (tap * window.dilation as i64)?.equal(distance)?.and(tap.less(window.size as i64))?;
            let is_read = is_tap.and(position.equal(position.clamp(0, &positions[i] - 1)))?;
            let tap_stride = Size::product(&kernel[i + 1..]) * Size::product(&positions);
            let offsets = ((tap * tap_stride)? + position * Size::product(&positions[i + 1..]))?;
            filter.push(Taps { offsets: is_read.select(offsets, -1)?, weights: g.scalar(self.dtype(), 1)? });
        }
        columns.interpolate(2, &filter, PoolOp::Sum)?.reshape(images.shape())
    }

    /// The taps of each window of `[batch, channels, spatial…]`, as `[batch, channels, taps, windows…]`.
    /// Those in the padding are `filling`.
    #[doc(alias = "im2col")]
    pub fn unfold(self, windows: &[Window], filling: impl Into<Scalar>) -> Result<Self> {
        let g = self.builder;
        let positions = g.full(DType::I32, self.shape(), 0)?.pool(PoolOp::Max, windows)?.shape();
        let mut padding = vec![(Size::ZERO, Size::ZERO); 2];
        padding.extend(windows.iter().map(|window| (window.before.clone(), window.after.clone())));
        let mut taps = self.pad(&padding, filling)?;
        for (i, window) in windows.iter().enumerate().rev() {
            let offsets = (g.iota(window.size)? * window.dilation as i64)?.unsqueeze(1)?;
            taps = taps.gather(i as i64 + 2, (offsets + g.iota(&positions[i + 2])? * window.stride as i64)?)?;
        }
        let spatial = 0..windows.len();
        let order: Vec<usize> =
            (0..2).chain(spatial.clone().map(|i| 2 + 2 * i)).chain(spatial.map(|i| 3 + 2 * i)).collect();
        let count = windows.iter().fold(Size::ONE, |count, window| count * window.size);
        taps.permute(&order)?.reshape([&positions[..2], &[count], &positions[2..]].concat())
    }
}
