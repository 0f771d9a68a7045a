//! Turns integer products of `I16` into products of `U8` by `I8`, for a device that multiplies four bytes at once.
//!
//! Where the left-hand side is bytes minus one zero point, `Σ (x − zero)·w = Σ x·w − zero·Σ w`, and the last sum is a
//! constant for each column. Sums wrap, so this is exact. A convolution must then be padded with its zero point.

use super::pattern::{Arranged, Term, binary};
use super::weights::weights;
use ferrule_graph::rewrite::{Rewriter, extract, replace_deferring};
use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::{BinaryOp, DType, Graph, Instr, Node, Op, Result, Size, Tensor, Var, View, interpret};

/// The bytes in a word, of which the depth becomes a multiple.
const WORD: i64 = 4;

/// A left-hand side: its source minus `zero`, once a signed source has been made unsigned.
struct Codes<'g> {
    bytes: Arranged<'g>,
    zero: i64,
    /// A byte that is subtracted too, and is known only in a call.
    varying_zero: Option<Node<'g>>,
}

struct Product<'g> {
    left: Codes<'g>,
    right: Arranged<'g>,
    /// The source of the right-hand side, as `I8`.
    weights: Tensor,
    /// The sum of each column or filter, unless the zero point is 0.
    totals: Option<Tensor>,
}

/// Rewrites the products whose weights are constants of at most `limit` in size. With 127 it takes −128 too.
///
/// The result is for a backend's own schedule: no other graph has such products.
pub fn use_int8_matmul(graph: &Graph, limit: i8) -> Result<Graph> {
    let is_weight = weights(graph);
    replace_deferring(
        graph,
        |node| Product::of(graph, node, &is_weight, limit),
        |new, node, found| found.build(new, node),
    )
}

fn is_byte(node: &Node<'_>) -> bool {
    matches!(node.dtype(), DType::U8 | DType::I8)
}

fn cast_from(node: Node<'_>) -> Option<Node<'_>> {
    let Op::Map(program) = node.op() else { return None };
    let instrs: Vec<_> = program.instrs().map(|(instr, _)| instr).collect();
    matches!(instrs[..], [Instr::Operand(0), Instr::Cast(_)]).then(|| node.input(0))
}

impl<'g> Codes<'g> {
    fn of(node: Node<'g>) -> Option<Self> {
        let Arranged { steps, source } = Arranged::of(node);
        let (wide, zero) = binary(source, BinaryOp::Sub).unwrap_or((Term::Node(source), Term::Number(0.0)));
        let bytes = cast_from(wide.node()?).filter(|bytes| is_byte(bytes) && bytes.shape() == source.shape())?;
        let varying_zero = match zero.node() {
            Some(zero) => {
                let zero = Arranged::of(zero);
                let is_one = |byte: &Node<'_>| is_byte(byte) && byte.ty().elements() == Some(1) && !zero.is_padded();
                Some(cast_from(zero.source).filter(is_one)?)
            }
            None => None,
        };
        let zero = zero.number().unwrap_or(0.0) as i64 + if bytes.dtype() == DType::I8 { 128 } else { 0 };
        (0..=255).contains(&zero).then_some(Self { bytes: Arranged { steps, source: bytes }, zero, varying_zero })
    }

    fn unsigned<'b>(&self, new: &Rewriter<'b>) -> Result<Var<'b>> {
        let mut bytes = new.var(self.bytes.source);
        if bytes.dtype() == DType::I8 {
            bytes = (bytes.cast(DType::I16)? + 128)?.cast(DType::U8)?;
        }
        self.bytes.apply(bytes, self.zero)
    }
}

impl<'g> Product<'g> {
    fn of(graph: &'g Graph, node: Node<'g>, is_weight: &[bool], limit: i8) -> Option<Self> {
        let (is_padded, depth_axis) = match node.op() {
            Op::MatMul => (false, node.shape().rank() - 1),
            Op::Conv { windows, groups: 1 } => (windows.iter().any(|w| w.before != 0 || w.after != 0), 1),
            _ => return None,
        };
        if !(node.input(0).dtype() == DType::I16 && node.dtype() == DType::I32) {
            return None;
        }
        node.input(0).shape()[depth_axis].known().filter(|&depth| depth > 0)?;
        let left = Codes::of(node.input(0)).filter(|left| left.varying_zero.is_none() || !left.bytes.is_padded())?;
        let mut matrix = node.input(1);
        if *node.op() == Op::MatMul && *matrix.op() == Op::View(View::Broadcast) {
            matrix = Some(matrix.input(0)).filter(|own| matrix.shape().ends_with(own.shape()))?;
        }
        let is_one_matrix = *node.op() != Op::MatMul || matrix.shape().rank() == 2;
        if !(is_weight[matrix.index()] && is_one_matrix && !(is_padded && left.varying_zero.is_some())) {
            return None;
        }

        let right = Arranged::of(matrix);
        let weights = narrowed(graph, right.source, limit)?;
        let totals = if left.zero != 0 || left.varying_zero.is_some() {
            Some(totals(&right, &weights, *node.op() == Op::MatMul).ok()?)
        } else {
            None
        };
        weights.evict();
        Some(Self { left, right, weights, totals })
    }

