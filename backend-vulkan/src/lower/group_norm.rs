//! Norms whose statistics are too few to give each workgroup its own.

use ferrule_runtime::graph::DType;

use super::{Lowering, Norm, common_width};
use crate::access::{Divisor, Fusion, Memory};
use crate::error::Result;
use crate::kernels::group_norm::{GroupStatistics, ImageTiles, LOADS_IN_FLIGHT, Moments, Normalize};
use crate::kernels::norm::RowOp;
use crate::kernels::reduction_group::ReductionGroup;
use crate::shader::{Launch, THREADS};

/// The most vectors of one pixel that a workgroup reads, and the fewest that still coalesce.
const MAX_ACROSS: usize = 32;
const MIN_ACROSS: usize = 8;
/// The most pixels that a thread adds up, which bounds the rounding error.
const MAX_PER_THREAD: usize = 64;
/// The workgroups of a core that keep its memory busy.
const WORKGROUPS_PER_CORE: usize = 8;

impl Lowering<'_> {
    /// The elements of the norm's input are `[images, pixels, channels]` in row-major order, and so are those of `output`.
    pub(crate) fn group_norm(&mut self, norm: &Norm, shape: [usize; 3], groups: usize, output: &Fusion) -> Result<()> {
        let [images, pixels, channels] = shape;
        let width = common_width(channels, &[&norm.input, output]);
        let vectors = channels / width;
        let across = (1 << vectors.trailing_zeros()).clamp(MIN_ACROSS, MAX_ACROSS).min(vectors.next_power_of_two());
        let column = ReductionGroup { size: THREADS / across, interleaved: true, subgroup: None };
        let channel_tiles = vectors.div_ceil(across);
        let wanted_splits = (WORKGROUPS_PER_CORE * self.limits.cores).div_ceil(images * channel_tiles);
        let tiles = |max_per_thread: usize| {
            let per_thread = pixels.div_ceil(wanted_splits * column.size).min(max_per_thread);
            let split_len = per_thread.next_multiple_of(LOADS_IN_FLIGHT) * column.size;
            let splits = Divisor::new(pixels.div_ceil(split_len));
            let workgroups = images * splits.value * channel_tiles;
            let input = norm.input.build(width);
            let channel_tiles = Divisor::new(channel_tiles);
            (ImageTiles { input, images, pixels, channels, channel_tiles, splits, split_len, column }, workgroups)
        };

        let (summed, workgroups) = tiles(MAX_PER_THREAD);
        let len = channels / groups * summed.splits.value;
        let moments = self.temporary(DType::F32, &[images * groups, len, 4])?;
        let statistics = self.temporary(DType::F32, &[images * groups, 4])?;
        self.launches.push(Launch::new(Moments { tiles: summed, moments: Memory::writing(&moments, 4) }, workgroups));
        let merge = GroupStatistics {
            moments: Memory::reading(&moments, 4),
            groups: images * groups,
            len,
            elements: (pixels * channels / groups) as f32,
            epsilon: norm.epsilon,
            statistics: Memory::writing(&statistics, 4),
            is_centered: norm.op == RowOp::LayerNorm,
        };
        self.launches.push(Launch::new(merge, images * groups));
        let (tiles, workgroups) = tiles(4 * LOADS_IN_FLIGHT);
        let statistics = Memory::reading(&statistics, 4);
        let group_channels = Divisor::new(channels / groups);
        let kernel = Normalize { tiles, statistics, group_channels, output: output.build(width) };
        self.launches.push(Launch::new(kernel, workgroups));
        Ok(())
    }
}
