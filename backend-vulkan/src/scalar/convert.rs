//! Conversions between types, and between a type's forms in memory and in registers.

use cubecl::ir::FloatKind;
use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{DType, Scalar as Number};
use half::f16;

use super::operators::is_nan;
use crate::access::register_type;
use crate::shader::{note_rounding, opaque_one};

define_scalar!(From);
define_scalar!(To);
// Registered only where the device converts `f16` itself.
define_scalar!(NativeHalf);

/// Has the kernel load and store `f16` with the device's conversions, in place of a dozen integer instructions.
pub(crate) fn use_native_f16(scope: &Scope) {
    scope.register_type::<NativeHalf>(FloatKind::F16.into());
}

fn has_native_f16(scope: &Scope) -> bool {
    scope.resolve_type::<NativeHalf>().is_some()
}

/// Converts as [`Number::cast`] does.
pub(crate) fn cast(scope: &Scope, value: Value, from: DType, to: DType) -> Value {
    if to == DType::F16 && has_native_f16(scope) {
        return round_to_f16::expand(scope, cast(scope, value, from, DType::F32).into()).read_value(scope);
    }
    if to.is_half() {
        return decode(scope, encode(scope, cast(scope, value, from, DType::F32), to), to);
    }
    scope.register_type::<From>(register_type(from));
    scope.register_type::<To>(register_type(to));
    if to == DType::Bool {
        is_true::expand::<From>(scope, value.into()).read_value(scope)
    } else if from.is_float() && to.is_integer() {
        let least = Number::lowest(to).to_f64() as f32;
        let most = Number::highest(to).to_f64();
        saturate::expand::<From, To>(scope, value.into(), least, (most + 1.0) as f32).read_value(scope)
    } else {
        cast_value(scope, value, To::__expand_as_type(scope))
    }
}

/// From an element's bits in memory to its value in a register.
pub(crate) fn decode(scope: &Scope, bits: Value, dtype: DType) -> Value {
    match dtype {
        DType::F16 if has_native_f16(scope) => widen::expand(scope, bits.into()).read_value(scope),
        DType::F16 => decode_f16::expand(scope, bits.into()).read_value(scope),
        DType::BF16 => decode_bf16::expand(scope, bits.into()).read_value(scope),
        DType::Bool => is_true::expand::<u8>(scope, bits.into()).read_value(scope),
        _ => bits,
    }
}

/// The `F16` or `BF16` in the low half of a word.
#[cube]
#[allow(unused_variables, reason = "the macro hides that the intrinsic reads them")]
pub(crate) fn from_half(word: u32, #[comptime] dtype: DType) -> f32 {
    let bits = u16::cast_from(word);
    intrinsic!(|scope| decode(scope, bits.read_value(scope), dtype).into())
}

/// The inverse of [`decode`], rounding to the nearest and a tie to the even.
pub(crate) fn encode(scope: &Scope, value: Value, dtype: DType) -> Value {
    match dtype {
        DType::F16 if has_native_f16(scope) => {
            note_rounding(scope, value);
            narrow::expand(scope, value.into()).read_value(scope)
        }
        DType::F16 => encode_f16::expand(scope, value.into()).read_value(scope),
        DType::BF16 => encode_bf16::expand(scope, value.into()).read_value(scope),
        DType::Bool => cast_value(scope, value, u8::__expand_as_type(scope)),
        _ => value,
    }
}

#[cube]
fn is_true<T: Numeric>(value: T) -> u32 {
    select(value == T::from_int(0), 0u32, 1u32)
}

/// `beyond` is the power of two just above the greatest integer.
#[cube]
fn saturate<F: Float, I: Int>(value: F, #[comptime] least: f32, #[comptime] beyond: f32) -> I {
    let low = value <= F::new(least);
    let high = value >= F::new(beyond);
    let inside = I::cast_from(select(low || high || is_nan::<F>(value), F::from_int(0), value));
    select(low, I::min_value(), select(high, I::max_value(), inside))
}

#[cube]
fn widen(half: u16) -> f32 {
    f32::cast_from(f16::reinterpret(half))
}

#[cube]
fn narrow(value: f32) -> u16 {
    u16::reinterpret(f16::cast_from(value))
}

/// A driver may drop its own conversions where one undoes the other. So the bits pass through a zero that it cannot know of.
#[cube]
fn round_to_f16(value: f32) -> f32 {
    widen(narrow(value) ^ u16::cast_from(opaque_one() - 1))
}

/// The difference between the exponent biases of `f32` and `f16`, in its place in an `f32`.
const REBIAS: u32 = (127 - 15) << 23;

#[cube]
fn decode_f16(half: u16) -> f32 {
    let bits = u32::cast_from(half);
    let size = bits & 0x7fffu32;
    let subnormal = u32::reinterpret(f32::cast_from(size) * comptime![0.5f32.powi(24)]);
    let normal = select(size >= 0x7c00u32, (size << 13) | 0x7f80_0000u32, (size << 13) + REBIAS);
    f32::reinterpret(select(size < 0x0400u32, subnormal, normal) | ((bits & 0x8000u32) << 16))
}

#[cube]
fn encode_f16(value: f32) -> u16 {
    let bits = u32::reinterpret(value);
    let size = bits & 0x7fff_ffffu32;
    let subnormal = u32::cast_from((min(value.abs(), 1.0f32) * comptime![2f32.powi(24)]).round());
    let normal = min((size - REBIAS + 0x0fffu32 + ((size >> 13) & 1)) >> 13, 0x7c00u32);
    let finite = select(size < 0x3880_0000u32, subnormal, normal);
    u16::cast_from(select(size > 0x7f80_0000u32, 0x7e00u32, finite) | ((bits >> 16) & 0x8000u32))
}

#[cube]
fn decode_bf16(half: u16) -> f32 {
    f32::reinterpret(u32::cast_from(half) << 16)
}

#[cube]
pub(crate) fn encode_bf16(value: f32) -> u16 {
    let bits = u32::reinterpret(value);
    u16::cast_from(select(value.is_nan(), 0x7fc0u32, (bits + 0x7fffu32 + ((bits >> 16) & 1)) >> 16))
}
