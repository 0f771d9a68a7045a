//! Several vectors that go through each step of a formula together.
//!
//! A polynomial is one long chain of dependent steps. A processor looks too few instructions ahead to overlap enough
//! such chains by itself, so they are interleaved here.

use std::ops::{Add, Div, Mul, Sub};

use super::vector::Simd;

/// What the [vector functions](super::math) need: a [`Simd`] vector or a [`Group`] of them.
#[allow(missing_docs, reason = "each method means what it does in `Simd`")]
pub trait Lanes: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    fn of(self, value: f32) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn max_or(self, other: Self) -> Self;
    fn min_or(self, other: Self) -> Self;
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn round(self) -> Self;
    fn scale(self, n: Self) -> Self;
    fn shift_left(self, bits: u32) -> Self;
}

/// Vectors on which each operation is applied to all before the next operation starts.
#[derive(Clone, Copy)]
pub struct Group<S>(pub [S; GROUP]);

/// The number of vectors in a [`Group`].
pub const GROUP: usize = 4;

impl<S: Simd> Group<S> {
    /// Reads consecutive vectors.
    ///
    /// # Safety
    /// The processor has the instructions of `S`, and `from` is valid for [`GROUP`] vectors.
    #[inline(always)]
    pub unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            Self([
                S::load(from),
                S::load(from.add(S::LANES)),
                S::load(from.add(2 * S::LANES)),
                S::load(from.add(3 * S::LANES)),
            ])
        }
    }

    /// Writes consecutive vectors.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32) {
        for (i, vector) in self.0.into_iter().enumerate() {
            // SAFETY: the caller upholds this function's contract.
            unsafe { vector.store(to.add(i * S::LANES)) }
        }
    }
}

/// Defines methods that call those of a vector. A group passes each its own part of the `vectors`.
macro_rules! forward {
    ($over:ident: $($owner:ident::$name:ident($($vector:ident),*; $($other:ident: $kind:ty)?))*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self,)* $($other: $kind)?) -> Self {
            forward!(@ $over $owner::$name, [self $($vector)*] [$($other)?])
        }
    )*};
    (@ vector $function:path, [$($vector:ident)*] [$($other:ident)?]) => { $function($($vector,)* $($other)?) };
    (@ group $function:path, $vectors:tt $other:tt) => {
        Self([
            forward!(@ 0 $function, $vectors $other),
            forward!(@ 1 $function, $vectors $other),
            forward!(@ 2 $function, $vectors $other),
            forward!(@ 3 $function, $vectors $other),
        ])
    };
    (@ $index:literal $function:path, [$($vector:ident)*] [$($other:ident)?]) => {
        $function($($vector.0[$index],)* $($other)?)
    };
}

macro_rules! lanes {
    ($over:ident) => {
        forward!($over: Simd::of(; value: f32) Simd::mul_add(factor, term;) Simd::max_or(other;) Simd::min_or(other;));
        forward!($over: Simd::round(;) Simd::scale(n;) Simd::shift_left(; bits: u32));
        forward!($over: Simd::if_less(other, then, otherwise;));
    };
}

impl<S: Simd> Lanes for S {
    lanes!(vector);
}

impl<S: Simd> Lanes for Group<S> {
    lanes!(group);
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<S: Simd> $operator for Group<S> {
            type Output = Self;

            forward!(group: $operator::$method(other;));
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
