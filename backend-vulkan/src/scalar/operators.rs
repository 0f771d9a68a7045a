//! The unary and binary operators, chosen by type while a kernel is generated.

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::{double, double_trigonometry, elementary, trigonometry};
use crate::access::register_type;

define_scalar!(Operand);

pub(crate) fn has_unary(op: UnaryOp) -> bool {
    use UnaryOp::*;
    matches!(op, Neg | Abs | Not | IsNan | Floor | Ceil | Round | Sqrt | Sin | Cos)
        || matches!(op, Exp | Expm1 | Log | Log1p | Atan | Tanh | Erf | Sigmoid | Gelu | GeluTanh)
}

pub(crate) fn has_binary(op: BinaryOp) -> bool {
    use BinaryOp::*;
    matches!(op, Add | Sub | Mul | Div | Rem | Pow | Min | Max | Equal | Less | LessOrEqual)
        || matches!(op, And | Or | Xor | ShiftLeft | ShiftRight)
}

/// Applies an operator that [`has_unary`] admits to a value of type `dtype`.
pub(crate) fn unary(scope: &Scope, op: UnaryOp, value: Value, dtype: DType) -> Value {
    scope.register_type::<Operand>(register_type(dtype));
    macro_rules! call {
        ($($function:ident)::+ $(<$type:ty>)? $(, $argument:expr)*) => {
            $($function::)+expand$(::<$type>)?(scope, value.into() $(, $argument)*).read_value(scope)
        };
    }
    macro_rules! by_width {
        ($module:ident::$function:ident) => {
            if dtype == DType::F64 { call!(double::$function) } else { call!($module::$function) }
        };
    }
    match op {
        UnaryOp::Exp => by_width!(elementary::exp),
        UnaryOp::Expm1 => by_width!(elementary::expm1),
        UnaryOp::Log => by_width!(elementary::log),
        UnaryOp::Log1p => by_width!(elementary::log1p),
        UnaryOp::Sin if dtype == DType::F64 => call!(double_trigonometry::sin),
        UnaryOp::Cos if dtype == DType::F64 => call!(double_trigonometry::cos),
        UnaryOp::Sin => call!(trigonometry::sin),
        UnaryOp::Cos => call!(trigonometry::cos),
        UnaryOp::Atan => by_width!(trigonometry::atan),
        UnaryOp::Tanh => by_width!(elementary::tanh),
        UnaryOp::Erf => by_width!(elementary::erf),
        UnaryOp::Sigmoid => by_width!(elementary::sigmoid),
        UnaryOp::Gelu => by_width!(elementary::gelu),
        UnaryOp::GeluTanh => by_width!(elementary::gelu_tanh),
        UnaryOp::Round if dtype == DType::F64 => call!(double::round),
        UnaryOp::IsNan => cast_value(scope, call!(is_nan<Operand>), u32::__expand_as_type(scope)),
        _ if dtype.is_float() => call!(float_unary<Operand>, op),
        _ => call!(integer_unary<Operand>, op, dtype),
    }
}

/// Applies an operator that [`has_binary`] admits to two values of type `dtype`.
pub(crate) fn binary(scope: &Scope, op: BinaryOp, [a, b]: [Value; 2], dtype: DType) -> Value {
    scope.register_type::<Operand>(register_type(dtype));
    macro_rules! call {
        ($($function:ident)::+ $(<$type:ty>)? $(, $argument:expr)*) => {
            $($function::)+expand$(::<$type>)?(scope, a.into(), b.into() $(, $argument)*).read_value(scope)
        };
    }
    match op {
        BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessOrEqual => call!(compare<Operand>, op),
        BinaryOp::Pow if dtype.is_float() => call!(pow<Operand>, dtype),
        BinaryOp::Div if dtype.is_float() && dtype != DType::F64 => call!(elementary::divide),
        _ if dtype.is_float() => call!(float_binary<Operand>, op),
        _ => call!(integer_binary<Operand>, op, dtype),
    }
}

/// [`binary`] for kernels, with an operator whose result has the type of its operands.
#[cube]
pub(crate) fn fold<T: CubePrimitive>(a: T, b: T, #[comptime] op: BinaryOp, #[comptime] dtype: DType) -> T {
    intrinsic!(|scope| binary(scope, op, [a.read_value(scope), b.read_value(scope)], dtype).into())
}

/// A total order of the values of a type, in which NaN is equal to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Order {
    pub(crate) dtype: DType,
    pub(crate) descending: bool,
    pub(crate) nan_first: bool,
}

/// Whether `a` comes strictly before `b`.
#[cube]
pub(crate) fn precedes<T: Float>(a: T, b: T, #[comptime] order: Order) -> bool {
    let ordered = if comptime![order.descending] { a > b } else { a < b };
    if comptime![!order.dtype.is_float()] {
        ordered
    } else if comptime![order.nan_first] {
        ordered || (is_nan::<T>(a) && !is_nan::<T>(b))
    } else {
        ordered || (is_nan::<T>(b) && !is_nan::<T>(a))
    }
}

#[cube]
pub(super) fn is_nan<F: Float>(x: F) -> bool {
    bool::cast_from(x.is_nan())
}

#[cube]
fn is_infinite<F: Float>(x: F) -> bool {
    bool::cast_from(x.is_inf())
}

#[cube]
fn float_unary<F: Float>(x: F, #[comptime] op: UnaryOp) -> F {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round(),
        UnaryOp::Sqrt => x.sqrt(),
        _ => F::cast_from(x.abs()),
    }
}

