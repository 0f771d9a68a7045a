//! The least work that a kernel stands for, from which a profile gives its speed.

use ferrule_graph::{Bindings, Op};

use super::{Kernel, Operand};
use ferrule_graph::Result;

impl Kernel {
    /// The floating-point operations of the plain algorithm, and the bytes of the distinct elements that it reads
    /// and writes.
    pub fn cost(&self, sizes: &Bindings) -> Result<(u64, u64)> {
        let steps = self.program.instrs().filter(|(instr, _)| instr.reads().next().is_some()).count();
        // As if each step were in the innermost loop.
        let steps = steps.saturating_mul(sizes.size(&self.program.turns())?.max(1));
        let own = match &self.op {
            Some(Op::MatMul | Op::QuantizedMatMul { .. }) => {
                2 * sizes.size(&self.inputs[0].shape[self.shape.rank() - 1])?
            }
            Some(Op::Attention { .. }) => {
                let keys = sizes.shape(&self.inputs[1].shape)?;
                let values = sizes.shape(&self.inputs[2].shape)?;
                let last = keys.rank() - 1;
                let len = keys[keys.rank() - 2];
                2 * len * (keys[last] + values[last]) / values[last].max(1)
            }
            Some(Op::Conv { .. }) => 2 * sizes.shape(&self.inputs[1].shape[1..])?.elements(),
            Some(Op::Pool { windows, .. }) => windows.iter().fold(1, |taps: usize, w| taps.saturating_mul(w.size)),
            Some(Op::Softmax | Op::Norm { .. }) => 5,
            Some(Op::Reduce { .. } | Op::Scan(_)) => 1,
            _ => 0,
        };
        let flops = sizes.shape(&self.shape)?.elements().saturating_mul(own.saturating_add(steps));

        let bytes = |operand: &Operand| -> Result<u64> {
            let layout = operand.bind(sizes)?;
            let distinct = layout.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size });
            Ok(distinct.fold(operand.dtype.bytes(), usize::saturating_mul) as u64)
        };
        let mut touched: Vec<&Operand> = self.reads().chain(&self.outputs).collect();
        if let Some(Op::Gather { .. }) = self.op {
            // It reads as much of its table as it writes.
            touched[0] = &self.outputs[0];
        }
        Ok((flops as u64, touched.into_iter().map(bytes).sum::<Result<u64>>()?))
    }
}
