//! 2-D convolution with prepacked weights.

use ferrule_tensor_core::DType;

use super::checks;
use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use super::view::TensorView;
use crate::context::Workspace;
use crate::conv::{ConvAlgorithm, ConvAxis, ConvLayer, ConvPacking, ConvPlan, ConvShape};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::gemm::Blocking;
use crate::memory::PageBuffer;

/// The settings of a [`Conv2d`]. Each pair holds the vertical value first, and no value may pass 65,535.
#[derive(Clone, Copy, Debug)]
pub struct Conv2dOptions {
    /// The distance from one window to the next. The default is 1.
    pub strides: [usize; 2],
    /// The distance from one tap of a window to the next. The default is 1.
    pub dilations: [usize; 2],
    /// The zeros above and to the left of an image. The default is none.
    pub padding_before: [usize; 2],
    /// The zeros below and to the right of it. The default is none.
    pub padding_after: [usize; 2],
    /// The number of groups that the channels are split into. The default is 1.
    pub groups: usize,
    /// Whether Winograd's algorithm may be used, as it may by default. It is faster, and has larger rounding errors.
    pub allows_winograd: bool,
}

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self {
            strides: [1; 2],
            dilations: [1; 2],
            padding_before: [0; 2],
            padding_after: [0; 2],
            groups: 1,
            allows_winograd: true,
        }
    }
}

/// A convolution of channels-last (NHWC) images of one size, with its weights packed for the fastest algorithm.
///
/// ```
/// use ferrule_cpu_kernels::{Conv2d, Conv2dOptions, Engine, EngineOptions, Epilogue, TensorView};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// // The sums of 2×2 windows, over an image of 2×3 pixels with one channel.
/// let weights = TensorView::new(&[1.0; 4], &[1, 1, 2, 2])?;
/// let conv = Conv2d::new(&engine, &weights, [2, 3], Conv2dOptions::default())?;
/// assert_eq!(conv.output_shape(1), [1, 1, 2, 1]);
///
/// let image = TensorView::new(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[1, 2, 3, 1])?;
/// let mut output = [0.0; 2];
/// conv.run(&image, &mut output, &Epilogue::default())?;
/// assert_eq!(output, [12.0, 16.0]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
pub struct Conv2d {
    runner: Runner,
    algorithm: ConvAlgorithm,
    /// For a batch of one.
    shape: ConvShape,
    packed: PageBuffer,
}

impl Conv2d {
    /// Prepares the convolution for images of `[height, width]` pixels.
    ///
    /// `weights` is `[output channels, input channels of a group, height, width]`, with any strides.
    pub fn new(
        engine: &Engine,
        weights: &TensorView<'_>,
        image_size: [usize; 2],
        options: Conv2dOptions,
    ) -> Result<Self> {
        let sizes @ [out_channels, group_channels, height, width] = weights.sizes("the weights")?;
        if sizes.contains(&0) {
            return Err(weights.wrong_shape("the weights", "no empty axis".into()));
        }
        let groups = options.groups;
        if !out_channels.is_multiple_of(groups) {
            let expected = format!("a divisor of the {out_channels} output channels");
            return Err(Error::Parameter { name: "groups", value: groups, expected });
        }
        let vertical = window(&options, 0, image_size[0], height)?;
        let horizontal = window(&options, 1, image_size[1], width)?;
        let shape =
            ConvShape { batch: 1, channels: groups * group_channels, out_channels, groups, vertical, horizontal };
        let layer = ConvLayer {
            dtype: DType::F32,
            weights: sizes,
            groups,
            strides: options.strides,
            dilations: options.dilations,
            output_estimate: [vertical.output, horizontal.output],
            output_width: Some(horizontal.output),
            allows_winograd: options.allows_winograd,
        };
        let algorithm = ConvAlgorithm::select(&layer, engine.level());
        let packing = ConvPacking::new(algorithm, weights.layout(), DType::F32, groups, engine.level());
        let packed = PageBuffer::new(packing.floats().saturating_mul(size_of::<f32>()))?;
        // SAFETY: the packing was made for this view and level, and the buffer has its size.
        unsafe { packing.pack(engine, weights.start(), packed.start()) };
        Ok(Self { runner: Runner::new(engine), algorithm, shape, packed })
    }

    /// The kernel that was chosen.
    pub fn algorithm(&self) -> ConvAlgorithm {
        self.algorithm
    }

    /// The NHWC shape of the output for so many images.
    pub fn output_shape(&self, batch: usize) -> [usize; 4] {
        [batch, self.shape.vertical.output, self.shape.horizontal.output, self.shape.out_channels]
    }

    /// Writes `epilogue(images ∗ weights)` to `output`. `images` is `[batch, height, width, channels]`, and dense.
    pub fn run(&self, images: &TensorView<'_>, output: &mut [f32], epilogue: &Epilogue<'_>) -> Result<()> {
        let engine = &self.runner.engine;
        let ConvShape { channels, out_channels, vertical, horizontal, .. } = self.shape;
        let [batch, image @ ..] = images.sizes::<4>("the images")?;
        if image != [vertical.input, horizontal.input, channels] {
            let expected = format!("[batch, {}, {}, {channels}]", vertical.input, horizontal.input);
            return Err(images.wrong_shape("the images", expected));
        }
        images.require_dense("the images")?;
        checks::elements(&[batch, vertical.reach(), horizontal.reach(), channels])?;
        let pixels = batch * vertical.output * horizontal.output;
        let epilogue = SliceEpilogue::new(epilogue, output, pixels, out_channels, engine.level())?;
        if batch == 0 {
            return Ok(());
        }
        let shape = ConvShape { batch, ..self.shape };
        let mut workspace = Workspace::default();
        let plan = ConvPlan::new(engine, self.algorithm, shape, DType::F32, Blocking::DEFAULT, &mut workspace)?;
        self.runner.run(workspace, |context| {
            // SAFETY: the images are dense, the weights were packed for this algorithm, and the output has its size.
            unsafe { plan.run(context, images.start(), self.packed.start(), None, &epilogue) }
        })
    }
}

/// The window along one axis, where the image has `input` pixels and the weights have `taps`.
fn window(options: &Conv2dOptions, axis: usize, input: usize, taps: usize) -> Result<ConvAxis> {
    let stride = options.strides[axis];
    let dilation = options.dilations[axis];
    let before = options.padding_before[axis];
    let after = options.padding_after[axis];
    checks::small("a stride", stride, 1)?;
    checks::small("a dilation", dilation, 1)?;
    checks::small("a padding", before, 0)?;
    checks::small("a padding", after, 0)?;
    checks::elements(&[input])?;
    let extent = (taps - 1).saturating_mul(dilation).saturating_add(1);
    let min_input = extent.saturating_sub(before + after).max(1);
    if input < min_input {
        let expected = format!("at least {min_input}, to hold a window");
        return Err(Error::Parameter { name: "the image's size", value: input, expected });
    }
    Ok(ConvAxis { input, output: (before + input + after - extent) / stride + 1, taps, stride, dilation, before })
}
