//! Direct depthwise convolution, and pooling. Compare `ggml/src/ggml-vulkan/vulkan-shaders/conv2d_dw.comp`.
//!
//! A thread takes one vector of channels of one output pixel, so accesses to a channels-last image coalesce. It loads
//! several taps before it uses any, to hide their latency.
use cubecl::prelude::*;

use super::window::Window;
use super::{Lanes, Width};
use crate::access::{Divisor, Fused, Memory};
use crate::shader::{Kernel, argument, opaque_one, thread};

argument! {
    /// Without weights it pools.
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
        /// Whether pooling takes the maximum and not the sum.
        max: bool,
        /// The taps whose loads are in flight together: a divisor of `taps`.
        loads_in_flight: usize,
    }
}

impl Kernel for Depthwise {
    const NAME: &'static str = "depthwise";
    const ROLLED: bool = true;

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
                let is_inside = this.window.contains(&origin, &tap);
                let value = this.image.read_if::<Lanes>(tap.position, is_inside);
                values[i] = if comptime![this.max] { select(is_inside, value, Lanes::new(neutral)) } else { value };
            }
            let mut weights = Array::<Lanes>::new(this.loads_in_flight);
            #[comptime]
            if let ComptimeOption::Some(memory) = &this.weights {
                #[unroll]
                for i in 0..this.loads_in_flight {
                    weights[i] =
                        memory.read::<Lanes>((batch * this.loads_in_flight + i) * this.weight_stride + channel);
                }
            }
            for _ in 0..opaque_one() {
                #[unroll]
                for i in 0..this.loads_in_flight {
                    total = add_tap(this, total, values[i], &weights, i);
                }
            }
        }
        this.output.write::<Lanes>(index, total);
    }
}

#[cube]
fn add_tap(this: &Depthwise, total: Lanes, value: Lanes, weights: &Array<Lanes>, tap: usize) -> Lanes {
    #[comptime]
    match &this.weights {
        ComptimeOption::Some(_) => fma(value, weights[tap], total),
        ComptimeOption::None => {
            if comptime![this.max] {
                max_nan(total, value)
            } else {
                total + value
            }
        }
    }
}
