//! Turns quantised matmuls and convolutions from `I16` into `U8` × `I8`, for a device with int8 dot products such as VNNI.
//!
//! The activations are 8-bit values minus a zero point, and `Σ (x − zero)·w = Σ x·w − zero·Σ w`. The last sum is a
//! constant for each output channel. Sums wrap, so this is exact. A convolution is then padded with its zero point.

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{BinaryOp, DType, Graph, Instr, Node, Op, Result, Size, Tensor, Var, View, interpret};

use super::pattern::{Term, ViewChain, binary};
use super::weights::weights;

/// The values that one dot-product instruction takes. K is padded to a multiple of it.
const DOT_WIDTH: i64 = 4;

/// A left-hand side: its source minus `zero_point`, once a signed source has been made unsigned.
struct Activations<'g> {
    bytes: ViewChain<'g>,
    zero_point: i64,
    /// A zero point that is subtracted too, and is known only at run time.
    dynamic_zero_point: Option<Node<'g>>,
}

struct Int8MatMul<'g> {
    left: Activations<'g>,
    right: ViewChain<'g>,
    /// The source of the right-hand side, as `I8`.
    weights: Tensor,
    /// The sum of each column or output channel, unless the zero point is 0.
    weight_sums: Option<Tensor>,
}

/// Rewrites the matmuls whose weights are constants of at most `limit` in size. With 127 it takes −128 too.
///
/// The result is for a backend's own schedule: no other graph has such matmuls.
pub fn use_int8_matmul(graph: &Graph, limit: i8) -> Result<Graph> {
    let is_weight = weights(graph);
    replace_deferring(
        graph,
        |node| Int8MatMul::of(graph, node, &is_weight, limit),
        |new, node, found| found.build(new, node),
    )
}

fn is_8_bit(node: &Node<'_>) -> bool {
    matches!(node.dtype(), DType::U8 | DType::I8)
}

fn cast_from(node: Node<'_>) -> Option<Node<'_>> {
    let Op::Map(program) = node.op() else { return None };
    let instrs: Vec<_> = program.instrs().map(|(instr, _)| instr).collect();
    matches!(instrs[..], [Instr::Operand(0), Instr::Cast(_)]).then(|| node.input(0))
}

impl<'g> Activations<'g> {
    fn of(node: Node<'g>) -> Option<Self> {
        let ViewChain { steps, source } = ViewChain::of(node);
        let (wide, zero_point) = binary(source, BinaryOp::Sub).unwrap_or((Term::Node(source), Term::Number(0.0)));
        let bytes = cast_from(wide.node()?).filter(|bytes| is_8_bit(bytes) && bytes.shape() == source.shape())?;
        let dynamic_zero_point = match zero_point.node() {
            Some(zero_point) => {
                let zero_point = ViewChain::of(zero_point);
                let is_one =
                    |byte: &Node<'_>| is_8_bit(byte) && byte.ty().elements() == Some(1) && !zero_point.is_padded();
                Some(cast_from(zero_point.source).filter(is_one)?)
            }
            None => None,
        };
        let zero_point = zero_point.number().unwrap_or(0.0) as i64 + if bytes.dtype() == DType::I8 { 128 } else { 0 };
        (0..=255).contains(&zero_point).then_some(Self {
            bytes: ViewChain { steps, source: bytes },
            zero_point,
            dynamic_zero_point,
        })
    }

    fn unsigned<'b>(&self, new: &Rewriter<'b>) -> Result<Var<'b>> {
        let mut bytes = new.var(self.bytes.source);
        if bytes.dtype() == DType::I8 {
            bytes = (bytes.cast(DType::I16)? + 128)?.cast(DType::U8)?;
        }
        self.bytes.apply(bytes, self.zero_point)
    }
}

impl<'g> Int8MatMul<'g> {
    fn of(graph: &'g Graph, node: Node<'g>, is_weight: &[bool], limit: i8) -> Option<Self> {
        let (is_padded, k_axis) = match node.op() {
            Op::MatMul => (false, node.shape().rank() - 1),
            Op::Conv { windows, groups: 1 } => (windows.iter().any(|w| w.before != 0 || w.after != 0), 1),
            _ => return None,
        };
        if node.input(0).dtype() != DType::I16 || node.dtype() != DType::I32 {
            return None;
        }
        if node.input(0).shape()[k_axis].known()? <= 0 {
            return None;
        }
        let left = Activations::of(node.input(0))
            .filter(|left| left.dynamic_zero_point.is_none() || !left.bytes.is_padded())?;
        let mut matrix = node.input(1);
        if *node.op() == Op::MatMul && *matrix.op() == Op::View(View::Broadcast) {
            matrix = Some(matrix.input(0)).filter(|own| matrix.shape().ends_with(own.shape()))?;
        }
        let is_one_matrix = *node.op() != Op::MatMul || matrix.shape().rank() == 2;
        if !is_weight[matrix.index()] || !is_one_matrix || (is_padded && left.dynamic_zero_point.is_some()) {
            return None;
        }

        let right = ViewChain::of(matrix);
        let weights = narrowed(graph, right.source, limit)?;
        let weight_sums = if left.zero_point != 0 || left.dynamic_zero_point.is_some() {
            Some(weight_sums(&right, &weights, *node.op() == Op::MatMul).ok()?)
        } else {
            None
        };
        weights.evict();
        Some(Self { left, right, weights, weight_sums })
    }

