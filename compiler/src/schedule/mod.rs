//! Fusion, layouts and memory plans: the part of compiling that backends share.
//!
//! A [`Schedule`] is a graph as a list of [`Kernel`]s that read and write [`Buffer`]s. Views have become the
//! strides of [`Operand`]s, padding and concatenation have become maps that write into parts of a buffer, and each
//! chain of maps has become one program, which is the epilogue of the operation before it where the backend allows. Scales have
//! gone into weights, and matmuls of one value with several weights have become one.
//!
//! A kernel's operation is one that the backend has said it supports, so new operations never reach an old backend.
//! Which nodes share a kernel, and where values lie within the rules of [`Kernel`], may change in any release.
//!
//! ```
//! use ferrule_graph::{Builder, DType, Op};
//! use ferrule_compiler::schedule::Schedule;
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, [8, 16])?;
//! let w = g.input("w", DType::F32, [4, 16])?;
//! g.output("y", (x.matmul(w.transpose(0, 1)?)? + 1.0)?.relu()?)?;
//!
//! let schedule = Schedule::new(&g.finish(), true, |node| *node.op() == Op::MatMul)?;
//! assert_eq!(schedule.kernels.len(), 1);
//! assert_eq!(schedule.kernels[0].info.name, "MatMul+Add+Max");
//! # Ok::<(), ferrule_graph::Error>(())
//! ```

mod destination;
mod exactness;
mod fuse;
mod in_place;
mod info;
mod isolate;
mod kernel;
mod lower;
mod memory;
mod operand;
mod placement;
mod prologue;
mod rounding;
mod steps;
mod updates;

use std::fmt;
use std::ops::Range;

use crate::passes::{PREPARING, weights};
use ferrule_graph::{Bindings, DType, Error, Graph, Node, Op, Shape, Size, Tensor, interpret};

pub use info::KernelInfo;
pub use isolate::fused_subgraphs;
pub use kernel::Kernel;
pub use memory::MemoryPlan;
pub use operand::Operand;
pub use updates::{Growth, Updates};

use ferrule_graph::Result;

/// A graph as kernels over buffers, with sizes still symbolic.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Schedule {
    /// All memory that kernels touch. Each input and each output of the graph has one buffer of its own, which
    /// holds it dense and row-major.
    pub buffers: Vec<Buffer>,
    /// The kernels, in an order in which they can run.
    pub kernels: Vec<Kernel>,
    /// The type and the shape of each input of the graph.
    pub inputs: Vec<(DType, Shape<Size>)>,
    /// Those of each output.
    pub outputs: Vec<(DType, Shape<Size>)>,
    /// The outputs that can be updated in place. Only [`with_updates`](Self::with_updates) finds any.
    pub updates: Vec<Updates>,
    steps: Vec<Range<usize>>,
    duplicates: Vec<usize>,
    port_uses: in_place::PortUses,
}

