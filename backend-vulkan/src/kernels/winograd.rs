//! The transforms of Winograd's F(4 × 4, 3 × 3), which takes 36 multiplications for what otherwise takes 144.
//!
//! Between them stand 36 products of `[tiles, channels]` by `[channels, filters]`. A thread transforms one channel of one
//! tile, and its neighbours take the next channels, so every load and store of a subgroup is one run of memory.
//!
//! Each result gets a rounding error in proportion to the greatest input of its whole tile, and a NaN or an infinity
//! spreads over all. So a tile is *uneven*, and is summed directly, unless each of its windows holds a value that is nearly
//! as great as any. Two small kernels find those tiles beside the transform and the products.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::team::{Team, member, team_fold, team_number};
use super::window::{Point, Window};
use super::{Lanes, Width};
use crate::access::{Burst, Divisor, Fused, Memory, snapshot};
use crate::shader::{Kernel, argument, thread};

/// The side of a tile of results, and of the patch that it needs.
pub(crate) const SIDE: usize = 4;
pub(crate) const PATCH: usize = 6;
pub(crate) const POINTS: usize = PATCH * PATCH;

/// How many times greater than a window's greatest value that of its tile may be.
const MAX_RATIO: f32 = 32.0;

/// A transform of greater values may overflow.
const MAX_MAGNITUDE: f32 = 1e30;

/// The threads that share the channels of a pixel, so that their loads are one run of memory.
pub(crate) const PIXEL_TEAM: Team = Team { size: 4, interleaved: false };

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
    let mut results = Sequence::<f32>::new();
    let columns = comptime![values.len() / depth];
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
    /// The images, as a patch for each tile.
    struct Patches {
        image: Memory,
        offset: usize,
        channel_stride: usize,
        /// Its positions are the tiles.
        window: Window,
    }
}

#[cube]
impl Patches {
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
    /// Writes the bits of the greatest absolute value of each pixel. They order sizes as numbers do, and put NaN last.
    struct MeasurePixels {
        /// `[pixels, channels]`.
        image: Fused,
        pixels: usize,
        channels: usize,
        magnitudes: Memory,
    }
}

impl Kernel for MeasurePixels {
    const NAME: &'static str = "measure_pixels";

    fn expand(scope: &Scope, this: &MeasurePixelsExpand) {
        scope.register_size::<Width>(this.image.width);
        measure_pixels::expand(scope, this, PIXEL_TEAM);
    }
}

#[cube]
fn measure_pixels(this: &MeasurePixels, #[comptime] team: Team) {
    let pixel = team_number(team);
    let width = this.image.width();
    let end = select(pixel < this.pixels, (pixel + 1) * this.channels, 0usize);
    let mut greatest = 0u32;
    for index in
        range_stepped(pixel * this.channels + member(team) * width, end, comptime![width * team.size].runtime())
    {
        let values = this.image.read::<Lanes>(index);
        #[unroll]
        for lane in 0..width {
            greatest = max(greatest, u32::reinterpret(values.extract(lane)) & 0x7fff_ffffu32);
        }
    }
    let magnitude = team_fold::<u32>(greatest, team, comptime![(BinaryOp::Max, DType::U32)]);
    if pixel < this.pixels && member(team) == 0 {
        this.magnitudes.write::<u32>(pixel, magnitude);
    }
}

argument! {
    /// Writes 1 for each uneven tile, and else 0.
    struct JudgeTiles {
        magnitudes: Patches,
        tiles: usize,
        /// The results down and across an image.
        height: usize,
        width: usize,
        verdicts: Memory,
    }
}

impl Kernel for JudgeTiles {
    const NAME: &'static str = "judge_tiles";

    fn expand(scope: &Scope, this: &JudgeTilesExpand) {
        judge_tiles::expand(scope, this);
    }
}

#[cube]
fn judge_tiles(this: &JudgeTiles) {
    if thread() < this.tiles {
        let window = &this.magnitudes.window;
        let origin = window.origin(thread(), this.magnitudes.offset);
        let patch = this.magnitudes.read::<u32>(&origin, 0usize);
        let mut greatest = 0u32;
        let mut least = u32::MAX.runtime();
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            let mut own = 0u32;
            #[unroll]
            for tap in 0..9usize {
                own = max(own, patch[comptime![under(i, tap)]]);
            }
            let y = origin.y + window.y.padding + comptime![i / SIDE];
            let x = origin.x + window.x.padding + comptime![i % SIDE];
            greatest = max(greatest, own);
            least = select((y < this.height) && (x < this.width), min(least, own), least);
        }
        let allowed = min(u32::reinterpret(f32::reinterpret(least) * MAX_RATIO), comptime![MAX_MAGNITUDE.to_bits()]);
        this.verdicts.write::<u32>(thread(), select(greatest > allowed, 1u32, 0u32));
    }
}

/// The place in a patch of a tap of the window of the tile's result number `result`.
fn under(result: usize, tap: usize) -> usize {
    (result / SIDE + tap / 3) * PATCH + result % SIDE + tap % 3
}

argument! {
    /// A plane is `[tiles, channels]`, from the tile `first` on.
    struct TransformPatches {
        patches: Patches,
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
        let origin = this.patches.window.origin(this.first + tile, this.patches.offset);
        this.points.write(&transformed(&this.patches.read::<f32>(&origin, channel), Transform::Patch));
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
        verdicts: Memory,
        /// What uneven tiles are summed from. The weights are `[taps, channels, filters]`.
        patches: Patches,
        weights: Memory,
        channels: usize,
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
        let is_uneven = this.verdicts.read::<u32>(this.first + tile) != 0;
        let usual = transformed(&this.points.read(POINTS), Transform::Result);
        let mut results = Array::<f32>::new(comptime![SIDE * SIDE]);
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            results[i] = select(is_uneven, 0.0f32, usual[i]);
        }
        if is_uneven {
            sum_directly(this, this.first + tile, filter, &mut results);
        }
        let mut burst = Burst::<f32>::new();
        #[unroll]
        for i in 0..comptime![SIDE * SIDE] {
            let y = SIDE * row + comptime![i / SIDE];
            let x = SIDE * column + comptime![i % SIDE];
            let index = ((image * this.height + y) * this.width + x) * this.filters.value + filter;
            burst.push(index, (y < this.height) && (x < this.width), results[i]);
        }
        this.output.write_all::<f32>(&burst);
    }
}

#[cube]
fn sum_directly(this: &TransformResults, tile: usize, filter: usize, sums: &mut Array<f32>) {
    let origin = this.patches.window.origin(tile, this.patches.offset);
    for channel in 0..this.channels {
        let patch = this.patches.read::<f32>(&origin, channel);
        #[unroll]
        for tap in 0..9usize {
            let weight = this.weights.read::<f32>((tap * this.channels + channel) * this.filters.value + filter);
            #[unroll]
            for i in 0..comptime![SIDE * SIDE] {
                sums[i] = fma(patch[comptime![under(i, tap)]], weight, sums[i]);
            }
        }
    }
}
