//! Group and instance norms of the channels-last images that convolutions give.

use ferrule_runtime::graph::{DType, Result, Tensor, Var, Window};

use crate::{Case, check};

/// The image as a convolution gives it: here one that changes no value.
fn channels_last<'g>(case: &'g Case, image: Var<'g>, channels: usize) -> Result<Var<'g>> {
    let ones = Tensor::from_fn(DType::F32, [channels, 1, 1, 1], |_| 1.0)?;
    image.conv(case.g.constant(ones), &[Window::new(1), Window::new(1)], channels)
}

fn group_norm(image: Var<'_>, shape @ [batch, channels, height, width]: [usize; 4], groups: usize) -> Result<Var<'_>> {
    image.reshape([batch, groups, channels / groups * height * width])?.layer_norm(-1, 1e-5)?.reshape(shape)
}

#[test]
fn any_number_of_channels_groups_and_pixels() {
    for (shape, groups) in [([2, 6, 1, 3], 2), ([3, 19, 7, 9], 19), ([1, 40, 67, 71], 4), ([2, 300, 5, 7], 1)] {
        check((shape, groups), |case| {
            let image = channels_last(case, case.input(DType::F32, &shape)?, shape[1])?;
            let scaled = (group_norm(image, shape, groups)? * case.weights(&[shape[1], 1, 1])?)?;
            Ok(vec![(scaled + case.weights(&[shape[1], 1, 1])?)?.silu()?])
        });
    }
}

#[test]
fn groups_that_are_far_from_zero_constant_or_not_finite() {
    let shape = [1, 20, 30, 31];
    check(shape, |case| {
        let value = |index: usize| match index / (4 * 30 * 31) {
            0 => 1e4 + (index % 7) as f32,
            1 => 123.456,
            2 if index.is_multiple_of(1000) => f32::NAN,
            3 if index.is_multiple_of(1000) => f32::INFINITY,
            _ => (index % 5) as f32,
        };
        let image = channels_last(case, case.feed(Tensor::from_fn(DType::F32, shape, value)?)?, shape[1])?;
        Ok(vec![group_norm(image, shape, 5)?])
    });
}
