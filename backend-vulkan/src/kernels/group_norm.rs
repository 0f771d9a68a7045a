//! Group norm of a channels-last image, in three dispatches that each fill the device. It also takes a few long rows, each
//! as an image with one group.
//!
//! [`Moments`] gives the mean and the variance of each channel in each split of the pixels. [`GroupStatistics`] merges those
//! as in Chan et al., "Updating Formulae and a Pairwise Algorithm for Computing Sample Variances" (1979), and
//! [`Normalize`] applies the result. As in a [layer norm](super::norm), a mean has a high and a low part.

use cubecl::prelude::*;

use super::reduction_group::{ReductionGroup, SUM, WHOLE_WORKGROUP, group_reduce};
use super::{Float4, Lanes, Width};
use crate::access::{Divisor, Fused, Memory, StoreBatch, snapshot};
use crate::scalar::divide;
use crate::shader::{Kernel, THREADS, argument, opaque_one, workgroup};

/// The pixels whose loads a thread has in flight together.
pub(crate) const LOADS_IN_FLIGHT: usize = 4;

argument! {
    /// How workgroups divide `[images, pixels, channels]`. A thread has one vector of channels, and strides over a split of the pixels.
    struct ImageTiles {
        input: Fused,
        images: usize,
        pixels: usize,
        channels: usize,
        /// A workgroup's number counts tiles of channels fastest, then splits.
        channel_tiles: Divisor,
        splits: Divisor,
        split_len: usize,
    }
    comptime {
        /// The threads that have the same channels.
        column: ReductionGroup,
    }
}

/// A thread's part. One that has none repeats another's, and stores nothing.
#[derive(CubeType)]
struct Part {
    exists: bool,
    image: usize,
    channel: usize,
    split: usize,
    /// Its pixels, counted through all images.
    start: usize,
    end: usize,
}

#[cube]
impl ImageTiles {
    fn part(&self) -> Part {
        let across = comptime![self.column.count()];
        let width = self.input.width();
        let (rest, tile) = self.channel_tiles.divide(workgroup());
        let (own_image, split) = self.splits.divide(rest);
        let channel = (tile * across + UNIT_POS as usize % across) * width;
        let image = min(own_image, self.images - 1);
        Part {
            exists: (own_image < self.images) && (channel < self.channels),
            image,
            channel: min(channel, self.channels - width),
            split,
            start: image * self.pixels + split * self.split_len + UNIT_POS as usize / across,
            end: image * self.pixels + min((split + 1) * self.split_len, self.pixels),
        }
    }

    /// The number of the part's first element in a `pixel`, or in the last if that is past the end.
    fn index(&self, part: &Part, pixel: usize) -> usize {
        min(pixel, part.end - 1) * self.channels + part.channel
    }
}

argument! {
    struct Moments {
        tiles: ImageTiles,
        /// `[images, channels, splits]` vectors: a pivot, the mean's distance from it, the sum of the squared distances
        /// from the mean, and the number of pixels.
        moments: Memory,
    }
}

impl Kernel for Moments {
    const NAME: &'static str = "moments";
    const ROLLED: bool = true;

    fn expand(scope: &Scope, this: &MomentsExpand) {
        scope.register_size::<Width>(this.tiles.input.width);
        moments::expand(scope, &this.tiles, &this.moments, this.tiles.column);
    }
}

#[cube]
fn moments(tiles: &ImageTiles, output: &Memory, #[comptime] column: ReductionGroup) {
    let part = tiles.part();
    // The mean of a sample is a pivot that one outlier cannot spoil.
    let sample = tiles.input.read::<Lanes>(tiles.index(&part, part.start));
    let pivot = column_sum(sample * Lanes::new(comptime![1.0f32 / column.size as f32]), column);
    let mut sum = Lanes::new(0.0);
    let mut squares = Lanes::new(0.0);
    for first in range_stepped(part.start, part.end, comptime![LOADS_IN_FLIGHT * column.size]) {
        let mut distances = Array::<Lanes>::new(LOADS_IN_FLIGHT);
        #[unroll]
        for i in 0..LOADS_IN_FLIGHT {
            let pixel = first + comptime![i * column.size];
            let value = tiles.input.read::<Lanes>(tiles.index(&part, pixel));
            distances[i] = select(pixel < part.end, value - pivot, Lanes::new(0.0));
        }
        for _ in 0..opaque_one() {
            #[unroll]
            for i in 0..LOADS_IN_FLIGHT {
                sum += distances[i];
                squares = fma(distances[i], distances[i], squares);
            }
        }
    }
    sum = column_sum(sum, column);
    squares = column_sum(squares, column);
    if part.exists && ((UNIT_POS as usize) < comptime![column.count()]) {
        let count = f32::cast_from(part.end - part.start);
        #[unroll]
        for lane in 0..tiles.input.width() {
            let mean = sum.extract(lane) / count;
            let mut result = Float4::new(count);
            result.insert(0usize, pivot.extract(lane));
            result.insert(1usize, mean);
            result.insert(2usize, max(fma(-mean, sum.extract(lane), squares.extract(lane)), 0.0f32));
            let channel = part.image * tiles.channels + part.channel + lane;
            output.write::<Float4>(4 * (channel * tiles.splits.value + part.split), result);
        }
    }
}

