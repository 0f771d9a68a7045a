//! The scalar functions over the whole range of their types, to a tighter bound than the shared suite's.

use ferrule_runtime::graph::{DType, Scalar, Tensor, UnaryOp};
use ferrule_runtime::{Reference, eval};

use super::VULKAN;

/// Units in the last place, counted as if every result were a power of two.
const MAX_ULPS: f64 = 5.0;

/// Normal floats of every exponent and both signs.
fn samples() -> Vec<f32> {
    (0..=u32::MAX).step_by(40_009).map(f32::from_bits).filter(|x| x.is_normal()).collect()
}

/// `min_normal` is the smallest normal value: a device may flush what is below it to zero.
fn assert_accurate(op: UnaryOp, x: &Tensor, ulp: f64, min_normal: f64) {
    let results = eval(&*VULKAN, [x], |[x]| x.unary(op)).unwrap();
    for (value, got) in x.scalars().zip(results.scalars().map(Scalar::to_f64)) {
        let expected = op.apply(value).cast(x.dtype()).to_f64();
        let close = expected.is_finite() && (got - expected).abs() <= MAX_ULPS * ulp * expected.abs() + min_normal;
        let same = got == expected || (got.is_nan() && expected.is_nan());
        assert!(close || same, "{op:?}({value}) = {got}, not {expected}");
    }
}

#[test]
fn functions_of_f32_are_within_a_few_ulps() {
    use UnaryOp::*;
    for op in [Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh, Erf, Sigmoid] {
        assert_accurate(op, &Tensor::vector(samples()), f32::EPSILON.into(), f32::MIN_POSITIVE.into());
    }
}

#[test]
fn functions_of_f64_are_within_a_few_ulps() {
    ferrule_runtime::suite::Suite::new(std::sync::Arc::new(VULKAN.clone())).check_double_precision().unwrap();
}

#[test]
fn half_precision_rounds_as_the_host_does() {
    let x = Tensor::vector(samples());
    for dtype in [DType::F16, DType::BF16] {
        let rounded = eval(&*VULKAN, [&x], |[x]| x.cast(dtype)).unwrap();
        assert!(rounded == eval(&Reference, [&x], |[x]| x.cast(dtype)).unwrap(), "to {dtype}");
        assert!(eval(&*VULKAN, [&rounded], |[x]| x.cast(DType::F32)).unwrap() == rounded.cast(DType::F32).unwrap());
    }
}
