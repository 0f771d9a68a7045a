//! Hands a kernel to the matmul or convolution that alone reads it, as its prologue.

use ferrule_graph::{BinaryOp, DType, Instr, Op, Size, UnaryOp};

use super::operand::{channels_last, row_major};
use super::{Kernel, Schedule, Storage};

/// The most steps in a prologue, and the most operands. A tiled kernel may repeat them for each tile.
const MAX_STEPS: usize = 4;
const MAX_OPERANDS: usize = 3;

impl Schedule {
    /// Also makes prologues of norms and of any maps without loops, where a matmul with weights may be a GEMV.
    /// That is for a device on which a kernel launch costs more than repeating such work in each workgroup.
    pub fn with_row_prologues(mut self) -> Self {
        attach_where(&mut self, feeds_gemv);
        self.finished()
    }

    /// Lets a convolution read an image with gaps between its pixels, such as some channels of a wider one, in place of a
    /// dense copy that is its prologue.
    pub fn with_strided_images(mut self) -> Self {
        for kernel in self.kernels.iter_mut().filter(|kernel| matches!(kernel.op, Some(Op::Conv { .. }))) {
            let is_needless = |copy: &mut Box<Kernel>| {
                copy.is_copy() && copy.outputs[0] == kernel.inputs[0] && copy.operands[0].strides[1] == 1
            };
            if let Some(mut copy) = kernel.prologue.take_if(is_needless) {
                kernel.inputs[0] = copy.operands.remove(0);
            }
        }
        self.finished()
    }
}

pub(super) fn attach(schedule: &mut Schedule) {
    attach_where(schedule, |_, map, kernel| {
        matches!(kernel.op, Some(Op::MatMul | Op::Conv { .. })) && kernel.inputs[0].dtype == DType::F32 && is_cheap(map)
    });
}

/// `suits` is asked about a prologue and its kernel.
fn attach_where(schedule: &mut Schedule, suits: fn(&Schedule, &Kernel, &Kernel) -> bool) {
    let mut uses = vec![0; schedule.buffers.len()];
    let mut writers = vec![0; schedule.buffers.len()];
    for (position, kernel) in schedule.kernels.iter().enumerate() {
        for operand in kernel.touches() {
            uses[operand.buffer] += 1;
        }
        for output in &kernel.outputs {
            writers[output.buffer] = position;
        }
    }
    let mut kernels: Vec<Option<Kernel>> = std::mem::take(&mut schedule.kernels).into_iter().map(Some).collect();
    for position in 0..kernels.len() {
        let Some(buffer) = kernels[position].as_ref().and_then(|kernel| dense_input(kernel, schedule)) else {
            continue;
        };
        let pair = kernels[writers[buffer]].as_ref().zip(kernels[position].as_ref());
        let is_wanted = uses[buffer] == 2 && pair.is_some_and(|(map, kernel)| suits(schedule, map, kernel));
        let map = kernels[writers[buffer]].take_if(|_| is_wanted);
        if let (Some(map), Some(kernel)) = (map, &mut kernels[position]) {
            kernel.info = kernel.info.joined(&map.info, "of");
            kernel.prologue = Some(Box::new(map));
        }
    }
    schedule.kernels = kernels.into_iter().flatten().collect();
}

/// The scratch buffer that is, element for element, the first input of a matmul or a convolution without a prologue.
fn dense_input(kernel: &Kernel, schedule: &Schedule) -> Option<usize> {
    if kernel.prologue.is_some() {
        return None;
    }
    let input = kernel.inputs.first()?;
    let order = match kernel.op.as_ref()? {
        Op::MatMul | Op::QuantizedMatMul { .. } => row_major(input.shape.rank()),
        Op::Conv { .. } => channels_last(input.shape.rank()),
        _ => return None,
    };
    let buffer = &schedule.buffers[input.buffer];
    let fills_buffer = input.offset == 0 && input.is_dense_in(&order) && buffer.len == Size::product(&input.shape);
    (fills_buffer && matches!(buffer.storage, Storage::Scratch)).then_some(input.buffer)
}

fn feeds_gemv(schedule: &Schedule, first: &Kernel, kernel: &Kernel) -> bool {
    let left = &kernel.inputs[0];
    let weights = &schedule.buffers[kernel.inputs[1].buffer];
    let may_be_one_row = left.shape.iter().rev().skip(1).all(|size| size.known().is_none_or(|size| size == 1));
    let has_rows = match first.op {
        Some(Op::Norm { .. }) => first.shape.last() == left.shape.last(),
        _ => first.op.is_none() && !first.program.has_loops(),
    };
    matches!(kernel.op, Some(Op::MatMul | Op::QuantizedMatMul { .. }))
        && matches!(left.dtype, DType::F32 | DType::F16)
        && weights.is_weight()
        && may_be_one_row
        && has_rows
        && first.outputs.len() == 1
}

fn is_cheap(map: &Kernel) -> bool {
    use BinaryOp::{Add, Less, Max, Min, Mul, Sub};
    let steps = || map.program.instrs().map(|(instr, _)| instr).filter(|instr| instr.reads().next().is_some());
    let is_simple = |instr: &Instr| match instr {
        Instr::Binary(op, ..) => matches!(op, Add | Sub | Mul | Min | Max | Less),
        Instr::Unary(op, _) => matches!(op, UnaryOp::Neg | UnaryOp::Abs),
        _ => matches!(instr, Instr::Cast(_) | Instr::Select(..)),
    };
    let is_small = steps().count() <= MAX_STEPS && map.operands.len() <= MAX_OPERANDS;
    map.op.is_none() && map.outputs.len() == 1 && is_small && steps().all(is_simple)
}
