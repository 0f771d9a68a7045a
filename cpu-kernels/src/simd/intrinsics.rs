//! Macros that let a vector type be written as a table of intrinsics.

/// Defines methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($(#[$unsafety:tt])? $visibility:vis fn $name:ident($($argument:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some bodies only call other methods")]
        $visibility $($unsafety)? fn $name($($argument)*) -> $result {
            // SAFETY: a vector proves that the instructions exist; for the rest, the function's caller vouches.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            intrinsics! {
                fn $method(self, other: Self) -> Self = Self($intrinsic(self.0, other.0));
            }
        }
    )*};
}
