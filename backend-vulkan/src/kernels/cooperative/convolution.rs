//! Convolution on matrix units, for windows that move by one pixel.
//!
//! An implicit product fetches each pixel once for each tap, and that bounds it where there are few filters. Here a
//! workgroup has a rectangle of pixels. It fetches that with its border once, a few channels in each step, and a tap is
//! only another place in shared memory. A subgroup has neighbouring rows, so one fragment serves a column of taps.

use cubecl::prelude::cmma::Matrix;
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use half::f16;

use super::halo::Halo;
use super::sums::{Frame, Seat, deliver, empty, seat};
use super::{Side, load, stash};
use crate::access::{CHUNK, Chunk, Divisor, register_type, snapshot};
use crate::kernels::Item;
use crate::kernels::product::{Block, Patches, Work};
use crate::kernels::window::Point;
use crate::shader::{Kernel, argument, workgroup};

argument! {
    /// Both operands are read in chunks, and the channels are whole steps.
    struct MatrixConvolution {
        /// Its row tiles are the rectangles of all images.
        work: Work,
        /// The rectangles of one image.
        down: Divisor,
        across: Divisor,
    }
    comptime {
        halo: Halo,
    }
}

impl Kernel for MatrixConvolution {
    const NAME: &'static str = "matrix_convolution";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.halo.tile.threads()
    }

    fn expand(scope: &Scope, this: &MatrixConvolutionExpand) {
        scope.register_type::<Item>(register_type(DType::F32));
        let ComptimeOptionExpand::Some(patches) = &this.work.patches else { unreachable!("it has a window") };
        convolution::expand(scope, this, patches, this.halo);
    }
}

#[cube]
fn convolution(this: &MatrixConvolution, patches: &Patches, #[comptime] halo: Halo) {
    let work = &this.work;
    let tile = comptime![halo.tile];
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![halo.shared()]);
    if workgroup() < work.workgroups {
        let block = work.block(comptime![(1, tile.width())]);
        let frame = frame(this, patches, block.row, halo);
        let seat = seat(tile);
        let sums = empty(tile);
        let origin = patches.window.origin(frame.first, block.left);
        let mut pixels = Array::<Chunk>::new(comptime![halo.fetches()[0]]);
        let mut filters = Array::<Chunk>::new(comptime![halo.fetches()[1]]);
        let end = block.end / comptime![halo.tap_count()];
        let mut channel = block.start / comptime![halo.tap_count()];
        fetch_pixels(work, patches, &origin, snapshot::<usize>(channel), &mut pixels, halo);
        fetch_filters(work, patches, &block, snapshot::<usize>(channel), &mut filters, halo);
        while channel < end {
            stash(&mut shared, &pixels, 0usize, comptime![halo.blocks()[0]], comptime![tile.threads()]);
            let start = comptime![halo.filters_at()];
            stash(&mut shared, &filters, start, comptime![halo.blocks()[1]], comptime![tile.threads()]);
            sync_cube();
            channel += comptime![tile.depth()];
            if channel < end {
                fetch_pixels(work, patches, &origin, snapshot::<usize>(channel), &mut pixels, halo);
                fetch_filters(work, patches, &block, snapshot::<usize>(channel), &mut filters, halo);
            }
            multiply(&shared, &seat, &sums, halo);
            sync_cube();
        }
        deliver(work, &block, &ComptimeOption::new_Some(frame), &seat, &mut shared, &sums, tile);
    }
}

/// Rectangle number `number`.
#[cube]
fn frame(this: &MatrixConvolution, patches: &Patches, number: usize, #[comptime] halo: Halo) -> Frame {
    let (rest, column) = this.across.divide(number);
    let (image, row) = this.down.divide(rest);
    let y = row * comptime![halo.pixels()[0]];
    let x = column * comptime![halo.pixels()[1]];
    let height = patches.window.y.positions.value;
    let width = patches.window.x.positions.value;
    Frame { first: (image * height + y) * width + x, pitch: width, height: height - y, width: width - x }
}

#[cube]
fn fetch_pixels(
    work: &Work,
    patches: &Patches,
    origin: &Point,
    channel: usize,
    held: &mut Array<Chunk>,
    #[comptime] halo: Halo,
) {
    let (count, chunks) = comptime![halo.blocks()[0]];
    let (across, threads) = comptime![(halo.reach()[1], halo.tile.threads())];
    let own = channel + UNIT_POS as usize % chunks * CHUNK;
    #[unroll]
    for i in 0..held.len() {
        let pixel = min(UNIT_POS as usize / chunks + comptime![i * threads / chunks], comptime![count - 1]);
        let offset = patches.window.shift(pixel / across, pixel % across, 0usize);
        held[i] = Chunk::new(0u32);
        if patches.window.contains(origin, &offset) {
            held[i] = work.left.memory.chunk(origin.position + offset.position + own);
        }
    }
}

/// Their rows in shared memory count a step's channels fastest, then the taps.
#[cube]
fn fetch_filters(
    work: &Work,
    patches: &Patches,
    block: &Block,
    channel: usize,
    held: &mut Array<Chunk>,
    #[comptime] halo: Halo,
) {
    let (count, chunks) = comptime![halo.blocks()[1]];
    let (step, threads) = comptime![(halo.tile.depth(), halo.tile.threads())];
    let column = min(block.column + UNIT_POS as usize % chunks * CHUNK, work.columns - 1);
    let first = block.right + column + channel * work.right.depth_stride;
    #[unroll]
    for i in 0..held.len() {
        let row = min(UNIT_POS as usize / chunks + comptime![i * threads / chunks], comptime![count - 1]);
        let depth = row / step * patches.channels.value + row % step;
        held[i] = work.right.memory.chunk(first + depth * work.right.depth_stride);
    }
}

#[cube]
fn multiply(shared: &Shared<[Chunk]>, seat: &Seat, sums: &Sequence<Matrix<f32>>, #[comptime] halo: Halo) {
    let (tile, down, across) = comptime![(halo.tile, halo.taps[0], halo.taps[1])];
    let (fragment, pixel_pitch, filter_pitch) = comptime![(tile.fragment, tile.pitches()[0], tile.pitches()[1])];
    let (line, chunks) = comptime![(halo.reach()[1] * pixel_pitch, fragment.columns / CHUNK)];
    let pixels_at = seat.down * comptime![tile.rows * line];
    let filters_at = seat.across * comptime![tile.columns * chunks] + comptime![halo.filters_at()];
    #[unroll]
    for turn in 0..comptime![tile.layers * across] {
        let (channel, x) = comptime![(turn / across * fragment.depth, turn % across)];
        let mut filters = Sequence::<Matrix<f16>>::new();
        #[unroll]
        for i in 0..comptime![down * tile.columns] {
            let row = comptime![(i / tile.columns * across + x) * tile.depth() + channel];
            let at = filters_at + comptime![row * filter_pitch + i % tile.columns * chunks];
            filters.push(load(shared, at, filter_pitch, Side::Right, fragment));
        }
        #[unroll]
        for row in 0..comptime![tile.rows + down - 1] {
            let at = pixels_at + comptime![row * line + x * pixel_pitch + channel / CHUNK];
            let pixels = load(shared, at, pixel_pitch, Side::Left, fragment);
            #[unroll]
            for i in 0..comptime![down * tile.columns] {
                let (y, column) = comptime![(i / tile.columns, i % tile.columns)];
                if comptime![(y..y + tile.rows).contains(&row)] {
                    let sum = &sums[comptime![(row - y) * tile.columns + column]];
                    cmma::execute(&pixels, &filters[i], sum, sum);
                }
            }
        }
    }
}
