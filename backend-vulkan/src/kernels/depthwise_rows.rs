//! Depthwise convolution with register tiling along the rows of an image, where the [plain kernel](super::depthwise) would be
//! bound by its loads.
//!
//! A thread takes one vector of channels of a few neighbouring output pixels. For each row of the window it loads the
//! pixels under all of them once, and the weights once.

use cubecl::prelude::*;

use super::Float4;
use super::window::Window;
use crate::access::{Divisor, Fused, Memory, StoreBatch, snapshot};
use crate::shader::{Kernel, argument, opaque_one, thread};

/// The most vectors that a thread holds.
const MAX_LOADS: usize = 27;

argument! {
    struct DepthwiseRows {
        image: Memory,
        offset: usize,
        /// That of a whole run, which moves from run to run.
        window: Window,
        /// `[taps, channels]`.
        weights: Memory,
        weight_stride: usize,
        vectors: Divisor,
        /// The output pixels of a row.
        width: usize,
        threads: usize,
        output: Fused,
    }
    comptime {
        /// Down and across.
        taps: (usize, usize),
        /// The stride across, which has no dilation.
        step: usize,
        /// The pixels of a thread.
        run: usize,
    }
}

impl Kernel for DepthwiseRows {
    const NAME: &'static str = "depthwise_rows";
    const ROLLED: bool = true;

    fn expand(scope: &Scope, this: &DepthwiseRowsExpand) {
        depthwise_rows::expand(scope, this, this.taps, this.step, this.run);
    }
}

#[cube]
fn depthwise_rows(
    this: &DepthwiseRows,
    #[comptime] taps: (usize, usize),
    #[comptime] step: usize,
    #[comptime] run: usize,
) {
    let (down, across) = comptime![taps];
    if thread() < this.threads {
        let (number, vector) = this.vectors.divide(thread());
        let origin = this.window.origin(number, this.offset + 4 * vector);
        let mut sums = Array::<Float4>::new(run);
        #[unroll]
        for i in 0..run {
            sums[i] = Float4::new(0.0);
        }
        let span = comptime![(run - 1) * step + across];
        // The rows of the window whose loads are in flight together.
        let rows = comptime![if down * (span + across) <= MAX_LOADS { down } else { 1 }];
        for first_row in range_stepped(0usize, down, rows) {
            let mut pixels = Array::<Float4>::new(comptime![rows * span]);
            let mut weights = Array::<Float4>::new(comptime![rows * across]);
            #[unroll]
            for i in 0..pixels.len() {
                let tap = this.window.shift(first_row + comptime![i / span], comptime![i % span], origin.position);
                pixels[i] = this.image.read_if::<Float4>(tap.position, this.window.contains(&origin, &tap));
            }
            #[unroll]
            for i in 0..weights.len() {
                weights[i] = this.weights.read::<Float4>((first_row * across + i) * this.weight_stride + 4 * vector);
            }
            for _ in 0..opaque_one() {
                #[unroll]
                for number in 0..comptime![rows * across * run] {
                    let tap = comptime![number / run];
                    let i = comptime![number % run];
                    sums[i] =
                        fma(pixels[comptime![tap / across * span + tap % across + i * step]], weights[tap], sums[i]);
                }
            }
        }
        let (line, first) = this.window.x.positions.divide(number);
        let mut batch = StoreBatch::<Float4>::new();
        #[unroll]
        for i in 0..run {
            let x = first * run + i;
            let index = 4 * ((line * this.width + x) * this.vectors.value + vector);
            batch.push(index, x < this.width, snapshot::<Float4>(sums[i]));
        }
        this.output.write_all::<Float4>(&batch);
    }
}
