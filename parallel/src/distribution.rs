//! Which rank has which piece of an input or an output.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;
use ferrule_runtime::tensor_core::Layout;

/// A range of the units of one axis, which is viewed as `[outer, units, inner]`. It stays the same as other axes grow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slice {
    pub(crate) axis: usize,
    pub(crate) outer: usize,
    pub(crate) units: usize,
    pub(crate) range: Range<usize>,
}

/// A part of a tensor: the rows of a micro-batch, and of those one rank's shard. `None` stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub(crate) rows: Option<Slice>,
    pub(crate) shard: Option<Slice>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Piece {
    pub(crate) rank: usize,
    pub(crate) region: Region,
}

/// The pieces of a tensor, in the order of their rows and then of their shards. Several ranks may have the same region.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Distribution {
    pub(crate) pieces: Vec<Piece>,
}

impl Slice {
    /// The tensor as a matrix, in which the units of a row lie side by side.
    fn as_matrix(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        let rows = shape[..self.axis].iter().product::<usize>() * self.outer;
        let columns = shape[self.axis] / self.outer.max(1) * shape[self.axis + 1..].iter().product::<usize>();
        Ok(tensor.reshape([rows, columns])?)
    }

    fn take(&self, whole: &Tensor) -> Result<Tensor> {
        let matrix = self.as_matrix(whole)?;
        let unit = matrix.shape()[1] / self.units;
        let part = Layout::dense(matrix.shape()).slice(1, self.range.start * unit, self.range.len() * unit, 1);
        let mut shape = whole.shape().clone();
        shape[self.axis] = shape[self.axis] / self.units * self.range.len();
        Ok(matrix.select(&part)?.reshape(shape)?)
    }

    /// The tensor of which `parts` are all slices of this kind, in order.
    fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        let matrices = parts.iter().map(|part| self.as_matrix(part)).collect::<Result<Vec<_>>>()?;
        let mut shape = parts[0].shape().clone();
        shape[self.axis] = parts.iter().map(|part| part.shape()[self.axis]).sum();
        Ok(Tensor::concat(&matrices, 1)?.reshape(shape)?)
    }
}

impl Region {
    fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.rows.iter().chain(&self.shard)
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.slices().next().is_none()
    }

    pub(crate) fn cuts(&self, axis: usize) -> bool {
        self.slices().any(|slice| slice.axis == axis)
    }

    pub(crate) fn take(&self, whole: &Tensor) -> Result<Tensor> {
        self.slices().try_fold(whole.clone(), |tensor, slice| slice.take(&tensor))
    }
}

impl Distribution {
    /// Adds a piece unless it is there, and gives its position.
    pub(crate) fn insert(&mut self, piece: Piece) -> usize {
        self.position(&piece).unwrap_or_else(|| {
            self.pieces.push(piece);
            self.pieces.len() - 1
        })
    }

    pub(crate) fn position(&self, piece: &Piece) -> Option<usize> {
        self.pieces.iter().position(|own| own == piece)
    }

    /// The first piece with this region.
    pub(crate) fn first_with(&self, region: &Region) -> Option<usize> {
        self.pieces.iter().position(|piece| piece.region == *region)
    }

    /// Whether a piece is the first with its region, from which the whole tensor is put together.
    pub(crate) fn is_original(&self, position: usize) -> bool {
        self.first_with(&self.pieces[position].region) == Some(position)
    }

    pub(crate) fn originals(&self) -> impl Iterator<Item = usize> {
        (0..self.pieces.len()).filter(|&position| self.is_original(position))
    }

    /// The whole tensor. `part` is asked for each of the originals, in order.
    pub(crate) fn assemble(&self, mut part: impl FnMut(usize) -> Result<Tensor>) -> Result<Tensor> {
        let join = |slice: &Option<Slice>, mut parts: Vec<Tensor>| match slice {
            Some(slice) if parts.len() > 1 => slice.join(&parts),
            _ => Ok(parts.swap_remove(0)),
        };
        let originals: Vec<usize> = self.originals().collect();
        let region = |position: usize| &self.pieces[position].region;
        let mut rows = Vec::new();
        for shards in originals.chunk_by(|&a, &b| region(a).rows == region(b).rows) {
            let parts = shards.iter().map(|&position| part(position)).collect::<Result<_>>()?;
            rows.push(join(&region(shards[0]).shard, parts)?);
        }
        join(&region(0).rows, rows)
    }
}
