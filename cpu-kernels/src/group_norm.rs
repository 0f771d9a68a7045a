//! Group and instance normalisation of channels-last images, as the PyTorch manual defines them (`torch.nn.GroupNorm`).
//! The learned scale and bias are left to the epilogue.
//!
//! Threads share the pixels, so a few huge groups still keep all of them busy. The first pass takes the moments of each
//! channel, and the second normalises. A short run of pixels is summed in `f32` relative to its first, and runs are
//! merged in `f64`. So the variance does not cancel, and that of a constant group is exactly 0.

use ferrule_tensor_core::split_range;

use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, OutputBlock, RawEpilogue, Region, TileOrigin};
use crate::memory::Address;
use crate::simd::{Simd, SimdKernel, prefetch};

/// About how many elements make a run, or go to the epilogue at once.
const BLOCK: usize = 4096;

/// The sizes of a group norm. None is 0.
#[derive(Clone, Copy, Debug)]
pub struct GroupNormShape {
    /// The number of images.
    pub batch: usize,
    /// The pixels of each.
    pub pixels: usize,
    /// The channels of all groups.
    pub channels: usize,
    /// The number of groups, which divides the channels.
    pub groups: usize,
}

/// The plan for a group norm. Its epilogue sees a matrix of all pixels by the channels.
pub struct GroupNorm {
    shape: GroupNormShape,
    epsilon: f64,
    /// The tasks that share an image in the first pass.
    parts: usize,
    /// Where the shared workspace has each task's moments: a sum and a sum of squares for each channel, of the
    /// differences from the image's first pixel.
    moments: usize,
    /// Where it has three rows of channels for each image: the mean, the scale, and the shift for the mean's remainder.
    factors: usize,
}

impl GroupNorm {
    /// Plans the norm. `epsilon` is added to the variance.
    pub fn new(engine: &Engine, shape: GroupNormShape, epsilon: f64, workspace: &mut Workspace) -> Self {
        let GroupNormShape { batch, pixels, channels, .. } = shape;
        let parts = engine.task_count(batch * pixels, channels).div_ceil(batch);
        Self {
            shape,
            epsilon,
            parts,
            moments: workspace.shared((batch * parts * channels).saturating_mul(size_of::<[f64; 2]>())),
            factors: workspace.shared((batch * channels).saturating_mul(size_of::<[f32; 3]>())),
        }
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        BlockLimits { slots: 1, elements: self.block_pixels() * self.shape.channels }
    }

    /// An epilogue takes several rows much faster than one.
    fn block_pixels(&self) -> usize {
        (BLOCK / self.shape.channels).clamp(16, 128).min(self.shape.pixels)
    }

    /// Normalises `images`.
    ///
    /// # Safety
    /// The context [fits](Context). `images` is the dense `f32` input, and `epilogue` opens valid blocks for the results.
    pub unsafe fn run(&self, context: &Context<'_>, images: Address, epilogue: &dyn RawEpilogue) {
        let GroupNormShape { batch, pixels, channels, groups } = self.shape;
        let level = context.engine.level();
        let block = self.block_pixels();
        let add_moments = level.dispatch::<AddMoments>();
        context.split(batch * self.parts, pixels.div_ceil(self.parts) * channels, |tasks, _| {
            for task in tasks {
                let image = images.at::<f32>(task / self.parts * pixels * channels);
                let moments = context.shared(self.moments).at::<[f64; 2]>(task * channels);
                let own = split_range(pixels, self.parts, task % self.parts);
                // SAFETY: the pixels lie in the image, and the moments are this task's own.
                unsafe {
                    moments.write_bytes(0, channels);
                    for first in own.clone().step_by(block) {
                        let run = image.add(first * channels);
                        add_moments(&AddMoments { image, run, pixels: block.min(own.end - first), channels, moments });
                    }
                }
            }
        });
        context.split(batch * groups, 4 * self.parts * channels / groups, |all, _| {
            for index in all {
                // SAFETY: the moments are complete, and no other task has this group.
                unsafe { self.write_factors(context, images, index / groups, index % groups) };
            }
        });
        let normalize = level.dispatch::<Normalize>();
        let blocks = pixels.div_ceil(block);
        context.split(batch * blocks, 2 * block * channels, |all, thread| {
            for index in all {
                let image = index / blocks;
                let own = split_range(pixels, blocks, index % blocks);
                let region =
                    Region { rows: image * pixels + own.start..image * pixels + own.end, columns: 0..channels };
                let input = images.at(region.rows.start * channels);
                let factors = context.shared(self.factors).at(3 * image * channels);
                let target = epilogue.open(thread, 0, &region);
                // SAFETY: the input is dense, and each task has pixels of its own.
                unsafe {
                    normalize(&Normalize { input, pixels: own.len(), channels, factors, target });
                    epilogue.close(thread, &target, &region);
                }
            }
        });
    }

