//! The VJPs of elementwise functions. Where it can, a rule reads the function's result rather than its operand, so that
//! the forward pass of a fused activation stores only one tensor.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use ferrule_runtime::graph::{BinaryOp, Error, Expr, Result, UnaryOp};

/// The gradient of `x`, given the gradient `g` of `y = op(x)`. `None` if it is zero.
pub(super) fn unary<'f>(op: UnaryOp, x: Expr<'f>, y: Expr<'f>, g: Expr<'f>) -> Result<Option<Expr<'f>>> {
    Ok(Some(match op {
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round => return Ok(None),
        UnaryOp::Neg => -g,
        UnaryOp::Abs => x.greater(0).select(g, x.less(0).select(-g, 0)),
        UnaryOp::Sqrt => g * 0.5 / y,
        UnaryOp::Exp => g * y,
        UnaryOp::Expm1 => g * x.exp(),
        UnaryOp::Log => g / x,
        UnaryOp::Log1p => g / (x + 1),
        UnaryOp::Sin => g * x.cos(),
        UnaryOp::Cos => -g * x.sin(),
        UnaryOp::Atan => g / (x.square() + 1),
        UnaryOp::Tanh => g * (1.0 - y.square()),
        UnaryOp::Erf => g * (-x.square()).exp() * FRAC_2_SQRT_PI,
        UnaryOp::Sigmoid => g * y * (1.0 - y),
        UnaryOp::Gelu => {
            let density = (x.square() * -0.5).exp() * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
            g * ((x * FRAC_1_SQRT_2).erf() * 0.5 + 0.5 + x * density)
        }
        UnaryOp::GeluTanh => {
            const SLOPE: f64 = SQRT_2 * FRAC_2_SQRT_PI;
            let gate = (x * x.square().polynomial(&[SLOPE, 0.044715 * SLOPE])).sigmoid();
            g * (gate + gate * (1.0 - gate) * x * x.square().polynomial(&[SLOPE, 3.0 * 0.044715 * SLOPE]))
        }
        _ => return Err(Error::Unsupported(format!("{op:?} has no gradient"))),
    }))
}

/// The gradients of both operands, given the gradient `g` of `y = op(a, b)`.
pub(super) fn binary<'f>(
    op: BinaryOp,
    [a, b]: [Expr<'f>; 2],
    is_constant: [bool; 2],
    y: Expr<'f>,
    g: Expr<'f>,
) -> Result<[Expr<'f>; 2]> {
    // A value that equals a constant bound gets no gradient, like ReLU at zero. Two variables that tie get half each.
    let min_or_max = |this: Expr<'f>, other: Expr<'f>, is_other_constant: bool| {
        if is_other_constant {
            y.equal(other).select(g.of(0), g)
        } else {
            this.equal(other).select(g * 0.5, y.equal(this).select(g, 0))
        }
    };
    Ok(match op {
        BinaryOp::Add => [g, g],
        BinaryOp::Sub => [g, -g],
        BinaryOp::Mul => [g * b, g * a],
        BinaryOp::Div => [g / b, -(g / b) * y],
        BinaryOp::Rem => [g, g * ((y - a) / b).round()],
        BinaryOp::Pow => {
            [b.equal(0).select(g.of(0), g * b * a.pow(b - 1)), a.equal(0).select(g.of(0), g * y * a.log())]
        }
        BinaryOp::Min | BinaryOp::Max => [min_or_max(a, b, is_constant[1]), min_or_max(b, a, is_constant[0])],
        _ => return Err(Error::Unsupported(format!("{op:?} has no gradient"))),
    })
}
