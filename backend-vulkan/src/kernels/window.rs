//! Sliding windows over images: their geometry, and the kernel for pooling and depthwise convolution.

use cubecl::prelude::*;

use super::{Lanes, Width};
use crate::access::{Divisor, Fused, Memory};
use crate::shader::{Kernel, argument, thread};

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

/// A place in an image, or a distance between two. Coordinates in the leading padding wrap round to large numbers.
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

argument! {
    /// Each channel on its own. A thread takes `width` neighbouring channels of one output pixel.
    struct Depthwise {
        image: Memory,
        offset: usize,
        channel_stride: usize,
        window: Window,
        taps: usize,
        /// `[taps, channels]`.
        weights: ComptimeOption<Memory>,
        weight_stride: usize,
        channels: Divisor,
        elements: usize,
        output: Fused,
    }
    comptime {
        /// Whether to take the greatest tap and not the sum.
        max: bool,
        /// The taps whose loads are in flight together: a divisor of `taps`.
        loads_in_flight: usize,
    }
}

impl Kernel for Depthwise {
    const NAME: &'static str = "channelwise";

    fn expand(scope: &Scope, this: &DepthwiseExpand) {
        scope.register_size::<Width>(this.output.width);
        depthwise::expand(scope, this);
    }
}

#[cube]
fn depthwise(this: &Depthwise) {
    let index = thread() * this.output.width();
    if index < this.elements {
        let (pixel, channel) = this.channels.divide(index);
        let origin = this.window.origin(pixel, this.offset + channel * this.channel_stride);
        let neutral = comptime![if this.max { f32::NEG_INFINITY } else { 0.0 }];
        let mut total = Lanes::new(neutral);
        for batch in 0..this.taps / this.loads_in_flight {
            let mut values = Array::<Lanes>::new(this.loads_in_flight);
            #[unroll]
            for i in 0..this.loads_in_flight {
                let tap = this.window.tap(batch * this.loads_in_flight + i, origin.position);
                values[i] = Lanes::new(neutral);
                if this.window.contains(&origin, &tap) {
                    values[i] = this.image.read::<Lanes>(tap.position);
                }
            }
            #[unroll]
            for i in 0..this.loads_in_flight {
                total =
                    add_tap(this, total, values[i], (batch * this.loads_in_flight + i) * this.weight_stride + channel);
            }
        }
        this.output.write::<Lanes>(index, total);
    }
}

#[cube]
fn add_tap(this: &Depthwise, total: Lanes, value: Lanes, weight: usize) -> Lanes {
    #[comptime]
    match &this.weights {
        ComptimeOption::Some(weights) => fma(value, weights.read::<Lanes>(weight), total),
        ComptimeOption::None => {
            if comptime![this.max] {
                max_nan(total, value)
            } else {
                total + value
            }
        }
    }
}