#[cube]
fn integer_unary<I: Int>(x: I, #[comptime] op: UnaryOp, #[comptime] dtype: DType) -> I {
    let negated = I::from_int(0) - x;
    match op {
        UnaryOp::Neg => negated,
        UnaryOp::Abs => select(x < I::from_int(0), negated, x),
        _ => {
            if comptime![dtype == DType::Bool] {
                x ^ I::from_int(1)
            } else {
                negated - I::from_int(1)
            }
        }
    }
}

#[cube]
fn compare<T: Numeric>(a: T, b: T, #[comptime] op: BinaryOp) -> u32 {
    u32::cast_from(match op {
        BinaryOp::Equal => a == b,
        BinaryOp::Less => a < b,
        _ => a <= b,
    })
}

#[cube]
fn float_binary<F: Float>(a: F, b: F, #[comptime] op: BinaryOp) -> F {
    match op {
        BinaryOp::Add => a + b,
        // cubecl rewrites `x - x` as zero, which is wrong for NaN and infinities.
        BinaryOp::Sub => a + -b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Min => select(is_nan::<F>(a) || (a < b), a, b),
        BinaryOp::Max => select(is_nan::<F>(a) || (a > b), a, b),
        _ => remainder::<F>(a, b),
    }
}

/// C's `pow`.
#[cube]
fn pow<F: Float>(x: F, y: F, #[comptime] dtype: DType) -> F {
    let zero = F::from_int(0);
    let one = F::from_int(1);
    let base = F::cast_from(x.abs());
    let whole = y.floor() == y;
    let mut size = one;
    if whole && (y > zero) && (y <= F::from_int(8)) {
        // Exact where the result is, as for the squares of small integers.
        for _ in 0..u32::cast_from(y) {
            size *= base;
        }
    } else if (base == zero) || is_infinite::<F>(base) || is_infinite::<F>(y) {
        size = select((base - one) * y > zero, F::new(f32::INFINITY), zero);
    } else if comptime![dtype == DType::F64] {
        size = F::cast_from(double::finite_power(f64::cast_from(base), f64::cast_from(y)));
    } else {
        size = F::cast_from(elementary::finite_power(f32::cast_from(base), f32::cast_from(y)));
    }
    let odd = whole && ((y * F::new(0.5f32)).floor() * F::from_int(2) != y);
    let negative = odd && ((x < zero) || (one / x < zero));
    let undefined = is_nan::<F>(x) || is_nan::<F>(y) || ((x < zero) && !whole && !is_infinite::<F>(x));
    let trivial = (y == zero) || (x == one) || ((base == one) && is_infinite::<F>(y));
    select(trivial, one, select(undefined, F::new(f32::NAN), select(negative, -size, size)))
}

/// C's `fmod`, by long division, which is exact where Vulkan's `a - b·trunc(a / b)` is not.
#[cube]
fn remainder<F: Float>(a: F, b: F) -> F {
    let zero = F::from_int(0);
    let two = F::from_int(2);
    let unit = F::cast_from(b.abs());
    let mut rest = F::cast_from(a.abs());
    if (unit > zero) && !is_infinite::<F>(a) {
        let mut multiple = unit;
        let mut doublings = 0u32;
        while multiple * two <= rest {
            multiple *= two;
            doublings += 1;
        }
        for _ in 0..doublings + 1 {
            rest = select(rest >= multiple, rest - multiple, rest);
            multiple *= F::new(0.5f32);
        }
    } else {
        rest = F::new(f32::NAN);
    }
    select(a < zero, -rest, rest)
}

#[cube]
fn integer_binary<I: Int>(a: I, b: I, #[comptime] op: BinaryOp, #[comptime] dtype: DType) -> I {
    let zero = I::from_int(0);
    let last_bit = I::from_int(comptime![dtype.bits() as i64 - 1]);
    let in_range = (b >= zero) && (b <= last_bit);
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => quotient::<I>(a, b),
        BinaryOp::Rem => select(b == zero, zero, a - quotient::<I>(a, b) * b),
        BinaryOp::Pow => integer_power::<I>(a, b),
        BinaryOp::Min => select(a < b, a, b),
        BinaryOp::Max => select(a > b, a, b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft => select(in_range, a << (b & last_bit), zero),
        _ => select(in_range, a >> (b & last_bit), a >> last_bit >> I::from_int(1)),
    }
}

#[cube]
fn is_minus_one<I: Int>(x: I) -> bool {
    (x < I::from_int(0)) && (x + I::from_int(1) == I::from_int(0))
}

/// Keeps the two divisions that are undefined, by zero and of the least integer by −1, from the device.
#[cube]
fn quotient<I: Int>(a: I, b: I) -> I {
    let trivial = (b == I::from_int(0)) || is_minus_one::<I>(b);
    select(trivial, a * b, a / select(trivial, I::from_int(1), b))
}

/// It masks no 64-bit value, on which lavapipe's compiler overruns its stack if subgroups have 16 threads.
#[cube]
fn integer_power<I: Int>(base: I, exponent: I) -> I {
    let zero = I::from_int(0);
    let one = I::from_int(1);
    let negative = exponent < zero;
    // Only 1 and −1 have a whole inverse, which is the base itself. One factor is taken first, so that negating cannot overflow.
    let inverse = select((base == one) || is_minus_one::<I>(base), base, zero);
    let mut power = select(negative, inverse, one);
    let mut bits = select(negative, zero - (exponent + one), exponent);
    let mut square = base;
    while bits > zero {
        power *= select(u32::cast_from(bits) & 1 == 1, square, one);
        square = square * square;
        bits >>= one;
    }
    power
}
