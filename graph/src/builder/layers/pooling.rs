//! Average pooling, max-pool indices, and unfolding (im2col).

use crate::error::ensure;
use crate::{DType, PoolOp, ReduceOp, Result, Scalar, Size, Var, Window};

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

    /// For each window of `[batch, channels, spatial…]`, the element of `labels` at the position of the window's first
    /// maximum. Labels are signed integers from 0 up, and broadcast over batch and channels.
    pub fn max_pool_indices(self, labels: Self, windows: &[Window]) -> Result<Self> {
        let greatest = self.pool(PoolOp::Max, windows)?.unsqueeze(2)?;
        let taps = self.unfold(windows, Scalar::lowest(self.dtype()))?;
        let labels = labels.unfold(windows, -1)?;
        let is_greatest = taps.equal(greatest)?.or(!taps.equal(taps)?)?.and(labels.greater_or_equal(0))?;
        let first = is_greatest.cast(DType::I32)?.reduce(ReduceOp::ArgMax, &[2])?;
        labels.broadcast_to(taps.shape())?.gather_elements(2, first)?.squeeze(&[2])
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
