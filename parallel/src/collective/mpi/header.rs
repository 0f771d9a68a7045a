//! What precedes every message.

use ferrule_runtime::graph::{DType, Shape, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A tensor follows.
    Tensor,
    /// The reason for a failure follows, as bytes.
    Failed,
    /// The sender's last message.
    Closed,
    /// A sign of life.
    Alive,
    /// The sender has such a tensor for an all-reduce, and will take part whatever happens.
    Ready,
}

const KINDS: [Kind; 5] = [Kind::Tensor, Kind::Failed, Kind::Closed, Kind::Alive, Kind::Ready];

#[derive(Clone, PartialEq)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) round: u64,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
}

/// All element types. A header has a position in this list.
fn dtypes() -> impl Iterator<Item = DType> {
    DType::ARITHMETIC.iter().chain(DType::STORAGE).copied()
}

impl Header {
    pub(super) fn of(kind: Kind, round: u64, tensor: &Tensor) -> Self {
        Self { kind, round, dtype: tensor.dtype(), shape: tensor.shape().clone() }
    }

    /// A message that is no more than its kind.
    pub(super) fn bare(kind: Kind) -> Self {
        Self { kind, round: 0, dtype: DType::U8, shape: [0].into() }
    }

    pub(super) fn has_payload(&self) -> bool {
        matches!(self.kind, Kind::Tensor | Kind::Failed)
    }

    /// As `u64`: the kind, the round, the type, and the sizes.
    pub(super) fn encode(&self) -> Tensor {
        let dtype = dtypes().position(|dtype| dtype == self.dtype).unwrap_or_default();
        let mut words = vec![self.kind as u64, self.round, dtype as u64];
        words.extend(self.shape.iter().map(|&size| size as u64));
        Tensor::vector(words)
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let words: Vec<u64> = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
        Self {
            kind: KINDS[words[0] as usize],
            round: words[1],
            dtype: dtypes().nth(words[2] as usize).unwrap_or(DType::U8),
            shape: words[3..].iter().map(|&size| size as usize).collect(),
        }
    }
}
