//! Integer matmul and convolution.
//!
//! An int8 value minus its zero point fits in `I16`, so integer matmuls take that type: they need no correction for
//! zero points, pad with plain zeros, and cannot saturate. K is padded to be even, since processors multiply pairs.

use crate::error::ensure;
use crate::{DType, Result, Size, Var, Window};

/// The largest K for which `F32` holds such a dot product exactly.
const EXACT_IN_F32: i64 = (1 << 24) / (255 * 255);

impl<'g> Var<'g> {
    /// Like [`matmul`](Self::matmul) for two `I16` tensors, with exact sums in `I32`.
    pub fn matmul_integer(self, other: Self) -> Result<Self> {
        check_i16(self, other)?;
        let k = if other.rank() == 1 { -1 } else { -2 };
        if self.rank() > 0 && other.rank() > 0 && self.size(-1)? == other.size(k)? {
            return self.padded_to_even(-1)?.matmul_as(other.padded_to_even(k)?, DType::I32);
        }
        self.matmul_as(other, DType::I32)
    }

    /// Like [`conv`](Self::conv) for two `I16` tensors of values in −255..=255, with exact sums in `I32`.
    pub fn conv_integer(self, weights: Self, windows: &[Window], groups: usize) -> Result<Self> {
        check_i16(self, weights)?;
        let k = weights.shape().get(1..).and_then(|sizes| Size::product(sizes).known());
        if groups > 1 && k.is_some_and(|k| k <= EXACT_IN_F32) {
            // K is too small for a GEMM to pay, and backends have depthwise kernels for floats.
            return self.cast(DType::F32)?.conv(weights.cast(DType::F32)?, windows, groups)?.cast(DType::I32);
        }
        if groups == 1 && self.size(1)? == weights.size(1)? {
            return self.padded_to_even(1)?.conv_as(weights.padded_to_even(1)?, windows, 1, DType::I32);
        }
        self.conv_as(weights, windows, groups, DType::I32)
    }

    fn padded_to_even(self, axis: i64) -> Result<Self> {
        self.zero_padded(axis, self.size(axis)?.known().map_or(0, |size| size % 2).into())
    }

    /// With `zeros` more elements at the end of `axis`.
    pub(super) fn zero_padded(self, axis: i64, zeros: Size) -> Result<Self> {
        let mut padding = vec![(Size::ZERO, Size::ZERO); self.rank()];
        padding[self.axis(axis)?].1 = zeros;
        self.pad(&padding, 0)
    }
}

fn check_i16(a: Var<'_>, b: Var<'_>) -> Result<()> {
    let a = a.dtype();
    let b = b.dtype();
    ensure!(a == DType::I16 && b == DType::I16, "an integer matmul needs i16, not {a} and {b}");
    Ok(())
}
