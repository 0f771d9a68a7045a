//! For each operation, the shares of its inputs from which a share of its result is made.

use ferrule_runtime::graph::{DType, Instr, Node, Op, Size, View};

use super::Shard;

/// For each input a share, or `None` for all of it.
type Needs = Vec<Option<Shard>>;

pub(super) fn share(node: Node<'_>, shard: &Shard) -> Option<Needs> {
    shard.inner(node.shape())?;
    let axis = shard.axis;
    let last = node.shape().rank() - 1;
    let count = node.inputs().len();
    let same = Some(shard.clone());
    let at = |axis: usize| Some(shard.at(axis));
    let all = |holds: bool| holds.then(|| vec![same.clone(); count]);
    let aligned = |input: Node<'_>| {
        let own = (axis + input.shape().rank()).checked_sub(last + 1)?;
        (input.shape()[own] != 1).then(|| shard.at(own))
    };
    let needs = match node.op() {
        Op::Map(program) if program.instrs().any(|(instr, _)| *instr == Instr::Index(axis)) => return None,
        Op::Map(_) | Op::View(View::Broadcast) => node.inputs().map(aligned).collect(),
        Op::View(View::Permute(order)) => vec![at(order[axis])],
        Op::View(View::Reshape) => vec![Some(before_reshape(node, shard)?)],
        Op::View(View::Slice { axis: cut, start, step }) if *cut == axis => {
            // One of several equal parts, such as the keys of a product that also makes queries and values.
            let len = &node.shape()[axis];
            let whole = &node.input(0).shape()[axis];
            start.div_exact(len).filter(|_| *step == 1)?;
            vec![Some(Shard { outer: &shard.outer * whole.div_exact(len)?, ..shard.clone() })]
        }
        Op::View(View::Slice { .. }) => all(true)?,
        Op::Pad { .. } => all(node.shape()[axis] == node.input(0).shape()[axis])?,
        Op::Concat { axis: joined } => all(*joined != axis)?,
        Op::Reduce { axes, .. } => all(!axes.contains(&axis))?,
        Op::Scan(_) | Op::Sort { .. } | Op::Softmax | Op::Norm { .. } => all(axis != last)?,
        Op::Pool { .. } => all(axis < 2)?,
        Op::Gather { axis: indexed } => match (axis.checked_sub(*indexed), node.input(1).shape().rank()) {
            (None, _) => vec![same, None],
            (Some(own), rank) if own < rank => vec![None, at(own)],
            (_, rank) => vec![at(axis + 1 - rank), None],
        },
        Op::Scatter { axis: indexed, .. } if *indexed != axis => vec![same.clone(), None, same],
        Op::MatMul if axis == last => vec![None, same],
        Op::MatMul if axis == last - 1 => vec![same, None],
        Op::MatMul => all(true)?,
        Op::Conv { .. } if axis == 0 => vec![same, None],
        Op::Conv { groups: 1, .. } if axis == 1 => vec![None, at(0)],
        Op::Conv { groups, .. } if axis == 1 => shard.at(0).inner(&[Size::from(*groups)]).map(|_| vec![same, at(0)])?,
        Op::QuantizedMatMul { .. } if axis == last => first_and_rest(None, at(0), count),
        Op::QuantizedMatMul { .. } => first_and_rest(same, None, count),
        Op::Attention { .. } if axis < last => {
            let keys = same.clone().filter(|_| axis < last - 1);
            [same, keys.clone(), keys].into_iter().chain(node.inputs().skip(3).map(aligned)).collect()
        }
        _ => return None,
    };
    fitting(node, needs)
}

/// What a term of a product's sum needs, for a shard along the [depth](depth_axis) of its first input.
pub(super) fn term(node: Node<'_>, shard: &Shard) -> Option<Needs> {
    // Terms in a narrower type would be rounded before they are added.
    if !matches!(node.dtype(), DType::F32 | DType::F64 | DType::I32) {
        return None;
    }
    let depth = match node.op() {
        Op::MatMul => shard.axis - 1,
        Op::Conv { groups: 1, .. } | Op::QuantizedMatMul { .. } => 1,
        _ => return None,
    };
    fitting(node, first_and_rest(Some(shard.clone()), Some(shard.at(depth)), node.inputs().len()))
}

/// The axis of a product's first input along which it sums, which is also that of its result's columns or channels.
pub(super) fn depth_axis(node: Node<'_>) -> Option<usize> {
    match node.op() {
        Op::MatMul | Op::QuantizedMatMul { .. } => Some(node.shape().rank() - 1),
        Op::Conv { .. } => Some(1),
        _ => None,
    }
}

/// The operation that makes a share of `len` units.
pub(super) fn operation(node: Node<'_>, shard: &Shard, len: &Size) -> Option<Op> {
    Some(match node.op().clone() {
        Op::View(View::Slice { axis, start, step }) if axis == shard.axis => {
            Op::View(View::Slice { axis, start: shard.scaled(&start, len), step })
        }
        Op::Conv { windows, groups } if shard.axis == 1 && groups > 1 => {
            Op::Conv { windows, groups: shard.scaled(&groups.into(), len).known()? as usize }
        }
        op => op,
    })
}

/// The units keep their place among the elements: after as many as the sizes before them multiply to.
fn before_reshape(node: Node<'_>, shard: &Shard) -> Option<Shard> {
    let before = Size::product(&node.shape()[..shard.axis]) * &shard.outer;
    let source = node.input(0).shape();
    (0..source.rank()).find_map(|axis| {
        let found =
            Shard { axis, outer: before.div_exact(&Size::product(&source[..axis]))?, units: shard.units.clone() };
        found.inner(source).map(|_| found)
    })
}

fn first_and_rest(first: Option<Shard>, rest: Option<Shard>, count: usize) -> Needs {
    [first].into_iter().chain(std::iter::repeat_n(rest, count - 1)).collect()
}

fn fitting(node: Node<'_>, needs: Needs) -> Option<Needs> {
    let fits = |(input, need): (Node<'_>, &Option<Shard>)| need.iter().all(|own| own.inner(input.shape()).is_some());
    node.inputs().zip(&needs).all(fits).then_some(needs)
}
