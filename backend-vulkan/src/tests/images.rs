//! Norms and convolutions that keep an image channels-last.

use std::sync::Arc;

use ferrule_runtime::graph::{self, DType, Tensor, Var, Window};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Options};

use super::{ONE_CORE, VULKAN, check, graph_of, noise, stats};

/// A group norm with a scale for each group, as PyTorch exports one, of an image that is stored channels-last.
fn group_norm(x: Var<'_>, groups: usize) -> graph::Result<Var<'_>> {
    let image = x.permute(&[0, 3, 1, 2])?;
    let rows = image.reshape([x.size(0)?, groups.into(), (-1).into()])?.layer_norm(-1, 1e-5)?;
    let scaled = (rows * x.builder().constant(noise(&[groups, 1])))?.reshape(image.shape())?;
    scaled.silu()?.permute(&[0, 2, 3, 1])
}

#[test]
fn group_norms_take_three_dispatches_and_no_copy() {
    for (shape, groups) in [([2, 19, 23, 40], 4), ([1, 3, 2, 6], 6), ([3, 9, 9, 132], 1)] {
        check(&VULKAN, [noise(&shape)], |[x]| group_norm(x, groups));
        let graph = graph_of(&[noise(&shape)], |[x]| group_norm(x, groups));
        assert_eq!(stats(&VULKAN, &graph).dispatches, Some(3));
    }
}

#[test]
fn spread_norms_keep_a_small_variance_and_survive_an_outlier() {
    let noise = noise(&[2, 40_002]);
    let value = |i: usize| if i == 0 { 3e4 } else { 1e3 + noise.at(i).to_f64() };
    let rows = Tensor::from_fn(DType::F32, noise.shape(), value).unwrap();
    check(&VULKAN, [rows.clone()], |[x]| x.layer_norm(-1, 1e-5));
    check(&VULKAN, [rows.clone()], |[x]| x.slice(1, 0, 40_000, 1)?.rms_norm(-1, 1e-5));
    check(&VULKAN, [rows], |[x]| group_norm(x.reshape([2, 59, 113, 6])?, 2));
}

#[test]
fn depthwise_rows_take_any_window() {
    for (taps, stride, size) in [(7, 1, 30), (3, 2, 45), (5, 1, 3)] {
        let windows = [Window::new(3).padded(1, 1), Window::new(taps).strided(stride).padded(taps / 2, 2)];
        check(&ONE_CORE, [noise(&[2, 16, 9, size]), noise(&[16, 1, 3, taps])], |[x, w]| {
            x.conv(w, &windows, 16)?.relu()
        });
    }
}

#[test]
fn a_convolution_reads_some_channels_of_an_image_in_place() {
    let inputs = [noise(&[2, 5, 7, 24])];
    let graph = graph_of(&inputs, |[x]| {
        let weights = x.builder().constant(noise(&[4, 8, 1, 1]));
        let part = x.permute(&[0, 3, 1, 2])?.slice(1, 12, 8, 1)?;
        part.conv(weights, &[Window::new(1), Window::new(1)], 1)?.permute(&[0, 2, 3, 1])
    });
    let executable = VULKAN.compile(&graph, &Options::default()).unwrap();
    assert!(executable.tunable().unwrap().schedule().kernels.iter().all(|kernel| kernel.prologue.is_none()));
    Suite::new(Arc::new(VULKAN.clone())).requiring(|_| true).check(&graph, &[inputs.into()]).unwrap();
}
