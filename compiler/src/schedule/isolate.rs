//! Single kernels taken out of their model, for dumps and for checking tuned candidates.

use ferrule_graph::Result;
use ferrule_graph::{Bindings, DType, Graph, Node, Op, Shape, Size, Tensor, Value};

use super::KernelInfo;
use super::fuse::fuse;
use super::lower::info;
use super::{Buffer, Operand, Schedule, Storage, prepared};
use crate::passes::weights;

/// Each fused group of `graph` that computes something, as a graph of its own with its weights. Those share the
/// symbols of `graph`, and each of their sizes follows from its bindings.
pub fn fused_subgraphs(graph: &Graph) -> Result<Vec<(KernelInfo, Graph)>> {
    let graph = prepared(graph, true)?;
    let is_weight = weights(&graph);
    let is_fixed = |node: &Node<'_>| {
        is_weight[node.index()] || (matches!(node.op(), Op::View(_)) && is_weight[node.input(0).index()])
    };
    let groups = fuse(&graph, &is_weight, Some(&|_| true));
    let computes = |node: Node<'_>| {
        !is_weight[node.index()] && !matches!(node.op(), Op::Input | Op::View(_)) && !node.op().is_control_flow()
    };
    let subgraphs = groups.iter().filter(|group| computes(group.nodes[0])).map(|group| {
        let read = group.nodes.iter().flat_map(|node| node.inputs()).filter(|input| !group.nodes.contains(input));
        let mut inputs: Vec<Value> = read.filter(|input| !is_fixed(input)).map(Node::value).collect();
        inputs.sort_unstable();
        inputs.dedup();
        (
            info(&group.nodes),
            graph.subgraph(&inputs, &group.outputs.iter().map(|node| node.value()).collect::<Vec<_>>()),
        )
    });
    Ok(subgraphs.collect())
}

impl Schedule {
    /// One kernel with its operands laid out as they are here, and its inputs. `fill` makes the contents of all
    /// that it reads, and maps copy what it writes to the outputs.
    pub fn isolate(
        &self,
        position: usize,
        sizes: &Bindings,
        mut fill: impl FnMut(DType, usize) -> Result<Tensor>,
    ) -> Result<(Self, Vec<Tensor>)> {
        let mut alone = Self::default();
        let mut inputs = Vec::new();
        let mut kernel = self.kernels[position].clone();
        let written: Vec<usize> = kernel.parts().flat_map(|part| &part.outputs).map(|output| output.buffer).collect();
        let mut old: Vec<_> = kernel.touches().map(|operand| operand.buffer).collect();
        old.sort_unstable();
        old.dedup();
        for &buffer in &old {
            let Buffer { storage, dtype, len } = &self.buffers[buffer];
            let storage = match storage {
                _ if written.contains(&buffer) => Storage::Scratch,
                Storage::Constant(_) | Storage::Derived(_) => Storage::Constant(fill(*dtype, sizes.size(len)?)?),
                _ => {
                    inputs.push(fill(*dtype, sizes.size(len)?)?);
                    alone.inputs.push((*dtype, Shape::<Size>::from([len.clone()])));
                    Storage::Input(inputs.len() - 1)
                }
            };
            alone.buffers.push(Buffer { storage, dtype: *dtype, len: len.clone() });
        }
        kernel.renumber(&|buffer| old.partition_point(|&other| other < buffer));
        alone.kernels.push(kernel.clone());
        for result in kernel.outputs {
            let dtype = result.dtype;
            let len = Size::product(&result.shape);
            let output = Operand::dense(alone.buffers.len(), dtype, &result.shape, &result.order());
            alone.buffers.push(Buffer { storage: Storage::Output(alone.outputs.len()), dtype, len: len.clone() });
            alone.outputs.push((dtype, [len].into()));
            alone.kernels.push(super::Kernel::copy(result, output, kernel.info.origins.clone()));
        }
        Ok((alone.finished(), inputs))
    }
}
