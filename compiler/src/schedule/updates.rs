//! Updates in place: outputs that are an input with a part appended or replaced, as a KV cache is.
//!
//! | The output | Exporters write this for |
//! | --- | --- |
//! | `Concat(input, …)`, along an axis of symbolic size | A cache that grows |
//! | `Concat(Slice(input, from 0), …)`, of the input's shape | A preallocated cache that is filled from the front |
//! | `Scatter(input, …)` that replaces | A preallocated cache with a position for each sequence |
//!
//! Each starts with a kernel that copies the input. The schedule multiplies that kernel's size by a symbol, and gives
//! the buffers of a cache that grows a symbolic capacity. So one compiled graph serves a dense tensor from the host, a
//! cache that moves to a larger buffer, and a cache that stays where it is and is not copied at all. The runtime picks
//! the case by the values that it gives those symbols.

use std::collections::HashMap;

use ferrule_graph::{Bindings, Builder, Graph, Node, Op, Result, Shape, Size, View};

use super::Schedule;

/// Updates of one form, such as the keys and values of all layers. They share symbols, and so kernels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Updates {
    /// The positions of each input and of its output.
    pub ports: Vec<(usize, usize)>,
    /// A symbol that is 1 if the outputs have buffers of their own, and 0 if each lies in its input's.
    pub copies: Size,
    /// How the tensors grow, unless they keep their shapes.
    pub growth: Option<Growth>,
}

/// The axis along which tensors grow. Their buffers have the capacity there, and not the length.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Growth {
    /// The axis.
    pub axis: usize,
    /// The length of the inputs.
    pub old_len: Size,
    /// The length of the outputs.
    pub new_len: Size,
    /// A symbol for the capacity of the inputs.
    pub old_capacity: Size,
    /// A symbol for the capacity of the outputs.
    pub new_capacity: Size,
}

impl Schedule {
    /// `sizes` with the symbols of the [`Updates`] too. Those that are unbound get the values for dense tensors, of which
    /// none is updated in place.
    pub fn complete(&self, sizes: &Bindings) -> Result<Bindings> {
        let mut all = sizes.clone();
        for Updates { copies, growth, .. } in &self.updates {
            if copies.eval(sizes).is_some() {
                continue;
            }
            all.observe(std::slice::from_ref(copies), &[1])?;
            if let Some(Growth { old_len, new_len, old_capacity, new_capacity, .. }) = growth {
                all.observe(std::slice::from_ref(old_capacity), &[sizes.size(old_len)?])?;
                all.observe(std::slice::from_ref(new_capacity), &[sizes.size(new_len)?])?;
            }
        }
        Ok(all)
    }
}

/// One update of a graph.
pub(super) struct Update<'g> {
    pub(super) input: usize,
    pub(super) output: usize,
    /// The concatenation or the scatter.
    pub(super) node: Node<'g>,
    /// The position of its [`Updates`].
    pub(super) group: usize,
}

/// The updates of `graph`, and their groups. `reads` counts how often nodes and outputs read each node.
pub(super) fn find<'g>(graph: &'g Graph, reads: &[usize]) -> (Vec<Update<'g>>, Vec<Updates>) {
    let symbols = Builder::with_symbols_of(graph);
    let mut inputs: HashMap<usize, usize> = graph.inputs().map(|(_, node)| node.index()).zip(0..).collect();
    let mut forms: HashMap<(Option<usize>, Shape<Size>), usize> = HashMap::new();
    let mut groups: Vec<Updates> = Vec::new();
    let mut updates = Vec::new();
    for (output, (_, result)) in graph.outputs().enumerate() {
        let Some((node, source, axis)) = appended(result).or_else(|| replaced(result, reads)) else { continue };
        let Some(input) = inputs.remove(&source.index()) else { continue };
        let form = match axis {
            Some(axis) => [source.shape()[axis].clone(), result.shape()[axis].clone()].into(),
            None => result.shape().clone(),
        };
        let group = *forms.entry((axis, form)).or_insert(groups.len());
        if group == groups.len() {
            let growth = axis.map(|axis| Growth {
                axis,
                old_len: source.shape()[axis].clone(),
                new_len: result.shape()[axis].clone(),
                old_capacity: symbols.symbol("old capacity"),
                new_capacity: symbols.symbol("new capacity"),
            });
            groups.push(Updates { ports: Vec::new(), copies: symbols.symbol("copies"), growth });
        }
        groups[group].ports.push((input, output));
        updates.push(Update { input, output, node, group });
    }
    (updates, groups)
}

/// The node that updates, the value that it starts from, and the axis along which that grows, if any.
type Match<'g> = (Node<'g>, Node<'g>, Option<usize>);

fn appended(result: Node<'_>) -> Option<Match<'_>> {
    let Op::Concat { axis } = *result.op() else { return None };
    let source = result.input(0);
    let grows = *source.op() == Op::Input && source.shape()[axis].known().is_none();
    if grows { Some((result, source, Some(axis))) } else { None }
}

/// Nothing else may read the source, since the update destroys a part of it.
fn replaced<'g>(result: Node<'g>, reads: &[usize]) -> Option<Match<'g>> {
    let mut node = result;
    while *node.op() == Op::View(View::Reshape) {
        node = node.input(0);
    }
    let first = node.inputs().next()?;
    let source = match (node.op(), first.op()) {
        (Op::Scatter { combine: None, .. }, _) if node.shape().rank() > 0 => unshared(first, reads)?,
        (Op::Concat { axis }, Op::View(View::Slice { axis: sliced, start, step: 1 }))
            if axis == sliced && *start == 0 && node.shape() == first.input(0).shape() && reads[first.index()] == 1 =>
        {
            unshared(first.input(0), reads)?
        }
        _ => return None,
    };
    if source.ty() == result.ty() { Some((node, source, None)) } else { None }
}

/// The value that `node` is or reshapes, if one reader is all that it and those reshapes have.
pub(super) fn unshared<'g>(mut node: Node<'g>, reads: &[usize]) -> Option<Node<'g>> {
    while reads[node.index()] == 1 {
        if *node.op() != Op::View(View::Reshape) {
            return Some(node);
        }
        node = node.input(0);
    }
    None
}