#[cube]
fn column_sum(values: Lanes, #[comptime] column: ReductionGroup) -> Lanes {
    let mut sums = values;
    #[unroll]
    for lane in 0..Width::value() {
        sums.insert(lane, group_reduce::<f32>(values.extract(lane), column, SUM));
    }
    snapshot::<Lanes>(sums)
}

argument! {
    /// A workgroup merges the moments of one group.
    struct GroupStatistics {
        /// `[groups, len]` vectors, where the groups are those of all images.
        moments: Memory,
        groups: usize,
        len: usize,
        /// The elements of a group.
        elements: f32,
        epsilon: f32,
        /// A vector for each group: the two parts of what is subtracted, and the factor.
        statistics: Memory,
    }
    comptime {
        is_centered: bool,
    }
}

impl Kernel for GroupStatistics {
    const NAME: &'static str = "group_statistics";
    const ROLLED: bool = true;

    fn expand(scope: &Scope, this: &GroupStatisticsExpand) {
        group_statistics::expand(scope, this);
    }
}

#[cube]
fn group_statistics(this: &GroupStatistics) {
    let first = min(workgroup(), this.groups - 1) * this.len;
    let mut pivot = 0.0f32;
    let mut distance = 0.0f32;
    if comptime![this.is_centered] {
        pivot = this.moments.read::<Float4>(4 * first).extract(0usize);
        distance = divide(merged(this, first, pivot, 0.0f32, false), this.elements);
    }
    let variance = divide(merged(this, first, pivot, distance, true), this.elements);
    if (workgroup() < this.groups) && (UNIT_POS == 0) {
        let high = pivot + distance;
        let mut result = Float4::new(divide(1.0f32, (variance + this.epsilon).sqrt()));
        result.insert(0usize, high);
        result.insert(1usize, (pivot - high) + distance);
        this.statistics.write::<Float4>(4 * workgroup(), result);
    }
}

/// The sum over a group's elements of their distances from `high + low`, or of the squares of those.
#[cube]
fn merged(this: &GroupStatistics, first: usize, high: f32, low: f32, #[comptime] is_squared: bool) -> f32 {
    let mut sum = 0.0f32;
    for start in range_stepped(UNIT_POS as usize, this.len, comptime![2 * LOADS_IN_FLIGHT * THREADS]) {
        let mut batch = Array::<Float4>::new(comptime![2 * LOADS_IN_FLIGHT]);
        #[unroll]
        for i in 0..batch.len() {
            batch[i] = this.moments.read::<Float4>(4 * (first + min(start + comptime![i * THREADS], this.len - 1)));
        }
        for _ in 0..opaque_one() {
            #[unroll]
            for i in 0..batch.len() {
                let moments = batch[i];
                let distance = (moments.extract(0usize) - high) + (moments.extract(1usize) - low);
                let weighted = distance * moments.extract(3usize);
                let term = if is_squared { fma(weighted, distance, moments.extract(2usize)) } else { weighted };
                sum += select(start + comptime![i * THREADS] < this.len, term, 0.0f32);
            }
        }
    }
    group_reduce::<f32>(sum, WHOLE_WORKGROUP, SUM)
}

argument! {
    struct Normalize {
        tiles: ImageTiles,
        statistics: Memory,
        group_channels: Divisor,
        output: Fused,
    }
}

impl Kernel for Normalize {
    const NAME: &'static str = "normalize";

    fn expand(scope: &Scope, this: &NormalizeExpand) {
        scope.register_size::<Width>(this.output.width);
        normalize::expand(scope, this, this.tiles.column);
    }
}

#[cube]
fn normalize(this: &Normalize, #[comptime] column: ReductionGroup) {
    let tiles = &this.tiles;
    let part = tiles.part();
    let mut high = Lanes::new(0.0);
    let mut low = Lanes::new(0.0);
    let mut factor = Lanes::new(0.0);
    #[unroll]
    for lane in 0..tiles.input.width() {
        let (group, _) = this.group_channels.divide(part.image * tiles.channels + part.channel + lane);
        let statistics = this.statistics.read::<Float4>(4 * group);
        high.insert(lane, statistics.extract(0usize));
        low.insert(lane, statistics.extract(1usize));
        factor.insert(lane, statistics.extract(2usize));
    }
    for first in range_stepped(part.start, part.end, comptime![LOADS_IN_FLIGHT * column.size]) {
        let mut batch = StoreBatch::<Lanes>::new();
        #[unroll]
        for i in 0..LOADS_IN_FLIGHT {
            let pixel = first + comptime![i * column.size];
            let index = tiles.index(&part, pixel);
            let value = ((tiles.input.read::<Lanes>(index) - high) - low) * factor;
            batch.push(index, part.exists && (pixel < part.end), value);
        }
        this.output.write_all::<Lanes>(&batch);
    }
}
