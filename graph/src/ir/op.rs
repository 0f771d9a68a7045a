//! The operations of a graph.

use std::ops::Range;

use crate::{Algorithm, BinaryOp, Control, DType, Instr, Operator, Program, Result, Scalar, Shape, Size, Tensor, Text};
use ferrule_tensor_core::blocks::WeightFormat;

/// What a node computes. The shape of the result is part of the node's [`Type`](crate::Type), not of the operation.
///
/// A complete backend runs the *primitives*. A *composite* exists because a dedicated kernel is much faster; each has
/// a decomposition into simpler operations, which is its fallback and its test oracle. *Control flow* is run
/// by the runtime, between the partitions that backends run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// An input of the graph.
    Input,
    /// A fixed tensor.
    Constant(Tensor),
    /// A scalar program with one output, run for each element. Inputs are aligned at their last axis, and repeat
    /// along axes that they lack or whose size is the constant 1.
    Map(Program),
    /// The elements of the input in another arrangement.
    View(View),
    /// The input, placed in a larger tensor that is filled with `value`.
    Pad {
        /// For each axis, the index at which the input starts.
        before: Vec<Size>,
        /// The fill value, of the input's type.
        value: Scalar,
    },
    /// The inputs joined along an axis.
    Concat {
        /// The axis along which they are joined.
        axis: usize,
    },
    /// Reduces the input along some axes, which stay with size 1.
    Reduce {
        /// How elements are reduced.
        op: ReduceOp,
        /// Ascending and distinct. `ArgMin` and `ArgMax` have exactly one.
        axes: Vec<usize>,
    },
    /// The inclusive prefix scan along the last axis, by `Add`, `Mul`, `Min` or `Max`.
    Scan(BinaryOp),
    /// The `I64` indices that sort the last axis. Equal elements keep their order, and NaN is the greatest.
    Sort {
        /// Whether the greatest comes first.
        descending: bool,
    },
    /// `data[…, indices, …]`: the axes of `indices` (`I64` or `I32`) take the place of one axis of `data`.
    /// A negative index counts from the end, and one out of range is an error.
    Gather {
        /// The axis of `data` that is indexed.
        axis: usize,
    },
    /// `data`, with `data[…, indices[j], …]` taking `updates[…, j, …]` for each `j` in order. `indices` has one
    /// axis and is read as by `Gather`.
    Scatter {
        /// The axis of `data` that is indexed.
        axis: usize,
        /// `Add`, `Mul`, `Min` or `Max` combines an update with the old value; with none it replaces it.
        combine: Option<BinaryOp>,
    },
    /// `[…, m, k] × […, k, n]`, with the same leading axes in both inputs and the result. Integers wrap.
    /// The result has the inputs' type, or is `I32` for inputs of `I16`.
    MatMul,
    /// Composite: the cross-correlation of `[batch, channels, spatial…]` with the weights
    /// `[out_channels, channels / groups, window…]`, padded with zeros. It has two or more spatial axes, and no bias.
    /// Its types are those of a `MatMul`.
    Conv {
        /// One for each spatial axis.
        windows: Vec<Window>,
        /// The number of independent groups that input and output channels are split into.
        groups: usize,
    },
    /// Composite: reduces each window of `[batch, channels, spatial…]`, ignoring the padding.
    /// It has two or more spatial axes.
    Pool {
        /// How a window is reduced.
        op: PoolOp,
        /// One for each spatial axis.
        windows: Vec<Window>,
    },
    /// Composite: `exp(x) / Σ exp(x)` along the last axis, safe against overflow.
    Softmax,
    /// Composite: `x / √(mean(x²) + epsilon)` along the last axis: layer or RMS normalisation without scale and bias.
    Norm {
        /// Whether the mean is subtracted from `x` first, as in layer normalisation.
        centered: bool,
        /// A float.
        epsilon: Scalar,
    },
    /// Composite: a centred `Norm` of each group of channels of `[batch, channels, spatial…]`, over all its elements.
    /// Only a backend's own schedule has such a node.
    GroupNorm {
        /// A divisor of the number of channels.
        groups: usize,
        /// A float.
        epsilon: Scalar,
    },
    /// Composite: `x · wᵀ` for floats `x` of `[…, k]`, and weights that stay in their format. The inputs are `x` and the
    /// format's parts.
    QuantizedMatMul {
        /// What the parts hold.
        format: WeightFormat,
        /// For a mixture of experts, the number of matrices whose rows the parts hold one after another. The last input
        /// is then an `I32` for each row of `x`, which must be the number of one of those.
        experts: Option<usize>,
        /// Whether the model lets a kernel round `x` to 8 bits, with a scale for each 32 elements or fewer, or both
        /// operands to `F16`.
        may_round: bool,
    },
    /// Composite: attention, `softmax(scores(q · kᵀ)) · v`, in `F32`. The inputs are `q` of `[…, heads, m, d]`, `k` of
    /// `[…, kv_heads, n, d]` and `v` of `[…, kv_heads, n, e]`. As in GQA, each KV head serves a group of adjacent query
    /// heads, whose size is a constant.
    Attention {
        /// Scales and masks a score. It reads the dot product as [`Instr::Produced`], and has no [`Instr::Index`]. Its
        /// operands are the inputs after `v`, which broadcast as a `Map`'s do to `[…, heads, m, n]`.
        scores: Program,
        /// Whether a row whose softmax is NaN gives zeros. That happens when all keys are masked for a query.
        safe_softmax: bool,
        /// Whether the last two inputs are `I32` that `scores` does not read, and that do not vary along the keys. They
        /// give each query's first key and the end of its keys: no other has weight, so a kernel may skip them.
        has_key_bounds: bool,
        /// Whether it reads a paged KV cache. `k` and `v` are then `[1, kv_heads, slots, …]`, and the next input is the
        /// slot of each key, as `I32` of `[batch, n]`. Only a backend's own schedule has such a node.
        has_slots: bool,
    },
    /// Composite: a `Map` whose program may have sums and look-ups.
    Formula {
        /// It has one output.
        program: Program,
        /// The number of inputs, at the end, that are tables: vectors with at least one element.
        tables: usize,
    },
    /// Composite: a classical algorithm, such as a selection, an elimination or a walk down trees.
    Algorithm(Algorithm),
    /// An operation on strings, which no backend sees.
    Text(Text),
    /// A user's own operation.
    Custom(Operator),
    /// Control flow: binds this symbol to the value of its input, an `I64` with no axes. Its own result is unused.
    BindDim(Size),
    /// Control flow: a branch or a loop. Its own result is unused: a `TupleElement` node follows it for each real
    /// one.
    Control(Control),
    /// Control flow: one result of its input, a `Control` node.
    TupleElement {
        /// Which of the results it is.
        index: usize,
        /// Its shape, whose new symbols it binds.
        shape: Shape<Size>,
    },
}

