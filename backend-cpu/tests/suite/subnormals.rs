//! Subnormal numbers are not flushed to zero.

use ferrule_runtime::graph::{DType, Tensor, Window};

use crate::check;

/// Logarithms make errors in them visible.
#[test]
fn they_survive_maps_softmax_and_epilogues() {
    check("subnormal numbers", |case| {
        let tiny = case.feed(Tensor::vector(vec![1e-40f32, 3e-39, 1e-44, 1.0]))?;
        let logits = case.feed(Tensor::vector(vec![0.0f32, -90.0, -93.0, f32::NEG_INFINITY]))?;
        let zeros = case.feed(Tensor::zeros(DType::F32, [1, 3, 4])?)?;
        let layer = zeros.conv(case.weights(&[5, 3, 1])?, &[Window::new(1)], 1)?;
        Ok(vec![
            (tiny * 3.0)?.log()?,
            tiny.sign()?,
            tiny.greater(0)?,
            tiny.cast(DType::F64)?.log()?,
            case.feed(Tensor::vector(vec![1e-310f64]))?.log()?,
            logits.softmax(0)?.log()?,
            logits.exp()?.log()?,
            logits.sigmoid()?.log()?,
            (layer + 1e-40)?.log()?,
        ])
    });
}
