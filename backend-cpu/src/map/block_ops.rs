//! The loop for each instruction and type.
//!
//! Common `f32` work is vectorised by hand. The rest are plain loops that the compiler may vectorise,
//! and the rarest go through the interpreter's own scalar functions.

use ferrule_cpu_kernels::SimdLevel;
use ferrule_cpu_kernels::memory::Address;
use ferrule_cpu_kernels::simd::{KernelFn, MAX_LANES, Simd, SimdKernel, math};
use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, Scalar, UnaryOp};
use ferrule_runtime::tensor_core::{bf16, f16};
use half::slice::HalfFloatSliceExt;

use super::lanes::lane;
use super::math_f64;
use crate::number::{Number, with_bits, with_number};

/// Operations may run on to a multiple of this many lanes.
pub(super) const STRIDE: usize = 4 * MAX_LANES;

/// The registers of a result and up to three operands, and the number of lanes in use.
pub(super) struct BlockArgs {
    registers: [Address; 4],
    len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum BlockOp {
    Loop(KernelFn<BlockArgs>),
    Unary(UnaryOp, unsafe fn(&BlockArgs, UnaryOp)),
    Binary(BinaryOp, unsafe fn(&BlockArgs, BinaryOp)),
}

impl BlockOp {
    /// # Safety
    /// The registers are aligned and hold whole [`STRIDE`]s of the operation's types, and the result's is none of the
    /// others.
    #[inline]
    pub(super) unsafe fn run(self, registers: [Address; 4], len: usize) {
        let block = &BlockArgs { registers, len };
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self {
                Self::Loop(run) => run(block),
                Self::Unary(op, run) => run(block, op),
                Self::Binary(op, run) => run(block, op),
            }
        }
    }
}

impl BlockArgs {
    /// Sets each lane of the result to a function of the lane's number.
    #[inline(always)]
    unsafe fn set<T>(&self, lane: impl Fn(usize) -> T) {
        // SAFETY: the contract of `BlockOp::run`.
        let result = unsafe { std::slice::from_raw_parts_mut(self.registers[0].at::<T>(0), self.len) };
        for (i, slot) in result.iter_mut().enumerate() {
            *slot = lane(i);
        }
    }

    #[inline(always)]
    unsafe fn operand<T>(&self, index: usize) -> &[T] {
        // SAFETY: the contract of `BlockOp::run`.
        unsafe { std::slice::from_raw_parts(self.registers[index + 1].at::<T>(0), self.len) }
    }
}

/// An operation on `f32` that is written with [`Simd`].
macro_rules! vectors {
    ($level:expr, |$a:ident $(, $b:ident)?| $body:expr) => {{
        struct Loop;

        impl SimdKernel for Loop {
            type Args = BlockArgs;

            #[inline(always)]
            unsafe fn run<S: Simd>(&BlockArgs { registers, len }: &BlockArgs) {
                for first in (0..len.div_ceil(4 * S::LANES)).map(|stride| stride * 4 * S::LANES) {
                    for i in (0..4).map(|vector| first + vector * S::LANES) {
                        // SAFETY: the contract of `BlockOp::run`.
                        unsafe {
                            let $a = S::load(registers[1].at(i));
                            $(let $b = S::load(registers[2].at(i));)?
                            S::store($body, registers[0].at(i));
                        }
                    }
                }
            }
        }
        BlockOp::Loop($level.dispatch::<Loop>())
    }};
}

/// An operation that is a plain loop over lanes, which the compiler may vectorise for the level.
macro_rules! scalars {
    ($level:expr, |$($name:ident: $lane:ty),*| $body:expr) => {{
        struct Loop;

        impl SimdKernel for Loop {
            type Args = BlockArgs;

            #[inline(always)]
            unsafe fn run<S: Simd>(block: &BlockArgs) {
                // SAFETY: the contract of `BlockOp::run`.
                unsafe {
                    let mut next = 0..;
                    $(let $name = block.operand::<$lane>(next.next().unwrap_or(0));)*
                    block.set(#[inline(always)] |i| {
                        $(let $name = $name[i];)*
                        $body
                    })
                }
            }
        }
        BlockOp::Loop($level.dispatch::<Loop>())
    }};
}

