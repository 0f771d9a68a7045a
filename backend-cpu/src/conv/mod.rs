//! Convolution and pooling of channels-last images.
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
use crate::gemm::GemmType;
use crate::gemm::pack::PanelPacking;
use crate::launch::{Binder, Launch, View, Workspace};
use crate::prologue::ProgramPrologue;
use crate::weights::{PackedInput, Packing};

/// The axes of an image in the order of memory.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The sizes of a layer.
#[derive(Clone, Copy)]
struct ConvShape {
    batch: usize,
    channels: usize,
    out_channels: usize,
    groups: usize,
    vertical: ConvAxis,
    horizontal: ConvAxis,
}

/// A [`Window`] along one axis, with its sizes bound.
#[derive(Clone, Copy)]
struct ConvAxis {
    input: usize,
    output: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: usize,
}

impl ConvAxis {
    /// The length from the first tap of the first window to the last tap of the last.
    fn reach(self) -> usize {
        (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// Whether any tap lies in the padding.
    fn is_padded(self) -> bool {
        self.before > 0 || self.reach() > self.input
    }

    /// The taps of window `output` that lie in the image.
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

impl ConvShape {
    fn bind(binder: Binder<'_>, image: &View) -> Result<Self> {
        let (windows, groups) = windows(binder.kernel);
        let input = image.layout.shape();
        let output = binder.sizes.shape(&binder.kernel.shape)?;
        let axis = |i: usize| -> Result<ConvAxis> {
            let Window { size: taps, stride, dilation, ref before, .. } = windows[i];
            Ok(ConvAxis {
                input: input[i + 2],
                output: output[i + 2],
                taps,
                stride,
                dilation,
                before: binder.sizes.size(before)?,
            })
        };
        Ok(Self {
            batch: input[0],
            channels: input[1],
            out_channels: output[1],
            groups,
            vertical: axis(0)?,
            horizontal: axis(1)?,
        })
    }
}

fn is_channelwise(kernel: &Kernel, weights: &Layout) -> bool {
    let groups = windows(kernel).1;
    groups > 1 && weights.shape()[..2] == [groups, 1]
}

/// The packing of a convolution's weights, which settles its algorithm. It depends on no size but theirs.
pub(crate) fn packing(kernel: &Kernel, weights: &Layout, level: SimdLevel) -> Packing {
    let gemm_type = GemmType::of(kernel.inputs[1].dtype);
    if winograd::is_profitable(kernel, weights, level) {
        return match kernel.inputs[1].dtype {
            DType::F32 => Packing::Winograd(winograd::TransformedWeights::new(weights, level)),
            dtype => Packing::IntegerWinograd(winograd::integers::TransformedWeights::new(weights, dtype, level)),
        };
    }
    if winograd::line::is_profitable(kernel, weights) {
        return Packing::Lines(winograd::line::TransformedWeights::new(weights, level));
    }
    if is_channelwise(kernel, weights) {
        return Packing::Panels(PanelPacking::new(&weights.permute(&[2, 3, 0]), 0, gemm_type, level).single_panel());
    }
    let groups = windows(kernel).1;
    let out_channels = weights.shape()[0] / groups;
    let stride = weights.strides()[0];
    let k = weights.permute(&[2, 3, 1]);
    let axes = [(groups, stride * out_channels as isize)].into_iter().chain(k.axes()).chain([(out_channels, stride)]);
    Packing::Panels(PanelPacking::new(&Layout::new(axes, weights.offset()), 1, gemm_type, level))
}

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let image = binder.input(0)?;
    let weights = binder.input(1)?;
    let packed = PackedInput::bind(binder, 1, workspace)?;
    if winograd::is_profitable(binder.kernel, &weights.layout, binder.engine.level) {
        ProgramPrologue::before(winograd::bind(binder, image, packed, workspace)?, binder, workspace)
    } else if winograd::line::is_profitable(binder.kernel, &weights.layout) {
        ProgramPrologue::before(winograd::line::bind(binder, image, packed, workspace)?, binder, workspace)
    } else if is_channelwise(binder.kernel, &weights.layout) {
        let op = channelwise::WindowOp::Weighted(packed);
        ProgramPrologue::before(channelwise::bind(binder, image, op, workspace)?, binder, workspace)
    } else {
        direct::bind(binder, image, packed, workspace)
    }
}

pub(crate) fn bind_pool(binder: Binder<'_>, op: PoolOp, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let op = match op {
        PoolOp::Max => channelwise::WindowOp::Max,
        PoolOp::Sum => channelwise::WindowOp::Sum,
        _ => return Err(ferrule_runtime::Error::Unsupported(format!("the CPU has no {op:?} pool"))),
    };
    channelwise::bind(binder, binder.input(0)?, op, workspace)
}
