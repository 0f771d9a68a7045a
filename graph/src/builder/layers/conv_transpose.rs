//! Transposed convolution.
//!
//! This is the sub-pixel (polyphase) form. With a stride of `s`, outputs that lie `s` apart see the same taps. So each
//! of the `s` phases is an ordinary convolution. Phases with the same window are computed as the output channels of one
//! convolution, and a pixel shuffle interleaves them. No zeros are inserted into the input, so an infinity reaches only
//! the outputs whose windows hold it.

use crate::error::ensure;
use crate::size::gcd;
use crate::{Result, Size, Tensor, Var, Window, limits};

/// Adjacent phases along one axis that read their input through the same window.
#[derive(Clone, Copy)]
struct PhaseGroup {
    phases: usize,
    /// The taps that each phase has, which may be none.
    taps: usize,
    /// The first phase's first tap. The next phase has the one after it.
    first_tap: usize,
    /// How many inputs back that tap reads.
    delay: usize,
}

/// The phases of one axis.
struct Phases {
    phase_groups: Vec<PhaseGroup>,
    /// From one tap of a phase to its next, among the weights and among the inputs.
    tap_step: usize,
    dilation: usize,
    /// By how much each phase is longer than the input.
    growth: usize,
}

impl Phases {
    fn of(window: &Window) -> Result<Self> {
        let &Window { size, stride, dilation, .. } = window;
        limits::check_table(&[size].into())?;
        let common = gcd(stride as u64, dilation as u64) as usize;
        let tap_step = stride / common;
        let mut first_taps: Vec<_> = (0..size.min(tap_step)).collect();
        first_taps.sort_by_key(|tap| tap * dilation % stride);

        let empty = |phases| PhaseGroup { phases, taps: 0, first_tap: 0, delay: 0 };
        let mut phase_groups: Vec<PhaseGroup> = Vec::new();
        let mut next_phase = 0;
        for first_tap in first_taps {
            let delay = first_tap * dilation / stride;
            let phase = first_tap * dilation % stride;
            let taps = (size - first_tap).div_ceil(tap_step);
            if phase > next_phase {
                phase_groups.push(empty(phase - next_phase));
            }
            match phase_groups.last_mut() {
                Some(group)
                    if (group.taps, group.delay, group.first_tap + group.phases) == (taps, delay, first_tap) =>
                {
                    group.phases += 1;
                }
                _ => phase_groups.push(PhaseGroup { phases: 1, taps, first_tap, delay }),
            }
            next_phase = phase + 1;
        }
        if next_phase < stride {
            phase_groups.push(empty(stride - next_phase));
        }
        Ok(Self { phase_groups, tap_step, dilation: dilation / common, growth: (size - 1) * dilation / stride })
    }

    fn window(&self, group: PhaseGroup) -> Window {
        let reach = (group.taps - 1) * self.dilation;
        let dilation = if group.taps > 1 { self.dilation } else { 1 };
        Window::new(group.taps).dilated(dilation).padded(group.delay + reach, self.growth - group.delay)
    }

    /// Replaces the weights' `axis` by two: the taps of a phase group's window, and its phases.
    fn select<'g>(&self, group: PhaseGroup, weights: Var<'g>, axis: usize) -> Result<Var<'g>> {
        let mut shape = weights.shape().to_vec();
        if shape[axis] == Size::from(group.taps * group.phases) {
            shape.splice(axis..=axis, [group.taps.into(), group.phases.into()]);
            return weights.reshape(shape)?.flip(axis as i64);
        }
        let tap = |i: usize| {
            (group.first_tap + (group.taps - 1 - i / group.phases) * self.tap_step + i % group.phases) as i64
        };
        let taps =
            Tensor::new([group.taps, group.phases], (0..group.taps * group.phases).map(tap).collect::<Vec<_>>())?;
        weights.gather(axis as i64, weights.builder.constant(taps))
    }
}

/// One layer, while its phase groups are built.
struct ConvTranspose<'g> {
    input: Var<'g>,
    weights: Var<'g>,
    groups: usize,
    axes: Vec<Phases>,
}

