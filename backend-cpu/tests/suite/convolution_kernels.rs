//! Convolutions that have kernels of their own.

use std::sync::Arc;

use ferrule_backend_cpu::Cpu;
use ferrule_runtime::graph::{DType, Tensor, Window};
use ferrule_runtime::suite::Suite;

use crate::{Case, check};

#[test]
fn winograd_1d() {
    // Taps, dilation, padding, length, input channels, output channels.
    let layers = [
        (3, 1, 1, 50, 16, 70),
        (4, 2, 0, 77, 19, 8),
        (5, 6, 12, 301, 16, 17),
        (7, 3, 30, 40, 21, 1),
        (11, 1, 5, 33, 32, 9),
    ];
    for layer @ (taps, dilation, padding, len, channels, out_channels) in layers {
        check(layer, |case| {
            let window = [Window::new(taps).dilated(dilation).padded(padding, padding)];
            let y = case.input(DType::F32, &[2, channels, len])?.conv(
                case.weights(&[out_channels, channels, taps])?,
                &window,
                1,
            )?;
            let other = case.input(DType::F32, &[1, channels, len])?.conv(
                case.weights(&[out_channels, channels, taps])?,
                &window,
                1,
            )?;
            Ok(vec![(y + case.weights(&[out_channels, 1]))?.relu()?, other.silu()?, other])
        });
    }
    check("several lines", |case| {
        let windows = [Window::new(3).strided(2).dilated(2).padded(3, 1), Window::new(5).padded(2, 1)];
        Ok(vec![case.input(DType::F32, &[2, 16, 9, 23])?.conv(case.weights(&[10, 16, 3, 5])?, &windows, 1)?])
    });
}

#[test]
fn depthwise_at_every_remainder() {
    for (taps, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)] {
        check((taps, stride), |case| {
            let windows = [Window::new(3).padded(1, 1), Window::new(taps).strided(stride).padded(taps / 2, taps / 2)];
            let layer = |width: usize| {
                let x = case.input(DType::F32, &[1, 19, 3, width * stride])?;
                (x.conv(case.weights(&[19, 1, 3, taps])?, &windows, 19)? + case.weights(&[19, 1, 1]))?.clamp(0, 6)
            };
            [1, 2, 3, 4, 13, 14, 23, 24].into_iter().map(layer).collect()
        });
    }
}

#[test]
fn shuffles_stay_channels_last() {
    check("transposed convolutions and a resizing between layers", |case| {
        let pointwise = [Window::new(1), Window::new(1)];
        let x = case.input(DType::F32, &[2, 4, 3, 5])?.conv(case.weights(&[6, 4, 1, 1])?, &pointwise, 1)?;
        let windows = [Window::new(2).strided(2), Window::new(4).strided(2).padded(1, 1)];
        let spread = x.conv_transpose(case.weights(&[6, 5, 2, 4])?, &windows, 1)?;
        let grouped = x.conv_transpose(case.weights(&[6, 2, 2, 4])?, &windows, 3)?;
        let joined = case.g.concat(&[x.repeat_interleave(2, 2)?.repeat_interleave(3, 2)?, spread, grouped], 1)?;
        Ok(vec![joined.conv(case.weights(&[3, 17, 1, 1])?, &pointwise, 1)?])
    });
}

/// Zeros of this shape, but for one element.
fn spike(shape: [usize; 4], position: usize, value: f32) -> ferrule_runtime::graph::Result<Tensor> {
    Ok(Tensor::from_fn(DType::F32, shape, |index| if index == position { value } else { 0.0 })?)
}

#[test]
fn narrow_groups_keep_to_themselves() {
    for layer @ (size, groups, taps, stride) in [(2, 9, 3, 1), (4, 5, 3, 2), (8, 3, 5, 1), (16, 2, 2, 1), (4, 8, 1, 1)]
    {
        check(layer, |case| {
            let shape = [2, size * groups, 5, 21];
            let x = (case.input(DType::F32, &shape)? + case.feed(spike(shape, 3 * 105 + 52, f32::NAN)?)?)?;
            let windows = [Window::new(3).padded(1, 1), Window::new(taps).strided(stride).padded(taps / 2, 1)];
            let y = x.conv(case.weights(&[size * groups, size, 3, taps])?, &windows, groups)?;
            Ok(vec![(y + case.weights(&[size * groups, 1, 1])?)?.silu()?])
        });
    }
}

#[test]
fn many_threads_share_small_images() -> Result<(), String> {
    let suite = Suite::new(Arc::new(Cpu::with_threads(12).map_err(|error| error.to_string())?));
    // The second has a tile that takes the direct fallback.
    for (channels, out_channels, value) in [(128, 150, 0.0), (96, 64, f32::INFINITY)] {
        let (graph, inputs) = Case::build(|case| {
            let shape = [1, channels, 13, 15];
            let x = (case.input(DType::F32, &shape)? + case.feed(spike(shape, 100, value)?)?)?;
            let layer = |taps: usize| {
                let windows = [(); 2].map(|()| Window::new(taps).padded(taps / 2, taps / 2));
                x.conv(case.weights(&[out_channels, channels, taps, taps])?, &windows, 1)
            };
            Ok(vec![(layer(3)? + case.weights(&[out_channels, 1, 1])?)?.abs()?, layer(3)?, layer(1)?])
        });
        suite.check(&graph, &[inputs])?;
    }
    Ok(())
}
