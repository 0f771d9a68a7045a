//! Fusion, layouts and memory plans: the part of compiling that backends share.
//!
//! A [`Schedule`] is a graph as a list of [`Kernel`]s that read and write [`Buffer`]s. Views have become the
//! strides of [`Operand`]s, padding and concatenation have become maps that write into parts of a buffer, and each
//! chain of maps has become one program, carried by the operation before it where the backend allows.
//!
//! ```
//! use ferrule_runtime::graph::{Builder, DType, Op};
//! use ferrule_runtime::schedule::Schedule;
//!
//! let g = Builder::new();
//! let (x, w) = (g.input("x", DType::F32, [8, 16])?, g.input("w", DType::F32, [4, 16])?);
//! g.output("y", (x.matmul(w.transpose(0, 1)?)? + 1.0)?.relu()?)?;
//!
//! let schedule = Schedule::new(&g.finish(), |node| *node.op() == Op::MatMul);
//! assert_eq!(schedule.kernels.len(), 1);
//! assert_eq!(schedule.kernels[0].info.name, "MatMul+Add+Max");
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod cost;
mod fuse;
mod lower;
mod memory;
mod operand;

use std::collections::HashMap;
use std::fmt;

use ferrule_graph::{DType, Graph, Node, Op, Program, Size, Tensor};

pub use memory::MemoryPlan;
pub use operand::Operand;

use crate::KernelInfo;

/// A graph as kernels over buffers, with sizes still symbolic.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Schedule {
    /// All memory that kernels touch. Each input and each output of the graph has one buffer of its own, which
    /// holds it dense and row-major.
    pub buffers: Vec<Buffer>,
    /// The kernels, in an order in which they can run.
    pub kernels: Vec<Kernel>,
    twins: Vec<usize>,
}

impl Schedule {
    /// Schedules `graph`. `carries_epilogue` is asked about `MatMul` and composite nodes: whether the backend's
    /// kernel for the node can apply a program to each element before it stores it.
    pub fn new(graph: &Graph, carries_epilogue: impl Fn(Node<'_>) -> bool) -> Self {
        let mut schedule = lower::lower(graph, &fuse::fuse(graph, &carries_epilogue));
        schedule.twins = schedule.find_twins();
        schedule
    }

    /// The position of the first kernel that does the same as the one at `step`, only in other buffers of the same
    /// sizes, which are constant where its own are. A model's layers repeat, so a backend that binds only the kernels
    /// which are their own twins binds a few dozen instead of hundreds.
    pub fn twin(&self, step: usize) -> usize {
        self.twins[step]
    }

    fn find_twins(&self) -> Vec<usize> {
        let form = |operands: &[Operand]| -> Vec<_> {
            let form = |operand: &Operand| {
                let Buffer { storage, len, .. } = &self.buffers[operand.buffer];
                (Operand { buffer: 0, ..operand.clone() }, len, matches!(storage, Storage::Constant(_)))
            };
            operands.iter().map(form).collect()
        };
        let mut firsts = HashMap::new();
        let mut twins = Vec::with_capacity(self.kernels.len());
        for Kernel { op, program, shape, inputs, operands, outputs, .. } in &self.kernels {
            let work = (op, program, shape, form(inputs), form(operands), form(outputs));
            twins.push(*firsts.entry(work).or_insert(twins.len()));
        }
        twins
    }
}

/// A flat array of elements.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Buffer {
    /// Who owns the memory.
    pub storage: Storage,
    /// The element type.
    pub dtype: DType,
    /// The number of elements.
    pub len: Size,
}

/// Who owns a [`Buffer`].
#[derive(Clone, Debug)]
pub enum Storage {
    /// The graph's input at this position. It is only read.
    Input(usize),
    /// The graph's output at this position. Later kernels may read it too.
    Output(usize),
    /// A weight. It is only read.
    Constant(Tensor),
    /// An intermediate value, which a [`MemoryPlan`] places.
    Scratch,
}

/// An operation, a scalar program, or both, run as one step.
///
/// | `op` | `inputs` | `program` | `outputs` |
/// | --- | --- | --- | --- |
/// | none | none | the whole work | any strides |
/// | `MatMul` | any strides | epilogue | any strides, but 1 on the last axis |
/// | `Conv` | dense channels-last; weights with any strides | epilogue | dense channels-last |
/// | `Pool` | dense channels-last | epilogue | dense channels-last |
/// | `Softmax`, `Norm`, `PackedMatMul` | dense | epilogue | dense |
/// | `Reduce` | none | prologue, whose one output is folded | any strides, with size 1 on the folded axes |
/// | `Scan`, `Sort` | dense | none | dense |
/// | `Gather` | data and indices, dense | none | dense |
/// | `Scatter` | indices and updates, dense | none | dense; it already holds the data, and is updated in place |
///
/// "Dense" is row-major without gaps, from any offset; "channels-last" is that with axis 1 moved to the end. The
/// stride of an axis of size 1 means nothing. All outputs of a kernel have the same shape and strides, and share no
/// element with each other or with anything that it reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// The operation, if the kernel is more than a map.
    pub op: Option<Op>,
    /// What the operation reads.
    pub inputs: Vec<Operand>,
    /// Gives one value for each output. An epilogue reads the operation's result as
    /// [`Produced`](ferrule_graph::Instr::Produced), and a kernel that has none has the program that only does that.
    pub program: Program,
    /// What the program reads, each broadcast to `shape`.
    pub operands: Vec<Operand>,
    /// The shape that the program runs over: that of the outputs, or for `Reduce` that of what is folded.
    pub shape: ferrule_graph::Shape<Size>,
    /// Where the results go.
    pub outputs: Vec<Operand>,
    /// Its name and source nodes.
    pub info: KernelInfo,
}

impl Kernel {
    /// Everything that the kernel reads: its inputs, then its program's operands.
    pub fn reads(&self) -> impl Iterator<Item = &Operand> {
        self.inputs.iter().chain(&self.operands)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kernel in &self.kernels {
            writeln!(f, "{}: {}", kernel.info.name, kernel.program)?;
            for (role, operands) in
                [("input", &kernel.inputs), ("operand", &kernel.operands), ("output", &kernel.outputs)]
            {
                operands.iter().try_for_each(|operand| writeln!(f, "    {role} {operand}"))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
