//! Element-wise functions that are composed of the scalar operations. F16 and BF16 are rounded only at the end.

use std::f64::consts::{FRAC_PI_2, LN_2};

use crate::{DType, Result, Var};

/// Above this, `√(x² ± 1)` is `x` in every float type.
const LARGE: f64 = 1e9;

impl Var<'_> {
    /// The tensor in `F32` if it has half precision, and else as it is.
    pub fn widened(self) -> Result<Self> {
        if self.dtype().is_half() { self.cast(DType::F32) } else { Ok(self) }
    }

    /// Applies `steps` to the [widened](Self::widened) tensor, and rounds the result to this one's type.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // 300² overflows F16, but the intermediate value is F32.
    /// let x = g.scalar(DType::F16, 300)?;
    /// assert_eq!(x.in_full_precision(|x| (x * x)?.sqrt())?.fix_value()?.at(0).to_f64(), 300.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn in_full_precision(self, steps: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        steps(self.widened()?)?.cast(self.dtype())
    }

    /// −1, 0 or 1. NaN stays as it is.
    pub fn sign(self) -> Result<Self> {
        let number = |value: i64| self.builder.scalar(self.dtype(), value);
        let rest = self.equal(0)?.select(number(0)?, self)?;
        self.greater(0)?.select(number(1)?, self.less(0)?.select(number(-1)?, rest))
    }

    /// The remainder with the divisor's sign, where `%` gives the dividend's.
    pub fn modulo(self, divisor: Self) -> Result<Self> {
        let rest = (self % divisor)?;
        if rest.dtype().is_unsigned() {
            return Ok(rest);
        }
        let has_other_sign = rest.less(0)?.xor(divisor.less(0))?.and(!rest.equal(0)?)?;
        has_other_sign.select((rest + divisor)?, rest)
    }

    /// The tangent.
    pub fn tan(self) -> Result<Self> {
        self.in_full_precision(|x| x.sin()? / x.cos())
    }

    /// The inverse sine.
    pub fn asin(self) -> Result<Self> {
        self.in_full_precision(|x| (x / ((1.0 - x)? * (x + 1))?.sqrt())?.atan())
    }

    /// The inverse cosine.
    pub fn acos(self) -> Result<Self> {
        self.in_full_precision(|x| {
            let half_angle = ((1.0 - x)? / (x + 1))?.sqrt()?.atan()?;
            x.equal(-1)?.select(x.builder.scalar(x.dtype(), FRAC_PI_2)?, half_angle)? * 2
        })
    }

    /// The hyperbolic sine, as `2·sinh(x/2)·cosh(x/2)`, which neither cancels near zero nor overflows early.
    pub fn sinh(self) -> Result<Self> {
        self.in_full_precision(|x| {
            let half = (x * 0.5)?;
            ((half.expm1()? - (-half)?.expm1())? * 0.5)? * (half.exp()? + (-half)?.exp())
        })
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Result<Self> {
        self.in_full_precision(|x| (x - LN_2)?.exp()? + (-LN_2 - x)?.exp())
    }

    /// The inverse hyperbolic sine.
    pub fn asinh(self) -> Result<Self> {
        self.in_full_precision(|x| {
            let size = x.abs()?;
            let square = (x * x)?;
            let moderate = (size + square / ((square + 1)?.sqrt()? + 1))?.log1p();
            size.greater(LARGE)?.select((size.log()? + LN_2)?, moderate)? * x.sign()
        })
    }

    /// The inverse hyperbolic cosine.
    pub fn acosh(self) -> Result<Self> {
        self.in_full_precision(|x| {
            let excess = (x - 1)?;
            x.greater(LARGE)?.select((x.log()? + LN_2)?, (excess + excess.sqrt()? * (x + 1)?.sqrt())?.log1p())
        })
    }

    /// The inverse hyperbolic tangent.
    pub fn atanh(self) -> Result<Self> {
        self.in_full_precision(|x| (x.log1p()? - (-x)?.log1p())? * 0.5)
    }
}
