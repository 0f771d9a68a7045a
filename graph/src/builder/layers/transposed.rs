//! Transposed convolution.
//!
//! With a stride of `s`, outputs that lie `s` apart see the same taps. So each of the `s` phases is an ordinary
//! convolution with `⌈size/s⌉` taps, all phases are computed as the filters of one, and a pixel shuffle interleaves
//! them. Nothing is multiplied by the zeros that the textbook form puts between the inputs.

use crate::error::ensure;
use crate::{Result, Size, Tensor, Var, Window, limits};

impl Var<'_> {
    /// Spreads `[batch, channels, spatial…]` by the weights `[channels, filters / groups, window…]`: the gradient of
    /// [`conv`](Self::conv). A window's padding is cut off the result, and a negative one adds zeros.
    pub fn conv_transpose(self, weights: Self, windows: &[Window], groups: usize) -> Result<Self> {
        let g = self.builder;
        let is_valid = |w: &Window| [w.size, w.stride, w.dilation].iter().all(|n| (1..1 << 31).contains(n));
        let fits = [self.rank(), weights.rank()] == [windows.len() + 2; 2]
            && groups > 0
            && windows.iter().all(is_valid)
            && g.assume_equal(self.size(1)?, weights.size(0)?);
        ensure!(fits, "cannot spread {} by weights {} in {groups} groups", self.shown(), weights.shown());

        let taps = |w: &Window| ((w.size - 1) * w.dilation + 1).div_ceil(w.stride);
        let dense: Vec<Window> = windows.iter().map(taps).map(|n| Window::new(n).padded(n - 1, n - 1)).collect();
        let phases = self.conv(weights.by_phase(windows, &dense, groups)?, &dense, groups)?;
        let mut result = phases.interleaved(groups, weights.size(1)?, windows)?;

        let mut padding = vec![(Size::ZERO, Size::ZERO); self.rank()];
        for (axis, window) in (2..).zip(windows) {
            let end = (self.size(axis)? - 1) * window.stride + window.extent() - &window.after;
            let (start, stop) = (window.before.max(0), end.min(result.size(axis)?));
            padding[axis as usize] = (&start - &window.before, end - &stop);
            result = result.slice(axis, &start, stop - &start, 1)?;
        }
        result.pad(&padding, 0)
    }

    /// The weights as `[groups · phases · filters, channels / groups, taps…]`. With the filters innermost, the shuffle
    /// moves whole pixels of a channels-last picture, and along one axis it moves nothing.
    fn by_phase(self, windows: &[Window], dense: &[Window], groups: usize) -> Result<Self> {
        let (channels, filters) = (self.size(0)? / groups, self.size(1)?);
        let (mut weights, mut split) = (self, vec![groups.into(), channels.clone(), filters.clone()]);
        for (axis, (window, dense)) in (2..).zip(windows.iter().zip(dense)) {
            let mut merged = weights.shape();
            merged[axis as usize] = &merged[axis as usize] * window.dilation;
            let dilated = weights.unsqueeze(axis + 1)?.filled_to(axis + 1, window.dilation.into())?.reshape(merged)?;
            weights =
                dilated.slice(axis, 0, window.extent(), 1)?.filled_to(axis, Size::from(dense.size) * window.stride)?;
            split.extend([dense.size.into(), window.stride.into()]);
        }
        let tap_axes = (0..windows.len()).map(|i| 3 + 2 * i);
        let flipped = tap_axes.clone().try_fold(weights.reshape(split)?, |weights, axis| weights.flip(axis as i64))?;
        let order = [0].into_iter().chain(tap_axes.clone().map(|axis| axis + 1)).chain([2, 1]).chain(tap_axes);
        let all_filters = windows.iter().fold(filters * groups, |count, window| count * window.stride);
        let shape = [all_filters, channels].into_iter().chain(dense.iter().map(|window| window.size.into()));
        flipped.permute(&order.collect::<Vec<_>>())?.reshape(shape)
    }

    /// The tensor with zeros after it along `axis`. They are stored, so that constant weights stay constant.
    fn filled_to(self, axis: i64, len: Size) -> Result<Self> {
        let (g, mut shape) = (self.builder, self.shape());
        shape[self.axis(axis)?] = len - self.size(axis)?;
        let zeros = match shape.iter().map(|size| usize::try_from(size.known()?).ok()).collect::<Option<Vec<_>>>() {
            Some(shape) if self.is_constant() => {
                limits::check_table(&shape[..].into())?;
                g.constant(Tensor::zeros(self.dtype(), shape)?)
            }
            _ => g.full(self.dtype(), shape, 0)?,
        };
        g.concat(&[self, zeros], axis)
    }

    /// Turns `[batch, groups · phases · filters, spatial…]` into `[batch, groups · filters, spatial · stride…]`.
    fn interleaved(self, groups: usize, filters: Size, windows: &[Window]) -> Result<Self> {
        let (batch, rank) = (self.size(0)?, windows.len());
        let (spatial, strides) = (&self.shape()[2..], windows.iter().map(|w| w.stride.into()).collect::<Vec<Size>>());
        let pairs = (2..2 + rank).flat_map(|axis| [axis + rank + 1, axis]);
        let order: Vec<usize> = [0, 1, 2 + rank].into_iter().chain(pairs).collect();
        let grown: Vec<Size> = spatial.iter().zip(&strides).map(|(size, stride)| size * stride).collect();
        let whole = [&[batch.clone(), &filters * groups], &grown[..]].concat();
        self.reshape([&[batch, groups.into()], &strides[..], &[filters], spatial].concat())?
            .permute(&order)?
            .reshape(whole)
    }
}
