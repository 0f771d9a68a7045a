//! Direct convolution as an indirect GEMM, which reads its windows in place and needs no im2col copy. Compare
//! `src/f32-igemm` in google/XNNPACK.
//!
//! Each output pixel is a row of A. With channels last, the taps of one line of its window are contiguous, so they are
//! one segment of that row. The tiles are those of the GEMM. A padded layer first copies its images into a border of
//! zeros, which costs far less than the layer and leaves the inner loop without edge cases. That copy
//! also pads an odd number of `bf16` channels to whole words.

use ferrule_tensor_core::{Result, limits};

use super::shape::ConvShape;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, RawEpilogue, RawPrologue};
use crate::gemm::tasks::{TaskGrid, TaskOutput};
use crate::gemm::{Blocking, Gemm, GemmType, MAX_TASK_ROWS, PackedRhs, Segment};
use crate::memory::Address;

pub(super) struct Direct {
    /// With the input channels counted in 32-bit words.
    conv: ConvShape,
    /// The bytes in a pixel of the input.
    pixel_bytes: usize,
    /// Where a thread gathers its rows.
    gathered: usize,
    /// Where the padded images lie in the shared workspace, if there is padding.
    padded: Option<usize>,
    /// The size of the images that windows are read from.
    height: usize,
    width: usize,
    gemm: Gemm,
    tasks: TaskGrid,
}

impl Direct {
    pub(super) fn new(
        engine: &Engine,
        mut conv: ConvShape,
        gemm_type: GemmType,
        blocking: Blocking,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let pixel_bytes = conv.channels * size_of::<f32>() / gemm_type.elements();
        conv.channels = pixel_bytes.div_ceil(size_of::<f32>());
        if conv.channels == 0 {
            // Nothing is read, and the windows and the padding may have any size, so they must not be walked.
            for axis in [&mut conv.vertical, &mut conv.horizontal] {
                axis.input = axis.output;
                axis.taps = 1;
                axis.stride = 1;
                axis.before = 0;
            }
        }
        let ConvShape { batch, channels, out_channels, groups, vertical, horizontal } = conv;
        let is_padded = vertical.is_padded() || horizontal.is_padded() || pixel_bytes != channels * size_of::<f32>();
        let height = if is_padded { vertical.reach() } else { vertical.input };
        let width = if is_padded { horizontal.reach() } else { horizontal.input };
        let padded_bytes = [batch, height, width, channels].into_iter().fold(size_of::<f32>(), usize::saturating_mul);
        let padded = if is_padded { Some(workspace.shared(padded_bytes)) } else { None };

        let (mut segments, _charge) = limits::reserve::<Segment>(vertical.taps.saturating_mul(horizontal.taps))?;
        for y in 0..vertical.taps {
            for x in 0..horizontal.taps {
                let start = (y * vertical.dilation * width + x * horizontal.dilation) * channels;
                let len = channels / groups;
                match segments.last_mut() {
                    Some(last) if last.start + last.len == start => last.len += len,
                    _ => segments.push(Segment { start, len }),
                }
            }
        }
        let gemm = Gemm::new(engine.level(), gemm_type, segments, out_channels / groups, blocking)?;
        let tasks = TaskGrid::new(&gemm, groups, batch * vertical.output * horizontal.output, engine.threads());
        let gathered = workspace.local(gemm.gathered_bytes(tasks.max_rows()));
        Ok(Self { conv, pixel_bytes, gathered, padded, height, width, gemm, tasks })
    }

    pub(super) fn block_limits(&self) -> BlockLimits {
        self.tasks.block_limits(&self.gemm)
    }

    pub(super) fn takes_prologue(&self) -> bool {
        let ConvShape { groups, vertical, horizontal, .. } = self.conv;
        let is_1x1 = [vertical, horizontal].iter().all(|axis| axis.taps == 1 && axis.stride == 1);
        let is_pointwise = is_1x1 && self.padded.is_none() && groups == 1;
        is_pointwise && self.tasks.have_disjoint_rows()
    }

