//! In-place updates: which outputs may take the memory of an input.

use ferrule_graph::Instr;

use super::{Kernel, Operand, Schedule, Storage};

/// The last step that reads each input and the first that writes each output, each with its buffer.
#[derive(Clone, Debug, Default)]
pub(super) struct PortUses {
    last_reads: Vec<Option<(usize, usize)>>,
    first_writes: Vec<Option<(usize, usize)>>,
}

impl PortUses {
    pub(super) fn of(schedule: &Schedule) -> Self {
        let mut last_reads = vec![None; schedule.inputs.len()];
        let mut first_writes = vec![None; schedule.outputs.len()];
        for (step, kernels) in schedule.steps.iter().enumerate() {
            for &Operand { buffer, .. } in schedule.kernels[kernels.clone()].iter().flat_map(Kernel::touches) {
                match schedule.buffers[buffer].storage {
                    Storage::Input(input) => last_reads[input] = Some((step, buffer)),
                    Storage::Output(output) => first_writes[output] = first_writes[output].or(Some((step, buffer))),
                    _ => {}
                }
            }
        }
        Self { last_reads, first_writes }
    }
}

impl Schedule {
    /// If an output may lie in the memory of an input, the first of the [steps](Self::steps) that then changes it.
    ///
    /// It may where nothing reads the input after that step, and in it only a map that writes each element just where
    /// it has read it. A backend that does this must load all operands of an element before it stores any result.
    ///
    /// So may each of the [`updates`](Self::updates). One that only appends changes nothing that the input holds, and
    /// gives the number of steps.
    pub fn overwrites(&self, output: usize, input: usize) -> Option<usize> {
        if let Some(updates) = self.updates.iter().find(|updates| updates.ports.contains(&(input, output))) {
            let first_write = self.port_uses.first_writes[output].filter(|_| updates.growth.is_none());
            return Some(first_write.map_or(self.steps.len(), |(step, _)| step));
        }
        if self.inputs.get(input)? != self.outputs.get(output)? {
            return None;
        }
        let (step, written) = self.port_uses.first_writes[output]?;
        let Some((last, read)) = self.port_uses.last_reads[input].filter(|(last, _)| *last >= step) else {
            return Some(step);
        };
        let is_harmless = |kernel: &Kernel| {
            let mut reads = kernel.touches().filter(|operand| operand.buffer == read).peekable();
            reads.peek().is_none()
                || (updates_elements(kernel, read) && reads.all(|own| writes_there(kernel, written, own)))
        };
        (last == step && self.kernels[self.steps[step].clone()].iter().all(is_harmless)).then_some(step)
    }
}

/// Whether a kernel is a map that reads `buffer` element by element, and computes all that it writes.
fn updates_elements(kernel: &Kernel, buffer: usize) -> bool {
    let program = &kernel.program;
    let hands_on = program.outputs().iter().any(|&output| matches!(program.instr(output), Instr::Operand(_)));
    kernel.op.is_none() && kernel.tables.iter().all(|table| table.buffer != buffer) && !hands_on
}

fn writes_there(kernel: &Kernel, buffer: usize, read: &Operand) -> bool {
    let agree = |output: &Operand| {
        (0..read.shape.rank()).all(|axis| read.shape[axis] == 1 || read.strides[axis] == output.strides[axis])
    };
    kernel.outputs.iter().any(|output| output.buffer == buffer && output.offset == read.offset && agree(output))
}
