//! Sort, gather and scatter.

use ferrule_runtime::graph::{BinaryOp, DType};

use super::{Lowering, common_width};
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::gather_scatter::{Gather, Indices, ResolveIndices, Scatter, ScatterFew};
use crate::kernels::sort::{RankSort, SortPass};
use crate::scalar::Order;
use crate::shader::Launch;

/// Up to so many indices, comparing each with the later ones is faster than sorting them.
const MAX_UNSORTED_INDICES: usize = 128;

/// The longest row that is sorted by counting, and the most comparisons that this may take in all rows.
const MAX_COUNTED_LEN: usize = 1024;
const MAX_COMPARISONS: usize = 1 << 28;

/// Indices into an axis of some data that is not empty.
pub(crate) struct Lookup {
    pub(crate) axis: usize,
    pub(crate) indices: View,
    /// One element of the indices' type, which receives any that is out of range.
    pub(crate) fault: View,
}

impl Lookup {
    fn checked(&self, data: &View) -> Indices {
        Indices {
            values: Fusion::load(&self.indices).build(1),
            count: Divisor::new(self.indices.elements()),
            size: data.shape()[self.axis],
            fault: Memory::writing(&self.fault, 1),
            dtype: self.indices.dtype,
        }
    }

    fn inner(&self, data: &View) -> usize {
        data.shape()[self.axis + 1..].iter().product()
    }
}

impl Lowering<'_> {
    pub(crate) fn sort(&mut self, keys: &View, descending: bool, output: &View) -> Result<()> {
        let order = self.sorting_order(keys, descending)?;
        self.map(Fusion::load(&order).stored_in(output));
        Ok(())
    }

    /// The `u32` indices that sort the last axis.
    fn sorting_order(&mut self, keys: &View, descending: bool) -> Result<View> {
        let last = keys.shape().len() - 1;
        let len = keys.shape()[last];
        let indices = self.temporary(DType::U32, keys.shape())?;
        let order = Order { dtype: keys.dtype, descending, nan_first: descending };
        let elements = keys.elements();
        if len <= MAX_COUNTED_LEN && elements * len <= MAX_COMPARISONS {
            let stored = Fusion::store(&indices).build(1);
            let kernel = RankSort {
                keys: Fusion::load(keys).build(1),
                len: Divisor::new(len),
                elements,
                indices: stored,
                order,
            };
            self.launches.push(Launch::over(kernel, elements));
            return Ok(indices);
        }
        self.map(Fusion::iota(keys.shape(), last, DType::U32).stored_in(&indices));

        let rows = keys.elements() / len;
        let pairs = len.next_power_of_two() / 2;
        for merge in 0..len.next_power_of_two().ilog2() {
            for bit in (0..=merge).rev() {
                // The first pass of a merge compares mirror images, so that both runs may be sorted in the same
                // direction.
                let span = 1 << bit;
                let mask = if bit == merge { (2 << bit) - 1 } else { 1 << bit };
                let keys = Fusion::load(keys).build(1);
                let indices = Memory::writing(&indices, 1);
                let pass = SortPass { keys, indices, rows, len, pairs: Divisor::new(pairs), span, mask, order };
                self.launches.push(Launch::over(pass, rows * pairs));
            }
        }
        Ok(indices)
    }

    pub(crate) fn gather(&mut self, data: &View, lookup: &Lookup, output: &Fusion) {
        let source = Fusion::load(data);
        let inner = lookup.inner(data);
        let elements = output.elements();
        let width = common_width(inner, &[&source, output]);
        let kernel = Gather {
            data: source.build(width),
            indices: lookup.checked(data),
            inner: Divisor::new(inner),
            elements,
            output: output.build(width),
            dtype: data.dtype,
        };
        self.launches.push(Launch::over(kernel, elements / width));
    }

    /// Updates `data` in place.
    pub(crate) fn scatter(
        &mut self,
        data: &View,
        lookup: &Lookup,
        updates: &View,
        combine: Option<BinaryOp>,
    ) -> Result<()> {
        let count = lookup.indices.elements();
        let elements = updates.elements();
        if combine.is_none() && count <= MAX_UNSORTED_INDICES {
            let source = Fusion::load(updates);
            let output = Fusion::store(data);
            let inner = lookup.inner(data);
            let width = common_width(inner, &[&source, &output]);
            let kernel = ScatterFew {
                indices: lookup.checked(data),
                inner: Divisor::new(inner),
                updates: source.build(width),
                elements,
                output: output.build(width),
                dtype: data.dtype,
            };
            self.launches.push(Launch::over(kernel, elements / width));
            return Ok(());
        }
        let rows = self.temporary(DType::U32, &[count])?;
        let resolve = ResolveIndices { indices: lookup.checked(data), output: Memory::writing(&rows, 1) };
        self.launches.push(Launch::over(resolve, count));
        let order = self.sorting_order(&rows, false)?;
        let kernel = Scatter {
            rows: Memory::reading(&rows, 1),
            order: Memory::reading(&order, 1),
            count: Divisor::new(count),
            size: data.shape()[lookup.axis],
            inner: Divisor::new(lookup.inner(data)),
            updates: Fusion::load(updates).build(1),
            elements,
            old: Fusion::load(data).build(1),
            new: Fusion::store(data).build(1),
            combine,
            dtype: data.dtype,
        };
        self.launches.push(Launch::over(kernel, elements));
        Ok(())
    }
}
