//! Elementwise programs: a node for each instruction.

use ferrule_graph::{BinaryOp, DType, Error, Instr, Node, Program, Reg, Result, Scalar, Size, UnaryOp};

use crate::proto::Attribute;
use crate::types::carrier;
use crate::writer::{Name, Writer};

fn unsupported(what: impl std::fmt::Debug) -> Error {
    Error::Unsupported(format!("{what:?} cannot be written as ONNX"))
}

/// The shape that values of these shapes broadcast to.
fn broadcast(shapes: &[&Vec<Size>]) -> Vec<Size> {
    let mut result = vec![Size::ONE; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (common, size) in result.iter_mut().rev().zip(shape.iter().rev()).filter(|(_, size)| **size != 1) {
            *common = size.clone();
        }
    }
    result
}

impl Writer<'_> {
    pub(crate) fn map(&self, node: Node<'_>, program: &Program) -> Result<Name> {
        let mut values: Vec<Name> = Vec::new();
        let mut shapes: Vec<Vec<Size>> = Vec::new();
        for (instr, dtype) in program.instrs() {
            let value = |reg: Reg| values[reg.index()].as_str();
            let mut shape = broadcast(&instr.reads().map(|reg| &shapes[reg.index()]).collect::<Vec<_>>());
            let result = match *instr {
                Instr::Operand(position) => {
                    shape = node.input(position).shape().to_vec();
                    self.input(node, position)?
                }
                Instr::Const(number) => self.number(dtype, number)?,
                Instr::Size(ref size) => self.scalar_size(size)?,
                Instr::Index(axis) => {
                    shape = vec![Size::ONE; node.shape().rank() - axis];
                    shape[0] = node.shape()[axis].clone();
                    let [zero, one] = [self.number(dtype, 0)?, self.number(dtype, 1)?];
                    self.unsqueeze(&self.op("Range", &[&zero, &self.scalar_size(&shape[0])?, &one]), 1..shape.len())
                }
                Instr::Cast(a) => self.cast(value(a), program.dtype(a), dtype)?,
                Instr::Unary(op, a) => self.unary(op, program.dtype(a), value(a))?,
                Instr::Binary(op, a, b) => {
                    let right = if let Instr::Const(number) = program.instr(b) { Some(*number) } else { None };
                    self.binary(op, program.dtype(a), [value(a), value(b)], right)?
                }
                Instr::Select(test, a, b) if dtype == DType::Bool => {
                    let otherwise = self.op("And", &[&self.op("Not", &[value(test)]), value(b)]);
                    self.op("Or", &[&self.op("And", &[value(test), value(a)]), &otherwise])
                }
                Instr::Select(test, a, b) => self.op("Where", &[value(test), value(a), value(b)]),
                _ => return Err(unsupported(instr)),
            };
            values.push(result);
            shapes.push(shape);
        }
        let output = program.outputs()[0].index();
        if shapes[output] == **node.shape() {
            Ok(values.swap_remove(output))
        } else {
            self.expand(&values[output], node.shape())
        }
    }

    fn unary(&self, op: UnaryOp, dtype: DType, x: &str) -> Result<Name> {
        let operator = match op {
            UnaryOp::Abs if dtype.is_unsigned() => return Ok(x.into()),
            UnaryOp::Not if dtype == DType::Bool => "Not",
            UnaryOp::Not => "BitwiseNot",
            UnaryOp::Neg => "Neg",
            UnaryOp::Abs => "Abs",
            UnaryOp::IsNan => "IsNaN",
            UnaryOp::Floor => "Floor",
            UnaryOp::Ceil => "Ceil",
            UnaryOp::Round => "Round",
            UnaryOp::Sqrt => "Sqrt",
            UnaryOp::Exp => "Exp",
            UnaryOp::Log => "Log",
            UnaryOp::Sin => "Sin",
            UnaryOp::Cos => "Cos",
            UnaryOp::Atan => "Atan",
            UnaryOp::Tanh => "Tanh",
            UnaryOp::Erf => "Erf",
            UnaryOp::Sigmoid => "Sigmoid",
            UnaryOp::Gelu => "Gelu",
            UnaryOp::GeluTanh => {
                return Ok(self.op_with("Gelu", &[x], vec![Attribute::of_text("approximate", "tanh")]));
            }
            UnaryOp::Expm1 | UnaryOp::Log1p => return self.near_zero(op, dtype, x),
            _ => return Err(unsupported(op)),
        };
        self.wrapped(self.op(operator, &[x]), dtype)
    }

    /// `eˣ − 1` or `ln(1 + x)`. Near zero, the ratio of `x` to what rounding has left of it restores the digits (Kahan).
    fn near_zero(&self, op: UnaryOp, dtype: DType, x: &str) -> Result<Name> {
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let x = self.retype(x, carrier(dtype), wide);
        let one = self.number(wide, 1)?;
        let near_one = if op == UnaryOp::Expm1 { self.op("Exp", &[&x]) } else { self.op("Add", &[&x, &one]) };
        let excess = self.op("Sub", &[&near_one, &one]);
        let logarithm = self.op("Log", &[&near_one]);
        let (plain, rounded_x) = if op == UnaryOp::Expm1 { (excess, logarithm) } else { (logarithm, excess) };
        let corrected = self.op("Mul", &[&plain, &self.op("Div", &[&x, &rounded_x])]);
        let small = self.op("Where", &[&self.op("Equal", &[&near_one, &one]), &x, &corrected]);
        let is_small = self.op("Less", &[&self.op("Abs", &[&x]), &self.number(wide, 0.5)?]);
        Ok(self.retype(&self.op("Where", &[&is_small, &small, &plain]), wide, carrier(dtype)))
    }

    /// `right` is the value of the second operand, if that is a constant.
    pub(crate) fn binary(&self, op: BinaryOp, dtype: DType, [a, b]: [&str; 2], right: Option<Scalar>) -> Result<Name> {
        let is_bool = dtype == DType::Bool;
        let in_order =
            |operator: &str| Ok::<_, Error>(self.op(operator, &[&self.ordered(a, dtype)?, &self.ordered(b, dtype)?]));
        let operator = match op {
            BinaryOp::Add => return self.wrapped(self.op("Add", &[a, b]), dtype),
            BinaryOp::Sub => return self.wrapped(self.op("Sub", &[a, b]), dtype),
            BinaryOp::Mul => return self.wrapped(self.op("Mul", &[a, b]), dtype),
            BinaryOp::Div | BinaryOp::Rem if dtype.is_integer() => {
                return self.integer_division(op, dtype, [a, b], right);
            }
            BinaryOp::Div => "Div",
            BinaryOp::Rem => return Ok(self.op_with("Mod", &[a, b], vec![Attribute::of_int("fmod", 1)])),
            BinaryOp::Pow if dtype.is_integer() => return self.integer_power(dtype, [a, b]),
            BinaryOp::Pow => "Pow",
            BinaryOp::Max if dtype.is_float() && right.is_some_and(|bound| bound.to_f64() == 0.0) => {
                return Ok(self.op("Relu", &[a]));
            }
            BinaryOp::Min => return self.unordered(&in_order("Min")?, dtype),
            BinaryOp::Max => return self.unordered(&in_order("Max")?, dtype),
            BinaryOp::Equal => "Equal",
            BinaryOp::Less => return in_order("Less"),
            BinaryOp::LessOrEqual => return in_order("LessOrEqual"),
            BinaryOp::And if is_bool => "And",
            BinaryOp::Or if is_bool => "Or",
            BinaryOp::Xor if is_bool => "Xor",
            BinaryOp::And => "BitwiseAnd",
            BinaryOp::Or => "BitwiseOr",
            BinaryOp::Xor => "BitwiseXor",
            BinaryOp::ShiftLeft | BinaryOp::ShiftRight => return self.shift(op, dtype, [a, b]),
            _ => return Err(unsupported(op)),
        };
        Ok(self.op(operator, &[a, b]))
    }

    /// A quotient or a remainder, which is 0 where the divisor is.
    fn integer_division(&self, op: BinaryOp, dtype: DType, [a, b]: [&str; 2], right: Option<Scalar>) -> Result<Name> {
        let zero = self.number(dtype, 0)?;
        let is_zero = if right.is_some_and(Scalar::to_bool) { None } else { Some(self.op("Equal", &[b, &zero])) };
        let one = self.number(dtype, 1)?;
        let divisor = is_zero.as_ref().map_or(b.into(), |is_zero| self.op("Where", &[is_zero, &one, b]));
        let exact = if dtype == DType::U64 { dtype } else { carrier(dtype) };
        let operands = [a, &divisor].map(|operand| self.retype(operand, carrier(dtype), exact));
        let mut result = self.retype(&self.op("Div", &[&operands[0], &operands[1]]), exact, carrier(dtype));
        if op == BinaryOp::Rem {
            result = self.op("Sub", &[a, &self.op("Mul", &[&result, &divisor])]);
        }
        self.wrapped(is_zero.map_or(result.clone(), |is_zero| self.op("Where", &[&is_zero, &zero, &result])), dtype)
    }

    /// By squaring, since runtimes take a detour through floats.
    fn integer_power(&self, dtype: DType, [base, exponent]: [&str; 2]) -> Result<Name> {
        let [zero, one] = [self.number(dtype, 0)?, self.number(dtype, 1)?];
        let mut result = one.clone();
        let mut square: Name = base.into();
        for bit in 0..dtype.bits() {
            let lacks_bit =
                self.op("Equal", &[&self.op("BitwiseAnd", &[exponent, &self.number(dtype, 1u64 << bit)?]), &zero]);
            result = self.op("Mul", &[&result, &self.op("Where", &[&lacks_bit, &one, &square])]);
            square = self.op("Mul", &[&square, &square]);
        }
        if dtype.is_signed() {
            let is_fraction = self.op("Not", &[&self.op("Equal", &[&self.op("Abs", &[base]), &one])]);
            let vanishes = self.op("And", &[&self.op("Less", &[exponent, &zero]), &is_fraction]);
            result = self.op("Where", &[&vanishes, &zero, &result]);
        }
        self.wrapped(result, dtype)
    }

    /// ONNX shifts only unsigned integers, and by less than their width.
    fn shift(&self, op: BinaryOp, dtype: DType, [a, count]: [&str; 2]) -> Result<Name> {
        let wide = carrier(dtype);
        let zero = self.number(wide, 0)?;
        // A negative number is shifted right as its complement, which brings its sign in.
        let sign = if op == BinaryOp::ShiftRight && dtype.is_signed() {
            self.op("Where", &[&self.op("Less", &[a, &zero]), &self.number(wide, -1)?, &zero])
        } else {
            zero.clone()
        };
        let is_within = self.op(
            "And",
            &[
                &self.op("LessOrEqual", &[&zero, count]),
                &self.op("Less", &[count, &self.number(wide, dtype.bits() as i64)?]),
            ],
        );
        let count = self.op("Where", &[&is_within, count, &zero]);
        let operands =
            [&self.op("BitwiseXor", &[a, &sign]), &count].map(|operand| self.retype(operand, wide, DType::U64));
        let direction = Attribute::of_text("direction", if op == BinaryOp::ShiftLeft { "LEFT" } else { "RIGHT" });
        let shifted =
            self.retype(&self.op_with("BitShift", &[&operands[0], &operands[1]], vec![direction]), DType::U64, wide);
        self.wrapped(self.op("BitwiseXor", &[&self.op("Where", &[&is_within, &shifted, &zero]), &sign]), dtype)
    }
}
