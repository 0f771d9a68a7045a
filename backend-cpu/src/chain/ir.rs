//! A scalar program, simplified to the operations that a chain has.
//!
//! Casts that change no value vanish, and the runs of instructions that spell a clamp, a leaky ReLU, a SiLU or a quantisation
//! become one operation. Every result keeps the bits that the program gives it.

use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, Reg, Scalar, UnaryOp};

use crate::program::is_power_of_two;

/// The position of a term in its [`ChainIr`].
pub(super) type Id = usize;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expr {
    Number(f32),
    /// The element of a view.
    Read(usize, DType),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    /// The second where the first is not 0, and else the third.
    Select(Id, Id, Id),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unary {
    Function(UnaryOp),
    I32ToF32,
    ToF16,
    ToBf16,
    /// Rounds towards zero and clamps to these bounds; 0 for NaN.
    ToInteger(f32, f32),
    Clamp(f32, f32),
    /// Multiplies what is negative by this.
    LeakyRelu(f32),
    /// `x · sigmoid(x)`.
    Silu,
    Requantize(Quantization),
}

/// A quantisation to `0..=high` whose parameters are constants. It can clamp its input first, and needs no division.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Quantization {
    pub(super) scale: f32,
    pub(super) inverse: f32,
    pub(super) zero: f32,
    /// The inputs that give the least and the greatest code.
    pub(super) bounds: (f32, f32),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binary {
    /// Comparisons give 0 or 1.
    Function(BinaryOp),
    AddI32,
    SubI32,
    /// The first, rounded, plus the second, within these bounds; 0 for NaN.
    Quantize(f32, f32),
}

#[derive(Default)]
pub(super) struct ChainIr {
    pub(super) terms: Vec<Expr>,
    /// The term and the type of each output.
    pub(super) outputs: Vec<(Id, DType)>,
    /// The least and the greatest value of each term that is known to be an integer.
    ranges: Vec<Option<(f32, f32)>>,
}

/// The range of an integer type that lanes hold as `f32`.
fn range_of(dtype: DType) -> Option<(f32, f32)> {
    match dtype {
        DType::Bool | DType::U8 | DType::I8 | DType::I16 => {
            Some((Scalar::lowest(dtype).to_f64() as f32, Scalar::highest(dtype).to_f64() as f32))
        }
        _ => None,
    }
}

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

fn is_within((min, max): (f32, f32), dtype: DType) -> bool {
    range_of(dtype).is_some_and(|(low, high)| low <= min && max <= high)
}

impl ChainIr {
    /// `None` if a chain cannot compute the program. `view` says which view an instruction reads, if any, and
    /// `stored` has the types in memory of the views other than what is produced.
    pub(super) fn of(program: &Program, stored: &[DType], view: impl Fn(&Instr) -> Option<usize>) -> Option<Self> {
        // Truth values alone are faster as bytes.
        if program.instrs().all(|(_, dtype)| dtype == DType::Bool) {
            return None;
        }
        let mut formula = Self::default();
        let mut ids = Vec::new();
        for (instr, dtype) in program.instrs() {
            if !is_float(dtype) && dtype != DType::I32 && range_of(dtype).is_none() {
                return None;
            }
            let id = |reg: Reg| ids[reg.index()];
            ids.push(match *instr {
                Instr::Const(value) => formula.number(value, dtype),
                Instr::Cast(a) => formula.cast(id(a), program.dtype(a), dtype)?,
                Instr::Unary(op, a) if is_float(program.dtype(a)) => formula.unary(op, id(a))?,
                Instr::Unary(UnaryOp::Not, a) if dtype == DType::Bool => formula.not(id(a)),
                Instr::Binary(op, a, b) => formula.binary(op, id(a), id(b), program.dtype(a))?,
                Instr::Select(test, a, b) => formula.select(id(test), id(a), id(b), dtype),
                _ => {
                    let view = view(instr)?;
                    formula.push(Expr::Read(view, stored.get(view).copied().unwrap_or(dtype)), range_of(dtype))
                }
            });
        }
        for (&reg, &dtype) in program.outputs().iter().zip(stored) {
            let mut id = ids[reg.index()];
            if program.dtype(reg) == DType::BF16 {
                id = formula.cast(id, DType::F32, dtype)?;
            }
            formula.outputs.push((id, dtype));
        }
        Some(formula)
    }

    fn push(&mut self, term: Expr, range: Option<(f32, f32)>) -> Id {
        self.terms.push(term);
        self.ranges.push(range);
        self.terms.len() - 1
    }

    fn number(&mut self, value: Scalar, dtype: DType) -> Id {
        if dtype == DType::I32 {
            return self.push(Expr::Number(f32::from_bits(value.to_i64() as u32)), None);
        }
        let number = value.to_f64() as f32;
        let is_integer = number.fract() == 0.0 && number.to_bits() != (-0.0f32).to_bits();
        self.push(Expr::Number(number), if is_integer { Some((number, number)) } else { None })
    }

    fn number_at(&self, id: Id) -> Option<f32> {
        match self.terms[id] {
            Expr::Number(number) if !number.is_nan() => Some(number),
            _ => None,
        }
    }

    fn cast(&mut self, a: Id, from: DType, to: DType) -> Option<Id> {
        Some(match (from, to) {
            (DType::I32, DType::F32) => self.push(Expr::Unary(Unary::I32ToF32, a), None),
            (DType::I32, _) | (_, DType::I32) => return None,
            (_, DType::Bool) => {
                let zero = self.push(Expr::Number(0.0), None);
                let is_zero = self.equal(a, zero);
                self.not(is_zero)
            }
            (_, DType::F32) => a,
            (_, DType::F16) => match self.terms[a] {
                Expr::Unary(Unary::ToF16, _) | Expr::Read(_, DType::F16) => a,
                _ => self.push(Expr::Unary(Unary::ToF16, a), None),
            },
            (_, DType::BF16) if self.terms[a].is_bf16() => a,
            (_, DType::BF16) => self.push(Expr::Unary(Unary::ToBf16, a), None),
            _ if self.ranges[a].is_some_and(|range| is_within(range, to)) => a,
            _ if is_float(from) => {
                let (low, high) = range_of(to)?;
                let term = self.quantization(a, to).unwrap_or(Expr::Unary(Unary::ToInteger(low, high), a));
                self.push(term, Some((low, high)))
            }
            _ => return None,
        })
    }

    /// The cast of `a`, if that is a rounded value plus an integer, clamped to integers of the type.
    fn quantization(&mut self, a: Id, to: DType) -> Option<Expr> {
        let Expr::Unary(Unary::Clamp(low, high), inner) = self.terms[a] else { return None };
        if !is_within((low, high), to) || low.fract() != 0.0 || high.fract() != 0.0 {
            return None;
        }
        let (rounded, zero) = match self.terms[inner] {
            Expr::Binary(Binary::Function(BinaryOp::Add), rounded, zero) if self.ranges[zero].is_some() => {
                (rounded, zero)
            }
            Expr::Binary(Binary::Function(BinaryOp::Add), ..) => return None,
            _ => (inner, self.push(Expr::Number(0.0), None)),
        };
        let Expr::Unary(Unary::Function(UnaryOp::Round), x) = self.terms[rounded] else { return None };
        if let Expr::Binary(Binary::Function(BinaryOp::Div), real, scale) = self.terms[x]
            && let Some(zero) = self.number_at(zero)
            && let Some(scale) = self.number_at(scale).filter(|scale| (1e-20..1e20).contains(scale))
            && low == 0.0
            && (0.0..=high).contains(&zero)
        {
            let bounds = (-zero * scale, (high - zero) * scale);
            return Some(Expr::Unary(
                Unary::Requantize(Quantization { scale, inverse: scale.recip(), zero, bounds }),
                real,
            ));
        }
        Some(Expr::Binary(Binary::Quantize(low, high), x, zero))
    }

    fn function(&mut self, op: BinaryOp, a: Id, b: Id, dtype: DType) -> Id {
        self.push(Expr::Binary(Binary::Function(op), a, b), range_of(dtype))
    }

    fn not(&mut self, a: Id) -> Id {
        let one = self.push(Expr::Number(1.0), None);
        self.function(BinaryOp::Sub, one, a, DType::Bool)
    }

    fn equal(&mut self, a: Id, b: Id) -> Id {
        let is_at_most = self.function(BinaryOp::LessOrEqual, a, b, DType::Bool);
        let is_at_least = self.function(BinaryOp::LessOrEqual, b, a, DType::Bool);
        self.function(BinaryOp::Mul, is_at_least, is_at_most, DType::Bool)
    }

    fn unary(&mut self, op: UnaryOp, a: Id) -> Option<Id> {
        use UnaryOp::{Abs, Atan, Erf, Exp, Expm1, Floor, Gelu, GeluTanh, Neg, Round, Sigmoid, Sqrt, Tanh};
        match op {
            Neg | Abs | Round | Sqrt | Exp | Expm1 | Atan | Tanh | Erf | Sigmoid | Gelu | GeluTanh => {
                Some(self.push(Expr::Unary(Unary::Function(op), a), None))
            }
            Floor => {
                let nearest = self.unary(Round, a)?;
                let is_above = self.function(BinaryOp::Less, a, nearest, DType::Bool);
                Some(self.function(BinaryOp::Sub, nearest, is_above, DType::F32))
            }
            _ => None,
        }
    }

    fn binary(&mut self, op: BinaryOp, a: Id, b: Id, dtype: DType) -> Option<Id> {
        use BinaryOp::{Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Sub};
        let plain = Expr::Binary(Binary::Function(op), a, b);
        let (term, range) = match (op, self.number_at(b)) {
            (Add, _) if dtype == DType::I32 => (Expr::Binary(Binary::AddI32, a, b), None),
            (Sub, _) if dtype == DType::I32 => (Expr::Binary(Binary::SubI32, a, b), None),
            _ if dtype == DType::I32 => return None,
            (Equal, _) => return Some(self.equal(a, b)),
            (And, _) if dtype == DType::Bool => return Some(self.function(Mul, a, b, dtype)),
            (Or, _) if dtype == DType::Bool => return Some(self.function(Max, a, b, dtype)),
            (Less | LessOrEqual, _) => (plain, Some((0.0, 1.0))),
            (Min | Max, _) if !is_float(dtype) => (plain, range_of(dtype)),
            // Integers are added only where they cannot wrap.
            (Add | Sub, _) if !is_float(dtype) => {
                let (a, b) = self.ranges[a].zip(self.ranges[b])?;
                let range = if op == Add { (a.0 + b.0, a.1 + b.1) } else { (a.0 - b.1, a.1 - b.0) };
                if !is_within(range, dtype) {
                    return None;
                }
                (plain, Some(range))
            }
            _ if !is_float(dtype) => return None,
            (Mul, _) if self.is_sigmoid_of(b, a) => (Expr::Unary(Unary::Silu, a), None),
            (Mul, _) if self.is_sigmoid_of(a, b) => (Expr::Unary(Unary::Silu, b), None),
            (Max, Some(low)) => (Expr::Unary(Unary::Clamp(low, f32::INFINITY), a), None),
            (Min, Some(high)) => match self.terms[a] {
                Expr::Unary(Unary::Clamp(low, f32::INFINITY), x) => (Expr::Unary(Unary::Clamp(low, high), x), None),
                _ => (Expr::Unary(Unary::Clamp(f32::NEG_INFINITY, high), a), None),
            },
            (Div, Some(divisor)) if is_power_of_two(divisor) => {
                (Expr::Binary(Binary::Function(Mul), a, self.push(Expr::Number(1.0 / divisor), None)), None)
            }
            (Add | Sub | Mul | Div | Min | Max, _) => (plain, None),
            _ => return None,
        };
        Some(self.push(term, range))
    }

    fn is_sigmoid_of(&self, id: Id, x: Id) -> bool {
        self.terms[id] == Expr::Unary(Unary::Function(UnaryOp::Sigmoid), x)
    }

    fn select(&mut self, test: Id, then: Id, otherwise: Id, dtype: DType) -> Id {
        let number_with = |id: Id, wanted: BinaryOp| match self.terms[id] {
            Expr::Binary(Binary::Function(op), a, b) if op == wanted && a == otherwise => self.number_at(b),
            _ => None,
        };
        let term = match (number_with(test, BinaryOp::Less), number_with(then, BinaryOp::Mul)) {
            (Some(0.0), Some(slope)) => Expr::Unary(Unary::LeakyRelu(slope), otherwise),
            _ => Expr::Select(test, then, otherwise),
        };
        self.push(term, range_of(dtype))
    }
}

impl Expr {
    /// Whether its values are known to be those of a `bf16`.
    pub(super) fn is_bf16(self) -> bool {
        matches!(self, Self::Unary(Unary::ToBf16, _) | Self::Read(_, DType::BF16))
    }

    pub(super) fn reads(self) -> impl Iterator<Item = Id> {
        let ids = match self {
            Self::Number(_) | Self::Read(..) => [None; 3],
            Self::Unary(_, a) => [Some(a), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        ids.into_iter().flatten()
    }
}