/// An operation by a function of [`math_f64`]. Operands for which `holds` is false go to the reference interpreter's.
macro_rules! doubles {
    ($level:expr, $lane:ty, $function:ident or $op:ident, |$a:ident| $holds:expr) => {{
        struct Loop;

        impl SimdKernel for Loop {
            type Args = BlockArgs;

            #[inline(always)]
            #[allow(clippy::unnecessary_cast, reason = "one expression serves both types")]
            unsafe fn run<S: Simd>(block: &BlockArgs) {
                // SAFETY: the contract of `BlockOp::run`.
                unsafe {
                    let operand = block.operand::<$lane>(0);
                    let holds = |$a: f64| $holds;
                    block.set(
                        #[inline(always)]
                        |i| math_f64::$function(operand[i] as f64) as $lane,
                    );
                    if !operand.iter().fold(true, |all, &a| all & holds(a as f64)) {
                        for (i, &a) in operand.iter().enumerate().filter(|(_, a)| !holds(**a as f64)) {
                            let value = UnaryOp::$op.apply(Scalar::Float(a as f64)).to_f64();
                            block.registers[0].at::<$lane>(i).write(value as $lane);
                        }
                    }
                }
            }
        }
        BlockOp::Loop($level.dispatch::<Loop>())
    }};
}

/// Rust's saturating cast of an `f32` to an integer whose greatest value it cannot hold, in a way that vectorises.
macro_rules! saturated {
    ($x:expr, $integer:ty) => {{
        const BEYOND: f32 = -(<$integer>::MIN as f32);
        let limited = if $x.is_nan() { 0.0 } else { $x.clamp(-BEYOND, BEYOND.next_down()) };
        if $x >= BEYOND { <$integer>::MAX } else { limited.to_int_unchecked::<$integer>() }
    }};
}

/// Matches a type's lanes to their Rust type.
macro_rules! with_lane {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_number!(lane($dtype), $name => $body).ok()
    };
}

/// The operation for an instruction that reads registers and gives `dtype`.
pub(super) fn select(program: &Program, instr: &Instr, dtype: DType, level: SimdLevel) -> Option<BlockOp> {
    match *instr {
        Instr::Cast(a) => cast(program.dtype(a), dtype, level),
        Instr::Unary(op, a) => unary(op, program.dtype(a), level),
        Instr::Binary(op, a, _) => binary(op, program.dtype(a), level),
        // With an `if`, the compiler would choose between the addresses, and then gather.
        Instr::Select(..) => with_bits!(lane(dtype), T => {
            scalars!(level, |test: u8, a: T, b: T| b ^ ((a ^ b) & T::from(test).wrapping_neg()))
        })
        .ok(),
        _ => None,
    }
}

/// The operation that adds its operand to its result's register.
pub(super) fn accumulate(dtype: DType, level: SimdLevel) -> Option<BlockOp> {
    struct Add<T>(T);

    impl<T: Number> SimdKernel for Add<T> {
        type Args = BlockArgs;

        #[inline(always)]
        unsafe fn run<S: Simd>(block: &BlockArgs) {
            // SAFETY: the contract of `BlockOp::run`.
            let totals = unsafe { std::slice::from_raw_parts_mut(block.registers[0].at::<T>(0), block.len) };
            // SAFETY: as above.
            let terms = unsafe { block.operand(0) };
            for (total, &term) in totals.iter_mut().zip(terms) {
                *total = total.plus(term);
            }
        }
    }
    with_lane!(dtype, T => BlockOp::Loop(level.dispatch::<Add<T>>()))
}

#[allow(clippy::unnecessary_cast, reason = "one expression serves every pair of types")]
fn cast(from: DType, to: DType, level: SimdLevel) -> Option<BlockOp> {
    with_lane!(from, A => match to {
        _ if lane(from) == DType::F32 && to.is_integer() && to.bits() <= 16 => {
            with_lane!(to, B => scalars!(level, |a: f32| truncate(a, B::LOWEST as f32, B::HIGHEST as f32) as B))
        }
        DType::I32 if lane(from) == DType::F32 => Some(scalars!(level, |a: f32| saturated!(a, i32))),
        DType::I64 if lane(from) == DType::F32 => Some(scalars!(level, |a: f32| saturated!(a, i64))),
        DType::Bool => Some(scalars!(level, |a: A| u8::from(a != A::ZERO))),
        DType::F16 if lane(from) == DType::F32 => Some(BlockOp::Loop(round_to_f16)),
        DType::F16 => Some(scalars!(level, |a: A| f16::from_f64(a as f64).to_f32())),
        DType::BF16 => Some(scalars!(level, |a: A| bf16::from_f32(a as f32).to_f32())),
        _ => with_lane!(to, B => scalars!(level, |a: A| a as B)),
    })?
}

