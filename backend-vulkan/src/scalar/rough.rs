//! Activations for results that are about to be rounded to half precision. They take a third of the instructions of the
//! [accurate ones](super::elementary), and their errors are far below that rounding's.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{DType, UnaryOp};

use super::elementary::polynomial;

/// A fit of `ln Φ(−x)` on [0, 6], with which GELU is within 6·10⁻⁶. It falls from there on.
const LOG_TAIL: &[f32] = &[-0.693_167_4, -0.797_415_7, -0.319_923, -0.034_614_265, 4.323_781e-3, -2.421_360_4e-4];

/// The result of an operator that has such a form.
pub(crate) fn unary(scope: &Scope, op: UnaryOp, value: Value, dtype: DType) -> Option<Value> {
    let function = match op {
        _ if dtype == DType::F64 => return None,
        UnaryOp::Sigmoid => sigmoid::expand,
        UnaryOp::Gelu => gelu::expand,
        UnaryOp::GeluTanh => gelu_tanh::expand,
        _ => return None,
    };
    Some(function(scope, value.into()).read_value(scope))
}

#[cube]
fn sigmoid(x: f32) -> f32 {
    let small = (-x.abs()).exp();
    select(x < 0.0f32, small, 1.0f32) / (1.0f32 + small)
}

#[cube]
fn gelu(x: f32) -> f32 {
    let size = min(x.abs(), 20.0f32);
    fma(-size, polynomial::<f32>(size, LOG_TAIL).exp(), fma(0.5f32, x, 0.5f32 * x.abs()))
}

#[cube]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * fma(x * x, 0.044715f32, 1.0f32) * comptime![SQRT_2 * FRAC_2_SQRT_PI])
}