impl Op {
    /// Whether the operation has a decomposition into primitives.
    pub fn is_composite(&self) -> bool {
        matches!(
            self,
            Self::Conv { .. }
                | Self::Pool { .. }
                | Self::Softmax
                | Self::Norm { .. }
                | Self::GroupNorm { .. }
                | Self::QuantizedMatMul { .. }
                | Self::Attention { .. }
                | Self::Formula { .. }
                | Self::Algorithm(_)
        )
    }

    /// Whether the maps that follow it may become its kernel's epilogue.
    pub fn may_take_epilogue(&self) -> bool {
        *self == Self::MatMul || (self.is_composite() && !matches!(self, Self::Algorithm(_)))
    }

    /// Whether it is a branch, a loop, one of their results, or a [`BindDim`](Self::BindDim). The runtime runs these,
    /// so no backend ever sees one.
    pub fn is_control_flow(&self) -> bool {
        matches!(self, Self::BindDim(_) | Self::Control(_) | Self::TupleElement { .. })
    }

    /// The multiply-adds of a matmul, a convolution or an attention with inputs and a result of these shapes, by the
    /// textbook algorithm. Any other operation counts as zero.
    pub fn multiply_adds(&self, inputs: &[&[Size]], result: &[Size]) -> Size {
        let last_size = |input: usize| inputs[input].last().cloned().unwrap_or(Size::ONE);
        match self {
            Self::MatMul | Self::QuantizedMatMul { .. } => Size::product(result) * last_size(0),
            Self::Conv { .. } => Size::product(result) * Size::product(&inputs[1][1..]),
            Self::Attention { has_slots, .. } => {
                let queries = Size::product(&result[..result.len() - 1]);
                let keys = if *has_slots { &inputs[3][1] } else { &inputs[1][result.len() - 2] };
                queries * keys * (last_size(1) + last_size(2))
            }
            _ => Size::ZERO,
        }
    }