/// Works on slices, which `half` converts with the processor's own instructions.
unsafe fn round_to_f16(block: &BlockArgs) {
    // SAFETY: the contract of `BlockOp::run`.
    let from = unsafe { block.operand(0) };
    // SAFETY: as above.
    let to = unsafe { std::slice::from_raw_parts_mut(block.registers[0].at(0), block.len) };
    let mut narrow = [f16::ZERO; 256];
    for (from, to) in from.chunks(narrow.len()).zip(to.chunks_mut(narrow.len())) {
        narrow[..from.len()].convert_from_f32_slice(from);
        narrow[..from.len()].convert_to_f32_slice(to);
    }
}

/// Rust's saturating cast, for bounds that an `f32` holds, in a way that vectorises.
#[inline(always)]
fn truncate(x: f32, low: f32, high: f32) -> i32 {
    let limited = if x.is_nan() { 0.0 } else { x.clamp(low, high) };
    // SAFETY: it is a number in the range of `i32`.
    unsafe { limited.to_int_unchecked() }
}

fn unary(op: UnaryOp, dtype: DType, level: SimdLevel) -> Option<BlockOp> {
    Some(match (op, lane(dtype)) {
        (UnaryOp::Exp, DType::F32) => vectors!(level, |a| math::exp(a)),
        (UnaryOp::Tanh, DType::F32) => vectors!(level, |a| math::tanh(a)),
        (UnaryOp::Erf, DType::F32) => vectors!(level, |a| math::erf(a)),
        (UnaryOp::Sigmoid, DType::F32) => vectors!(level, |a| math::sigmoid(a)),
        (UnaryOp::Gelu, DType::F32) => vectors!(level, |a| math::gelu(a)),
        (UnaryOp::GeluTanh, DType::F32) => vectors!(level, |a| math::gelu_tanh(a)),
        (UnaryOp::Neg, DType::F32) => scalars!(level, |a: f32| -a),
        (UnaryOp::Abs, DType::F32) => scalars!(level, |a: f32| a.abs()),
        (UnaryOp::Sqrt, DType::F32) => scalars!(level, |a: f32| a.sqrt()),
        (UnaryOp::Log, DType::F32) => doubles!(level, f32, log or Log, |a| (f64::MIN_POSITIVE..=f64::MAX).contains(&a)),
        (UnaryOp::Sin, DType::F32) => doubles!(level, f32, sin or Sin, |a| a.abs() <= math_f64::MAX_ANGLE),
        (UnaryOp::Cos, DType::F32) => doubles!(level, f32, cos or Cos, |a| a.abs() <= math_f64::MAX_ANGLE),
        (UnaryOp::Log, DType::F64) => doubles!(level, f64, log or Log, |a| (f64::MIN_POSITIVE..=f64::MAX).contains(&a)),
        (UnaryOp::Sin, DType::F64) => doubles!(level, f64, sin or Sin, |a| a.abs() <= math_f64::MAX_ANGLE),
        (UnaryOp::Cos, DType::F64) => doubles!(level, f64, cos or Cos, |a| a.abs() <= math_f64::MAX_ANGLE),
        (UnaryOp::Log1p, DType::F32) => doubles!(level, f32, log1p or Log1p, |a| a > -1.0 && a <= f64::MAX),
        (UnaryOp::Expm1, DType::F32) => vectors!(level, |a| math::expm1(a)),
        (UnaryOp::Atan, DType::F32) => vectors!(level, |a| math::atan(a)),
        (UnaryOp::Tanh, DType::F64) => scalars!(level, |a: f64| math_f64::tanh(a)),
        (UnaryOp::Sigmoid, DType::F64) => scalars!(level, |a: f64| math_f64::sigmoid(a)),
        (UnaryOp::Exp, DType::F64) => scalars!(level, |a: f64| math_f64::exp(a)),
        (UnaryOp::Neg, DType::F64) => scalars!(level, |a: f64| -a),
        (UnaryOp::Abs, DType::F64) => scalars!(level, |a: f64| a.abs()),
        (UnaryOp::Sqrt, DType::F64) => scalars!(level, |a: f64| a.sqrt()),
        (UnaryOp::Floor, DType::F64) => scalars!(level, |a: f64| a.floor()),
        (UnaryOp::Round, DType::F32) => vectors!(level, |a| a.round()),
        (UnaryOp::Floor, DType::F32) => vectors!(level, |a| floor(a)),
        (UnaryOp::Ceil, DType::F32) => vectors!(level, |a| floor(a * a.of(-1.0)) * a.of(-1.0)),
        (UnaryOp::Not, DType::Bool) => scalars!(level, |a: u8| a ^ 1),
        (UnaryOp::Not, _) => with_bits!(dtype, T => scalars!(level, |a: T| !a)).ok()?,
        (UnaryOp::Neg, _) => with_bits!(dtype, T => scalars!(level, |a: T| a.wrapping_neg())).ok()?,
        (UnaryOp::Abs, DType::I32) => scalars!(level, |a: i32| a.wrapping_abs()),
        (UnaryOp::Abs, DType::I64) => scalars!(level, |a: i64| a.wrapping_abs()),
        (UnaryOp::IsNan, _) => with_lane!(dtype, T => scalars!(level, |a: T| u8::from(Number::is_nan(a))))?,
        _ => with_lane!(dtype, T => BlockOp::Unary(op, interpret_unary::<T>))?,
    })
}

