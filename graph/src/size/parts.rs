//! A size taken apart, for storing it.

use super::{Factor, Function, Repr, Size, Symbol};

/// The outermost step of a size's expression.
pub(crate) enum SizeExpr {
    Known(i64),
    Symbol(Symbol),
    Div(Size, Size),
    Min(Size, Size),
    Max(Size, Size),
    /// Each term is a coefficient and its factors.
    Sum(Vec<(i64, Vec<Size>)>),
}

impl Size {
    pub(crate) fn parts(&self) -> SizeExpr {
        let terms = match &self.0 {
            Repr::Known(value) => return SizeExpr::Known(*value),
            Repr::Sum(terms) => terms,
        };
        match (&terms[0].factors[..], terms[0].coefficient, terms.len()) {
            ([Factor::Symbol(symbol)], 1, 1) => SizeExpr::Symbol(symbol.clone()),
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
