//! Finds the layer norms that are group or instance norms of an image, so that the image can stay channels-last.
//!
//! Those reach a graph as a reshape to `[batch, groups, rest]`, a norm, perhaps a scale and a bias for each group, and a
//! reshape back. Each reshape would be a transposition.

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{DType, Graph, Node, Op, Result, Shape, Size, Var, View, shape};

use super::hoist::hoist_maps;
use super::pattern::{Readers, has_index};

/// The most maps that are moved along with a norm.
const MAX_MAPS: usize = 12;

struct GroupNorm<'g> {
    image: Node<'g>,
    groups: usize,
    /// The norm, and then the maps that treat all elements of a group alike.
    nodes: Vec<Node<'g>>,
}

/// The result is for a backend's own schedule: no other graph has an [`Op::GroupNorm`].
pub fn use_group_norms<'g>(graph: &'g Graph) -> Result<Graph> {
    let readers = Readers::of(graph);
    let innermost = innermost_axes(graph);
    let find = |node: Node<'g>| {
        let last = if *node.op() == Op::View(View::Reshape) { node.input(0) } else { node };
        let is_last = readers.only(last).is_none_or(|reader| grouped_input(reader, &readers) != Some(last));
        if is_last { group_norm(last, &readers, &innermost) } else { None }
    };
    if graph.nodes().all(|node| find(node).is_none()) {
        return Ok(graph.clone());
    }
    hoist_maps(&replace_deferring(graph, find, build)?)
}

/// For each node, the axis that a schedule is likely to keep innermost.
fn innermost_axes(graph: &Graph) -> Vec<usize> {
    let mut axes: Vec<usize> = Vec::with_capacity(graph.len());
    for node in graph.nodes() {
        let shape = node.shape();
        let of = |input: Node<'_>| axes[input.index()];
        let axis = match node.op() {
            Op::Conv { .. } | Op::Pool { .. } => Some(1),
            Op::View(View::Permute(order)) => order.iter().position(|&axis| axis == of(node.input(0))),
            Op::View(View::Reshape) => {
                let before = node.input(0).shape();
                let stays_image = shape.rank() > 2 && before.rank() > 2 && before[0] == shape[0];
                Some(1).filter(|_| stays_image && of(node.input(0)) == 1)
            }
            Op::Map(_) => node.inputs().find(|input| input.shape() == shape).map(of),
            Op::MatMul | Op::QuantizedMatMul { .. } | Op::Attention { .. } | Op::Softmax => None,
            Op::Norm { .. } if shape.rank() != 3 => None,
            _ => node.inputs().next().filter(|input| input.shape().rank() == shape.rank()).map(of),
        };
        axes.push(axis.unwrap_or(shape.rank().saturating_sub(1)));
    }
    axes
}

fn group_norm<'g>(last: Node<'g>, readers: &Readers<'g>, innermost: &[usize]) -> Option<GroupNorm<'g>> {
    let mut nodes: Vec<_> =
        std::iter::successors(Some(last), |&node| grouped_input(node, readers)).take(MAX_MAPS + 1).collect();
    nodes.reverse();
    let norm = nodes[0];
    let [batch, groups, _] = &norm.shape()[..] else { return None };
    if !matches!(norm.op(), Op::Norm { centered: true, .. }) || !matches!(norm.dtype(), DType::F32 | DType::F16) {
        return None;
    }
    let rows = norm.input(0);
    let is_reshape = |node: &Node<'g>| *node.op() == Op::View(View::Reshape) && node.input(0).shape().rank() > 2;
    let image = Some(rows).filter(is_reshape).map_or(rows, |rows| rows.input(0));
    let groups = groups.known().filter(|&groups| groups > 0)?;
    let channels = image.shape().get(1)?.known()?;
    let fits = image.shape().rank() > 2 && image.shape()[0] == *batch && channels > 1 && channels % groups == 0;
    (fits && innermost[image.index()] == 1).then_some(GroupNorm { image, groups: groups as usize, nodes })
}

/// The one input of full size, if `node` is a map that alone reads it, and whose other inputs have a value for each row.
fn grouped_input<'g>(node: Node<'g>, readers: &Readers<'g>) -> Option<Node<'g>> {
    let Op::Map(program) = node.op() else { return None };
    let mut full = node.inputs().filter(|input| input.shape().last().is_some_and(|size| *size != 1));
    let input = full.next().filter(|input| input.shape() == node.shape() && readers.count(*input) == 1)?;
    (full.next().is_none() && !has_index(program)).then_some(input)
}

fn build<'b>(new: &Rewriter<'b>, replaced: Node<'_>, found: &GroupNorm<'_>) -> Result<Var<'b>> {
    let GroupNorm { image, groups, nodes } = found;
    let g = new.builder();
    let Op::Norm { epsilon, .. } = *nodes[0].op() else { unreachable!("the first node is the norm") };
    let node = |op: Op, inputs: &[Var<'b>], dtype: DType| g.node(op, inputs, dtype, image.shape().clone());
    new.set_origins(&nodes[..1]);
    let mut value = node(Op::GroupNorm { groups: *groups, epsilon }, &[new.var(*image)], image.dtype())?;
    for (&previous, &map) in nodes.iter().zip(&nodes[1..]) {
        new.set_origins(&[map]);
        let operand = |input| if input == previous { Ok(value) } else { per_channel(new.var(input), image.shape()) };
        let operands = map.inputs().map(operand).collect::<Result<Vec<_>>>()?;
        value = node(map.op().clone(), &operands, map.dtype())?;
    }
    value.apply_view(View::Reshape, replaced.shape().clone())
}

/// An operand that broadcasts to `[batch, groups, 1]`, as one that broadcasts to the `image`.
fn per_channel<'b>(operand: Var<'b>, image: &Shape<Size>) -> Result<Var<'b>> {
    let aligned: Shape<Size> = std::iter::repeat_n(Size::ONE, 3 - operand.rank()).chain(operand.shape()).collect();
    let repeated = shape![aligned[0], aligned[1], &image[1] / &aligned[1]];
    let spatial = std::iter::repeat_n(Size::ONE, image.rank() - 2);
    let result = [aligned[0].clone(), image[1].clone()].into_iter().chain(spatial).collect();
    operand.apply_view(View::Reshape, aligned)?.apply_view(View::Broadcast, repeated)?.apply_view(View::Reshape, result)
}