impl<'g> ConvTranspose<'g> {
    /// The results of the `chosen` phase groups of the first axes and of all phase groups of the others, as
    /// `[batch, groups, out_channels]` and then the positions and the phases of each axis.
    fn results(&self, chosen: &[PhaseGroup]) -> Result<Var<'g>> {
        let Some(axis) = self.axes.get(chosen.len()) else { return self.convolve(chosen) };
        let parts = axis.phase_groups.iter().map(|&group| self.results(&[chosen, &[group]].concat()));
        self.input.builder.concat(&parts.collect::<Result<Vec<_>>>()?, 4 + 2 * chosen.len() as i64)
    }

    /// The results of one phase group of each axis.
    fn convolve(&self, phase_groups: &[PhaseGroup]) -> Result<Var<'g>> {
        let batch = self.input.size(0)?;
        let out_channels = self.weights.size(1)?;
        let rank = phase_groups.len();
        let phases: Vec<_> = phase_groups.iter().map(|group| Size::from(group.phases)).collect();
        let positions: Vec<_> =
            self.input.shape()[2..].iter().zip(&self.axes).map(|(n, axis)| n + axis.growth).collect();
        let shape = [&[batch, self.groups.into()], &phases[..], &[out_channels], &positions].concat();
        let sums = if phase_groups.iter().any(|group| group.taps == 0) {
            self.input.builder.full(self.input.dtype(), shape, 0)?
        } else {
            let windows: Vec<_> = self.axes.iter().zip(phase_groups).map(|(axis, &group)| axis.window(group)).collect();
            self.input.conv(self.phase_weights(phase_groups)?, &windows, self.groups)?.reshape(shape)?
        };
        let pairs = (2..2 + rank).flat_map(|axis| [axis + rank + 1, axis]);
        sums.permute(&[0, 1, 2 + rank].into_iter().chain(pairs).collect::<Vec<_>>())
    }

    /// The weights as `[groups · phases · out_channels, channels / groups, taps…]`. With the output channels innermost,
    /// the shuffle moves whole pixels of a channels-last image, and along one axis it moves nothing.
    fn phase_weights(&self, phase_groups: &[PhaseGroup]) -> Result<Var<'g>> {
        let mut weights = self.weights;
        for (index, (axis, &group)) in self.axes.iter().zip(phase_groups).enumerate().rev() {
            weights = axis.select(group, weights, 2 + index)?;
        }
        let channels = weights.size(0)? / self.groups;
        let all_out_channels =
            phase_groups.iter().fold(weights.size(1)? * self.groups, |count, group| count * group.phases);
        let grouped = weights.reshape([&[self.groups.into(), channels.clone()], &weights.shape()[1..]].concat())?;
        let tap_axes = (0..phase_groups.len()).map(|index| 3 + 2 * index);
        let order = [0].into_iter().chain(tap_axes.clone().map(|axis| axis + 1)).chain([2, 1]).chain(tap_axes);
        let shape = [all_out_channels, channels].into_iter().chain(phase_groups.iter().map(|group| group.taps.into()));
        grouped.permute(&order.collect::<Vec<_>>())?.reshape(shape)
    }
}

impl Var<'_> {
    /// Transposed convolution of `[batch, channels, spatial…]` with the weights
    /// `[channels, out_channels / groups, window…]`: the gradient of [`conv`](Self::conv). A window's padding is cut
    /// off the result, and a negative one adds zeros.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([1, 1, 2], vec![1.0f32, 2.0])?);
    /// let weights = g.constant(Tensor::new([1, 1, 2], vec![1.0f32, 10.0])?);
    /// let y = x.conv_transpose(weights, &[Window::new(2).strided(2)], 1)?;
    /// assert_eq!(y.fix_value()?.to_vec::<f32>()?, [1.0, 10.0, 2.0, 20.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "deconv")]
    pub fn conv_transpose(self, weights: Self, windows: &[Window], groups: usize) -> Result<Self> {
        let g = self.builder;
        let is_valid = |w: &Window| [w.size, w.stride, w.dilation].iter().all(|n| (1..1 << 31).contains(n));
        let fits = [self.rank(), weights.rank()] == [windows.len() + 2; 2]
            && groups > 0
            && windows.iter().all(is_valid)
            && g.assume_equal(self.size(1)?, weights.size(0)?)
            && windows.iter().zip(&weights.shape()[2..]).all(|(window, size)| g.assume_equal(size, window.size));
        ensure!(
            fits,
            "cannot apply a transposed convolution to {} with weights {} in {groups} groups",
            self.display_shape(),
            weights.display_shape()
        );

        let axes = windows.iter().map(Phases::of).collect::<Result<_>>()?;
        let phases = ConvTranspose { input: self, weights, groups, axes }.results(&[])?;
        let merged: Vec<_> = phases.shape()[1..].chunks(2).map(Size::product).collect();
        let mut result = phases.reshape([&[self.size(0)?], &merged[..]].concat())?;

        let mut padding = vec![(Size::ZERO, Size::ZERO); self.rank()];
        for (axis, window) in (2..).zip(windows) {
            let end = (self.size(axis)? - 1) * window.stride + window.extent() - &window.after;
            let start = window.before.max(0);
            let stop = end.min(result.size(axis)?);
            padding[axis as usize] = (&start - &window.before, end - &stop);
            result = result.slice(axis, &start, stop - &start, 1)?;
        }
        result.pad(&padding, 0)
    }
}
