//! Direct convolution on tensor cores, for a stride and dilation of one, with a halo tile in shared memory. For halo
//! tiles, see `convolutionSeparable.cu` in NVIDIA/cuda-samples.
//!
//! An implicit GEMM loads each pixel once for each tap, which bounds its speed where there are few output channels.
//! Here a workgroup has a [rectangle of pixels](ConvTile). It loads that and its halo once, a few channels in each
//! step, so a tap is only another offset into shared memory. A subgroup has neighbouring rows, so one fragment serves a
//! column of taps.

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use super::conv_tile::ConvTile;
use super::epilogue::{PixelTile, SubgroupCoords, epilogue, subgroup_coords, zero_sums};
use super::matrix::{Matrix, Role};
use super::store_shared;
use crate::access::{CHUNK, Chunk, Divisor, register_type, snapshot};
use crate::kernels::Item;
use crate::kernels::gemm_args::{GemmArgs, Im2col, WorkgroupTile};
use crate::kernels::window::Point;
use crate::shader::{Kernel, argument, workgroup};

argument! {
    /// Both operands are read in chunks, and the input channels are a multiple of the tile's K.
    struct CoopmatConv {
        /// Its row tiles are the rectangles of all images.
        args: GemmArgs,
        /// The rectangles of one image.
        down: Divisor,
        across: Divisor,
    }
    comptime {
        conv: ConvTile,
    }
}

impl Kernel for CoopmatConv {
    const NAME: &'static str = "coopmat_conv";
    const ROLLED: bool = true;
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.conv.tile.threads()
    }

    fn expand(scope: &Scope, this: &CoopmatConvExpand) {
        scope.register_type::<Item>(register_type(DType::F32));
        let ComptimeOptionExpand::Some(im2col) = &this.args.im2col else { unreachable!("it has a window") };
        convolution::expand(scope, this, im2col, this.conv);
    }
}

#[cube]
fn convolution(this: &CoopmatConv, im2col: &Im2col, #[comptime] conv: ConvTile) {
    let args = &this.args;
    let tile = comptime![conv.tile];
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![conv.shared()]);
    if workgroup() < args.workgroups {
        let block = args.block(comptime![(1, tile.width())]);
        let pixel_tile = pixel_tile(this, im2col, block.row, conv);
        let coords = subgroup_coords(tile);
        let sums = zero_sums(tile);
        let origin = im2col.window.origin(pixel_tile.first, block.left);
        let mut pixels = Array::<Chunk>::new(comptime![conv.fetches()[0]]);
        let mut weights = Array::<Chunk>::new(comptime![conv.fetches()[1]]);
        let end = block.end / comptime![conv.tap_count()];
        let mut channel = block.start / comptime![conv.tap_count()];
        fetch_pixels(args, im2col, &origin, snapshot::<usize>(channel), &mut pixels, conv);
        fetch_weights(args, im2col, &block, snapshot::<usize>(channel), &mut weights, conv);
        while channel < end {
            store_shared(&mut shared, &pixels, 0usize, comptime![conv.blocks()[0]], comptime![tile.threads()]);
            let start = comptime![conv.weights_at()];
            store_shared(&mut shared, &weights, start, comptime![conv.blocks()[1]], comptime![tile.threads()]);
            sync_cube();
            channel += comptime![tile.k()];
            if channel < end {
                fetch_pixels(args, im2col, &origin, snapshot::<usize>(channel), &mut pixels, conv);
                fetch_weights(args, im2col, &block, snapshot::<usize>(channel), &mut weights, conv);
            }
            multiply(&shared, &coords, &sums, conv);
            sync_cube();
        }
        epilogue(args, &block, &ComptimeOption::new_Some(pixel_tile), &coords, &mut shared, &sums, tile);
    }
}

/// Rectangle number `number`.
#[cube]
fn pixel_tile(this: &CoopmatConv, im2col: &Im2col, number: usize, #[comptime] conv: ConvTile) -> PixelTile {
    let (rest, column) = this.across.divide(number);
    let (image, row) = this.down.divide(rest);
    let y = row * comptime![conv.pixels()[0]];
    let x = column * comptime![conv.pixels()[1]];
    let height = im2col.window.y.positions.value;
    let width = im2col.window.x.positions.value;
    PixelTile { first: (image * height + y) * width + x, pitch: width, height: height - y, width: width - x }
}

