//! The sizes of a convolution or a pooling.

use std::ops::Range;

/// The sizes of a layer. Its output is not empty.
#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    /// The number of images.
    pub batch: usize,
    /// The input channels of all groups.
    pub channels: usize,
    /// The output channels of all groups.
    pub out_channels: usize,
    /// The number of groups, which divides both numbers of channels. It is 1 for pooling.
    pub groups: usize,
    /// The window along the height.
    pub vertical: ConvAxis,
    /// The window along the width.
    pub horizontal: ConvAxis,
}

/// A sliding window along one axis. The padding after the input is whatever the last window reaches.
#[derive(Clone, Copy, Debug)]
pub struct ConvAxis {
    /// The size of the input.
    pub input: usize,
    /// The size of the output.
    pub output: usize,
    /// The size of the window.
    pub taps: usize,
    /// The distance from one window to the next.
    pub stride: usize,
    /// The distance from one tap to the next.
    pub dilation: usize,
    /// The padding before the input.
    pub before: usize,
}

impl ConvAxis {
    /// The length from the first tap of the first window to the last tap of the last.
    pub(crate) fn reach(self) -> usize {
        (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// Whether any tap lies in the padding.
    pub(super) fn is_padded(self) -> bool {
        self.before > 0 || self.reach() > self.input
    }

    /// The taps of window `output` that lie in the image.
    #[inline]
    pub(super) fn taps_inside(self, output: usize) -> Range<usize> {
        let first_from =
            |index: usize| index.saturating_sub(output * self.stride).div_ceil(self.dilation).min(self.taps);
        first_from(self.before)..first_from(self.before + self.input)
    }
}