#[inline(always)]
fn floor<S: Simd>(x: S) -> S {
    let nearest = x.round();
    x.if_less(nearest, nearest - x.of(1.0), nearest)
}

fn binary(op: BinaryOp, dtype: DType, level: SimdLevel) -> Option<BlockOp> {
    Some(match (op, lane(dtype)) {
        (BinaryOp::Add, DType::F32) => vectors!(level, |a, b| a + b),
        (BinaryOp::Sub, DType::F32) => vectors!(level, |a, b| a - b),
        (BinaryOp::Mul, DType::F32) => vectors!(level, |a, b| a * b),
        (BinaryOp::Div, DType::F32) => vectors!(level, |a, b| a / b),
        (BinaryOp::Min, DType::F32) => vectors!(level, |a, b| a.min(b)),
        (BinaryOp::Max, DType::F32) => vectors!(level, |a, b| a.max(b)),
        (BinaryOp::Div, DType::F64) => scalars!(level, |a: f64, b: f64| a / b),
        (BinaryOp::Div, DType::I64) => BlockOp::Loop(level.dispatch::<Division<i64, false>>()),
        (BinaryOp::Rem, DType::I64) => BlockOp::Loop(level.dispatch::<Division<i64, true>>()),
        (BinaryOp::Div, DType::I32) => BlockOp::Loop(level.dispatch::<Division<i32, false>>()),
        (BinaryOp::Rem, DType::I32) => BlockOp::Loop(level.dispatch::<Division<i32, true>>()),
        (BinaryOp::Rem, DType::F32) => scalars!(level, |a: f32, b: f32| a % b),
        (BinaryOp::Pow, DType::F32) => BlockOp::Loop(level.dispatch::<Power>()),
        (BinaryOp::And, lane) => with_bits!(lane, T => scalars!(level, |a: T, b: T| a & b)).ok()?,
        (BinaryOp::Or, lane) => with_bits!(lane, T => scalars!(level, |a: T, b: T| a | b)).ok()?,
        (BinaryOp::Xor, lane) => with_bits!(lane, T => scalars!(level, |a: T, b: T| a ^ b)).ok()?,
        (BinaryOp::ShiftLeft | BinaryOp::ShiftRight, lane) => return shift(op, lane, level),
        _ => with_lane!(dtype, T => match op {
            BinaryOp::Add => scalars!(level, |a: T, b: T| a.plus(b)),
            BinaryOp::Sub => scalars!(level, |a: T, b: T| a.minus(b)),
            BinaryOp::Mul => scalars!(level, |a: T, b: T| a.times(b)),
            BinaryOp::Min => scalars!(level, |a: T, b: T| a.fold(BinaryOp::Min, b)),
            BinaryOp::Max => scalars!(level, |a: T, b: T| a.fold(BinaryOp::Max, b)),
            BinaryOp::Equal => scalars!(level, |a: T, b: T| u8::from(a == b)),
            BinaryOp::Less => scalars!(level, |a: T, b: T| u8::from(a < b)),
            BinaryOp::LessOrEqual => scalars!(level, |a: T, b: T| u8::from(a <= b)),
            _ => BlockOp::Binary(op, interpret_binary::<T>),
        })?,
    })
}

