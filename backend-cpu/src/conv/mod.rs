//! Convolution and pooling of channels-last pictures.
//!
//! | Layer | Kernel |
//! | --- | --- |
//! | One filter for each channel, and pooling | [`channelwise`] |
//! | 3×3 without stride, dilation or groups, where it pays | [`winograd`] |
//! | Other windows of three or more taps in a line, without stride or groups | [`winograd::line`] |
//! | Any other, and those that need plain sums | [`direct`] |

mod channelwise;
mod direct;
pub(crate) mod winograd;

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Op, PoolOp, Window};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use crate::SimdLevel;
use crate::gemm::Words;
use crate::gemm::pack::Panels;
use crate::launch::{Binder, Launch, View, Workspace};
use crate::prologue::Prologue;
use crate::weights::{Packed, Packing};

/// The axes of a picture in the order of memory.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The sizes of a layer.
#[derive(Clone, Copy)]
struct Geometry {
    batch: usize,
    channels: usize,
    filters: usize,
    groups: usize,
    down: Axis,
    across: Axis,
}

/// A [`Window`] along one axis, with its sizes bound.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: usize,
}

impl Axis {
    /// The length from the first tap of the first window to the last tap of the last.
    fn reach(self) -> usize {
        (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// Whether any tap lies in the padding.
    fn is_padded(self) -> bool {
        self.before > 0 || self.reach() > self.input
    }

    /// The taps of window `output` that lie in the picture.
    #[inline]
    fn taps_inside(self, output: usize) -> Range<usize> {
        let first_from =
            |index: usize| index.saturating_sub(output * self.stride).div_ceil(self.dilation).min(self.taps);
        first_from(self.before)..first_from(self.before + self.input)
    }
}

fn windows(kernel: &Kernel) -> (&[Window], usize) {
    match &kernel.op {
        Some(Op::Conv { windows, groups }) => (windows, *groups),
        Some(Op::Pool { windows, .. }) => (windows, 1),
        _ => (&[], 1),
    }
}

impl Geometry {
    fn bind(binder: Binder<'_>, picture: &View) -> Result<Self> {
        let (windows, groups) = windows(binder.kernel);
        let input = picture.layout.shape();
        let output = binder.sizes.shape(&binder.kernel.shape)?;
        let axis = |i: usize| -> Result<Axis> {
            let Window { size: taps, stride, dilation, ref before, .. } = windows[i];
            Ok(Axis {
                input: input[i + 2],
                output: output[i + 2],
                taps,
                stride,
                dilation,
                before: binder.sizes.size(before)?,
            })
        };
        Ok(Self { batch: input[0], channels: input[1], filters: output[1], groups, down: axis(0)?, across: axis(1)? })
    }
}

fn is_channelwise(kernel: &Kernel, weights: &Layout) -> bool {
    let groups = windows(kernel).1;
    groups > 1 && weights.shape()[..2] == [groups, 1]
}

/// The packing of a convolution's weights, which settles its algorithm. It depends on no size but theirs.
pub(crate) fn packing(kernel: &Kernel, weights: &Layout, level: SimdLevel) -> Packing {
    let words = Words::of(kernel.inputs[1].dtype);
    if winograd::pays(kernel, weights, level) {
        return match kernel.inputs[1].dtype {
            DType::F32 => Packing::Winograd(winograd::Filters::new(weights, level)),
            dtype => Packing::IntegerWinograd(winograd::integers::Filters::new(weights, dtype, level)),
        };
    }
    if winograd::line::pays(kernel, weights) {
        return Packing::Lines(winograd::line::Filters::new(weights, level));
    }
    if is_channelwise(kernel, weights) {
        return Packing::Panels(Panels::new(&weights.permute(&[2, 3, 0]), 0, words, level).uncut());
    }
    let groups = windows(kernel).1;
    let filters = weights.shape()[0] / groups;
    let stride = weights.strides()[0];
    let depth = weights.permute(&[2, 3, 1]);
    let axes = [(groups, stride * filters as isize)].into_iter().chain(depth.axes()).chain([(filters, stride)]);
    Packing::Panels(Panels::new(&Layout::new(axes, weights.offset()), 1, words, level))
}

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let picture = binder.input(0)?;
    let weights = binder.input(1)?;
    let packed = Packed::bind(binder, 1, workspace)?;
    if winograd::pays(binder.kernel, &weights.layout, binder.engine.level) {
        Prologue::before(winograd::bind(binder, picture, packed, workspace)?, binder, workspace)
    } else if winograd::line::pays(binder.kernel, &weights.layout) {
        Prologue::before(winograd::line::bind(binder, picture, packed, workspace)?, binder, workspace)
    } else if is_channelwise(binder.kernel, &weights.layout) {
        let fold = channelwise::Fold::Weighted(packed);
        Prologue::before(channelwise::bind(binder, picture, fold, workspace)?, binder, workspace)
    } else {
        direct::bind(binder, picture, packed, workspace)
    }
}

pub(crate) fn bind_pool(binder: Binder<'_>, op: PoolOp, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let fold = match op {
        PoolOp::Max => channelwise::Fold::Max,
        PoolOp::Sum => channelwise::Fold::Sum,
        _ => return Err(ferrule_runtime::Error::Unsupported(format!("the CPU has no {op:?} pool"))),
    };
    channelwise::bind(binder, binder.input(0)?, fold, workspace)
}
