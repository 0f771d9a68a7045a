//! The scalar functions over the whole range of `f32`, to a tighter bound than the shared suite's.

use ferrule_runtime::graph::{DType, Scalar, Tensor, UnaryOp};
use ferrule_runtime::{Reference, eval};

use super::VULKAN;

/// Units in the last place, counted as if every result were a power of two.
const MOST_ULPS: f64 = 5.0;

/// Normal floats of every exponent and both signs.
fn samples() -> Vec<f32> {
    (0..=u32::MAX).step_by(40_009).map(f32::from_bits).filter(|x| x.is_normal()).collect()
}

#[test]
fn functions_are_within_a_few_ulps() {
    use UnaryOp::*;
    let x = Tensor::vector(samples());
    for op in [Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh, Erf, Sigmoid] {
        let results = eval(&*VULKAN, [&x], |[x]| x.unary(op)).unwrap();
        for (x, got) in x.scalars().zip(results.scalars().map(Scalar::to_f64)) {
            let expected = op.apply(x).cast(DType::F32).to_f64();
            // A device may flush subnormal results to zero.
            let bound = MOST_ULPS * f64::from(f32::EPSILON) * expected.abs() + f64::from(f32::MIN_POSITIVE);
            let close = expected.is_finite() && (got - expected).abs() <= bound;
            assert!(
                close || got == expected || (got.is_nan() && expected.is_nan()),
                "{op:?}({x}) = {got}, not {expected}"
            );
        }
    }
}

#[test]
fn half_precision_rounds_as_the_host_does() {
    let x = Tensor::vector(samples());
    for dtype in [DType::F16, DType::BF16] {
        let halves = eval(&*VULKAN, [&x], |[x]| x.cast(dtype)).unwrap();
        assert!(halves == eval(&Reference, [&x], |[x]| x.cast(dtype)).unwrap(), "to {dtype}");
        assert!(eval(&*VULKAN, [&halves], |[x]| x.cast(DType::F32)).unwrap() == halves.cast(DType::F32).unwrap());
    }
}