    fn build<'b>(&self, new: &Rewriter<'b>, node: Node<'_>) -> Result<Var<'b>> {
        let g = new.builder();
        let left = self.left.unsigned(new)?;
        let right = self.right.apply(new.once(self.right.source, || Ok(g.constant(self.weights.clone())))?, 0)?;
        let to_whole_words = |var: Var<'b>, axis: usize| {
            let mut padding = vec![(Size::ZERO, Size::ZERO); var.rank()];
            padding[axis].1 = var.shape()[axis].known().map_or(0, |depth| (-depth).rem_euclid(WORD)).into();
            padding
        };
        let sums = match node.op().clone() {
            Op::Conv { mut windows, groups } => {
                let mut padding = to_whole_words(left, 1);
                for (sides, window) in padding[2..].iter_mut().zip(&mut windows).filter(|_| self.left.zero != 0) {
                    *sides = (window.before.clone(), window.after.clone());
                    (window.before, window.after) = (Size::ZERO, Size::ZERO);
                }
                let inputs = [left.pad(&padding, self.left.zero)?, right.pad(&to_whole_words(right, 1), 0)?];
                g.mixed_precision_node(Op::Conv { windows, groups }, &inputs, node.ty().clone())?
            }
            _ => {
                let left = left.pad(&to_whole_words(left, left.rank() - 1), 0)?;
                left.matmul_as(right.pad(&to_whole_words(right, 0), 0)?, DType::I32)?
            }
        };
        let Some(totals) = self.totals.clone().map(|totals| g.constant(totals)) else { return Ok(sums) };
        sums - match self.left.varying_zero {
            Some(zero) => totals * (new.var(zero).reshape([0; 0])?.cast(DType::I32)? + self.left.zero),
            None => totals * self.left.zero,
        }
    }
}

/// The value of an `I16` weight as `I8`, if it is within the limit.
fn narrowed(graph: &Graph, weight: Node<'_>, limit: i8) -> Option<Tensor> {
    let high = i16::from(limit);
    let low = if limit == i8::MAX { -128 } else { -i16::from(limit) };
    let wide = interpret(&extract(graph, &[], &[weight.value()]), &[]).ok()?.pop()?;
    let constants =
        || weight.inputs().filter_map(|input| if let Op::Constant(own) = input.op() { Some(own) } else { None });
    let values = wide.values::<i16>().ok()?;
    let (least, most) = values.iter().fold((0, 0), |(least, most), &value| (value.min(least), value.max(most)));
    let mut bytes = HostBuffer::zeroed(values.len()).ok()?;
    for (byte, &value) in bytes.iter_mut().zip(&*values) {
        *byte = value as u8;
    }
    let bytes = Tensor::from_buffer(DType::I8, wide.shape(), bytes).ok()?;
    // Bytes without a zero point can stay in their file.
    let is_same = |own: &&Tensor| (own.dtype(), own.shape(), own.bytes()) == (DType::I8, bytes.shape(), bytes.bytes());
    let stored = constants().find(is_same).cloned();
    constants().for_each(Tensor::evict);
    (low <= least && most <= high).then(|| stored.unwrap_or(bytes))
}

/// The sum of each column of a matrix, or else of each filter, shaped to broadcast against the product.
fn totals(right: &Arranged<'_>, source: &Tensor, by_columns: bool) -> Result<Tensor> {
    let g = ferrule_graph::Builder::new();
    let weights = right.apply(g.constant(source.clone()), 0)?.fix_value()?;
    let values = weights.values::<i8>()?;
    let shape = weights.shape();
    let add = |total: i32, value: &i8| total.wrapping_add((*value).into());
    let rows = values.chunks((values.len() / shape[0].max(1)).max(1));
    if by_columns {
        let mut totals = vec![0; shape[1]];
        for row in rows {
            for (total, value) in totals.iter_mut().zip(row) {
                *total = add(*total, value);
            }
        }
        return Ok(Tensor::vector(totals));
    }
    let along_filters: Vec<_> = [shape[0]].into_iter().chain(shape[2..].iter().map(|_| 1)).collect();
    Ok(Tensor::new(along_filters, rows.map(|row| row.iter().fold(0, add)).collect())?)
}
