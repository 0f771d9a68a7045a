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
        depth: ComptimeOption<WindowDepth>,
        image_stride: usize,
    }
}

argument! {
    /// The outermost axis of a volume.
    struct WindowDepth {
        z: WindowAxis,
        /// The rows of taps in one plane of the window.
        rows: Divisor,
    }
}

/// A position in an image, or a distance between two. Coordinates in the leading padding wrap to large numbers.
#[derive(CubeType)]
pub(crate) struct Point {
    pub(crate) position: usize,
    pub(crate) z: usize,
    pub(crate) y: usize,
    pub(crate) x: usize,
}

#[cube]
impl Point {
    /// A position outside any image.
    pub(crate) fn at(position: usize) -> Point {
        Point { position, z: 0, y: 0, x: 0 }
    }
}

#[cube]
impl Window {
    /// The first tap of output pixel number `pixel`, in images that start at `start`.
    pub(crate) fn origin(&self, pixel: usize, start: usize) -> Point {
        let (rest, column) = self.x.positions.divide(pixel);
        let (plane, row) = self.y.positions.divide(rest);
        let y = row * self.y.step - self.y.padding;
        let x = column * self.x.step - self.x.padding;
        let in_plane = start + y * self.y.stride + x * self.x.stride;
        #[comptime]
        match &self.depth {
            ComptimeOption::Some(depth) => {
                let (image, layer) = depth.z.positions.divide(plane);
                let z = layer * depth.z.step - depth.z.padding;
                Point { position: in_plane + image * self.image_stride + z * depth.z.stride, z, y, x }
            }
            ComptimeOption::None => Point { position: in_plane + plane * self.image_stride, z: 0, y, x },
        }
    }

    /// From the first tap to number `tap`, and then `extra` elements on in memory.
    pub(crate) fn tap(&self, tap: usize, extra: usize) -> Point {
        let (line, column) = self.columns.divide(tap);
        #[comptime]
        match &self.depth {
            ComptimeOption::Some(depth) => {
                let (layer, row) = depth.rows.divide(line);
                let z = layer * depth.z.dilation;
                let shifted = self.shift(row, column, extra + z * depth.z.stride);
                Point { position: shifted.position, z, y: shifted.y, x: shifted.x }
            }
            ComptimeOption::None => self.shift(line, column, extra),
        }
    }

    /// Likewise to the tap in a `row` and a `column` of the window's first plane.
    pub(crate) fn shift(&self, row: usize, column: usize, extra: usize) -> Point {
        let y = row * self.y.dilation;
        let x = column * self.x.dilation;
        Point { position: extra + y * self.y.stride + x * self.x.stride, z: 0, y, x }
    }

    /// Whether a tap is in the image and not in its padding.
    pub(crate) fn contains(&self, origin: &Point, tap: &Point) -> bool {
        let is_in_plane = (origin.y + tap.y < self.y.size) && (origin.x + tap.x < self.x.size);
        #[comptime]
        match &self.depth {
            ComptimeOption::Some(depth) => is_in_plane && (origin.z + tap.z < depth.z.size),
            ComptimeOption::None => is_in_plane,
        }
    }
}
