//! Deformable convolution: a deformable im2col, which samples every tap of every window, then one matmul for each
//! group.

use crate::error::ensure;
use crate::{Interpolation, Result, Size, Var, Window, shape};

impl Var<'_> {
    /// The taps of each window of `[batch, channels, spatial…]`, as `[batch, channels, taps, windows…]`, each moved
    /// by its offset and scaled by its mask. `offsets` is `[batch, groups · taps · spatial axes, windows…]`, and `mask`
    /// is `[batch, groups · taps, windows…]`; the channels of a group share them.
    pub fn deformed_taps(self, offsets: Self, mask: Option<Self>, windows: &[Window], groups: usize) -> Result<Self> {
        let rank = windows.len();
        let shape = self.shape();
        let fits = rank > 0 && groups > 0 && self.rank() == rank + 2;
        ensure!(fits, "{} is not a batch, {groups} groups of channels and {rank} spatial axes", self.display_shape());
        let kernel: Vec<Size> = windows.iter().map(|window| window.size.into()).collect();
        let outputs: Vec<Size> = windows.iter().zip(&shape[2..]).map(|(window, size)| window.outputs(size)).collect();
        let entries = &shape[0] * groups;
        let taps = Size::product(&kernel);
        let area = Size::product(&outputs);

        let offsets = offsets.reshape([std::slice::from_ref(&entries), &kernel, &[rank.into()], &outputs].concat())?;
        let coordinate = |(i, window): (usize, &Window)| {
            let offset = offsets.slice(1 + rank as i64, i, 1, 1)?.squeeze(&[1 + rank as i64])?;
            let tap = ((offset.axis_indices(1 + i)? * window.dilation as i64)? - window.before.clone())?;
            offset + (tap + offset.axis_indices(1 + rank + i)? * window.stride as i64)?.cast(offset.dtype())
        };
        let coordinates = windows.iter().enumerate().map(coordinate).collect::<Result<Vec<_>>>()?;
        let images = self.reshape([&[entries.clone(), &shape[1] / groups], &shape[2..]].concat())?;
        let samples = images.grid_sample(coordinates[0].axis_indices(0)?, &coordinates, Interpolation::Linear, None)?;
        let samples = samples.reshape(shape![entries, taps, area, images.size(1)?])?.permute(&[0, 3, 1, 2])?;
        let masked = mask.map_or(Ok(samples), |mask| samples * mask.reshape(shape![entries, 1, taps, area]))?;
        masked.reshape([&shape[..2], &[taps], &outputs].concat())
    }

    /// Finishes a convolution from its taps, `[batch, channels, taps, windows…]`, with the weights of
    /// [`conv`](Self::conv).
    pub fn conv_taps(self, weights: Self, groups: usize) -> Result<Self> {
        let shape = self.shape();
        let kernel = weights.shape();
        let fits = groups > 0 && self.rank() > 3 && self.rank() == weights.rank() + 1;
        ensure!(
            fits,
            "cannot convolve the taps {} with weights {} in {groups} groups",
            self.display_shape(),
            weights.display_shape()
        );
        let inner = Size::product(&kernel[1..]);
        let rows = weights.reshape(shape![groups, &kernel[0] / groups, inner])?;
        let products = rows.matmul(self.reshape(shape![shape[0], groups, inner, Size::product(&shape[3..])])?)?;
        products.reshape([&shape[..1], &kernel[..1], &shape[3..]].concat())
    }
}
