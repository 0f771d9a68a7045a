//! Conversions and arithmetic operators for sizes.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Function, Repr, Size, Term};

/// The longest product of sums that is multiplied out. Without a bound, each further sum would double the terms.
const MAX_EXPANDED_COMPLEXITY: usize = 2048;

macro_rules! conversions {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Size {
            fn from(value: $integer) -> Self {
                Self(Repr::Known(i64::try_from(value).unwrap_or(i64::MAX)))
            }
        }
    )*};
}

conversions!(i32, i64, usize);

impl<T: Clone + Into<Size>> From<&T> for Size {
    fn from(value: &T) -> Self {
        value.clone().into()
    }
}

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.known() == Some(*other)
    }
}

fn add(a: &Size, b: &Size) -> Size {
    match (a.known(), b.known()) {
        (Some(a), Some(b)) => a.saturating_add(b).into(),
        (_, Some(0)) => a.clone(),
        _ => Size::of_terms(a.terms().into_iter().chain(b.terms())),
    }
}

fn mul(a: &Size, b: &Size) -> Size {
    match (a.known(), b.known()) {
        (Some(a), Some(b)) => a.saturating_mul(b).into(),
        (Some(1), _) => b.clone(),
        (_, Some(1)) => a.clone(),
        _ => {
            let left = a.terms();
            let right = b.terms();
            let complexity = a.complexity() * right.len() + b.complexity() * left.len();
            if complexity > MAX_EXPANDED_COMPLEXITY.max(a.complexity() + b.complexity()) {
                return Size::opaque(Function::Mul, a, b);
            }
            Size::of_terms(left.iter().flat_map(|x| right.iter().map(move |y| (x, y))).map(|(x, y)| Term {
                factors: [&x.factors[..], &y.factors[..]].concat(),
                coefficient: x.coefficient.saturating_mul(y.coefficient),
            }))
        }
    }
}

fn sub(a: &Size, b: &Size) -> Size {
    add(a, &-b)
}

fn div(a: &Size, b: &Size) -> Size {
    Size::apply(Function::Div, a, b)
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Into<Size>> $operator<T> for Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                $method(&self, &other.into())
            }
        }

        impl<T: Into<Size>> $operator<T> for &Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                $method(self, &other.into())
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for &Size {
    type Output = Size;

    fn neg(self) -> Size {
        self * -1
    }
}

impl Neg for Size {
    type Output = Size;

    fn neg(self) -> Size {
        -&self
    }
}
