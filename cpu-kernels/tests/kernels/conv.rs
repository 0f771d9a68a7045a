//! Each convolution algorithm.

use ferrule_cpu_kernels::conv::ConvAlgorithm;
use ferrule_cpu_kernels::{Activation, Conv2d, Conv2dOptions, Epilogue, Result, TensorView};

use crate::{assert_close, engines, noise};

#[derive(Clone, Copy, Debug)]
struct Layer {
    /// NHWC.
    images: [usize; 4],
    weights: [usize; 4],
    options: Conv2dOptions,
}

impl Layer {
    fn output_size(&self, axis: usize) -> usize {
        let options = &self.options;
        let padded = options.padding_before[axis] + self.images[axis + 1] + options.padding_after[axis];
        (padded - (self.weights[axis + 2] - 1) * options.dilations[axis] - 1) / options.strides[axis] + 1
    }

    /// The input that a tap of a window reads along an axis, unless that is padding.
    fn input(&self, axis: usize, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.options.strides[axis] + tap * self.options.dilations[axis];
        padded.checked_sub(self.options.padding_before[axis]).filter(|&at| at < self.images[axis + 1])
    }

    fn naive(&self, images: &[f32], weights: &[f32]) -> Vec<f64> {
        let [batch, height, width, channels] = self.images;
        let [out_channels, group_channels, taps_down, taps_across] = self.weights;
        let lines = self.output_size(0);
        let pixels = self.output_size(1);
        let mut output = vec![0.0; batch * lines * pixels * out_channels];
        for (at, sum) in output.iter_mut().enumerate() {
            let out_channel = at % out_channels;
            let pixel = at / out_channels;
            let first_channel = out_channel / (out_channels / self.options.groups) * group_channels;
            for tap in 0..taps_down * taps_across {
                let Some(y) = self.input(0, pixel / pixels % lines, tap / taps_across) else { continue };
                let Some(x) = self.input(1, pixel % pixels, tap % taps_across) else { continue };
                let start = ((pixel / pixels / lines * height + y) * width + x) * channels + first_channel;
                for channel in 0..group_channels {
                    let weight = weights[(out_channel * group_channels + channel) * taps_down * taps_across + tap];
                    *sum += f64::from(images[start + channel]) * f64::from(weight);
                }
            }
        }
        output
    }

    /// Runs it with a bias, a ReLU and a custom epilogue, after `edit` has changed the images.
    #[track_caller]
    fn check_with(&self, algorithm: ConvAlgorithm, edit: impl Fn(&mut [f32])) -> Result<()> {
        let mut images = noise(1, self.images.iter().product());
        edit(&mut images);
        let weights = noise(2, self.weights.iter().product());
        let out_channels = self.weights[0];
        let bias = noise(3, out_channels);
        let mut expected = self.naive(&images, &weights);
        for (at, x) in expected.iter_mut().enumerate() {
            *x = (*x + f64::from(bias[at % out_channels])).max(0.0) + (at / out_channels % 5) as f64;
        }
        let add_row = |row: usize, _: usize, results: &mut [f32]| {
            for result in results {
                *result += (row % 5) as f32;
            }
        };
        let epilogue =
            Epilogue { bias: Some(&bias), activation: Activation::Relu, custom: Some(&add_row), ..Epilogue::default() };
        for engine in engines() {
            let [batch, height, width, _] = self.images;
            let conv = Conv2d::new(&engine, &TensorView::new(&weights, &self.weights)?, [height, width], self.options)?;
            assert_eq!(conv.algorithm(), algorithm, "{self:?}");
            assert_eq!(conv.output_shape(batch), [batch, self.output_size(0), self.output_size(1), out_channels]);
            let mut output = vec![f32::NAN; expected.len()];
            conv.run(&TensorView::new(&images, &self.images)?, &mut output, &epilogue)?;
            assert_close(&output, &expected, 2e-4, (self, engine.level()));
        }
        Ok(())
    }

    #[track_caller]
    fn check(&self, algorithm: ConvAlgorithm) -> Result<()> {
        self.check_with(algorithm, |_| ())
    }
}

fn padded(padding: usize) -> Conv2dOptions {
    Conv2dOptions { padding_before: [padding; 2], padding_after: [padding; 2], ..Conv2dOptions::default() }
}

const WINOGRAD: ([usize; 4], [usize; 4]) = ([2, 13, 14, 17], [21, 17, 3, 3]);

#[test]
fn direct() -> Result<()> {
    let irregular =
        Conv2dOptions { strides: [2, 3], dilations: [2, 1], padding_before: [3, 0], groups: 2, ..padded(1) };
    let layers = [
        Layer { images: [2, 5, 7, 19], weights: [70, 19, 1, 1], options: padded(0) },
        Layer { images: [2, 9, 11, 6], weights: [10, 3, 3, 2], options: irregular },
        Layer { images: [0, 4, 4, 3], weights: [2, 3, 3, 3], options: padded(1) },
        Layer {
            images: WINOGRAD.0,
            weights: WINOGRAD.1,
            options: Conv2dOptions { allows_winograd: false, ..padded(1) },
        },
    ];
    for layer in layers {
        layer.check(ConvAlgorithm::Direct)?;
    }
    Ok(())
}

#[test]
fn depthwise() -> Result<()> {
    for (size, stride) in [(3, 1), (5, 2), (4, 3)] {
        let options = Conv2dOptions { strides: [stride; 2], groups: 19, ..padded(size / 2) };
        Layer { images: [2, 6, 29, 19], weights: [19, 1, size, size], options }.check(ConvAlgorithm::Depthwise)?;
    }
    Ok(())
}

#[test]
fn winograd() -> Result<()> {
    Layer { images: WINOGRAD.0, weights: WINOGRAD.1, options: padded(1) }.check(ConvAlgorithm::Winograd)
}

#[test]
fn winograd_1d() -> Result<()> {
    for (taps, dilation) in [(3, 1), (5, 3), (7, 2)] {
        let options = Conv2dOptions { dilations: [1, dilation], padding_before: [0, 2], ..padded(0) };
        Layer { images: [2, 3, 61, 16], weights: [9, 16, 2, taps], options }.check(ConvAlgorithm::Winograd1d)?;
    }
    Ok(())
}

/// Without the direct fallback, its rounding error would swamp the other outputs of its tiles.
#[test]
fn a_huge_input_does_not_spoil_its_neighbours() -> Result<()> {
    let spike = |images: &mut [f32]| images[images.len() / 3] = 1e9;
    Layer { images: WINOGRAD.0, weights: WINOGRAD.1, options: padded(1) }.check_with(ConvAlgorithm::Winograd, spike)?;
    Layer { images: [1, 1, 61, 16], weights: [9, 16, 1, 3], options: padded(0) }
        .check_with(ConvAlgorithm::Winograd1d, spike)
}