/// The quotient or the remainder of integers, and 0 for a divisor of 0. A division of `f64` vectorises, and has the
/// right whole part as long as both are small.
struct Division<T, const IS_REMAINDER: bool>(T);

impl<T: Number + Into<i64>, const IS_REMAINDER: bool> SimdKernel for Division<T, IS_REMAINDER> {
    type Args = BlockArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &BlockArgs) {
        const SMALL: u64 = 1 << 51;
        // SAFETY: the contract of `BlockOp::run`, and a quotient of small integers is in the range of `i64`.
        unsafe {
            let operands =
                |i: usize| -> [i64; 2] { [block.operand::<T>(0)[i].into(), block.operand::<T>(1)[i].into()] };
            let result = |[a, b]: [i64; 2], quotient: i64| {
                let exact = if IS_REMAINDER { a.wrapping_sub(quotient.wrapping_mul(b)) } else { quotient };
                T::from_scalar(Scalar::Int(if b == 0 { 0 } else { exact }))
            };
            let bits = (0..block.len).map(operands).fold(0, |bits, [a, b]| bits | a.unsigned_abs() | b.unsigned_abs());
            if bits < SMALL {
                block.set(
                    #[inline(always)]
                    |i| {
                        let [a, b] = operands(i);
                        result([a, b], (a as f64 / (b | i64::from(b == 0)) as f64).to_int_unchecked())
                    },
                );
            } else {
                block.set(|i| {
                    let [a, b] = operands(i);
                    result([a, b], a.wrapping_div(b | i64::from(b == 0)))
                });
            }
        }
    }
}

/// `aᵇ = exp(b · log(a))` in `f64`. What has no logarithm, and exponents that are not finite, go to the library's.
struct Power;

impl SimdKernel for Power {
    type Args = BlockArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &BlockArgs) {
        // SAFETY: the contract of `BlockOp::run`.
        unsafe {
            let bases = block.operand::<f32>(0);
            let exponents = block.operand::<f32>(1);
            block.set(
                #[inline(always)]
                |i| math_f64::exp(f64::from(exponents[i]) * math_f64::log(bases[i].into())) as f32,
            );
            let holds = |i: usize| (bases[i] > 0.0) & bases[i].is_finite() & exponents[i].is_finite();
            if !(0..block.len).fold(true, |all, i| all & holds(i)) {
                for i in (0..block.len).filter(|&i| !holds(i)) {
                    block.registers[0].at::<f32>(i).write(bases[i].powf(exponents[i]));
                }
            }
        }
    }
}

fn shift(op: BinaryOp, lane: DType, level: SimdLevel) -> Option<BlockOp> {
    macro_rules! of {
        ($($dtype:ident $lane:ident),*) => {
            match (op, lane) {
                $(
                    (BinaryOp::ShiftLeft, DType::$dtype) => scalars!(level, |a: $lane, b: $lane| a.unbounded_shl(b.min(64) as _)),
                    (BinaryOp::ShiftRight, DType::$dtype) => scalars!(level, |a: $lane, b: $lane| a.unbounded_shr(b.min(64) as _)),
                )*
                _ => with_lane!(lane, T => BlockOp::Binary(op, interpret_binary::<T>))?,
            }
        };
    }
    Some(of!(U8 u8, U32 u32, U64 u64))
}

unsafe fn interpret_unary<T: Number>(block: &BlockArgs, op: UnaryOp) {
    // SAFETY: the contract of `BlockOp::run`.
    unsafe { block.set(|i| T::from_scalar(op.apply(block.operand::<T>(0)[i].to_scalar()))) }
}

unsafe fn interpret_binary<T: Number>(block: &BlockArgs, op: BinaryOp) {
    // SAFETY: the contract of `BlockOp::run`.
    let operand = |index: usize, i: usize| -> Scalar { unsafe { block.operand::<T>(index)[i].to_scalar() } };
    // SAFETY: as above.
    unsafe { block.set(|i| T::from_scalar(op.apply(operand(0, i), operand(1, i)))) }
}
