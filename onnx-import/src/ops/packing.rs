//! Operators on the bits of elements.

use ferrule_graph::{BinaryOp, DType, Result, Size, Tensor, Var};

use super::{Operator, one};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[one("BitCast", bit_cast), one("Pack", pack), one("Unpack", unpack)];

/// The graph cannot see the bits of a float, so those are read at import.
fn bit_cast<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let dtype = c.dtype("to")?.ok_or_else(|| invalid!("the attribute \"to\" is missing"))?;
    ensure!(x.dtype().bits() == dtype.bits(), "{} and {dtype} differ in width", x.dtype());
    if x.dtype() == dtype || !(x.dtype().is_float() || dtype.is_float()) {
        return x.cast(dtype);
    }
    let tensor = x.fix_value()?;
    Ok(c.g.constant(Tensor::from_bytes(dtype, tensor.shape().clone(), tensor.into_bytes())?))
}

/// The first `len` codes of `bits` each in the bytes along the last axis, lowest bits first.
pub(super) fn unpack_bits<'g>(bytes: Var<'g>, bits: usize, len: &Size) -> Result<Var<'g>> {
    ensure!(bytes.dtype() == DType::U8, "packed codes must be u8, not {}", bytes.dtype());
    if ![1, 2, 4, 8].contains(&bits) {
        return Err(unsupported!("a width of {bits} bits"));
    }
    if bytes.is_constant() {
        // The result is larger than the bytes, so the builder would leave it to be computed in each call.
        let packed = bytes.fix_value()?;
        let per_byte = 8 / bits;
        let code = |i: usize| u64::from(packed.bytes()[i / per_byte] >> (i % per_byte * bits)) & ((1 << bits) - 1);
        let codes = Tensor::from_fn(DType::U8, [&packed.shape()[..], &[per_byte]].concat(), code)?;
        return merge_last(bytes.builder().constant(codes))?.slice(-1, 0, len, 1);
    }
    let shifts = bytes.builder().constant(Tensor::vector((0..8u8).step_by(bits).collect()));
    let codes = bytes.unsqueeze(-1)?.binary(BinaryOp::ShiftRight, shifts)?.and((1 << bits) - 1)?;
    merge_last(codes)?.slice(-1, 0, len, 1)
}

fn merge_last(x: Var<'_>) -> Result<Var<'_>> {
    let shape = x.shape();
    let (outer, last) = shape.split_at(x.axis(-2)?);
    x.reshape([outer, &[Size::product(last)]].concat())
}

/// A way to write numbers: so many digits in some base, the least first.
#[derive(Clone, Copy)]
struct Digits {
    base: i64,
    count: u32,
}

impl Digits {
    fn binary(count: u32) -> Self {
        Self { base: 2, count }
    }

    fn of(c: &Call<'_, '_>) -> Result<Self> {
        let (base, count) = match c.optional_int("bits")? {
            Some(bits) => (1 << bits.clamp(0, 9), 1),
            None => (c.required_int("radix")?, c.count("group_size", None)? as u32),
        };
        ensure!(
            (2..=256).contains(&base) && base.checked_pow(count).is_some(),
            "cannot pack {count} codes below {base}"
        );
        Ok(Self { base, count })
    }

    /// The bits that one of these numbers takes.
    fn in_binary(self) -> Self {
        Self::binary((self.base.pow(self.count) - 1).ilog2() + 1)
    }

    fn places(self, x: Var<'_>) -> Var<'_> {
        x.builder().constant(Tensor::vector((0..self.count).map(|place| self.base.pow(place)).collect()))
    }

    /// Each number along the last axis becomes its digits.
    fn write(self, numbers: Var<'_>) -> Result<Var<'_>> {
        merge_last(((numbers.unsqueeze(-1)? / self.places(numbers))? % self.base)?)
    }

    /// Each run of digits along the last axis becomes a number. The last is filled up with zeros.
    fn read(self, digits: Var<'_>) -> Result<Var<'_>> {
        let count = Size::from(i64::from(self.count));
        let last = digits.axis(-1)?;
        let numbers = digits.size(-1)?.div_ceil(&count);
        let mut padding = vec![(Size::ZERO, Size::ZERO); digits.rank()];
        padding[last].1 = &numbers * &count - digits.size(-1)?;
        let runs = digits.pad(&padding, 0)?.reshape([&digits.shape()[..last], &[numbers, count]].concat())?;
        (runs * self.places(runs))?.sum(&[-1])
    }
}

fn pack<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let axis = c.int("axis", -1)?;
    let group = Digits::of(c)?;
    let dtype = c.dtype("output_type")?.unwrap_or(DType::U8);
    ensure!(matches!(dtype, DType::U8 | DType::U32), "words must be u8 or u32, not {dtype}");
    let bits = group.in_binary().write(group.read(c.input(0)?.transpose(axis, -1)?.cast(DType::I64)?)?)?;
    Digits::binary(dtype.bits() as u32).read(bits)?.cast(dtype)?.transpose(axis, -1)
}

fn unpack<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let words = c.input(0)?;
    let axis = c.int("axis", -1)?;
    let group = Digits::of(c)?;
    ensure!(matches!(words.dtype(), DType::U8 | DType::U32), "words must be u8 or u32, not {}", words.dtype());
    let bits = Digits::binary(words.dtype().bits() as u32).write(words.transpose(axis, -1)?.cast(DType::I64)?)?;
    group.write(group.in_binary().read(bits)?)?.slice(-1, 0, c.size(1)?, 1)?.cast(DType::U8)?.transpose(axis, -1)
}
