//! The unit of work in a schedule.

use ferrule_graph::{Instr, Op, Origin, Program, Shape, Size};

use super::KernelInfo;
use super::Operand;

/// An operation, a scalar program, or both, run as one step.
///
/// | `op` | `inputs` | `program` | `outputs` |
/// | --- | --- | --- | --- |
/// | none | none | the whole work | any strides |
/// | `MatMul` | any strides | epilogue | any strides, but 1 on the last axis |
/// | `Attention` | any strides, but 1 on the last axis; then any slots, dense; then what its scores read, broadcast | epilogue | as `MatMul` |
/// | `Conv` | dense channels-last, unless [asked otherwise](super::Schedule::with_strided_images); weights with any strides | epilogue | any strides, but 1 on axis 1 |
/// | `Pool`, `GroupNorm` | dense channels-last | epilogue | as `Conv` |
/// | `Softmax`, `Norm`, `QuantizedMatMul` | dense | epilogue | dense |
/// | `Reduce` | none | prologue, whose one output is folded | any strides, with size 1 on the folded axes |
/// | `Scan`, `Sort` | dense | none | dense |
/// | `Gather` | data and indices, dense | none | dense |
/// | `Custom` | dense | none | dense |
/// | `Scatter` | indices, dense; updates, dense, but for a scatter along axis 1 with any strides on the first two axes | none | dense; it already holds the data, and is updated in place |
///
/// "Dense" is row-major without gaps, from any offset; "channels-last" is that with axis 1 moved to the end. The
/// stride of an axis of size 1 means nothing. All outputs of a kernel have the same shape and strides, and share no
/// element with each other or with anything that it reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// The operation, if the kernel is more than a map.
    pub op: Option<Op>,
    /// For a `MatMul` or a `Conv` in `F32`, a cheap map whose one output is the whole buffer of the first input, which
    /// is then dense. Nothing else reads that buffer, so a backend may run the map first or as it reads the input.
    pub prologue: Option<Box<Kernel>>,
    /// What the operation reads.
    pub inputs: Vec<Operand>,
    /// Gives one value for each output. An epilogue reads the operation's result as
    /// [`Produced`](Instr::Produced), and a kernel that has none has the program that only does that.
    pub program: Program,
    /// What the program reads, each broadcast to `shape`.
    pub operands: Vec<Operand>,
    /// The dense vectors in which it [looks values up](Instr::Load). Only a plain map has a program with loops.
    pub tables: Vec<Operand>,
    /// The shape that the program runs over: that of the outputs, or for `Reduce` that of what is folded.
    pub shape: Shape<Size>,
    /// Where the results go.
    pub outputs: Vec<Operand>,
    /// For a `Conv`, whether its weights or its readers rely on exact zeros, signs or whole numbers, which an algorithm
    /// such as Winograd's does not keep.
    pub needs_plain_sums: bool,
    /// Its name and source nodes.
    pub info: KernelInfo,
}

impl Kernel {
    /// A program with one output, and no operation.
    pub(super) fn map(program: Program, operands: Vec<Operand>, output: Operand, info: KernelInfo) -> Self {
        let shape = output.shape.clone();
        Self {
            op: None,
            prologue: None,
            inputs: Vec::new(),
            program,
            operands,
            tables: Vec::new(),
            shape,
            outputs: vec![output],
            needs_plain_sums: false,
            info,
        }
    }

    pub(super) fn copy(from: Operand, to: Operand, origins: Vec<Origin>) -> Self {
        let from = Operand { shape: to.shape.clone(), ..from };
        Self::map(Program::single(Instr::Operand(0), from.dtype), vec![from], to, KernelInfo::new("Copy", origins))
    }

    /// Whether it only copies its one operand to its one output. A backend must run copies of every element type,
    /// since a graph's output may be a constant, which no backend is asked about.
    pub fn is_copy(&self) -> bool {
        let [output] = self.program.outputs() else { return false };
        self.op.is_none() && self.operands.len() == 1 && *self.program.instr(*output) == Instr::Operand(0)
    }

    /// Everything that the kernel itself reads: its inputs, then its program's operands and tables.
    pub fn reads(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.operands).chain(&self.tables)
    }

    /// For a quantised matmul, the inputs that are its weights' parts.
    pub fn weight_parts(&self) -> &[Operand] {
        &self.inputs[self.op.as_ref().map_or(0..0, |op| op.weight_parts(self.inputs.len()))]
    }

    /// The kernel, and then its prologue if it has one.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.prologue.as_deref())
    }

    /// What each of its [parts](Self::parts) in turn reads and writes.
    pub fn touches(&self) -> impl Iterator<Item = &Operand> {
        self.parts().flat_map(|part| part.reads().chain(&part.outputs))
    }

    pub(super) fn renumber(&mut self, new: &dyn Fn(usize) -> usize) {
        let operands =
            self.inputs.iter_mut().chain(&mut self.operands).chain(&mut self.tables).chain(&mut self.outputs);
        for operand in operands {
            operand.buffer = new(operand.buffer);
        }
        if let Some(prologue) = &mut self.prologue {
            prologue.renumber(new);
        }
    }
}
