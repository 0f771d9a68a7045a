//! Gather, and a deterministic scatter that sorts its indices and needs no atomics. For gather, compare
//! `ggml/src/ggml-vulkan/vulkan-shaders/get_rows.comp`.
//!
//! The data is seen as `[outer, size, inner]`. Neighbouring threads take neighbouring elements of `inner`, so accesses
//! coalesce.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::{Item, Width};
use crate::access::{Divisor, Fused, Memory, register_type};
use crate::scalar::fold;
use crate::shader::{Kernel, argument, thread};

define_scalar!(Index);

argument! {
    /// Indices into an axis, each checked before it is used.
    struct Indices {
        values: Fused,
        count: Divisor,
        /// The size of the axis, which is not zero.
        size: usize,
        /// Receives an index that is out of range. Zero is always in range, so it means that there was none.
        fault: Memory,
    }
    comptime {
        dtype: DType,
    }
}

#[cube]
impl Indices {
    /// Index number `number`, with a negative one counted from the end. It is zero if that is out of range.
    fn resolve<I: Int>(&self, number: usize) -> usize {
        let index = self.values.read::<I>(number);
        let size = I::cast_from(self.size);
        let zero = I::from_int(0);
        let counted = select(index < zero, index + size, index);
        let valid = (counted >= zero) && (counted < size);
        if !valid {
            self.fault.write::<I>(0usize, index);
        }
        select(valid, usize::cast_from(counted), 0usize)
    }
}

argument! {
    struct Gather {
        data: Fused,
        indices: Indices,
        inner: Divisor,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
        /// Whether the indices have the output's shape. Their count is then the size of its indexed axis.
        has_index_per_element: bool,
    }
}

impl Kernel for Gather {
    const NAME: &'static str = "gather";

    fn expand(scope: &Scope, this: &GatherExpand) {
        scope.register_type::<Index>(register_type(this.indices.dtype));
        scope.register_type::<Item>(register_type(this.dtype));
        scope.register_size::<Width>(this.output.width);
        gather::expand::<Vector<Item, Width>>(scope, this, this.has_index_per_element);
    }
}

#[cube]
fn gather<T: CubePrimitive>(this: &Gather, #[comptime] has_index_per_element: bool) {
    let index = thread() * this.output.width();
    if index < this.elements {
        let (rest, inner) = this.inner.divide(index);
        let (outer, number) = this.indices.count.divide(rest);
        let number = if comptime![has_index_per_element] { index } else { number };
        let row = outer * this.indices.size + this.indices.resolve::<Index>(number);
        this.output.write::<T>(index, this.data.read::<T>(row * this.inner.value + inner));
    }
}

argument! {
    /// Writes the resolved indices to dense `u32` memory.
    struct ResolveIndices {
        indices: Indices,
        output: Memory,
    }
}

impl Kernel for ResolveIndices {
    const NAME: &'static str = "resolve_indices";

    fn expand(scope: &Scope, this: &ResolveIndicesExpand) {
        scope.register_type::<Index>(register_type(this.indices.dtype));
        resolve::expand(scope, this);
    }
}

#[cube]
fn resolve(this: &ResolveIndices) {
    if thread() < this.indices.count.value {
        this.output.write::<u32>(thread(), this.indices.resolve::<Index>(thread()) as u32);
    }
}

argument! {
    /// Updates the data in place. The updates of one row are a run in `order`, and the thread at the start of the run
    /// applies them all, one after another; so no two threads touch an element, and the result is always the same.
    struct Scatter {
        /// The resolved indices, and the stable order that sorts them: both dense `u32`.
        rows: Memory,
        order: Memory,
        count: Divisor,
        size: usize,
        inner: Divisor,
        updates: Fused,
        /// The elements of `updates`.
        elements: usize,
        old: Fused,
        new: Fused,
    }
    comptime {
        combine: Option<BinaryOp>,
        dtype: DType,
    }
}

impl Kernel for Scatter {
    const NAME: &'static str = "scatter";

    fn expand(scope: &Scope, this: &ScatterExpand) {
        scope.register_type::<Item>(register_type(this.dtype));
        scatter::expand::<Item>(scope, this, this.combine, this.dtype);
    }
}

/// The row that the update at `place` in the order goes to, or `size` where there is no such place.
#[cube]
fn target(this: &Scatter, place: usize) -> usize {
    let mut row = this.size;
    if place < this.count.value {
        row = this.rows.read::<u32>(this.order.read::<u32>(place) as usize) as usize;
    }
    row
}

#[cube]
fn scatter<T: Numeric>(this: &Scatter, #[comptime] combine: Option<BinaryOp>, #[comptime] dtype: DType) {
    let (rest, inner) = this.inner.divide(thread());
    let (outer, first) = this.count.divide(rest);
    let row = target(this, first);
    if (thread() < this.elements) && (target(this, first - 1) != row) {
        let index = (outer * this.size + row) * this.inner.value + inner;
        let mut value = this.old.read::<T>(index);
        let mut place = first;
        while target(this, place) == row {
            let number = outer * this.count.value + this.order.read::<u32>(place) as usize;
            let update = this.updates.read::<T>(number * this.inner.value + inner);
            if comptime![combine.is_some()] {
                value = fold::<T>(value, update, comptime![combine.unwrap()], dtype);
            } else {
                value = update;
            }
            place += 1;
        }
        this.new.write::<T>(index, value);
    }
}

argument! {
    /// A scatter of few slices that replaces, in one dispatch. A thread writes its element unless a later index names
    /// the same slice.
    struct ScatterFew {
        indices: Indices,
        inner: Divisor,
        updates: Fused,
        elements: usize,
        output: Fused,
    }
    comptime {
        dtype: DType,
    }
}

impl Kernel for ScatterFew {
    const NAME: &'static str = "scatter_few";

    fn expand(scope: &Scope, this: &ScatterFewExpand) {
        scope.register_type::<Index>(register_type(this.indices.dtype));
        scope.register_type::<Item>(register_type(this.dtype));
        scope.register_size::<Width>(this.output.width);
        scatter_few::expand::<Vector<Item, Width>>(scope, this);
    }
}

#[cube]
fn scatter_few<T: CubePrimitive>(this: &ScatterFew) {
    let index = thread() * this.output.width();
    if index < this.elements {
        let (rest, inner) = this.inner.divide(index);
        let (outer, number) = this.indices.count.divide(rest);
        let row = this.indices.resolve::<Index>(number);
        let mut repeats = 0usize;
        for later in number + 1..this.indices.count.value {
            repeats += select(this.indices.resolve::<Index>(later) == row, 1usize, 0usize);
        }
        if repeats == 0 {
            let position = (outer * this.indices.size + row) * this.inner.value + inner;
            this.output.write::<T>(position, this.updates.read::<T>(index));
        }
    }
}
