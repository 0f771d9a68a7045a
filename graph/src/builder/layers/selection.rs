//! Selecting and searching: top-k, the true elements, distinct rows, binary search and non-maximum suppression.

use crate::error::ensure;
use crate::{Algorithm, DType, Result, Size, Var, limits, shape};

/// The most columns by which rows are sorted.
const MAX_KEY_COLUMNS: i64 = 1 << 14;

impl Var<'_> {
    /// The `k` greatest or least elements along `axis`, in order, and their `I64` indices. Ties keep their order.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![5, 9, 1, 7]));
    /// let (values, indices) = x.top_k(0, 2, true)?;
    /// assert_eq!(values.fix_value()?.to_vec::<i32>()?, [9, 7]);
    /// assert_eq!(indices.fix_value()?.to_vec::<i64>()?, [1, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "topk")]
    pub fn top_k(self, axis: i64, k: impl Into<Size>, greatest: bool) -> Result<(Self, Self)> {
        let rows = self.transpose(axis, -1)?;
        let shape = rows.slice(-1, 0, k, 1)?.shape();
        let indices = self.builder.algorithm(Algorithm::TopK { descending: greatest }, &[rows], DType::I64, shape)?;
        Ok((rows.gather_elements(-1, indices)?.transpose(axis, -1)?, indices.transpose(axis, -1)?))
    }

    /// The `I64` positions, in row-major order, of the elements that are not zero. Their number is a new symbol.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![0, 7, 0, 2]));
    /// assert_eq!(x.nonzero()?.fix_value()?.to_vec::<i64>()?, [1, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("flatnonzero", "compact"))]
    pub fn nonzero(self) -> Result<Self> {
        let len = Size::product(&self.shape());
        let flags = self.cast(DType::Bool)?.reshape([&len])?;
        let count = flags.cast(DType::I64)?.sum(&[0])?.to_size()?;
        self.builder.algorithm(Algorithm::Compact, &[flags], DType::I64, [count])
    }

    /// For each row of a matrix, the `I64` index of the first that equals it.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([4, 1], vec![5, 3, 5, 3])?);
    /// assert_eq!(x.first_occurrence()?.fix_value()?.to_vec::<i64>()?, [0, 1, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "unique")]
    pub fn first_occurrence(self) -> Result<Self> {
        self.builder.algorithm(Algorithm::FirstOccurrence, &[self], DType::I64, [self.size(0)?])
    }

    /// The `I64` indices that sort the rows of a matrix by their first column, then by the second, and so on. Equal
    /// rows keep their order.
    #[doc(alias = "lexsort")]
    pub fn argsort_rows(self) -> Result<Self> {
        ensure!(self.rank() == 2, "{} is not a matrix", self.display_shape());
        let width = self.builder.fix_size(&self.size(1)?)?;
        if width > MAX_KEY_COLUMNS {
            return Err(limits::exceeded("a row that is sorted", MAX_KEY_COLUMNS, "elements"));
        }
        let mut order = self.builder.iota(self.size(0)?)?;
        for column in (0..width).rev() {
            order = order.gather(0, self.i((.., column))?.gather(0, order)?.argsort(0, false)?)?;
        }
        Ok(order)
    }

    /// For each of `values`, the `I64` number of this vector's elements that are less. It must be ascending, and not
    /// empty. Of a matrix, each row is searched for that row of `values`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let edges = g.constant(Tensor::vector(vec![10, 20, 30]));
    /// let values = g.constant(Tensor::vector(vec![5, 20, 25, 31]));
    /// assert_eq!(edges.search_sorted(values)?.fix_value()?.to_vec::<i64>()?, [0, 1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("searchsorted", "bucketize", "lower_bound"))]
    pub fn search_sorted(self, values: Self) -> Result<Self> {
        let len = self.size(-1)?;
        let table = self.flatten(0, -1)?;
        let starts = if self.rank() == 1 { None } else { Some((values.axis_indices(0)? * len.clone())?) };
        let longest = (*len.bounds().end()).clamp(1, limits::MAX_ELEMENTS);
        self.builder.formula_over(values.shape(), |f| {
            let mut below = f.size(0);
            for bit in (0..=longest.ilog2()).rev() {
                let tried = below + (1i64 << bit);
                let is_less =
                    f.table(table).at(starts.map_or(tried, |starts| tried + f.each(starts)) - 1).less(f.each(values));
                below = tried.less_or_equal(len.clone()).and(is_less).select(tried, below);
            }
            below
        })
    }

    /// Selects at most `limit` of these boxes for each class of `scores`. See [`Algorithm::NonMaxSuppression`].
    #[doc(alias = "nms")]
    pub fn non_max_suppression(self, scores: Self, iou_threshold: Self, limit: impl Into<Size>) -> Result<Self> {
        let shape = shape![scores.size(0)?, scores.size(1)?, limit.into().min(scores.size(2)?)];
        self.builder.algorithm(Algorithm::NonMaxSuppression, &[self, scores, iou_threshold], DType::I32, shape)
    }
}
