//! Convolution as a matrix product that reads its windows in place.
//!
//! Each output pixel is a row. With channels last, the taps of one line of its window are adjacent, so they are one
//! segment of that row. A padded layer first copies its image into a frame of zeros, which costs far less than
//! the layer and leaves the inner loop without edges.

use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::limits;

use super::{CHANNELS_LAST, ConvShape};
use crate::epilogue::ProgramEpilogue;
use crate::gemm::tasks::{MAX_ROWS, TaskGrid, TaskOutput};
use crate::gemm::{Blocking, Gemm, GemmType, PackedRhs, Segment};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::prologue::ProgramPrologue;
use crate::weights::PackedInput;

struct Direct {
    /// With the channels counted in words.
    conv: ConvShape,
    prologue: ProgramPrologue,
    image: View,
    padded: Option<View>,
    /// The height and width of the image that windows are read from.
    size: (usize, usize),
    weights: PackedInput,
    gemm: Gemm,
    tasks: TaskGrid,
    epilogue: ProgramEpilogue,
}

pub(super) fn bind(
    binder: Binder<'_>,
    image: View,
    weights: PackedInput,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let mut conv = ConvShape::bind(binder, &image)?;
    let gemm_type = GemmType::of(image.dtype);
    conv.channels /= gemm_type.elements();
    // Without channels nothing is read, and no memory bounds the taps or the padding that would be walked.
    for axis in [&mut conv.vertical, &mut conv.horizontal].into_iter().filter(|_| conv.channels == 0) {
        (axis.input, axis.taps, axis.stride, axis.before) = (axis.output, 1, 1, 0);
    }
    let ConvShape { batch, channels, out_channels, groups, vertical, horizontal } = conv;
    let is_padded = vertical.is_padded() || horizontal.is_padded();
    let size = if is_padded { (vertical.reach(), horizontal.reach()) } else { (vertical.input, horizontal.input) };
    let padded = is_padded.then(|| workspace.tensor(DType::F32, &[batch, size.0, size.1, channels]));

    let (mut segments, _charge) = limits::reserve::<Segment>(vertical.taps.saturating_mul(horizontal.taps))?;
    for (y, x) in (0..vertical.taps).flat_map(|y| (0..horizontal.taps).map(move |x| (y, x))) {
        let start = (y * vertical.dilation * size.1 + x * horizontal.dilation) * channels;
        let len = channels / groups;
        match segments.last_mut() {
            Some(last) if last.start + last.len == start => last.len += len,
            _ => segments.push(Segment { start, len }),
        }
    }
    let gemm = Gemm::new(binder.engine.level, gemm_type, segments, out_channels / groups, Blocking::choose(binder))?;
    let tasks = TaskGrid::new(&gemm, groups, batch * vertical.output * horizontal.output, binder.engine.pool.threads());
    let epilogue = ProgramEpilogue::bind(binder, &CHANNELS_LAST, (1, tasks.block_elements(&gemm)), workspace)?;
    let is_pointwise =
        !is_padded && groups == 1 && [vertical, horizontal].iter().all(|axis| axis.taps == 1 && axis.stride == 1);
    let prologue =
        ProgramPrologue::bind(binder, (is_pointwise && tasks.have_disjoint_rows()).then_some(channels), workspace)?;
    Ok(Box::new(Direct { conv, prologue, image, padded, size, weights, gemm, tasks, epilogue }))
}

impl Direct {
    fn pad(&self, frame: &Frame<'_>, padded: &View) {
        let ConvShape { batch, channels, vertical, horizontal, .. } = self.conv;
        let from = frame.start(&self.image);
        let to = frame.start(padded);
        let (height, width) = self.size;
        let left = horizontal.before.min(width);
        frame.split(batch * height, width * channels, |lines, _| {
            for line in lines {
                let source = (line % height).checked_sub(vertical.before).filter(|&y| y < vertical.input);
                let pixels = source.map_or(0, |_| horizontal.input.min(width - left));
                let source = from
                    .at::<f32>((line / height * vertical.input + source.unwrap_or(0)) * horizontal.input * channels);
                let target = to.at::<f32>(line * width * channels);
                // SAFETY: the three parts make up one line of the padded image, the second from one of the input.
                unsafe {
                    target.write_bytes(0, left * channels);
                    source.cast::<u8>().copy_to_nonoverlapping(
                        target.add(left * channels).cast(),
                        pixels * channels * size_of::<f32>(),
                    );
                    target.add((left + pixels) * channels).write_bytes(0, (width - left - pixels) * channels);
                }
            }
        });
    }
}

impl Launch for Direct {
    fn run(&self, frame: &Frame<'_>) -> Result<()> {
        let ConvShape { channels, groups, vertical, horizontal, .. } = self.conv;
        self.prologue.begin(frame);
        self.padded.iter().for_each(|padded| self.pad(frame, padded));
        let image = frame.start(self.padded.as_ref().unwrap_or(&self.image));
        let weights = self.weights.get(frame);
        frame.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let mut line = task.rows.start / horizontal.output;
            let mut x = task.rows.start % horizontal.output;
            let start_of = |line: usize| {
                (line / vertical.output * self.size.0 + line % vertical.output * vertical.stride) * self.size.1
            };
            let mut start = start_of(line);
            let mut rows = [std::ptr::null::<f32>(); MAX_ROWS];
            for row in &mut rows[..task.rows.len()] {
                *row = image.at((start + x * horizontal.stride) * channels + task.matrix * (channels / groups));
                x += 1;
                if x == horizontal.output {
                    (line, x, start) = (line + 1, 0, start_of(line + 1));
                }
            }
            let matrix = PackedRhs::new(weights.at(task.matrix * self.gemm.matrix_floats()));
            let rows = &rows[..task.rows.len()];
            let task_output =
                TaskOutput { frame, thread, epilogue: &self.epilogue, origin: (0, task.matrix * self.gemm.columns) };
            // SAFETY: every window lies in the (padded) image, and the matrix was packed for this product.
            unsafe {
                self.prologue.make(frame, thread, task.rows.clone());
                task.run(&self.gemm, task_output, |panels, target| self.gemm.multiply(rows, matrix, panels, target))
            };
        });
        Ok(())
    }
}