impl Schedule {
    /// Schedules `graph`. `takes_epilogue` is asked about `MatMul` and composite nodes: whether the backend's
    /// kernel for the node can apply a program to each element before it stores it. Without `fuse`, each node is a
    /// kernel of its own and weights stay as they are, which helps to find a fault.
    pub fn new(graph: &Graph, fuse: bool, takes_epilogue: impl Fn(Node<'_>) -> bool) -> Result<Self> {
        Self::build(graph, fuse, &takes_epilogue, false)
    }

    /// Like [`new`](Self::new), but a KV cache, or any other output that is an input with a part appended or replaced,
    /// can be updated in place.
    ///
    /// The schedule has further symbols, which the runtime binds if the executable hands it the [`Updates`]. In turn
    /// the plan must write an output into the buffer of the input that it [overwrites](Self::overwrites) whenever a
    /// call offers that.
    pub fn with_updates(graph: &Graph, fuse: bool, takes_epilogue: impl Fn(Node<'_>) -> bool) -> Result<Self> {
        Self::build(graph, fuse, &takes_epilogue, true)
    }

    fn build(graph: &Graph, fuse: bool, takes_epilogue: &dyn Fn(Node<'_>) -> bool, updates: bool) -> Result<Self> {
        let graph = prepared(graph, fuse)?;
        let is_weight = weights(&graph);
        let groups = fuse::fuse(&graph, &is_weight, fuse.then_some(takes_epilogue));
        let mut schedule = lower::lower(&graph, &is_weight, &groups, updates);
        if fuse {
            prologue::attach(&mut schedule);
        }
        Ok(schedule.finished())
    }

    fn finished(mut self) -> Self {
        for (position, kernel) in self.kernels.iter_mut().enumerate() {
            kernel.info.position = position;
        }
        self.steps = steps::steps(&self.kernels);
        self.duplicates = steps::duplicates(&self);
        self.port_uses = in_place::PortUses::of(&self);
        self
    }

    /// The kernels, cut into runs whose members may run at once: several independent maps, or one other kernel.
    /// A device on which a launch is expensive runs each in one.
    pub fn steps(&self) -> &[Range<usize>] {
        &self.steps
    }

    /// The position of the first kernel that does the same as the one at `position`, only in other buffers of the same
    /// sizes, which are constant where its own are. A model's layers repeat, so a backend that binds only the kernels
    /// which are no duplicates binds a few dozen instead of hundreds.
    pub fn duplicate_of(&self, position: usize) -> usize {
        self.duplicates[position]
    }

    /// Has every quantised matmul keep its input as it is, whatever the model allows.
    pub fn forbid_rounding(&mut self) {
        for kernel in &mut self.kernels {
            if let Some(Op::QuantizedMatMul { may_round, .. }) = &mut kernel.op {
                *may_round = false;
            }
        }
    }

    /// The contents of the parts of a quantised matmul that [has panels](Node::has_panels).
    pub fn weight_parts(&self, kernel: &Kernel) -> Result<Vec<Tensor>> {
        let contents = |part: &Operand| {
            let weight = self.buffers[part.buffer].weight()?;
            let weight = weight.ok_or_else(|| Error::Unsupported(format!("{part} is no constant")))?;
            Ok(weight.select(&part.bind(&Bindings::default())?)?)
        };
        kernel.weight_parts().iter().map(contents).collect()
    }

    /// Keeps the weights in the buffers that are `wanted` as `Constant`s that depend on no file, and frees all others,
    /// which become empty.
    pub fn retain_weights(&mut self, wanted: impl Fn(usize) -> bool) -> Result<()> {
        for (index, buffer) in self.buffers.iter_mut().enumerate().filter(|(_, buffer)| buffer.is_weight()) {
            let kept = if wanted(index) { buffer.weight()? } else { None };
            buffer.storage = Storage::Constant(match kept {
                Some(weight) => weight.detached()?,
                None => Tensor::vector::<u8>(Vec::new()),
            });
        }
        Ok(())
    }
}

/// The graph with its weights reworked.
fn prepared(graph: &Graph, fuse: bool) -> Result<Graph> {
    let mut graph = graph.clone();
    if fuse {
        for pass in PREPARING {
            graph = (pass.run)(&graph)?;
        }
    }
    Ok(graph)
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

impl Buffer {
    /// Whether it is the same in every call.
    pub fn is_weight(&self) -> bool {
        matches!(self.storage, Storage::Constant(_) | Storage::Derived(_))
    }

    /// Its contents, if it is a weight. A derived one is computed in each call of this.
    pub fn weight(&self) -> Result<Option<Tensor>> {
        Ok(match &self.storage {
            Storage::Constant(tensor) => Some(tensor.clone()),
            Storage::Derived(graph) => {
                let weight = interpret(graph, &[])?.pop();
                graph.evict();
                weight
            }
            _ => None,
        })
    }
}

/// Who owns a [`Buffer`]. A backend must place every kind, so there will be no other.
#[derive(Clone, Debug)]
pub enum Storage {
    /// The graph's input at this position. It is only read.
    Input(usize),
    /// The graph's output at this position. Later kernels may read it too.
    Output(usize),
    /// A weight. It is only read.
    Constant(Tensor),
    /// A weight that is the output of this graph, which has no inputs. See [`Buffer::weight`].
    Derived(Box<Graph>),
    /// An intermediate value, which a [`MemoryPlan`] places.
    Scratch,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kernel in self.kernels.iter().flat_map(Kernel::parts) {
            writeln!(f, "{}: {}", kernel.info.name, kernel.program)?;
            for (role, operands) in
                [("input", &kernel.inputs), ("operand", &kernel.operands), ("output", &kernel.outputs)]
            {
                for operand in operands.iter() {
                    writeln!(f, "    {role} {operand}")?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
