//! Finds the kernels that must keep subnormal numbers on a device that flushes them to zero, for lack of
//! `DenormPreserve`.
//!
//! Models guard a logarithm or a division with a constant such as 10⁻⁴⁰. The programs on the path from such a constant
//! to a function that distinguishes it from zero use [emulated arithmetic](crate::scalar::subnormal). Subnormal inputs
//! and intermediate results start no such path, and the main loops of GEMMs, reductions and norms are never emulated.

use ferrule_runtime::graph::{BinaryOp, DType, Instr, Op, Scalar, Tensor, UnaryOp};
use ferrule_runtime::schedule::{Buffer, Kernel, Operand, Schedule, Storage};

use crate::driver::Features;

/// For each kernel, whether it lies on such a path.
pub(crate) fn kernels_to_emulate(schedule: &Schedule, features: Features) -> Vec<bool> {
    let flushed = Flushed(features);
    let mut may_hold = vec![None; schedule.buffers.len()];
    let mut is_reached = Vec::new();
    for kernel in &schedule.kernels {
        let mut reads_one = kernel.parts().any(|part| flushed.is_in_program(part));
        for operand in passed_on(kernel) {
            let buffer = &schedule.buffers[operand.buffer];
            reads_one |= *may_hold[operand.buffer].get_or_insert_with(|| flushed.is_in_weight(buffer));
        }
        if reads_one {
            for output in &kernel.outputs {
                may_hold[output.buffer] = Some(true);
            }
        }
        is_reached.push(reads_one);
    }

    let mut matters = vec![false; schedule.buffers.len()];
    for (kernel, is_reached) in schedule.kernels.iter().zip(&mut is_reached).rev() {
        *is_reached &=
            kernel.parts().any(tells_from_zero) || kernel.outputs.iter().any(|output| matters[output.buffer]);
        for operand in passed_on(kernel) {
            matters[operand.buffer] |= *is_reached;
        }
    }
    is_reached
}

/// The operands whose elements may reach a kernel's programs unchanged.
fn passed_on(kernel: &Kernel) -> impl Iterator<Item = &Operand> {
    let gathered = if matches!(kernel.op, Some(Op::Gather { .. })) { kernel.inputs.first() } else { None };
    kernel.parts().flat_map(|part| part.operands.iter().chain(&part.tables)).chain(gathered)
}

fn tells_from_zero(kernel: &Kernel) -> bool {
    use BinaryOp::{Div, Equal, Less, LessOrEqual, Pow};
    kernel.program.instrs().any(|(instr, dtype)| match instr {
        Instr::Unary(UnaryOp::Log | UnaryOp::Sqrt, _) | Instr::Binary(Div | Pow | Equal | Less | LessOrEqual, ..) => {
            true
        }
        Instr::Cast(_) => matches!(dtype, DType::Bool | DType::F64),
        _ => false,
    })
}

/// Finds the numbers that a device with these features flushes to zero.
struct Flushed(Features);

impl Flushed {
    /// A larger constant is taken for a trained weight, which guards nothing.
    const MAX_ELEMENTS: usize = 1 << 16;

    fn is(&self, value: Scalar, dtype: DType) -> bool {
        match dtype {
            DType::F32 | DType::BF16 => !self.0.preserves_subnormals[1] && (value.to_f64() as f32).is_subnormal(),
            DType::F64 => !self.0.preserves_subnormals[2] && value.to_f64().is_subnormal(),
            _ => false,
        }
    }

    fn is_in_program(&self, kernel: &Kernel) -> bool {
        kernel.program.instrs().any(|(instr, dtype)| matches!(instr, Instr::Const(value) if self.is(*value, dtype)))
    }

    fn is_in_tensor(&self, tensor: &Tensor) -> bool {
        let dtype = tensor.dtype();
        dtype.is_float() && tensor.len() <= Self::MAX_ELEMENTS && tensor.scalars().any(|value| self.is(value, dtype))
    }

    fn is_in_weight(&self, buffer: &Buffer) -> bool {
        match &buffer.storage {
            Storage::Constant(tensor) => self.is_in_tensor(tensor),
            Storage::Derived(graph) => {
                graph.nodes().any(|node| matches!(node.op(), Op::Constant(tensor) if self.is_in_tensor(tensor)))
            }
            _ => false,
        }
    }
}
