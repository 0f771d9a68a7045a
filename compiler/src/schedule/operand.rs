//! Strided views of buffers, with symbolic sizes.

use std::fmt;

use ferrule_graph::Result;
use ferrule_graph::tensor_core::Layout;
use ferrule_graph::{Bindings, DType, Shape, Size, View};

/// A [`Layout`] with symbolic sizes, in one of a schedule's buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operand {
    /// A position in [`Schedule::buffers`](super::Schedule::buffers).
    pub buffer: usize,
    /// The element type, which is the buffer's.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape<Size>,
    /// The step along each axis, in elements: zero where it repeats, and negative where it is reversed.
    pub strides: Vec<Size>,
    /// The position of the first element.
    pub offset: Size,
}

impl Operand {
    /// The layout for these sizes.
    pub fn bind(&self, sizes: &Bindings) -> Result<Layout> {
        let shape = sizes.shape(&self.shape)?;
        let strides =
            self.strides.iter().map(|stride| Ok(sizes.value(stride)? as isize)).collect::<Result<Vec<_>>>()?;
        let offset = if shape.elements() == 0 { 0 } else { sizes.size(&self.offset)? };
        Ok(Layout::new(shape.into_iter().zip(strides), offset))
    }

    /// The view that fills a buffer, with the axes in memory in `order`, outermost first.
    pub(super) fn dense(buffer: usize, dtype: DType, shape: &Shape<Size>, order: &[usize]) -> Self {
        let mut strides = vec![Size::ZERO; shape.rank()];
        let mut stride = Size::ONE;
        for &axis in order.iter().rev() {
            let next = &stride * &shape[axis];
            strides[axis] = std::mem::replace(&mut stride, next);
        }
        Self { buffer, dtype, shape: shape.clone(), strides, offset: Size::ZERO }
    }

    /// Whether the axes lie in `order` without gaps.
    pub(super) fn is_dense_in(&self, order: &[usize]) -> bool {
        let dense = Self::dense(self.buffer, self.dtype, &self.shape, order);
        self.varying_axes().all(|axis| self.strides[axis] == dense.strides[axis])
    }

    /// Whether the elements along `axis` follow each other.
    pub(super) fn is_adjacent_along(&self, axis: usize) -> bool {
        self.strides[axis] == 1 || self.shape[axis] == 1
    }

    /// The axes by falling stride, judged with every symbol at a typical size. Those of size 1 keep their places.
    pub(super) fn order(&self) -> Vec<usize> {
        let places: Vec<usize> = self.varying_axes().collect();
        let mut sorted = places.clone();
        sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].estimate().unsigned_abs()));
        let mut order = row_major(self.shape.rank());
        for (place, axis) in places.into_iter().zip(sorted) {
            order[place] = axis;
        }
        order
    }

    /// Whether some element is read more than once.
    pub(super) fn repeats(&self) -> bool {
        self.varying_axes().any(|axis| self.strides[axis] == 0)
    }

    fn varying_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.rank()).filter(|&axis| self.shape[axis] != 1)
    }

    /// The result of `view`, which has `shape`. Only a reshape can fail, where strides cannot express it.
    pub(super) fn view(&self, view: &View, shape: &Shape<Size>) -> Option<Self> {
        Some(match view {
            View::Broadcast => self.broadcast(shape),
            View::Permute(order) => self.with(shape, order.iter().map(|&axis| self.strides[axis].clone()).collect()),
            View::Slice { axis, start, step } => self.slice(*axis, start, &shape[*axis], *step),
            View::Reshape => self.with(shape, self.reshaped_strides(shape)?),
            _ => return None,
        })
    }

    pub(super) fn broadcast(&self, shape: &Shape<Size>) -> Self {
        let mut strides = vec![Size::ZERO; shape.rank()];
        let added = shape.rank() - self.shape.rank();
        for axis in self.varying_axes() {
            strides[added + axis] = self.strides[axis].clone();
        }
        self.with(shape, strides)
    }

    pub(super) fn slice(&self, axis: usize, start: &Size, len: &Size, step: i64) -> Self {
        let mut slice = self.clone();
        slice.offset = &self.offset + start * &self.strides[axis];
        slice.strides[axis] = &self.strides[axis] * step;
        slice.shape[axis] = len.clone();
        slice
    }

    fn with(&self, shape: &Shape<Size>, strides: Vec<Size>) -> Self {
        Self { buffer: self.buffer, dtype: self.dtype, shape: shape.clone(), strides, offset: self.offset.clone() }
    }

    /// Merges the old axes into runs that are evenly spaced in memory, and fills each run with new axes.
    fn reshaped_strides(&self, shape: &Shape<Size>) -> Option<Vec<Size>> {
        // Each run is its length and its stride, the innermost first.
        let mut runs: Vec<(Size, Size)> = Vec::new();
        for axis in self.varying_axes().collect::<Vec<_>>().into_iter().rev() {
            match runs.last_mut() {
                Some((len, stride)) if self.strides[axis] == &*len * &*stride => *len = &*len * &self.shape[axis],
                _ => runs.push((self.shape[axis].clone(), self.strides[axis].clone())),
            }
        }
        let mut run = 0;
        let mut filled = Size::ONE;
        let mut strides = vec![Size::ZERO; shape.rank()];
        for (stride, size) in strides.iter_mut().zip(shape).rev().filter(|(_, size)| **size != 1) {
            *stride = runs.get(run).map_or(Size::ZERO, |(_, step)| step * &filled);
            filled = filled * size;
            if run + 1 < runs.len() && filled == runs[run].0 {
                run += 1;
                filled = Size::ONE;
            }
        }
        // The outermost run takes what is left, which is right because both shapes have as many elements.
        (run + 1 >= runs.len()).then_some(strides)
    }
}

pub(super) fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} {} {} strides {:?} from {}", self.buffer, self.dtype, self.shape, self.strides, self.offset)
    }
}
