//! The composites that stand for a classical algorithm, which primitives express only at a higher order of cost.

use crate::{BinaryOp, PoolOp, Size, Window};

/// What an [`Op::Algorithm`](crate::Op::Algorithm) computes. It has no epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The first indices of a [`Sort`](crate::Op::Sort): as many as the result's last axis holds.
    TopK {
        /// Whether the greatest comes first.
        descending: bool,
    },
    /// Stream compaction: the `I64` positions of the first true elements of a vector of `Bool`. If the result is longer
    /// than their number, the rest is the vector's length.
    Compact,
    /// For each row of a matrix, the `I64` index of the first that equals it. One NaN equals another.
    FirstOccurrence,
    /// Greedy non-maximum suppression (NMS). The inputs are `F32`: boxes `[batch, n, 4]` as their least and their
    /// greatest corner, scores `[batch, classes, n]`, and the IoU above which a box is suppressed, with no axes. A box
    /// takes part if its score is above −∞. The result is `I32` of `[batch, classes, limit]`: the boxes that are
    /// selected, best first, and then −1.
    NonMaxSuppression,
    /// The determinant of each square matrix of floats.
    Determinant,
    /// The inverse of each square matrix of floats. That of a singular one is not finite.
    Inverse,
    /// The logarithm of a [`Softmax`](crate::Op::Softmax).
    LogSoftmax,
    /// A [`Scan`](crate::Op::Scan) along any axis.
    Scan {
        /// `Add`, `Mul`, `Min` or `Max`.
        op: BinaryOp,
        /// The axis along which it runs.
        axis: usize,
    },
    /// One pass of a separable [`Pool`](crate::Op::Pool), along any axis.
    Pool {
        /// How a window is reduced.
        op: PoolOp,
        /// The axis along which it slides.
        axis: usize,
        /// The window.
        window: Window,
    },
    /// For each window of a max [`Pool`](crate::Op::Pool), the `I64` position of its first NaN or else its first
    /// maximum, counted row by row within the spatial axes. It is −1 for a window that lies in the padding.
    ArgMaxPool {
        /// One for each spatial axis.
        windows: Vec<Window>,
    },
    /// `data[…, indices[i…], …]` at each position `i…` of the indices, which have the shape of the data except along
    /// `axis`. They are read as by a [`Gather`](crate::Op::Gather).
    GatherElements {
        /// The axis that is indexed.
        axis: usize,
    },
    /// Samples one axis of a tensor of floats with a separable filter, as resizing, warping and RoI pooling do.
    ///
    /// The data is followed by one pair of inputs for each dimension of the filter: `I32` offsets and their weights,
    /// both `[points, taps]`. A point has a term for each choice of one tap from every pair: the element at the sum of
    /// their offsets, times their weights. A term is left out if an offset is negative, or if the sum is beyond the
    /// axis. In the result, the points take the place of the axis.
    Interpolate {
        /// How the terms of a point are reduced.
        op: PoolOp,
        /// The axis that is sampled.
        axis: usize,
    },
    /// Recurrent layers that run side by side, in `F32`. The inputs are:
    /// 1. each step's projected input with its biases, `[layers, time, batch, gates · hidden]`;
    /// 2. the recurrent weights, `[layers, hidden, gates · hidden]`;
    /// 3. the recurrent bias of the last gate, `[layers, hidden]`;
    /// 4. the first states, `[layers, states, batch, hidden]`;
    /// 5. whether each step is taken, `[layers, time, batch]`. One that is not keeps the states, and gives zeros.
    ///
    /// The result is each step's output and then the last states, `[layers, time + states, batch, hidden]`.
    Recurrent(Cell),
    /// Decision trees. The inputs are:
    /// 1. the features, floats of `[rows, features]`;
    /// 2. the nodes, `I32` of `[nodes, 4]`: twice the feature's index, plus 1 if NaN counts as greater; the next node
    ///    for a feature that is not greater than the threshold; that for one which is; and a row of the values. A
    ///    leaf is its own next node;
    /// 3. the nodes' thresholds, of the features' type;
    /// 4. the trees, `I32` of `[trees, 2]`: the root, and the first of the targets that its values are for;
    /// 5. the values, `[leaves, width]`, of the features' type.
    ///
    /// The result is `[rows, targets]`. Any index that is out of range stands for the nearest that is not.
    TreeEnsemble {
        /// `Add`, `Min` or `Max` combines the trees' values.
        combine: BinaryOp,
        /// The number of steps from a root to the node whose values count.
        depth: usize,
    },
}

/// One step of a [`Recurrent`](Algorithm::Recurrent) layer, with the usual activations. Its first state is its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cell {
    /// Elman's: one gate, with tanh.
    Rnn,
    /// A GRU with the gates update, reset and candidate, which resets the state before it is projected.
    Gru,
    /// A GRU that resets the projected state, as PyTorch's and cuDNN's do.
    GruResetAfter,
    /// An LSTM with the gates input, output, forget and candidate.
    Lstm,
}

impl Cell {
    /// The number of its gates.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru | Self::GruResetAfter => 3,
            Self::Lstm => 4,
        }
    }

    /// The number of its states.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }
}

impl Algorithm {
    /// The axis along which it works, if it treats all others alike and no other input has them. A schedule may then
    /// permute those.
    pub fn axis_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Scan { axis, .. } | Self::Pool { axis, .. } | Self::Interpolate { axis, .. } => Some(axis),
            _ => None,
        }
    }

    pub(super) fn name(&self) -> String {
        let name = match self {
            Self::TopK { .. } => "TopK",
            Self::Compact => "Compact",
            Self::FirstOccurrence => "FirstOccurrence",
            Self::NonMaxSuppression => "NonMaxSuppression",
            Self::Determinant => "Determinant",
            Self::Inverse => "Inverse",
            Self::LogSoftmax => "LogSoftmax",
            Self::Scan { .. } => "Scan",
            Self::Pool { op, .. } => return format!("{op:?}Pool"),
            Self::ArgMaxPool { .. } => "ArgMaxPool",
            Self::GatherElements { .. } => "GatherElements",
            Self::Interpolate { .. } => "Interpolate",
            Self::Recurrent(cell) => return format!("{cell:?}"),
            Self::TreeEnsemble { .. } => "TreeEnsemble",
        };
        name.into()
    }

    pub(super) fn sizes_mut(&mut self) -> Vec<&mut Size> {
        let windows = match self {
            Self::Pool { window, .. } => std::slice::from_mut(window),
            Self::ArgMaxPool { windows } => windows,
            _ => &mut [],
        };
        windows.iter_mut().flat_map(|window| [&mut window.before, &mut window.after]).collect()
    }
}
