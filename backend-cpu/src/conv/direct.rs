//! Convolution as a matrix product that reads its windows in place.
//!
//! Each output pixel is a row. With channels last, the taps of one line of its window are adjacent, so they are one
//! segment of that row. A padded layer first copies its picture into a frame of zeros, which costs far less than
//! the layer and leaves the inner loop without edges.

use ferrule_runtime::Result;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::limits;

use super::{CHANNELS_LAST, Geometry};
use crate::epilogue::Epilogue;
use crate::gemm::tasks::{MOST_ROWS, Sink, Tasks};
use crate::gemm::{Blocking, Gemm, Matrix, Segment, Words};
use crate::launch::{Binder, Frame, Launch, View, Workspace};
use crate::prologue::Prologue;
use crate::weights::Packed;

struct Direct {
    /// With the channels counted in words.
    geometry: Geometry,
    prologue: Prologue,
    picture: View,
    padded: Option<View>,
    /// The height and width of the picture that windows are read from.
    size: (usize, usize),
    weights: Packed,
    gemm: Gemm,
    tasks: Tasks,
    epilogue: Epilogue,
}

pub(super) fn bind(
    binder: Binder<'_>,
    picture: View,
    weights: Packed,
    workspace: &mut Workspace,
) -> Result<Box<dyn Launch>> {
    let mut geometry = Geometry::bind(binder, &picture)?;
    let words = Words::of(picture.dtype);
    geometry.channels /= words.elements();
    // Without channels nothing is read, and no memory bounds the taps or the padding that would be walked.
    for axis in [&mut geometry.down, &mut geometry.across].into_iter().filter(|_| geometry.channels == 0) {
        (axis.input, axis.taps, axis.stride, axis.before) = (axis.output, 1, 1, 0);
    }
    let Geometry { batch, channels, filters, groups, down, across } = geometry;
    let is_padded = down.is_padded() || across.is_padded();
    let size = if is_padded { (down.reach(), across.reach()) } else { (down.input, across.input) };
    let padded = is_padded.then(|| workspace.tensor(DType::F32, &[batch, size.0, size.1, channels]));

    let (mut segments, _charge) = limits::reserve::<Segment>(down.taps.saturating_mul(across.taps))?;
    for (y, x) in (0..down.taps).flat_map(|y| (0..across.taps).map(move |x| (y, x))) {
        let start = (y * down.dilation * size.1 + x * across.dilation) * channels;
        let len = channels / groups;
        match segments.last_mut() {
            Some(last) if last.start + last.len == start => last.len += len,
            _ => segments.push(Segment { start, len }),
        }
    }
    let gemm = Gemm::new(binder.engine.level, words, segments, filters / groups, Blocking::choose(binder))?;
    let tasks = Tasks::new(&gemm, groups, batch * down.output * across.output, binder.engine.pool.threads());
    let epilogue = Epilogue::bind(binder, &CHANNELS_LAST, (1, tasks.block_elements(&gemm)), workspace)?;
    let is_pointwise =
        !is_padded && groups == 1 && [down, across].iter().all(|axis| axis.taps == 1 && axis.stride == 1);
    let prologue = Prologue::bind(binder, (is_pointwise && tasks.own_their_rows()).then_some(channels), workspace)?;
    Ok(Box::new(Direct { geometry, prologue, picture, padded, size, weights, gemm, tasks, epilogue }))
}

impl Direct {
    fn pad(&self, frame: &Frame<'_>, padded: &View) {
        let Geometry { batch, channels, down, across, .. } = self.geometry;
        let from = frame.start(&self.picture);
        let to = frame.start(padded);
        let (height, width) = self.size;
        let left = across.before.min(width);
        frame.split(batch * height, width * channels, |lines, _| {
            for line in lines {
                let source = (line % height).checked_sub(down.before).filter(|&y| y < down.input);
                let pixels = source.map_or(0, |_| across.input.min(width - left));
                let source =
                    from.at::<f32>((line / height * down.input + source.unwrap_or(0)) * across.input * channels);
                let target = to.at::<f32>(line * width * channels);
                // SAFETY: the three parts make up one line of the padded picture, the second from one of the input.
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
        let Geometry { channels, groups, down, across, .. } = self.geometry;
        self.prologue.begin(frame);
        self.padded.iter().for_each(|padded| self.pad(frame, padded));
        let picture = frame.start(self.padded.as_ref().unwrap_or(&self.picture));
        let weights = self.weights.get(frame);
        frame.run(self.tasks.count(), |index, thread| {
            let task = self.tasks.get(index);
            let mut line = task.rows.start / across.output;
            let mut x = task.rows.start % across.output;
            let start_of =
                |line: usize| (line / down.output * self.size.0 + line % down.output * down.stride) * self.size.1;
            let mut start = start_of(line);
            let mut rows = [std::ptr::null::<f32>(); MOST_ROWS];
            for row in &mut rows[..task.rows.len()] {
                *row = picture.at((start + x * across.stride) * channels + task.matrix * (channels / groups));
                x += 1;
                if x == across.output {
                    (line, x, start) = (line + 1, 0, start_of(line + 1));
                }
            }
            let matrix = Matrix::of_words(weights.at(task.matrix * self.gemm.matrix_floats()));
            let rows = &rows[..task.rows.len()];
            let sink = Sink { frame, thread, epilogue: &self.epilogue, corner: (0, task.matrix * self.gemm.columns) };
            // SAFETY: every window lies in the (padded) picture, and the matrix was packed for this product.
            unsafe {
                self.prologue.make(frame, thread, task.rows.clone());
                task.run(&self.gemm, sink, |panels, target| self.gemm.multiply(rows, matrix, panels, target))
            };
        });
        Ok(())
    }
}