    fn build<'b>(&self, new: &Rewriter<'b>, node: Node<'_>) -> Result<Var<'b>> {
        let g = new.builder();
        let left = self.left.unsigned(new)?;
        let right = self.right.apply(new.once(self.right.source, || Ok(g.constant(self.weights.clone())))?, 0)?;
        let padding_of_k = |var: Var<'b>, axis: usize| {
            let mut padding = vec![(Size::ZERO, Size::ZERO); var.rank()];
            padding[axis].1 = var.shape()[axis].known().map_or(0, |k| (-k).rem_euclid(DOT_WIDTH)).into();
            padding
        };
        let sums = match node.op().clone() {
            Op::Conv { mut windows, groups } => {
                let mut padding = padding_of_k(left, 1);
                // The convolution itself would pad with 0, which is not the zero point.
                if self.left.zero_point != 0 {
                    for (sides, window) in padding[2..].iter_mut().zip(&mut windows) {
                        *sides = (window.before.clone(), window.after.clone());
                        window.before = Size::ZERO;
                        window.after = Size::ZERO;
                    }
                }
                let inputs = [left.pad(&padding, self.left.zero_point)?, right.pad(&padding_of_k(right, 1), 0)?];
                g.mixed_precision_node(Op::Conv { windows, groups }, &inputs, node.ty().clone())?
            }
            _ => {
                let left = left.pad(&padding_of_k(left, left.rank() - 1), 0)?;
                left.matmul_as(right.pad(&padding_of_k(right, 0), 0)?, DType::I32)?
            }
        };
        let Some(weight_sums) = self.weight_sums.clone().map(|weight_sums| g.constant(weight_sums)) else {
            return Ok(sums);
        };
        sums - match self.left.dynamic_zero_point {
            Some(zero_point) => {
                weight_sums * (new.var(zero_point).reshape([0; 0])?.cast(DType::I32)? + self.left.zero_point)
            }
            None => weight_sums * self.left.zero_point,
        }
    }
}

/// The value of an `I16` weight as `I8`, if it is within the limit.
fn narrowed(graph: &Graph, weight: Node<'_>, limit: i8) -> Option<Tensor> {
    let high = i16::from(limit);
    let low = if limit == i8::MAX { -128 } else { -i16::from(limit) };
    let wide = interpret(&graph.subgraph(&[], &[weight.value()]), &[]).ok()?.pop()?;
    let constants =
        || weight.inputs().filter_map(|input| if let Op::Constant(own) = input.op() { Some(own) } else { None });
    let values = wide.values::<i16>().ok()?;
    let (least, most) = values.iter().fold((0, 0), |(least, most), &value| (value.min(least), value.max(most)));
    let mut bytes = HostBuffer::zeroed(values.len()).ok()?;
    for (byte, &value) in bytes.iter_mut().zip(&*values) {
        *byte = value as u8;
    }
    let bytes = Tensor::from_buffer(DType::I8, wide.shape(), bytes).ok()?;
    // Weights without a zero point can stay in their file.
    let is_same = |own: &&Tensor| (own.dtype(), own.shape(), own.bytes()) == (DType::I8, bytes.shape(), bytes.bytes());
    let stored = constants().find(is_same).cloned();
    for constant in constants() {
        constant.evict();
    }
    (low <= least && most <= high).then(|| stored.unwrap_or(bytes))
}

/// The sum of each column of a matrix, or else of each output channel of a convolution, shaped to broadcast against the matmul.
fn weight_sums(right: &ViewChain<'_>, source: &Tensor, by_columns: bool) -> Result<Tensor> {
    let g = ferrule_graph::Builder::new();
    let weights = right.apply(g.constant(source.clone()), 0)?.fix_value()?;
    let values = weights.values::<i8>()?;
    let shape = weights.shape();
    let add = |total: i32, value: &i8| total.wrapping_add((*value).into());
    let rows = values.chunks((values.len() / shape[0].max(1)).max(1));
    if by_columns {
        let mut weight_sums = vec![0; shape[1]];
        for row in rows {
            for (total, value) in weight_sums.iter_mut().zip(row) {
                *total = add(*total, value);
            }
        }
        return Ok(Tensor::vector(weight_sums));
    }
    let along_channels: Vec<_> = [shape[0]].into_iter().chain(shape[2..].iter().map(|_| 1)).collect();
    Ok(Tensor::new(along_channels, rows.map(|row| row.iter().fold(0, add)).collect())?)
}