#[cube]
fn fetch_pixels(
    args: &GemmArgs,
    im2col: &Im2col,
    origin: &Point,
    channel: usize,
    fetched: &mut Array<Chunk>,
    #[comptime] conv: ConvTile,
) {
    let (count, chunks) = comptime![conv.blocks()[0]];
    let across = comptime![conv.input_pixels()[1]];
    let threads = comptime![conv.tile.threads()];
    let thread_channel = channel + UNIT_POS as usize % chunks * CHUNK;
    #[unroll]
    for i in 0..fetched.len() {
        let pixel = min(UNIT_POS as usize / chunks + comptime![i * threads / chunks], comptime![count - 1]);
        let offset = im2col.window.shift(pixel / across, pixel % across, 0usize);
        fetched[i] = Chunk::new(0u32);
        if im2col.window.contains(origin, &offset) {
            fetched[i] = args.left.memory.chunk(origin.position + offset.position + thread_channel);
        }
    }
}

/// In shared memory, the rows of weights count a step's channels fastest, then the taps.
#[cube]
fn fetch_weights(
    args: &GemmArgs,
    im2col: &Im2col,
    block: &WorkgroupTile,
    channel: usize,
    fetched: &mut Array<Chunk>,
    #[comptime] conv: ConvTile,
) {
    let (count, chunks) = comptime![conv.blocks()[1]];
    let step = comptime![conv.tile.k()];
    let threads = comptime![conv.tile.threads()];
    let column = min(block.column + UNIT_POS as usize % chunks * CHUNK, args.columns - 1);
    let first = block.right + column + channel * args.right.k_stride;
    #[unroll]
    for i in 0..fetched.len() {
        let row = min(UNIT_POS as usize / chunks + comptime![i * threads / chunks], comptime![count - 1]);
        let k = row / step * im2col.channels.value + row % step;
        fetched[i] = args.right.memory.chunk(first + k * args.right.k_stride);
    }
}

#[cube]
fn multiply(shared: &Shared<[Chunk]>, coords: &SubgroupCoords, sums: &Sequence<Matrix>, #[comptime] conv: ConvTile) {
    let tile = comptime![conv.tile];
    let taps_y = comptime![conv.taps[0]];
    let taps_x = comptime![conv.taps[1]];
    let fragment = comptime![tile.fragment];
    let pixel_pitch = comptime![tile.pitches()[0]];
    let weight_pitch = comptime![tile.pitches()[1]];
    let line = comptime![conv.input_pixels()[1] * pixel_pitch];
    let chunks = comptime![fragment.columns / CHUNK];
    let pixels_at = coords.y * comptime![tile.rows * line];
    let weights_at = coords.x * comptime![tile.columns * chunks] + comptime![conv.weights_at()];
    #[unroll]
    for iteration in 0..comptime![tile.k_fragments * taps_x] {
        let channel = comptime![iteration / taps_x * fragment.k];
        let x = comptime![iteration % taps_x];
        let mut weights = Sequence::<Matrix>::new();
        #[unroll]
        for i in 0..comptime![taps_y * tile.columns] {
            let row = comptime![(i / tile.columns * taps_x + x) * tile.k() + channel];
            let at = weights_at + comptime![row * weight_pitch + i % tile.columns * chunks];
            weights.push(Matrix::load(shared, at, weight_pitch, Role::Right, fragment));
        }
        #[unroll]
        for row in 0..comptime![tile.rows + taps_y - 1] {
            let at = pixels_at + comptime![row * line + x * pixel_pitch + channel / CHUNK];
            let pixels = Matrix::load(shared, at, pixel_pitch, Role::Left, fragment);
            #[unroll]
            for i in 0..comptime![taps_y * tile.columns] {
                let y = comptime![i / tile.columns];
                let column = comptime![i % tile.columns];
                if comptime![(y..y + tile.rows).contains(&row)] {
                    let sum = &sums[comptime![(row - y) * tile.columns + column]];
                    sum.add_product(&pixels, &weights[i]);
                }
            }
        }
    }
}
