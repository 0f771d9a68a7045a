//! Facts about scalar programs that several modules need.

use ferrule_runtime::graph::{Instr, Program};

/// Whether a program only passes its one operand on.
pub(crate) fn is_copy(program: &Program) -> bool {
    program.outputs().len() == 1 && program.instrs().map(|(instr, _)| instr).eq([&Instr::Operand(0)])
}

/// Whether dividing by `x` is exactly multiplying by its reciprocal.
pub(crate) fn is_power_of_two(x: f32) -> bool {
    x.is_normal() && (1.0 / x).is_normal() && x.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1
}
