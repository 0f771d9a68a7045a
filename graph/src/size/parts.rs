//! A size taken apart, for storing or translating it.

use super::{Factor, Function, Repr, Size};

/// The outermost step of a size's expression.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SizeExpr {
    /// A constant.
    Known(i64),
    /// The size is one symbol, which has this name.
    Symbol(String),
    /// The quotient, rounded down, or 0 for a divisor of 0.
    Div(Size, Size),
    /// The lesser.
    Min(Size, Size),
    /// The greater.
    Max(Size, Size),
    /// Each term is a coefficient and its factors.
    Sum(Vec<(i64, Vec<Size>)>),
}

impl Size {
    /// The outermost step of its expression.
    pub fn parts(&self) -> SizeExpr {
        let terms = match &self.0 {
            Repr::Known(value) => return SizeExpr::Known(*value),
            Repr::Sum(terms) => terms,
        };
        match (&terms[0].factors[..], terms[0].coefficient, terms.len()) {
            ([Factor::Symbol(symbol)], 1, 1) => SizeExpr::Symbol(symbol.name.to_string()),
            ([Factor::Apply(function, a, b)], 1, 1) => {
                let a = Self(a.clone());
                let b = Self(b.clone());
                match function {
                    Function::Mul => SizeExpr::Sum(vec![(1, vec![a, b])]),
                    Function::Div => SizeExpr::Div(a, b),
                    Function::Min => SizeExpr::Min(a, b),
                    Function::Max => SizeExpr::Max(a, b),
                }
            }
            _ => {
                let factors = |factors: &[Factor]| factors.iter().cloned().map(Self::of_factor).collect();
                SizeExpr::Sum(terms.iter().map(|term| (term.coefficient, factors(&term.factors))).collect())
            }
        }
    }
}
