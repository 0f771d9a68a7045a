//! Graphs as readable text.

use std::fmt;

use crate::{Bindings, Graph, Node, Op, Shape, Size, Type, View, Window};

/// The alternate form, `{:#}`, adds the source nodes that each node stands for.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, node) in self.inputs() {
            writeln!(f, "input {name:?} = %{}: {}", node.index(), node.ty())?;
        }
        for guard in &self.guards {
            writeln!(f, "assume {guard}")?;
        }
        for node in self.nodes().filter(|node| *node.op() != Op::Input) {
            let origins = || node.origins().iter().map(|own| own.name().escape_debug().to_string()).collect::<Vec<_>>();
            if f.alternate() { writeln!(f, "{node}  # {}", origins().join(", ")) } else { writeln!(f, "{node}") }?;
        }
        for (name, node) in self.outputs() {
            writeln!(f, "output {name:?} = %{}", node.index())?;
        }
        Ok(())
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<String> = self.inputs().map(|input| format!("%{}", input.index())).collect();
        write!(f, "%{}: {} = {}({})", self.index(), self.ty(), self.op().name(), inputs.join(", "))?;
        match self.op() {
            Op::Constant(tensor) => write!(f, " {tensor:?}"),
            Op::Map(program) | Op::Formula { program, .. } => write!(f, " {program}"),
            Op::View(View::Permute(order)) => write!(f, " order {order:?}"),
            Op::View(View::Slice { axis, start, step }) => write!(f, " axis {axis} from {start} step {step}"),
            Op::Pad { before, value } => write!(f, " before {before:?} with {value}"),
            Op::Concat { axis } | Op::Gather { axis } => write!(f, " axis {axis}"),
            Op::Reduce { axes, .. } => write!(f, " axes {axes:?}"),
            Op::Scan(op) => write!(f, " {op:?}"),
            Op::Sort { descending } => write!(f, " descending {descending}"),
            Op::Scatter { axis, combine } => write!(f, " axis {axis} combine {combine:?}"),
            Op::Conv { windows, groups } => write!(f, " {} groups {groups}", Shape::from(&windows[..])),
            Op::Pool { windows, .. } => write!(f, " {}", Shape::from(&windows[..])),
            Op::GroupNorm { groups, epsilon } => write!(f, " groups {groups} epsilon {epsilon}"),
            Op::Norm { epsilon, .. } => write!(f, " epsilon {epsilon}"),
            Op::QuantizedMatMul { format, experts, may_round } => {
                write!(f, " {format:?} experts {experts:?} may_round {may_round}")
            }
            Op::Attention { scores, safe_softmax, .. } => write!(f, " scores {scores} safe_softmax {safe_softmax}"),
            Op::Algorithm(algorithm) => write!(f, " {algorithm:?}"),
            Op::Text(text) => write!(f, " {text:?}"),
            Op::BindDim(size) => write!(f, " as {size}"),
            Op::TupleElement { index, .. } => write!(f, " number {index}"),
            Op::Control(_) | Op::Custom(_) | Op::Input | Op::View(_) | Op::MatMul | Op::Softmax => Ok(()),
        }
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, self.shape)
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, stride, dilation, before, after } = self;
        write!(f, "{size} stride {stride} dilation {dilation} pad {before}+{after}")
    }
}

/// ` = [2, 3]` for a symbolic shape whose symbols are bound, and nothing otherwise.
pub(super) fn as_bound(shape: &[Size], bindings: &Bindings) -> String {
    let symbolic = shape.iter().any(|size| size.known().is_none());
    match bindings.shape(shape) {
        Ok(bound) if symbolic => format!(" = {bound}"),
        _ => String::new(),
    }
}