    /// Merges the moments of one group of one image.
    unsafe fn write_factors(&self, context: &Context<'_>, images: Address, image: usize, group: usize) {
        let GroupNormShape { pixels, channels, groups, .. } = self.shape;
        let own = split_range(channels, groups, group);
        let first_pixel = images.at::<f32>(image * pixels * channels);
        let moments = context.shared(self.moments).at::<[f64; 2]>(image * self.parts * channels);
        let factors = context.shared(self.factors).at::<f32>(3 * image * channels);
        // SAFETY: the caller's images and workspace hold these channels.
        unsafe {
            let pivot = f64::from(first_pixel.add(own.start).read_unaligned());
            let mut total = [0.0; 2];
            for channel in own.clone() {
                let offset = f64::from(first_pixel.add(channel).read_unaligned()) - pivot;
                let parts = (0..self.parts).map(|part| moments.add(part * channels + channel).read());
                let sums = parts.fold([0.0; 2], |all, part| [all[0] + part[0], all[1] + part[1]]);
                add_shifted(&mut total, sums, pixels, offset);
            }
            let [mean, square] = total.map(|sum| sum / (pixels * own.len()) as f64);
            let variance = square - mean * mean;
            let scale = (if variance < 0.0 { 0.0 } else { variance } + self.epsilon).sqrt().recip();
            let center = (pivot + mean) as f32;
            let shift = (f64::from(center) - pivot - mean) * scale;
            for channel in own {
                for (row, factor) in [center, scale as f32, shift as f32].into_iter().enumerate() {
                    factors.add(row * channels + channel).write(factor);
                }
            }
        }
    }
}

/// Adds the sum and the sum of squares of `count` numbers to `total`, as if each number were greater by `offset`.
#[inline(always)]
fn add_shifted(total: &mut [f64; 2], [sum, squares]: [f64; 2], count: usize, offset: f64) {
    let shifted = sum + count as f64 * offset;
    total[0] += shifted;
    total[1] += squares + offset * (sum + shifted);
}

/// Adds a run of an image's pixels to a task's moments.
struct AddMoments {
    image: *const f32,
    run: *const f32,
    pixels: usize,
    channels: usize,
    moments: *mut [f64; 2],
}

impl SimdKernel for AddMoments {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { image, run, pixels, channels, moments }: &Self) {
        let mut ahead = run.wrapping_add(pixels * channels);
        for first in (0..channels).step_by(S::LANES) {
            let lanes = S::LANES.min(channels - first);
            // SAFETY: the caller's image holds the run, and its moments hold the channels.
            unsafe {
                let pivot = S::load_up_to(run.add(first), lanes);
                let mut sum = S::splat(0.0);
                let mut squares = sum;
                for pixel in 1..pixels {
                    let x = S::load_up_to(run.add(pixel * channels + first), lanes) - pivot;
                    sum = sum + x;
                    squares = x.mul_add(x, squares);
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(lanes);
                }
                let origin = S::load_up_to(image.add(first), lanes).lanes();
                let [pivot, sum, squares] = [pivot.lanes(), sum.lanes(), squares.lanes()];
                for lane in 0..lanes {
                    let offset = f64::from(pivot[lane]) - f64::from(origin[lane]);
                    add_shifted(
                        &mut *moments.add(first + lane),
                        [sum[lane].into(), squares[lane].into()],
                        pixels,
                        offset,
                    );
                }
            }
        }
    }
}

struct Normalize {
    input: *const f32,
    pixels: usize,
    channels: usize,
    factors: *const f32,
    target: OutputBlock,
}

impl SimdKernel for Normalize {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Self) {
        const ROWS: usize = 4;
        let whole = args.pixels - args.pixels % ROWS;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            for row in (0..whole).step_by(ROWS) {
                args.rows::<S, ROWS>(row);
            }
            for row in whole..args.pixels {
                args.rows::<S, 1>(row);
            }
        }
    }
}

impl Normalize {
    #[inline(always)]
    unsafe fn rows<S: Simd, const ROWS: usize>(&self, row: usize) {
        let &Self { input, channels, factors, .. } = self;
        for column in (0..channels).step_by(S::LANES) {
            let lanes = channels - column;
            // SAFETY: the caller's input and target hold the rows.
            unsafe {
                let center = S::load_up_to(factors.add(column), lanes);
                let scale = S::load_up_to(factors.add(channels + column), lanes);
                let shift = S::load_up_to(factors.add(2 * channels + column), lanes);
                let mut tile = [[center]; ROWS];
                for (index, [value]) in tile.iter_mut().enumerate() {
                    let x = S::load_up_to(input.add((row + index) * channels + column), lanes);
                    *value = (x - center).mul_add(scale, shift);
                }
                self.target.store(tile, TileOrigin { row, column, last_lanes: lanes });
            }
        }
    }
}