    /// For a quantised matmul with so many inputs, the positions of its weights' parts. Any other operation has none.
    pub fn weight_parts(&self, inputs: usize) -> Range<usize> {
        match self {
            Self::QuantizedMatMul { experts, .. } => 1..inputs.saturating_sub(usize::from(experts.is_some())),
            _ => 0..0,
        }
    }

    /// Whether it is defined for a type. A storage type may only be moved and cast, and strings have their own
    /// operations.
    pub(crate) fn takes(&self, dtype: DType) -> bool {
        match self {
            _ if DType::ARITHMETIC.contains(&dtype) => true,
            Self::Input | Self::Constant(_) | Self::View(_) | Self::Concat { .. } | Self::Gather { .. } => true,
            _ if dtype == DType::String => matches!(self, Self::Text(_)) || self.is_control_flow(),
            Self::Map(program) => matches!(program.instr(program.outputs()[0]), Instr::Cast(_)),
            _ => matches!(self, Self::Pad { .. }),
        }
    }

    /// Whether it only casts half precision to `F32`.
    pub fn is_widening(&self) -> bool {
        let Self::Map(program) = self else { return false };
        let mut instrs = program.instrs();
        match (instrs.next(), instrs.next(), instrs.next()) {
            (Some((Instr::Operand(0), from)), Some((Instr::Cast(_), DType::F32)), None) => from.is_half(),
            _ => false,
        }
    }

    /// For an operation that moves elements of the storage type `dtype`, the one that moves their
    /// [codes](Tensor::codes).
    pub fn on_codes(&self, dtype: DType) -> Result<Self> {
        let Self::Pad { before, value } = self else { return Ok(self.clone()) };
        let code = Tensor::from_fn(dtype, [1], |_| *value)?.codes()?.at(0);
        Ok(Self::Pad { before: before.clone(), value: code })
    }

    /// A short name. A `Map` of one instruction is named after it.
    pub fn name(&self) -> String {
        let name = match self {
            Self::Map(program) => match program.instr(program.outputs()[0]) {
                last if last.reads().any(|read| program.instr(read).reads().next().is_some()) => "Map",
                Instr::Unary(op, _) => return format!("{op:?}"),
                Instr::Binary(op, ..) => return format!("{op:?}"),
                Instr::Cast(_) => "Cast",
                Instr::Select(..) => "Select",
                _ => "Map",
            },
            Self::Reduce { op, .. } => return format!("Reduce{op:?}"),
            Self::Pool { op, .. } => return format!("{op:?}Pool"),
            Self::Input => "Input",
            Self::Constant(_) => "Constant",
            Self::View(View::Reshape) => "Reshape",
            Self::View(View::Broadcast) => "Broadcast",
            Self::View(View::Permute(_)) => "Permute",
            Self::View(View::Slice { .. }) => "Slice",
            Self::Pad { .. } => "Pad",
            Self::Concat { .. } => "Concat",
            Self::Scan(_) => "Scan",
            Self::Sort { .. } => "Sort",
            Self::Gather { .. } => "Gather",
            Self::Scatter { .. } => "Scatter",
            Self::MatMul => "MatMul",
            Self::Conv { .. } => "Conv",
            Self::Softmax => "Softmax",
            Self::Norm { centered: true, .. } => "LayerNorm",
            Self::Norm { centered: false, .. } => "RmsNorm",
            Self::GroupNorm { .. } => "GroupNorm",
            Self::QuantizedMatMul { .. } => "QuantizedMatMul",
            Self::Attention { .. } => "Attention",
            Self::Formula { .. } => "Formula",
            Self::Algorithm(algorithm) => return algorithm.name(),
            Self::Text(text) => text.name(),
            Self::Custom(operator) => return operator.name().escape_debug().to_string(),
            Self::BindDim(_) => "BindDim",
            Self::Control(control) => control.name(),
            Self::TupleElement { .. } => "TupleElement",
        };
        name.into()
    }

