//! The sharding rule of each operation: which shards of its inputs give a shard of its result.

use ferrule_runtime::graph::{Algorithm, DType, Instr, Node, Op, Size, View};

use super::{InputShardings, Sharding};

/// What `node` needs of its inputs to compute one shard of its result, or `None` if it cannot.
pub(super) fn sharded(node: Node<'_>, sharding: &Sharding) -> Option<InputShardings> {
    if !sharding.fits(node.shape()) {
        return None;
    }
    let axis = sharding.axis;
    let last = node.shape().rank() - 1;
    let count = node.inputs().len();
    let same = Some(sharding.clone());
    let along = |axis: usize| Some(sharding.with_axis(axis));
    let inputs = match node.op() {
        Op::Map(program) if program.instrs().any(|(instr, _)| *instr == Instr::Index(axis)) => return None,
        Op::Map(_) | Op::View(View::Broadcast) => {
            node.inputs().map(|input| before_broadcast(node, input, sharding)).collect()
        }
        Op::View(View::Permute(order)) => vec![along(order[axis])],
        Op::View(View::Reshape) => vec![Some(before_reshape(node, sharding)?)],
        Op::View(View::Slice { axis: sliced, start, step }) if *sliced == axis => {
            // The slice must be one of several equal parts, such as the keys of a fused QKV projection.
            let len = &node.shape()[axis];
            if *step != 1 || start.div_exact(len).is_none() {
                return None;
            }
            let parts = node.input(0).shape()[axis].div_exact(len)?;
            vec![Some(Sharding { outer: &sharding.outer * parts, ..sharding.clone() })]
        }

        // These treat the positions along the sharded axis independently.
        Op::View(View::Slice { .. }) => vec![same; count],
        Op::Pad { .. } if node.shape()[axis] == node.input(0).shape()[axis] => vec![same; count],
        Op::Concat { axis: joined } if *joined != axis => vec![same; count],
        Op::Reduce { axes, .. } if !axes.contains(&axis) => vec![same; count],
        Op::Scan(_) | Op::Sort { .. } | Op::Softmax | Op::Norm { .. } if axis != last => vec![same; count],
        Op::Algorithm(Algorithm::LogSoftmax | Algorithm::TopK { .. }) if axis != last => vec![same; count],
        Op::Algorithm(Algorithm::Scan { axis: own, .. } | Algorithm::GatherElements { axis: own }) if *own != axis => {
            vec![same; count]
        }
        Op::Algorithm(Algorithm::Interpolate { axis: own, .. }) if *own != axis => first_and_rest(same, None, count),
        Op::Pool { .. } | Op::Algorithm(Algorithm::ArgMaxPool { .. }) if axis < 2 => vec![same; count],

        Op::Gather { axis: indexed } => {
            let index_rank = node.input(1).shape().rank();
            if axis < *indexed {
                vec![same, None]
            } else if axis < indexed + index_rank {
                vec![None, along(axis - indexed)]
            } else {
                vec![along(axis + 1 - index_rank), None]
            }
        }
        Op::Scatter { axis: indexed, .. } if *indexed != axis => vec![same.clone(), None, same],

        // Along N (column-parallel), along M, or along a batch axis.
        Op::MatMul if axis == last => vec![None, same],
        Op::MatMul if axis == last - 1 => vec![same, None],
        Op::MatMul => vec![same; count],
        Op::QuantizedMatMul { experts, .. } if axis == last => {
            // The matrices of all experts lie one after another.
            let outer = &sharding.outer * experts.unwrap_or(1);
            quantized_inputs(node, None, Some(Sharding { outer, ..sharding.with_axis(0) }), None)
        }
        Op::QuantizedMatMul { .. } => quantized_inputs(node, same.clone(), None, same),

        // Along the batch, along the output channels, or by whole groups.
        Op::Conv { .. } if axis == 0 => vec![same, None],
        Op::Conv { groups: 1, .. } if axis == 1 => vec![None, along(0)],
        Op::Conv { groups, .. } if axis == 1 && sharding.with_axis(0).fits(&[Size::from(*groups)]) => {
            vec![same, along(0)]
        }

        Op::Attention { .. } if axis < last => {
            // A shard of the queries needs all keys and values. A shard of the batch or the heads needs its own.
            let keys = if axis == last - 1 { None } else { same.clone() };
            let mut inputs = vec![same, keys.clone(), keys];
            inputs.extend(node.inputs().skip(3).map(|input| before_broadcast(node, input, sharding)));
            inputs
        }
        _ => return None,
    };
    if_all_fit(node, inputs)
}

