//! Which convolutions must sum their products as they are written.
//!
//! Winograd's algorithm rounds relative to all that a tile holds. That does not show in a learnt layer, but it does
//! where the result should be exactly zero, a whole number or of one sign.

use ferrule_graph::{BinaryOp, Instr, Node, Op, Scalar, Tensor, UnaryOp};

/// The output channels whose weights are looked at, as a sample of a layer's.
const SAMPLED_CHANNELS: usize = 8;

/// The most maps between a convolution and a function that is looked for.
const MAX_STEPS: usize = 3;

/// Whether `node` is such a convolution. `readers` has those of each node.
pub(super) fn needs_plain_sums(node: Node<'_>, readers: &[Vec<(Node<'_>, usize)>]) -> bool {
    let Op::Conv { windows, .. } = node.op() else { return false };
    let taps = windows.iter().fold(1, |taps: usize, window| taps.saturating_mul(window.size));
    let out_channels = node.shape()[1].known().unwrap_or(0) as usize;
    if taps < 3 || !node.dtype().is_float() {
        return false;
    }
    feeds_discontinuity(node, readers, MAX_STEPS)
        || stored(node.input(1)).is_some_and(|all| are_handcrafted(all, out_channels, taps))
}

/// Whether a function with a pole or a step reads `node`, through at most so many `steps` of plain arithmetic.
fn feeds_discontinuity(node: Node<'_>, readers: &[Vec<(Node<'_>, usize)>], steps: usize) -> bool {
    readers[node.index()].iter().any(|&(reader, _)| {
        let last = match reader.op() {
            Op::Map(program) => program.instr(program.outputs()[0]),
            Op::View(_) => return steps > 0 && feeds_discontinuity(reader, readers, steps - 1),
            _ => return false,
        };
        match last {
            Instr::Unary(UnaryOp::Sqrt | UnaryOp::Log | UnaryOp::Floor | UnaryOp::Ceil, _) => true,
            Instr::Binary(BinaryOp::Equal, ..) => true,
            Instr::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div, ..) | Instr::Cast(_) => {
                steps > 0 && feeds_discontinuity(reader, readers, steps - 1)
            }
            _ => false,
        }
    })
}

/// The floats that weights are arranged, widened or scaled from, if those are constant.
fn stored(mut weights: Node<'_>) -> Option<&Tensor> {
    loop {
        weights = match weights.op() {
            Op::Constant(tensor) => return tensor.dtype().is_float().then_some(tensor),
            Op::View(_) => weights.input(0),
            Op::Map(_) => weights.inputs().find(|input| input.shape() == weights.shape())?,
            _ => return None,
        };
    }
}

/// Whether filters look set by hand, as those that count, blur, copy or mask do.
fn are_handcrafted(weights: &Tensor, out_channels: usize, taps: usize) -> bool {
    // Fewer stored elements than that are repeated, which no learnt ones are.
    if weights.len() < out_channels.saturating_mul(taps) || out_channels == 0 {
        return true;
    }
    let len = weights.len() / out_channels;
    let is_handcrafted = |filter: usize| {
        let values = (filter * len..(filter + 1) * len).map(|index| weights.at(index)).map(Scalar::to_f64);
        let used = values.clone().filter(|&value| value != 0.0);
        let is_unused = |tap: usize| values.clone().skip(tap).step_by(taps).all(|value| value == 0.0);
        let is_sparse = used.clone().nth(len / 10).is_none();
        let has_one_sign = used.clone().all(|value| value > 0.0) || used.clone().all(|value| value < 0.0);
        let is_whole = used.clone().all(|value| value.fract() == 0.0);
        used.clone().next().is_some() && (is_sparse || has_one_sign || is_whole || (0..taps).any(is_unused))
    };
    let found = (0..out_channels).step_by(out_channels.div_ceil(SAMPLED_CHANNELS)).any(is_handcrafted);
    weights.evict();
    found
}