    /// The sizes that the operation holds.
    pub(crate) fn sizes_mut(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Map(program) | Self::Formula { program, .. } | Self::Attention { scores: program, .. } => {
                program.sizes_mut().collect()
            }
            Self::View(View::Slice { start, .. }) => vec![start],
            Self::Pad { before, .. } => before.iter_mut().collect(),
            Self::TupleElement { shape, .. } => shape.iter_mut().collect(),
            Self::Conv { windows, .. } | Self::Pool { windows, .. } => {
                windows.iter_mut().flat_map(|window| [&mut window.before, &mut window.after]).collect()
            }
            Self::Algorithm(algorithm) => algorithm.sizes_mut(),
            _ => Vec::new(),
        }
    }
}

/// A rearrangement that computes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum View {
    /// The same elements in the same row-major order.
    Reshape,
    /// Repeats the input as a [`Map`](Op::Map) does.
    Broadcast,
    /// Axis `i` of the result is axis `order[i]` of the input.
    Permute(Vec<usize>),
    /// Index `i` of the result along `axis` is index `start + i·step` of the input.
    Slice {
        /// The axis that is cut.
        axis: usize,
        /// The first index taken.
        start: Size,
        /// Not zero.
        step: i64,
    },
}

/// How a [`Reduce`](Op::Reduce) combines elements. Floats narrower than `F32` accumulate in at least `F32`; integers
/// wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Zero for no elements.
    Sum,
    /// For floats only. NaN for no elements.
    Mean,
    /// One for no elements.
    Product,
    /// NaN if any element is; the type's highest value for no elements. On `Bool` it is "all".
    Min,
    /// NaN if any element is; the type's lowest value for no elements. On `Bool` it is "any".
    Max,
    /// The `I64` index of the first NaN, or else of the first least element.
    ArgMin,
    /// The `I64` index of the first NaN, or else of the first greatest element.
    ArgMax,
}

/// How a [`Pool`](Op::Pool) reduces a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PoolOp {
    /// As [`ReduceOp::Max`].
    Max,
    /// As [`ReduceOp::Sum`]; an average is this times a factor.
    Sum,
}

/// How a window slides along one spatial axis. Tap `t` of output `o` reads index `o·stride + t·dilation − before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Window {
    /// The number of taps.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding before the first element.
    pub before: Size,
    /// The padding after the last element.
    pub after: Size,
}

impl Window {
    /// A window of `size` adjacent taps that moves one element at a time, without padding.
    pub fn new(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, before: Size::ZERO, after: Size::ZERO }
    }

    /// The window with this distance between its positions.
    pub fn strided(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The window with this distance between its taps.
    pub fn dilated(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// The window over an axis that is padded at its two ends.
    pub fn padded(self, before: impl Into<Size>, after: impl Into<Size>) -> Self {
        Self { before: before.into(), after: after.into(), ..self }
    }

    /// The distance from the first tap to the last, both included.
    pub fn extent(&self) -> Size {
        (Size::from(self.size) - 1) * self.dilation + 1
    }

    /// The number of windows along an axis of size `input`.
    pub fn outputs(&self, input: &Size) -> Size {
        (input + &self.before + &self.after - self.extent()) / self.stride + 1
    }
}