/// What `node` needs of its inputs to compute a partial sum, given the sharding of its first input along [K](k_axis).
pub(super) fn partial(node: Node<'_>, sharding: &Sharding) -> Option<InputShardings> {
    // Partial sums in half precision are computed and added in `f32`.
    if !node.dtype().is_float() && node.dtype() != DType::I32 {
        return None;
    }
    let activations = Some(sharding.clone());
    let weights = |axis: usize| Some(sharding.with_axis(axis));
    let inputs = match node.op() {
        Op::MatMul => vec![activations, weights(sharding.axis - 1)],
        Op::Conv { groups: 1, .. } => vec![activations, weights(1)],
        Op::QuantizedMatMul { .. } => quantized_inputs(node, activations, weights(1), None),
        _ => return None,
    };
    if_all_fit(node, inputs)
}

/// The axis of the first input that a matmul or a convolution sums over: K, or the input channels. The same axis of the
/// result is N, or the output channels.
pub(super) fn k_axis(node: Node<'_>) -> Option<usize> {
    match node.op() {
        Op::MatMul | Op::QuantizedMatMul { .. } => Some(node.shape().rank() - 1),
        Op::Conv { .. } => Some(1),
        _ => None,
    }
}

/// The operation that computes a shard of `len` units. `None` if a convolution's number of groups would be symbolic.
pub(super) fn local_op(node: Node<'_>, sharding: &Sharding, len: &Size) -> Option<Op> {
    Some(match node.op().clone() {
        Op::View(View::Slice { axis, start, step }) if axis == sharding.axis => {
            Op::View(View::Slice { axis, start: sharding.local_size(&start, len), step })
        }
        Op::Conv { windows, groups } if sharding.axis == 1 && groups > 1 => {
            Op::Conv { windows, groups: sharding.local_size(&groups.into(), len).known()? as usize }
        }
        op => op,
    })
}

/// The sharding of an input that is broadcast to the shape of `node`, or `None` if it is repeated along the sharded
/// axis.
fn before_broadcast(node: Node<'_>, input: Node<'_>, sharding: &Sharding) -> Option<Sharding> {
    let axis = (sharding.axis + input.shape().rank()).checked_sub(node.shape().rank())?;
    if input.shape()[axis] == 1 { None } else { Some(sharding.with_axis(axis)) }
}

/// A reshape keeps the order of the elements, so the sizes before the units must have the same product on both sides.
fn before_reshape(node: Node<'_>, sharding: &Sharding) -> Option<Sharding> {
    let before_units = Size::product(&node.shape()[..sharding.axis]) * &sharding.outer;
    let source = node.input(0).shape();
    (0..source.rank())
        .filter_map(|axis| {
            let outer = before_units.div_exact(&Size::product(&source[..axis]))?;
            Some(Sharding { axis, outer, units: sharding.units.clone() })
        })
        .find(|candidate| candidate.fits(source))
}

/// The shardings of a quantised matmul's activations, of each part of its weights, and of its choices of experts if it has any.
fn quantized_inputs(
    node: Node<'_>,
    activations: Option<Sharding>,
    weights: Option<Sharding>,
    choices: Option<Sharding>,
) -> InputShardings {
    let count = node.inputs().len();
    let mut inputs = first_and_rest(activations, choices, count);
    inputs[node.op().weight_parts(count)].fill(weights);
    inputs
}

fn first_and_rest(first: Option<Sharding>, rest: Option<Sharding>, count: usize) -> InputShardings {
    let mut inputs = vec![rest; count];
    inputs[0] = first;
    inputs
}

fn if_all_fit(node: Node<'_>, shardings: InputShardings) -> Option<InputShardings> {
    for (input, sharding) in node.inputs().zip(&shardings) {
        if sharding.as_ref().is_some_and(|sharding| !sharding.fits(input.shape())) {
            return None;
        }
    }
    Some(shardings)
}
