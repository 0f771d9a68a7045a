//! The cost model: the least work that a node or a kernel stands for.
//!
//! Profiles divide it by a kernel's time, and pipeline parallelism balances its stages by it. A multiply-add counts
//! as two floating-point operations (FLOPs), and the count is that of the textbook algorithm, not of Winograd's.

use ferrule_graph::{Bindings, Node, Op, Result, Size};

use crate::schedule::{Kernel, Operand};

/// The FLOPs of a softmax or a norm, for each element.
const ROW_FLOPS: usize = 5;

/// The FLOPs of a matmul, a convolution or an attention. Any other node counts as zero.
///
/// ```
/// use ferrule_graph::{Builder, DType};
///
/// let g = Builder::new();
/// g.output("y", g.input("a", DType::F32, [3, 4])?.matmul(g.input("b", DType::F32, [4, 5])?)?)?;
/// let graph = g.finish();
/// let matmul = graph.nodes().last().unwrap();
/// assert_eq!(ferrule_compiler::cost::flops(matmul), 2 * 3 * 4 * 5);
/// # Ok::<(), ferrule_graph::Error>(())
/// ```
pub fn flops(node: Node<'_>) -> Size {
    let inputs: Vec<&[Size]> = node.inputs().map(|input| &input.shape()[..]).collect();
    node.op().multiply_adds(&inputs, node.shape()) * 2
}

/// Whether a node does many FLOPs for each element of its result.
pub fn is_compute_heavy(node: Node<'_>) -> bool {
    matches!(node.op(), Op::MatMul | Op::Conv { .. } | Op::QuantizedMatMul { .. } | Op::Attention { .. })
}

/// The bytes of a constant. Any other node counts as zero.
pub fn weight_bytes(node: Node<'_>) -> f64 {
    if let Op::Constant(tensor) = node.op() { tensor.bytes().len() as f64 } else { 0.0 }
}

impl Kernel {
    /// Its FLOPs, and the bytes of the distinct elements that it reads and writes.
    pub fn cost(&self, sizes: &Bindings) -> Result<(u64, u64)> {
        Ok((self.flops(sizes)?, self.memory_traffic(sizes)?))
    }

    fn flops(&self, sizes: &Bindings) -> Result<u64> {
        let instrs = self.program.instrs().filter(|(instr, _)| instr.reads().next().is_some()).count();
        // As if each instruction were in the innermost loop.
        let program = instrs.saturating_mul(sizes.size(&self.program.loop_iterations())?.max(1));
        let operation = match &self.op {
            Some(Op::Pool { windows, .. }) => windows.iter().fold(1, |taps: usize, w| taps.saturating_mul(w.size)),
            Some(Op::Softmax | Op::Norm { .. } | Op::GroupNorm { .. }) => ROW_FLOPS,
            Some(Op::Reduce { .. } | Op::Scan(_)) => 1,
            _ => 0,
        };
        let elementwise = sizes.shape(&self.shape)?.elements().saturating_mul(operation.saturating_add(program));
        let Some(op) = &self.op else { return Ok(elementwise as u64) };
        let inputs: Vec<&[Size]> = self.inputs.iter().map(|input| &input.shape[..]).collect();
        // A count that overflows saturates, as the others do.
        let multiply_adds = sizes.size(&op.multiply_adds(&inputs, &self.shape)).unwrap_or(usize::MAX);
        Ok(elementwise.saturating_add(multiply_adds.saturating_mul(2)) as u64)
    }

    fn memory_traffic(&self, sizes: &Bindings) -> Result<u64> {
        let mut operands: Vec<&Operand> = self.reads().chain(&self.outputs).collect();
        if let Some(Op::Gather { .. }) = self.op {
            // It reads as much of its table as it writes.
            operands[0] = &self.outputs[0];
        }
        if let Some(Op::Scatter { .. }) = self.op {
            // It writes only as much as its updates.
            operands[2] = &self.inputs[1];
        }
        let mut bytes = Vec::new();
        for operand in operands {
            let layout = operand.bind(sizes)?;
            let distinct = layout.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size });
            bytes.push(distinct.fold(operand.dtype.bytes(), usize::saturating_mul) as u64);
        }
        // These read only the experts that are chosen, or the slots that are named.
        let (looked_up, wanted, all) = match &self.op {
            Some(op @ Op::QuantizedMatMul { experts: Some(count), .. }) => {
                let rows = Size::product(&self.shape[..self.shape.rank() - 1]);
                (op.weight_parts(self.inputs.len()), sizes.size(&rows)?.min(*count), *count)
            }
            Some(Op::Attention { has_slots: true, .. }) => {
                (1..3, sizes.size(&Size::product(&self.inputs[3].shape))?, sizes.size(&self.inputs[1].shape[2])?)
            }
            _ => (0..0, 1, 1),
        };
        for bytes in &mut bytes[looked_up] {
            *bytes = (*bytes / all.max(1) as u64).saturating_mul(wanted as u64);
        }
        Ok(bytes.iter().sum())
    }
}
