//! Encoding and decoding of the storage types: float8, float4, and 4-bit and 2-bit integers. A *code* is an element's
//! bit pattern.

use crate::{DType, Scalar};

/// A small floating-point format.
struct Minifloat {
    mantissa_bits: u8,
    bias: i32,
    /// The code of the greatest finite value.
    max_code: u8,
    /// The sign's bit, or 0 in a format without one, which has no zero either.
    sign: u8,
    infinity: Option<u8>,
    nan: Option<u8>,
}

impl Minifloat {
    fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, max_code, sign, infinity, nan) = match dtype {
            DType::F8E4M3FN => (3, 7, 0x7e, 0x80, None, Some(0x7f)),
            DType::F8E4M3FNUZ => (3, 8, 0x7f, 0x80, None, Some(0x80)),
            DType::F8E5M2 => (2, 15, 0x7b, 0x80, Some(0x7c), Some(0x7e)),
            DType::F8E5M2FNUZ => (2, 16, 0x7f, 0x80, None, Some(0x80)),
            DType::F8E8M0 => (0, 127, 0xfe, 0, None, Some(0xff)),
            DType::F4E2M1 => (1, 1, 0x7, 0x8, None, None),
            _ => return None,
        };
        Some(Self { mantissa_bits, bias, max_code, sign, infinity, nan })
    }

    /// The value of a code without its sign bit. Codes above `max_code` continue the sequence, which rounding needs.
    fn magnitude(&self, code: u8) -> f64 {
        let steps = 1u8 << self.mantissa_bits;
        let exponent = i32::from(code / steps);
        let fraction = f64::from(code % steps) / f64::from(steps);
        match exponent {
            0 if self.sign != 0 => fraction * 2f64.powi(1 - self.bias),
            _ => (1.0 + fraction) * 2f64.powi(exponent - self.bias),
        }
    }

    fn decode(&self, code: u8) -> f64 {
        let magnitude = match code & !self.sign {
            unsigned if Some(unsigned) == self.infinity => f64::INFINITY,
            unsigned if unsigned > self.max_code || Some(code) == self.nan => return f64::NAN,
            unsigned => self.magnitude(unsigned),
        };
        if code & self.sign == 0 { magnitude } else { -magnitude }
    }

    fn encode(&self, value: f64) -> u8 {
        if value.is_nan() {
            return self.nan.unwrap_or(0);
        }
        let rounds_beyond = |code: u8| {
            let middle = self.magnitude(code).midpoint(self.magnitude(code + 1));
            value.abs() > middle || (value.abs() == middle && code % 2 == 1)
        };
        // Binary search for the nearest code, with ties to even.
        let bits = (0..8).rev().map(|bit| 1u8 << bit);
        let code = bits.fold(0, |code, bit| {
            let is_beyond = (code | bit) - 1 <= self.max_code && rounds_beyond((code | bit) - 1);
            if is_beyond { code | bit } else { code }
        });
        let code = if code > self.max_code { self.infinity.or(self.nan).unwrap_or(self.max_code) } else { code };
        let signed = if value.is_sign_negative() { code | self.sign } else { code };
        // The FNUZ formats use the code of −0 for NaN, so they have only +0.
        if code == 0 && Some(signed) == self.nan { 0 } else { signed }
    }
}

pub(crate) fn decode(dtype: DType, code: u8) -> Scalar {
    let unused = 8 - dtype.bits();
    match Minifloat::of(dtype) {
        Some(format) => Scalar::Float(format.decode(code << unused >> unused)),
        None if dtype.is_signed() => Scalar::Int(((code << unused) as i8 >> unused).into()),
        None => Scalar::Uint((code << unused >> unused).into()),
    }
}

pub(crate) fn encode(dtype: DType, value: Scalar) -> u8 {
    let count = 1i64 << dtype.bits();
    let lowest = if dtype.is_signed() { -count / 2 } else { 0 };
    match (Minifloat::of(dtype), value) {
        (Some(format), _) => format.encode(value.to_f64()),
        (None, Scalar::Float(x)) => (x as i64).clamp(lowest, lowest + count - 1).rem_euclid(count) as u8,
        (None, _) => value.to_i64().rem_euclid(count) as u8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_finds_its_code() {
        for &dtype in DType::STORAGE {
            for value in (0..=u8::MAX).map(|code| decode(dtype, code)) {
                assert_eq!(value.cast(dtype), value, "{dtype}");
            }
        }
    }

    #[test]
    fn ranges_and_ties_are_those_of_the_formats() {
        let cases = [
            (DType::F8E4M3FN, 464.0, 448.0),
            (DType::F8E4M3FN, 465.0, f64::NAN),
            (DType::F8E4M3FN, 0.001, 1.0 / 512.0),
            (DType::F8E4M3FNUZ, -240.0, -240.0),
            (DType::F8E4M3FNUZ, -1e-9, 0.0),
            (DType::F8E5M2, -61_440.0, f64::NEG_INFINITY),
            (DType::F8E5M2, 4.5, 4.0),
            (DType::F8E5M2FNUZ, 57_344.0, 57_344.0),
            (DType::F8E8M0, 5.0, 4.0),
            (DType::F4E2M1, 3.5, 4.0),
            (DType::F4E2M1, -1e9, -6.0),
        ];
        for (dtype, value, expected) in cases {
            assert_eq!(Scalar::Float(value).cast(dtype), Scalar::Float(expected), "{value} as {dtype}");
        }
        assert_eq!(Scalar::Int(9).cast(DType::I4), Scalar::Int(-7));
        assert_eq!(Scalar::Float(9.0).cast(DType::U2), Scalar::Uint(3));
    }
}
