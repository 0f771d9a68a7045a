//! Casts. Each pair of types has a plain loop of its own, which the compiler vectorises.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Tensor, by_width};
use crate::{DType, Element, HostBuffer, Result, Scalar, limits};

/// The number of elements between two checks of the thread's interrupts.
const CHUNK: usize = 1 << 18;

/// Converts the elements in some bytes, and fills other bytes with them.
type Conversion = fn(&[u8], &mut [u8]);

/// [`Scalar::cast`] with both types known at compile time.
trait Number: Element {
    fn widen(self) -> Scalar;
    fn narrow(value: Scalar) -> Self;
}

macro_rules! primitives {
    ($($rust:ty => $kind:ident),*) => {$(
        impl Number for $rust {
            fn widen(self) -> Scalar {
                Scalar::$kind(self.into())
            }

            fn narrow(value: Scalar) -> Self {
                match value {
                    Scalar::Float(x) => x as Self,
                    Scalar::Int(x) => x as Self,
                    Scalar::Uint(x) => x as Self,
                    Scalar::Bool(x) => u8::from(x) as Self,
                }
            }
        }
    )*};
}

primitives!(
    f64 => Float, f32 => Float, i64 => Int, i32 => Int, i16 => Int, i8 => Int,
    u64 => Uint, u32 => Uint, u16 => Uint, u8 => Uint
);

impl Number for f16 {
    fn widen(self) -> Scalar {
        Scalar::Float(self.into())
    }

    fn narrow(value: Scalar) -> Self {
        Self::from_f64(value.to_f64())
    }
}

impl Number for bf16 {
    fn widen(self) -> Scalar {
        f32::from_bits(u32::from(self.to_bits()) << 16).widen()
    }

    fn narrow(value: Scalar) -> Self {
        Self::from_f32(value.to_f64() as f32)
    }
}

impl Number for bool {
    fn widen(self) -> Scalar {
        Scalar::Bool(self)
    }

    fn narrow(value: Scalar) -> Self {
        value.to_bool()
    }
}

/// The instance of a generic function for the Rust type of `dtype`, unless that is a storage type.
macro_rules! by_type {
    ($dtype:expr, $function:ident $(, $first:ty)?) => {
        match $dtype {
            DType::F64 => $function::<$($first,)? f64>,
            DType::F32 => $function::<$($first,)? f32>,
            DType::F16 => $function::<$($first,)? f16>,
            DType::BF16 => $function::<$($first,)? bf16>,
            DType::I64 => $function::<$($first,)? i64>,
            DType::I32 => $function::<$($first,)? i32>,
            DType::I16 => $function::<$($first,)? i16>,
            DType::I8 => $function::<$($first,)? i8>,
            DType::U64 => $function::<$($first,)? u64>,
            DType::U32 => $function::<$($first,)? u32>,
            DType::U16 => $function::<$($first,)? u16>,
            DType::U8 => $function::<$($first,)? u8>,
            DType::Bool => $function::<$($first,)? bool>,
            _ => return None,
        }
    };
}

fn convert<From: Number, To: Number>(from: &[u8], to: &mut [u8]) {
    for (to, from) in to.chunks_exact_mut(size_of::<To>()).zip(from.chunks_exact(size_of::<From>())) {
        to.copy_from_slice(bytemuck::bytes_of(&To::narrow(From::read(from).widen())));
    }
}

fn conversion_from<From: Number>(to: DType) -> Option<Conversion> {
    Some(by_type!(to, convert, From))
}

fn conversion(from: DType, to: DType) -> Option<Conversion> {
    by_type!(from, conversion_from)(to)
}

fn look_up<const WIDTH: usize>(table: &[u8], indices: &[u8], to: &mut [u8]) {
    let table = table.as_chunks::<WIDTH>().0;
    for (slot, &index) in to.as_chunks_mut::<WIDTH>().0.iter_mut().zip(indices) {
        *slot = table[usize::from(index)];
    }
}

impl Tensor {
    /// Each element converted as by [`Scalar::cast`]. Strings are parsed, and numbers become their digits.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let floats = Tensor::vector(vec![2.9f32, -1.0, 300.0]);
    /// assert_eq!(floats.cast(DType::U8)?.to_vec::<u8>()?, [2, 0, 255]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let shape = self.shape.clone();
        match (self.dtype, dtype) {
            (from, to) if from == to => Ok(self.clone()),
            _ if self.is_empty() => Self::zeros(dtype, shape),
            (DType::String, _) => self.parsed(dtype),
            (_, DType::String) => self.formatted(),
            // The processor has instructions for these two.
            (DType::F16, DType::F32) => {
                let values = self.values::<f16>()?;
                Self::build(dtype, shape, |out| values.convert_to_f32_slice(bytemuck::cast_slice_mut(out)))
            }
            (DType::F32, DType::F16) => {
                let values = self.values::<f32>()?;
                Self::build(dtype, shape, |out| bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(&values))
            }
            (DType::F16, _) => self.cast(DType::F32)?.cast(dtype),
            (from, to) if let Some(convert) = conversion(from, to) => {
                let mut bytes = HostBuffer::zeroed(Self::bytes_needed(to, &shape)?)?;
                for (out, chunk) in bytes.chunks_mut(CHUNK * to.bytes()).zip(self.bytes.chunks(CHUNK * from.bytes())) {
                    convert(chunk, out);
                    if chunk.len() == CHUNK * from.bytes() {
                        limits::check()?;
                    }
                }
                Self::from_buffer(to, shape, bytes)
            }
            (from, to) if !to.is_storage() && self.len() > 256 => {
                let codes = self.codes()?;
                let table = Self::from_codes(from, &Self::vector((0..=u8::MAX).collect()))?.cast(to)?;
                Self::build(to, shape, |out| by_width!(to, look_up)(&table.bytes, &codes.bytes, out))
            }
            _ => Self::from_fn(dtype, shape, |i| self.at(i)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cast_agrees_with_that_of_scalars() {
        let extremes = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1e-7, 65_520.0, 3e9, -1e19, 1e300];
        let number = |i: usize| extremes.get(i).copied().unwrap_or((i as f64 - 150.0) * 1.7);
        let all = || DType::ARITHMETIC.iter().chain(DType::STORAGE).copied();
        for from in all() {
            let tensor = Tensor::from_fn(from, [300], number).unwrap();
            for to in all() {
                for (got, old) in tensor.cast(to).unwrap().scalars().zip(tensor.scalars()) {
                    let wanted = if from == to { old } else { old.cast(to) };
                    let both_nan = got.to_f64().is_nan() && wanted.to_f64().is_nan();
                    assert!(got == wanted || both_nan, "{old} from {from} to {to} is {wanted}, not {got}");
                }
            }
        }
    }
}
