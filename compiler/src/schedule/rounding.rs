//! Stores intermediate values in 16 bits, where a kernel that reads them would round them anyway.
//!
//! Only the types of buffers and operands change. Programs still compute in `F32`, so the backend must convert as it
//! loads and stores.

use ferrule_graph::{DType, Op, PoolOp, Size};

use super::operand::{channels_last, row_major};
use super::{Buffer, Kernel, Operand, Schedule, Storage};

impl Schedule {
    /// Gives `dtype` to each `F32` scratch buffer that is among the `rounded` inputs of some kernel, unless it is
    /// among the `unconverted` operands of any: those that a kernel can only take in its own type.
    pub fn store_rounded(
        &mut self,
        dtype: DType,
        rounded: impl Fn(&Kernel) -> &[Operand],
        unconverted: impl Fn(&Kernel) -> Vec<&Operand>,
    ) {
        let mut is_rounded = vec![false; self.buffers.len()];
        for kernel in self.kernels.iter().rev() {
            for input in rounded(kernel) {
                is_rounded[input.buffer] = true;
            }
            // Rounding is monotonic, so it may as well come before a max pool.
            if matches!(kernel.op, Some(Op::Pool { op: PoolOp::Max, .. })) && kernel.program.instrs().len() == 1 {
                is_rounded[kernel.inputs[0].buffer] |= is_rounded[kernel.outputs[0].buffer];
            }
        }
        if !is_rounded.contains(&true) {
            return;
        }
        let tables = self.kernels.iter().flat_map(Kernel::parts).flat_map(|part| &part.tables);
        for operand in self.kernels.iter().flat_map(unconverted).chain(tables) {
            is_rounded[operand.buffer] = false;
        }
        for (buffer, is_rounded) in self.buffers.iter_mut().zip(is_rounded) {
            if is_rounded && buffer.dtype == DType::F32 && matches!(buffer.storage, Storage::Scratch) {
                buffer.dtype = dtype;
            }
        }
        let retype = |kernel: &mut Kernel| {
            for operand in kernel.inputs.iter_mut().chain(&mut kernel.operands).chain(&mut kernel.outputs) {
                operand.dtype = self.buffers[operand.buffer].dtype;
            }
        };
        for kernel in &mut self.kernels {
            retype(kernel);
            if let Some(prologue) = &mut kernel.prologue {
                retype(prologue);
            }
        }
        *self = std::mem::take(self).finished();
    }

    /// Has each kernel that is `wanted` read its first input from a dense copy in `dtype`, unless it has that type.
    /// Such a kernel has no prologue.
    pub fn copy_first_inputs(&mut self, dtype: DType, wanted: impl Fn(&Kernel) -> bool) {
        for mut kernel in std::mem::take(&mut self.kernels) {
            if wanted(&kernel) && kernel.inputs[0].dtype != dtype {
                let shape = &kernel.inputs[0].shape;
                let is_conv = matches!(kernel.op, Some(Op::Conv { .. }));
                let order = if is_conv { channels_last(shape.rank()) } else { row_major(shape.rank()) };
                let copy = Operand::dense(self.buffers.len(), dtype, shape, &order);
                self.buffers.push(Buffer { storage: Storage::Scratch, dtype, len: Size::product(shape) });
                let original = std::mem::replace(&mut kernel.inputs[0], copy.clone());
                self.kernels.push(Kernel::copy(original, copy, kernel.info.origins.clone()));
            }
            self.kernels.push(kernel);
        }
        *self = std::mem::take(self).finished();
    }
}
