//! Strided views: where each element of a shape lies in a flat buffer.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Shape;

/// A strided view of a buffer. The element at `index` lies at `offset + Σ index[axis] · strides[axis]`,
/// counted in elements. A stride of zero repeats an element, and a negative one walks backwards.
///
/// A slice or a broadcast that does not fit gives a layout that is not [valid](Self::is_valid), as is every view of
/// that. Selecting one from a tensor is an error.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    strides: SmallVec<[isize; 4]>,
    offset: usize,
}

/// The offset of a layout that is not valid. No buffer has such a position.
const INVALID_OFFSET: usize = usize::MAX;

impl Layout {
    /// A view with one (size, stride) pair for each axis.
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>, offset: usize) -> Self {
        let (sizes, strides): (SmallVec<[usize; 4]>, _) = axes.into_iter().unzip();
        Self { shape: sizes.into_iter().collect(), strides, offset }
    }

    /// The row-major layout of a whole buffer.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides: SmallVec<[isize; 4]> = smallvec::smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as isize);
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The position of the first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The (size, stride) of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements follow each other in row-major order, with no gaps.
    pub fn is_dense(&self) -> bool {
        let dense = Self::dense(&self.shape);
        self.shape.elements() == 0 || self.axes().zip(dense.strides).all(|((size, a), b)| size == 1 || a == b)
    }

    /// The view whose axis `i` is this one's `order[i]`. Axes that `order` leaves out are fixed at index 0.
    ///
    /// # Panics
    /// If `order` names an axis that the layout lacks.
    pub fn permute(&self, order: &[usize]) -> Self {
        Self::new(order.iter().map(|&axis| (self.shape[axis], self.strides[axis])), self.offset)
    }

    /// Whether every slice and broadcast that produced this layout was in range.
    pub fn is_valid(&self) -> bool {
        self.offset != INVALID_OFFSET
    }

    /// The view of `shape` that repeats this one along new leading axes and along axes of size 1. Its other sizes must
    /// be those of `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut pairs = self.shape.iter().rev().zip(shape.iter().rev());
        if self.shape.rank() > shape.len() || pairs.any(|(&own, &size)| own != 1 && own != size) {
            return Self { offset: INVALID_OFFSET, ..Self::dense(shape) };
        }
        let own = self.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, shape.len() - self.shape.rank()).chain(own);
        Self::new(shape.iter().copied().zip(strides), self.offset)
    }

    /// The view of `len` indices along `axis`, from `start` and `step` apart. The axis must have all of them.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let Some(&size) = self.shape.get(axis) else { return Self { offset: INVALID_OFFSET, ..self.clone() } };
        let last = start as i128 + (len as i128 - 1) * step as i128;
        let fits = if len == 0 { start <= size } else { start < size && (0..size as i128).contains(&last) };
        let mut view = self.clone();
        if !fits {
            view.offset = INVALID_OFFSET;
        } else if len > 0 && self.is_valid() {
            view.offset = self.offset.wrapping_add_signed((start as isize).wrapping_mul(self.strides[axis]));
        }
        view.shape[axis] = len;
        view.strides[axis] = self.strides[axis].saturating_mul(step);
        view
    }

    /// The smallest range that holds every position of the view, or `None` if one is negative or overflows.
    pub fn span(&self) -> Option<Range<usize>> {
        if self.shape.elements() == 0 {
            return Some(0..0);
        }
        let mut first = self.offset;
        let mut last = self.offset;
        for (size, stride) in self.axes() {
            let reach = (size - 1).checked_mul(stride.unsigned_abs())?;
            if stride < 0 {
                first = first.checked_sub(reach)?;
            } else {
                last = last.checked_add(reach)?;
            }
        }
        Some(first..last.checked_add(1)?)
    }

    /// The position of the view's element number `index`, counted in row-major order.
    ///
    /// # Panics
    /// If the view is empty.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (size, stride) in self.axes().rev() {
            position = position.wrapping_add_signed((index % size) as isize * stride);
            index /= size;
        }
        position
    }

    /// Every position, in row-major order.
    pub fn positions(&self) -> impl ExactSizeIterator<Item = usize> + '_ {
        self.positions_from(0)
    }

    /// Like [`positions`](Self::positions), from element number `first` on.
    pub fn positions_from(&self, first: usize) -> impl ExactSizeIterator<Item = usize> + '_ {
        let mut index: SmallVec<[usize; 4]> = smallvec::smallvec![0; self.shape.rank()];
        let mut next = self.offset;
        let mut rest = first;
        for (at, (size, stride)) in index.iter_mut().zip(self.axes()).rev() {
            if rest > 0 && size > 0 {
                *at = rest % size;
                rest /= size;
                next = next.wrapping_add_signed((*at as isize).wrapping_mul(stride));
            }
        }
        (first..self.shape.elements()).map(move |_| {
            let position = next;
            for (at, (size, stride)) in index.iter_mut().zip(self.axes()).rev() {
                *at += 1;
                if *at < size {
                    next = next.wrapping_add_signed(stride);
                    break;
                }
                *at = 0;
                next = next.wrapping_add_signed((1 - size as isize).wrapping_mul(stride));
            }
            position
        })
    }

    /// Collapses views of one shape to as few axes as possible, keeping each view's order of positions. Axes of size 1
    /// are dropped, and adjacent axes merge if they are contiguous in every view. Scalars end with no axis.
    ///
    /// # Panics
    /// If the views differ in rank.
    pub fn coalesce(views: &mut [Layout]) {
        let Some(shape) = views.first().map(|view| view.shape.clone()) else { return };
        // A merged axis is its size, and the innermost of the axes that it stands for.
        let mut merged: SmallVec<[(usize, usize); 4]> = SmallVec::new();
        for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
            let continues =
                |outer: usize| views.iter().all(|v| v.strides[outer] == v.strides[axis].wrapping_mul(size as isize));
            match merged.last_mut() {
                Some(last) if continues(last.1) => *last = (last.0.saturating_mul(size), axis),
                _ => merged.push((size, axis)),
            }
        }
        for view in views {
            *view = Self::new(merged.iter().map(|&(size, axis)| (size, view.strides[axis])), view.offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn layouts() -> impl Strategy<Value = Layout> {
        prop::collection::vec((0usize..4, -6isize..7), 0..5).prop_map(|axes| Layout::new(axes, 100))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn positions_agree_with_position_and_span(layout in layouts()) {
            let positions: Vec<usize> = layout.positions().collect();
            let indexed: Vec<usize> = (0..positions.len()).map(|i| layout.position(i)).collect();
            prop_assert_eq!(&positions, &indexed);
            let span = positions.iter().min().zip(positions.iter().max()).map_or(0..0, |(&low, &high)| low..high + 1);
            prop_assert_eq!(layout.span(), Some(span));
        }

        #[test]
        fn coalescing_keeps_the_order(layout in layouts()) {
            let before = [Layout::dense(layout.shape()), layout];
            let mut after = before.clone();
            Layout::coalesce(&mut after);
            for (before, after) in before.iter().zip(&after) {
                prop_assert!(before.positions().eq(after.positions()));
            }
        }
    }

    #[test]
    fn a_bias_coalesces_to_rows_and_columns() {
        let mut views = [Layout::dense(&[2, 1, 3, 5]), Layout::dense(&[5]).broadcast(&[2, 1, 3, 5])];
        Layout::coalesce(&mut views);
        assert_eq!(views, [Layout::dense(&[6, 5]), Layout::new([(6, 0), (5, 1)], 0)]);
    }
}
