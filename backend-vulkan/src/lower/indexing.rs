//! Gather and scatter.

use ferrule_runtime::graph::{BinaryOp, DType};

use super::{Lowering, common_width};
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::gather_scatter::{Gather, Indices, ResolveIndices, Scatter, ScatterFew};
use crate::shader::Launch;

/// Up to so many indices, comparing each with the later ones is faster than sorting them.
const MAX_UNSORTED_INDICES: usize = 128;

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
            has_index_per_element: false,
        };
        self.launches.push(Launch::over(kernel, elements / width));
    }

    pub(crate) fn gather_elements(&mut self, data: &View, lookup: &Lookup, output: &Fusion) {
        let kernel = Gather {
            data: Fusion::load(data).build(1),
            indices: Indices { count: Divisor::new(lookup.indices.shape()[lookup.axis]), ..lookup.checked(data) },
            inner: Divisor::new(lookup.inner(data)),
            elements: output.elements(),
            output: output.build(1),
            dtype: data.dtype,
            has_index_per_element: true,
        };
        self.launches.push(Launch::over(kernel, output.elements()));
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
        let order = self.sorting_order(&rows, false, count)?;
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
