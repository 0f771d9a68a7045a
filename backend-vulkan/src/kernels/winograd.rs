//! The transforms of Winograd's F(4 × 4, 3 × 3), which takes 36 multiplications for what otherwise takes 144.
//!
//! Between them stand 36 products of `[tiles, channels]` by `[channels, filters]`. A thread transforms one channel of one
//! tile, and its neighbours take the next channels, so every load and store of a subgroup is one run of memory.

use cubecl::prelude::*;

use super::window::Window;
use crate::access::{Burst, Divisor, Fused, Memory, snapshot};
use crate::shader::{Kernel, argument, thread};

/// The side of a tile of results, and of the patch that it needs.
pub(crate) const SIDE: usize = 4;
pub(crate) const PATCH: usize = 6;
pub(crate) const POINTS: usize = PATCH * PATCH;

/// A matrix `M` that turns a square `X` into `M·X·Mᵀ`. They interpolate at 0, ±1, 2, −½ and ∞, which loses about a third
/// as much to rounding as ±2 would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Transform {
    Patch,
    Filter,
    Result,
}

impl Transform {
    fn rows(self) -> &'static [&'static [f32]] {
        match self {
            Self::Patch => &[
                &[1.0, 1.5, -2.0, -1.5, 1.0, 0.0],
                &[0.0, -1.0, -2.5, -0.5, 1.0, 0.0],
                &[0.0, 1.0, 0.5, -2.5, 1.0, 0.0],
                &[0.0, -0.5, -1.0, 0.5, 1.0, 0.0],
                &[0.0, 2.0, -1.0, -2.0, 1.0, 0.0],
                &[0.0, 1.0, 1.5, -2.0, -1.5, 1.0],
            ],
            Self::Filter => &[
                &[1.0, 0.0, 0.0],
                &[-1.0 / 3.0, -1.0 / 3.0, -1.0 / 3.0],
                &[1.0 / 3.0, -1.0 / 3.0, 1.0 / 3.0],
                &[1.0 / 15.0, 2.0 / 15.0, 4.0 / 15.0],
                &[-16.0 / 15.0, 8.0 / 15.0, -4.0 / 15.0],
                &[0.0, 0.0, 1.0],
            ],
            Self::Result => &[
                &[1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
                &[0.0, 1.0, -1.0, 2.0, -0.5, 0.0],
                &[0.0, 1.0, 1.0, 4.0, 0.25, 0.0],
                &[0.0, 1.0, -1.0, 8.0, -0.125, 1.0],
            ],
        }
    }
}

/// `M·Xᵀ`, for a row-major `X`.
#[cube]
fn half_transform(values: &Sequence<f32>, #[comptime] transform: Transform) -> Sequence<f32> {
    let (rows, depth) = comptime![(transform.rows().len(), transform.rows()[0].len())];
    let (mut results, columns) = (Sequence::<f32>::new(), comptime![values.len() / depth]);
    #[unroll]
    for i in 0..comptime![rows * columns] {
        let mut sum = 0.0f32;
        #[unroll]
        for k in 0..depth {
            let factor = comptime![transform.rows()[i / columns][k]];
            if comptime![factor != 0.0] {
                sum = fma(values[comptime![i % columns * depth + k]], factor, sum);
            }
        }
        results.push(snapshot::<f32>(sum));
    }
    results
}

#[cube]
fn transformed(values: &Sequence<f32>, #[comptime] transform: Transform) -> Sequence<f32> {
    half_transform(&half_transform(values, transform), transform)
}

argument! {
    /// Dense `[planes, len]`, of which each thread has one element of each plane.
    struct Planes {
        memory: Memory,
        len: usize,
    }
}

#[cube]
impl Planes {
    fn read(&self, #[comptime] planes: usize) -> Sequence<f32> {
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for plane in 0..planes {
            values.push(self.memory.read::<f32>(plane * self.len + thread()));
        }
        values
    }

    fn write(&self, values: &Sequence<f32>) {
        #[unroll]
        for plane in 0..values.len() {
            self.memory.write::<f32>(plane * self.len + thread(), values[plane]);
        }
    }
}

argument! {
    struct TransformFilters {
        taps: Planes,
        points: Planes,
    }
}

impl Kernel for TransformFilters {
    const NAME: &'static str = "transform_filters";

    fn expand(scope: &Scope, this: &TransformFiltersExpand) {
        transform_filters::expand(scope, this);
    }
}

#[cube]
fn transform_filters(this: &TransformFilters) {
    if thread() < this.points.len {
        this.points.write(&transformed(&this.taps.read(9usize), Transform::Filter));
    }
}

argument! {
    /// A plane is `[tiles, channels]`, from the tile `first` on.
    struct TransformPatches {
        image: Memory,
        offset: usize,
        channel_stride: usize,
        /// Its positions are the tiles.
        window: Window,
        first: usize,
        channels: Divisor,
        points: Planes,
    }
}

impl Kernel for TransformPatches {
    const NAME: &'static str = "transform_patches";

    fn expand(scope: &Scope, this: &TransformPatchesExpand) {
        transform_patches::expand(scope, this);
    }
}

#[cube]
fn transform_patches(this: &TransformPatches) {
    if thread() < this.points.len {
        let (tile, channel) = this.channels.divide(thread());
        let origin = this.window.origin(this.first + tile, this.offset + channel * this.channel_stride);
        let mut patch = Sequence::<f32>::new();
        #[unroll]
        for i in 0..POINTS {
            let tap = this.window.shift(comptime![i / PATCH], comptime![i % PATCH], origin.position);
            let mut value = 0.0f32;
            if this.window.contains(&origin, &tap) {
                value = this.image.read::<f32>(tap.position);
            }
            patch.push(snapshot::<f32>(value));
        }
        this.points.write(&transformed(&patch, Transform::Patch));
    }
}

argument! {
    /// A plane is `[tiles, filters]`, from the tile `first` on.
    struct TransformResults {
        points: Planes,
        first: usize,
        filters: Divisor,
        /// The tiles down and across an image, and its pixels.
        down: Divisor,
        across: Divisor,
        height: usize,
        width: usize,
        output: Fused,
    }
}

impl Kernel for TransformResults {
    const NAME: &'static str = "transform_results";

    fn expand(scope: &Scope, this: &TransformResultsExpand) {
        transform_results::expand(scope, this);
    }
}

#[cube]
fn transform_results(this: &TransformResults) {
    if thread() < this.points.len {
        let (tile, filter) = this.filters.divide(thread());
        let (rest, column) = this.across.divide(this.first + tile);
        let (image, row) = this.down.divide(rest);
        let results = transformed(&this.points.read(POINTS), Transform::Result);
        let mut burst = Burst::<f32>::new();
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            let (y, x) = (SIDE * row + comptime![i / SIDE], SIDE * column + comptime![i % SIDE]);
            let index = ((image * this.height + y) * this.width + x) * this.filters.value + filter;
            burst.push(index, (y < this.height) && (x < this.width), results[i]);
        }
        this.output.write_all::<f32>(&burst);
    }
}
