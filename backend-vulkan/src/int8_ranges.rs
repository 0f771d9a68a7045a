//! Range analysis that finds the integer GEMMs with int8 operands, which tensor cores can multiply exactly.
//!
//! An `i8` or `u8` minus its zero point is an `I16` in −255..=255. `f16` holds those values exactly, and `f32` holds
//! every sum of [`MAX_EXACT_K`] of their products. A graph may also multiply any other `I16`, so each buffer's range is
//! computed.

use ferrule_runtime::graph::{BinaryOp, DType, Instr, Op, Scalar, Tensor};
use ferrule_runtime::schedule::{Kernel, Schedule, Storage};

const MAX_MAGNITUDE: i64 = 255;

/// A power of two below `2²⁴ / 255²`.
pub(crate) const MAX_EXACT_K: usize = 256;

/// The minimum and the maximum of some integers.
#[derive(Clone, Copy, PartialEq)]
struct ValueRange(i64, i64);

impl ValueRange {
    const ZERO: Self = Self(0, 0);
    /// Also stands for all that is wider than 16 bits, or no integer.
    const ANY: Self = Self(i32::MIN as i64, i32::MAX as i64);

    fn of_type(dtype: DType) -> Self {
        match dtype {
            DType::U8 | DType::I8 | DType::I16 => Self(Scalar::lowest(dtype).to_i64(), Scalar::highest(dtype).to_i64()),
            _ => Self::ANY,
        }
    }

    fn of_tensor(tensor: &Tensor) -> Self {
        let join = |all: Self, &value: &i16| all.join(Self(value.into(), value.into()));
        tensor.values::<i16>().map_or(Self::of_type(tensor.dtype()), |values| values.iter().fold(Self::ZERO, join))
    }

    fn join(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    /// What is left of it in a value of `dtype`, which may wrap.
    fn within(self, dtype: DType) -> Self {
        let all = Self::of_type(dtype);
        if all != Self::ANY && all.join(self) == all { self } else { all }
    }

    fn fits_int8(self) -> bool {
        -MAX_MAGNITUDE <= self.0 && self.1 <= MAX_MAGNITUDE
    }
}

/// Whether all weights lie in −255..=255.
pub(crate) fn fits_int8(weights: &Tensor) -> bool {
    ValueRange::of_tensor(weights).fits_int8()
}

/// For each buffer, whether it is an intermediate value of `I16` that lies in −255..=255.
pub(crate) fn int8_buffers(schedule: &Schedule) -> Vec<bool> {
    let mut written: Vec<Option<ValueRange>> = vec![None; schedule.buffers.len()];
    for kernel in schedule.kernels.iter().flat_map(|kernel| kernel.prologue.as_deref().into_iter().chain([kernel])) {
        if kernel.outputs.iter().all(|output| output.dtype != DType::I16) {
            continue;
        }
        let of_buffer = |buffer: usize| match &schedule.buffers[buffer].storage {
            Storage::Constant(tensor) => ValueRange::of_tensor(tensor),
            _ => written[buffer].unwrap_or(ValueRange::ANY),
        };
        for (output, range) in kernel.outputs.iter().zip(results(kernel, of_buffer)) {
            written[output.buffer] = Some(written[output.buffer].map_or(range, |before| before.join(range)));
        }
    }
    written.into_iter().map(|range| range.is_some_and(ValueRange::fits_int8)).collect()
}

fn results(kernel: &Kernel, of_buffer: impl Fn(usize) -> ValueRange) -> Vec<ValueRange> {
    if matches!(kernel.op, Some(Op::Reduce { .. })) {
        return vec![ValueRange::ANY];
    }
    let mut ranges: Vec<ValueRange> = Vec::new();
    for (instr, dtype) in kernel.program.instrs() {
        let range = match *instr {
            Instr::Const(Scalar::Int(value)) => ValueRange(value, value),
            Instr::Operand(i) => of_buffer(kernel.operands[i].buffer),
            Instr::Cast(a) => ranges[a.index()],
            Instr::Select(_, a, b) => ranges[a.index()].join(ranges[b.index()]),
            Instr::Binary(BinaryOp::Sub, a, b) => {
                ValueRange(ranges[a.index()].0 - ranges[b.index()].1, ranges[a.index()].1 - ranges[b.index()].0)
            }
            _ => ValueRange::ANY,
        };
        ranges.push(range.within(dtype));
    }
    kernel.program.outputs().iter().map(|reg| ranges[reg.index()]).collect()
}