    /// Copies the images at `from` into the padded ones at `to`.
    unsafe fn pad(&self, context: &Context<'_>, from: Address, to: Address) {
        let ConvShape { batch, channels, vertical, horizontal, .. } = self.conv;
        let Self { height, width, pixel_bytes, .. } = *self;
        let left = horizontal.before.min(width);
        context.split(batch * height, width * channels, |lines, _| {
            for line in lines {
                let y = (line % height).checked_sub(vertical.before).filter(|&y| y < vertical.input);
                let pixels = if y.is_some() { horizontal.input.min(width - left) } else { 0 };
                let source =
                    from.plus((line / height * vertical.input + y.unwrap_or(0)) * horizontal.input * pixel_bytes);
                let target = to.at::<f32>(line * width * channels);
                // SAFETY: the three parts make up one line of the padded image, the second from one of the input.
                unsafe {
                    target.write_bytes(0, left * channels);
                    copy_pixels(source.0, target.add(left * channels).cast(), pixels, pixel_bytes);
                    target.add((left + pixels) * channels).write_bytes(0, (width - left - pixels) * channels);
                }
            }
        });
    }

    /// The contract is that of [`ConvPlan::run`](super::ConvPlan::run).
    pub(super) unsafe fn run(
        &self,
        context: &Context<'_>,
        mut images: Address,
        weights: Address,
        prologue: Option<&dyn RawPrologue>,
        epilogue: &dyn RawEpilogue,
    ) {
        let ConvShape { channels, groups, vertical, horizontal, .. } = self.conv;
        if let Some(offset) = self.padded {
            let padded = context.shared(offset);
            // SAFETY: by the caller's contract; `new` has reserved the padded images.
            unsafe { self.pad(context, images, padded) };
            images = padded;
        }
        context.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let mut line = task.rows.start / horizontal.output;
            let mut x = task.rows.start % horizontal.output;
            let start_of = |line: usize| {
                (line / vertical.output * self.height + line % vertical.output * vertical.stride) * self.width
            };
            let mut start = start_of(line);
            let mut rows = [std::ptr::null::<f32>(); MAX_TASK_ROWS];
            for row in &mut rows[..task.rows.len()] {
                *row = images.at((start + x * horizontal.stride) * channels + task.matrix * (channels / groups));
                x += 1;
                if x == horizontal.output {
                    line += 1;
                    x = 0;
                    start = start_of(line);
                }
            }
            let matrix =
                PackedRhs::new(weights.at(task.matrix * self.gemm.matrix_floats())).until(self.tasks.last_panel(&task));
            let rows = &mut rows[..task.rows.len()];
            let output =
                TaskOutput { context, thread, epilogue, first_row: 0, first_column: task.matrix * self.gemm.columns };
            // SAFETY: every window lies in the (padded) images, and the matrix was packed for this GEMM.
            unsafe {
                if let Some(prologue) = prologue {
                    prologue.produce(thread, task.rows.clone());
                }
                self.gemm.gather(rows, context.local(thread, self.gathered).at(0));
                task.run(&self.gemm, output, |panels, target| self.gemm.multiply(rows, matrix, panels, target));
            }
        });
    }
}

/// Copies pixels of `bytes` each to pixels of whole words. Those that end in half a word are filled with zeros.
unsafe fn copy_pixels(from: *const u8, to: *mut u32, pixels: usize, bytes: usize) {
    const RGB: usize = 3 * size_of::<u16>();
    let pad_each = |bytes: usize| {
        let words = bytes.div_ceil(size_of::<u32>());
        for pixel in 0..pixels {
            // SAFETY: the caller's lines hold the pixels.
            unsafe {
                to.add((pixel + 1) * words - 1).write(0);
                from.add(pixel * bytes).copy_to_nonoverlapping(to.add(pixel * words).cast(), bytes);
            }
        }
    };
    match bytes {
        // SAFETY: the caller's lines hold the pixels.
        _ if bytes.is_multiple_of(size_of::<u32>()) => unsafe {
            from.copy_to_nonoverlapping(to.cast(), pixels * bytes)
        },
        // A constant size turns each copy into two moves.
        RGB => pad_each(RGB),
        _ => pad_each(bytes),
    }
}
