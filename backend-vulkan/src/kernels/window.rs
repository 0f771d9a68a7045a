//! The geometry of a window that slides over an image, for convolution and pooling. A *tap* is one element of the
//! window.

use cubecl::prelude::*;

use crate::access::Divisor;
use crate::shader::argument;

argument! {
    /// How a window moves along one axis of an image.
    struct WindowAxis {
        /// The image's size along the axis, and its stride in memory.
        size: usize,
        stride: usize,
        /// The number of the window's positions.
        positions: Divisor,
        step: usize,
        dilation: usize,
        padding: usize,
    }
}

argument! {
    struct Window {
        y: WindowAxis,
        x: WindowAxis,
        /// The taps of one row of the window.
        columns: Divisor,
        image_stride: usize,
    }
}

/// A position in an image, or a distance between two. Coordinates in the leading padding wrap to large numbers.
#[derive(CubeType)]
pub(crate) struct Point {
    pub(crate) position: usize,
    pub(crate) y: usize,
    pub(crate) x: usize,
}

#[cube]
impl Window {
    /// The first tap of output pixel number `pixel`, in images that start at `start`.
    pub(crate) fn origin(&self, pixel: usize, start: usize) -> Point {
        let (rest, column) = self.x.positions.divide(pixel);
        let (image, row) = self.y.positions.divide(rest);
        let y = row * self.y.step - self.y.padding;
        let x = column * self.x.step - self.x.padding;
        Point { position: start + image * self.image_stride + y * self.y.stride + x * self.x.stride, y, x }
    }

    /// From the first tap to number `tap`, and then `extra` elements on in memory.
    pub(crate) fn tap(&self, tap: usize, extra: usize) -> Point {
        let (row, column) = self.columns.divide(tap);
        self.shift(row, column, extra)
    }

    /// Likewise to the tap in a `row` and a `column` of the window.
    pub(crate) fn shift(&self, row: usize, column: usize, extra: usize) -> Point {
        let y = row * self.y.dilation;
        let x = column * self.x.dilation;
        Point { position: extra + y * self.y.stride + x * self.x.stride, y, x }
    }

    /// Whether a tap is in the image and not in its padding.
    pub(crate) fn contains(&self, origin: &Point, tap: &Point) -> bool {
        (origin.y + tap.y < self.y.size) && (origin.x + tap.x < self.x.size)
    }
}
