//! From the number of an element to its place in memory.

use cubecl::prelude::*;
use ferrule_runtime::tensor_core::Layout;

use crate::error::{Error, Result};
use crate::shader::argument;

/// Kernels count in 32 bits, and a [`Divisor`] needs the top one clear.
pub(crate) fn check_size(elements: usize) -> Result<()> {
    if i32::try_from(elements).is_ok() { Ok(()) } else { Err(Error::TooLarge { elements }) }
}

argument! {
    /// Fast division by a multiplication and a shift, since GPUs have no integer divider.
    struct Divisor {
        value: usize,
        multiplier: usize,
    }
}

impl Divisor {
    /// Granlund and Montgomery's method, which is exact for dividends below 2^31.
    pub(crate) fn new(value: usize) -> Self {
        let divisor = value.max(1) as u64;
        let multiplier = ((divisor.next_power_of_two() - divisor) << 32) / divisor + 1;
        Self { value: divisor as usize, multiplier: multiplier as usize }
    }
}

// Registered only where a product of 64 bits is quicker than `mul_hi`.
define_scalar!(WideProduct);

/// Has the kernel's divisors multiply in 64 bits.
pub(crate) fn use_wide_products(scope: &Scope) {
    scope.register_type::<WideProduct>(cubecl::ir::UIntKind::U64.into());
}

/// The upper half of a product.
#[cube]
#[allow(unused_variables, reason = "the macro hides that the intrinsic reads them")]
fn high_product(left: usize, right: usize) -> usize {
    intrinsic!(|scope| upper_half::expand(scope, left, right, scope.resolve_type::<WideProduct>().is_some()))
}

#[cube]
fn upper_half(left: usize, right: usize, #[comptime] is_wide: bool) -> usize {
    if comptime![is_wide] { ((left as u64 * right as u64) >> 32) as usize } else { left.mul_hi(right) }
}

#[cube]
impl Divisor {
    /// The quotient and the remainder.
    pub(crate) fn divide(&self, dividend: usize) -> (usize, usize) {
        let shift = 32 - (self.value as u32 - 1).leading_zeros();
        let quotient = (high_product(dividend, self.multiplier) + dividend) >> shift as usize;
        (quotient, dividend - quotient * self.value)
    }
}

argument! {
    /// A shape, innermost axis first. The outermost size is not needed.
    struct Axes {
        sizes: Sequence<Divisor>,
    }
}

impl Axes {
    /// Rewrites `layouts`, which share a shape, with as few axes as possible but at least one.
    pub(crate) fn coalesce(layouts: &mut [Layout]) -> Self {
        Layout::coalesce(layouts);
        for layout in layouts.iter_mut().filter(|layout| layout.strides().is_empty()) {
            *layout = Layout::new([(1, 0)], layout.offset());
        }
        let mut sizes = Sequence::new();
        for (size, _) in layouts[0].axes().skip(1).rev() {
            sizes.push(Divisor::new(size));
        }
        Self { sizes }
    }
}

#[cube]
impl Axes {
    /// The coordinates of the element that is number `index` in row-major order, innermost first.
    pub(crate) fn coordinates(&self, index: usize) -> Sequence<usize> {
        let mut coordinates = Sequence::<usize>::new();
        let mut rest = index;
        #[unroll]
        for axis in 0..self.sizes.len() {
            let (quotient, remainder) = self.sizes[axis].divide(snapshot::<usize>(rest));
            coordinates.push(remainder);
            rest = quotient;
        }
        coordinates.push(snapshot::<usize>(rest));
        coordinates
    }
}

/// The present value of a variable, unaffected by later assignments to it.
#[cube]
pub(crate) fn snapshot<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

argument! {
    /// Where the elements of some [`Axes`] lie.
    struct Strides {
        offset: usize,
        /// Innermost first.
        per_axis: Sequence<usize>,
    }
}

impl Strides {
    pub(crate) fn new(layout: &Layout) -> Self {
        let mut per_axis = Sequence::new();
        for &stride in layout.strides().iter().rev() {
            per_axis.push(stride as usize);
        }
        Self { offset: layout.offset(), per_axis }
    }
}

#[cube]
impl Strides {
    pub(crate) fn position(&self, coordinates: &Sequence<usize>) -> usize {
        let mut position = self.offset;
        #[unroll]
        for axis in 0..self.per_axis.len() {
            position += coordinates[axis] * self.per_axis[axis];
        }
        snapshot::<usize>(position)
    }
}
