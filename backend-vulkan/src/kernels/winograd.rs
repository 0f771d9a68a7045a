//! Winograd convolution, F(4 × 4, 3 × 3): 36 multiplications for each tile in place of 144. See the README of
//! andravin/wincnn, which derives such transforms.
//!
//! Between the input and output transforms stand 36 GEMMs of `[tiles, channels]` by `[channels, out_channels]`. A
//! thread transforms one channel of one tile, and its neighbours take the next channels, so all accesses coalesce.
//!
//! Each output gets a rounding error in proportion to the largest input of its whole tile, and a NaN or an infinity
//! spreads over the tile. So a tile is *flagged*, and convolved directly, unless each of its windows holds a value that
//! is nearly as large as any. [`PixelAbsMax`] and [`FlagTiles`] find those tiles while the input transform and the
//! GEMMs run.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::reduction_group::{ReductionGroup, group_index, group_lane, group_reduce};
use super::window::{Point, Window};
use super::{Lanes, Width};
use crate::access::{Divisor, Fused, Memory, StoreBatch, snapshot};
use crate::shader::{Kernel, argument, thread};

/// The side of a tile of outputs, and of the patch of inputs that it needs.
pub(crate) const SIDE: usize = 4;
pub(crate) const PATCH: usize = 6;
pub(crate) const POINTS: usize = PATCH * PATCH;

/// A tile is flagged if its absolute maximum is more than this many times that of one of its windows.
const MAX_RATIO: f32 = 32.0;

/// A transform of greater values may overflow.
const MAX_MAGNITUDE: f32 = 1e30;

/// The threads that share the channels of a pixel, so that their loads coalesce.
pub(crate) const PIXEL_GROUP: ReductionGroup = ReductionGroup { size: 4, interleaved: false, subgroup: None };

/// A matrix `M` that turns a square `X` into `M·X·Mᵀ`. The matrices interpolate at 0, ±1, 2, −½ and ∞, which loses
/// about a third as much to rounding as ±2 would.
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
    let rows = comptime![transform.rows().len()];
    let inner = comptime![transform.rows()[0].len()];
    let mut results = Sequence::<f32>::new();
    let columns = comptime![values.len() / inner];
    #[unroll]
    for i in 0..comptime![rows * columns] {
        let mut sum = 0.0f32;
        #[unroll]
        for k in 0..inner {
            let factor = comptime![transform.rows()[i / columns][k]];
            if comptime![factor != 0.0] {
                sum = fma(values[comptime![i % columns * inner + k]], factor, sum);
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
    struct FilterTransform {
        taps: Planes,
        points: Planes,
    }
}

impl Kernel for FilterTransform {
    const NAME: &'static str = "winograd_filter";

    fn expand(scope: &Scope, this: &FilterTransformExpand) {
        filter_transform::expand(scope, this);
    }
}

#[cube]
fn filter_transform(this: &FilterTransform) {
    if thread() < this.points.len {
        this.points.write(&transformed(&this.taps.read(9usize), Transform::Filter));
    }
}

argument! {
    /// The images, as a patch for each tile.
    struct InputPatches {
        image: Memory,
        offset: usize,
        channel_stride: usize,
        /// Its positions are the tiles.
        window: Window,
    }
}

#[cube]
impl InputPatches {
    /// One channel of the patch at `origin`, with zeros in the padding.
    fn read<T: Numeric>(&self, origin: &Point, channel: usize) -> Sequence<T> {
        let mut patch = Sequence::<T>::new();
        #[unroll]
        for i in 0..POINTS {
            let start = origin.position + channel * self.channel_stride;
            let tap = self.window.shift(comptime![i / PATCH], comptime![i % PATCH], start);
            let mut value = T::from_int(0);
            if self.window.contains(origin, &tap) {
                value = self.image.read::<T>(tap.position);
            }
            patch.push(snapshot::<T>(value));
        }
        patch
    }
}

argument! {
    /// Writes the bits of each pixel's absolute maximum. As integers they order like the numbers, with NaN last.
    struct PixelAbsMax {
        /// `[pixels, channels]`.
        image: Fused,
        pixels: usize,
        channels: usize,
        magnitudes: Memory,
    }
}

impl Kernel for PixelAbsMax {
    const NAME: &'static str = "winograd_abs_max";

    fn expand(scope: &Scope, this: &PixelAbsMaxExpand) {
        scope.register_size::<Width>(this.image.width);
        pixel_abs_max::expand(scope, this, PIXEL_GROUP);
    }
}

#[cube]
fn pixel_abs_max(this: &PixelAbsMax, #[comptime] group: ReductionGroup) {
    let pixel = group_index(group);
    let width = this.image.width();
    let end = select(pixel < this.pixels, (pixel + 1) * this.channels, 0usize);
    let mut abs_max = 0u32;
    for index in
        range_stepped(pixel * this.channels + group_lane(group) * width, end, comptime![width * group.size].runtime())
    {
        let values = this.image.read::<Lanes>(index);
        #[unroll]
        for lane in 0..width {
            abs_max = max(abs_max, u32::reinterpret(values.extract(lane)) & 0x7fff_ffffu32);
        }
    }
    let magnitude = group_reduce::<u32>(abs_max, group, comptime![(BinaryOp::Max, DType::U32)]);
    if pixel < this.pixels && group_lane(group) == 0 {
        this.magnitudes.write::<u32>(pixel, magnitude);
    }
}

argument! {
    /// Writes 1 for each tile that must be convolved directly, and else 0.
    struct FlagTiles {
        magnitudes: InputPatches,
        tiles: usize,
        /// The size of an output image.
        height: usize,
        width: usize,
        flags: Memory,
    }
}

impl Kernel for FlagTiles {
    const NAME: &'static str = "winograd_flag_tiles";

    fn expand(scope: &Scope, this: &FlagTilesExpand) {
        flag_tiles::expand(scope, this);
    }
}

#[cube]
fn flag_tiles(this: &FlagTiles) {
    if thread() < this.tiles {
        let window = &this.magnitudes.window;
        let origin = window.origin(thread(), this.magnitudes.offset);
        let patch = this.magnitudes.read::<u32>(&origin, 0usize);
        let mut abs_max = 0u32;
        let mut min_window_max = u32::MAX.runtime();
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            let mut window_max = 0u32;
            #[unroll]
            for tap in 0..9usize {
                window_max = max(window_max, patch[comptime![patch_index(i, tap)]]);
            }
            let y = origin.y + window.y.padding + comptime![i / SIDE];
            let x = origin.x + window.x.padding + comptime![i % SIDE];
            abs_max = max(abs_max, window_max);
            min_window_max =
                select((y < this.height) && (x < this.width), min(min_window_max, window_max), min_window_max);
        }
        let allowed =
            min(u32::reinterpret(f32::reinterpret(min_window_max) * MAX_RATIO), comptime![MAX_MAGNITUDE.to_bits()]);
        this.flags.write::<u32>(thread(), select(abs_max > allowed, 1u32, 0u32));
    }
}

/// The position in a patch of one `tap` of the tile's output number `result`.
fn patch_index(result: usize, tap: usize) -> usize {
    (result / SIDE + tap / 3) * PATCH + result % SIDE + tap % 3
}

argument! {
    /// A plane is `[tiles, channels]`, from the tile `first` on.
    struct InputTransform {
        patches: InputPatches,
        first: usize,
        channels: Divisor,
        points: Planes,
    }
}

impl Kernel for InputTransform {
    const NAME: &'static str = "winograd_input";

    fn expand(scope: &Scope, this: &InputTransformExpand) {
        input_transform::expand(scope, this);
    }
}

#[cube]
fn input_transform(this: &InputTransform) {
    if thread() < this.points.len {
        let (tile, channel) = this.channels.divide(thread());
        let origin = this.patches.window.origin(this.first + tile, this.patches.offset);
        this.points.write(&transformed(&this.patches.read::<f32>(&origin, channel), Transform::Patch));
    }
}

argument! {
    /// A plane is `[tiles, out_channels]`, from the tile `first` on.
    struct OutputTransform {
        points: Planes,
        first: usize,
        out_channels: Divisor,
        /// The numbers of tiles down and across an output image, and its size in pixels.
        down: Divisor,
        across: Divisor,
        height: usize,
        width: usize,
        output: Fused,
        flags: Memory,
        /// The inputs of the direct convolution of flagged tiles. The weights are `[taps, channels, out_channels]`.
        patches: InputPatches,
        weights: Memory,
        channels: usize,
    }
}

impl Kernel for OutputTransform {
    const NAME: &'static str = "winograd_output";

    fn expand(scope: &Scope, this: &OutputTransformExpand) {
        output_transform::expand(scope, this);
    }
}

#[cube]
fn output_transform(this: &OutputTransform) {
    if thread() < this.points.len {
        let (tile, out_channel) = this.out_channels.divide(thread());
        let (rest, column) = this.across.divide(this.first + tile);
        let (image, row) = this.down.divide(rest);
        let is_flagged = this.flags.read::<u32>(this.first + tile) != 0;
        let winograd = transformed(&this.points.read(POINTS), Transform::Result);
        let mut results = Array::<f32>::new(comptime![SIDE * SIDE]);
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            results[i] = select(is_flagged, 0.0f32, winograd[i]);
        }
        if is_flagged {
            sum_directly(this, this.first + tile, out_channel, &mut results);
        }
        let mut batch = StoreBatch::<f32>::new();
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            let y = SIDE * row + comptime![i / SIDE];
            let x = SIDE * column + comptime![i % SIDE];
            let index = ((image * this.height + y) * this.width + x) * this.out_channels.value + out_channel;
            batch.push(index, (y < this.height) && (x < this.width), results[i]);
        }
        this.output.write_all::<f32>(&batch);
    }
}

#[cube]
fn sum_directly(this: &OutputTransform, tile: usize, out_channel: usize, sums: &mut Array<f32>) {
    let origin = this.patches.window.origin(tile, this.patches.offset);
    for channel in 0..this.channels {
        let patch = this.patches.read::<f32>(&origin, channel);
        #[unroll]
        for tap in 0..9usize {
            let weight =
                this.weights.read::<f32>((tap * this.channels + channel) * this.out_channels.value + out_channel);
            #[unroll]
            for i in 0..comptime![SIDE * SIDE] {
                sums[i] = fma(patch[comptime![patch_index(i, tap)]], weight, sums[i]);
            }
        }
    }
}
