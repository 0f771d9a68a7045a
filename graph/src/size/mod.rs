//! Sizes that are expressions over symbols.
//!
//! A size is kept as a polynomial in canonical form, so two sizes that the rules of arithmetic make equal
//! compare equal. Division, minimum and maximum are simplified where possible and are otherwise opaque factors. So
//! is a product that would be very long if it were multiplied out.

mod bindings;
mod guard;
mod operators;
mod parts;
mod simplify;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

pub use bindings::Bindings;
pub use guard::{Guard, Relation};
pub use parts::SizeExpr;
pub(crate) use simplify::gcd;

/// An integer that may depend on symbols, such as `batch` or `(height + 1)/2`.
///
/// Sizes take `+`, `-`, `*`, and `/`, which rounds down and gives 0 for a divisor of 0. Arithmetic saturates.
///
/// ```
/// # use ferrule_graph::*;
/// let g = Builder::new();
/// let n = g.symbol("n");
/// assert_eq!((&n * 6 + 3) / 3, &n * 2 + 1);
/// assert_eq!(((&n + 1) * (&n - 1)).to_string(), "n·n - 1");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Size(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Known(i64),
    /// Sorted by factors; no coefficient is zero, and some term has a factor.
    Sum(Arc<[Term]>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    /// Sorted.
    factors: Vec<Factor>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Factor {
    Symbol(Symbol),
    Apply(Function, Repr, Repr),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Function {
    Mul,
    Div,
    Min,
    Max,
}

/// An unknown between 0 and [`Symbol::MAX`]. Its name is only for display.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Symbol {
    pub(crate) id: usize,
    pub(crate) name: Arc<str>,
}

impl Symbol {
    /// Above any real axis, and low enough to tell that `i64::MAX` as a slice's end is beyond it.
    pub(crate) const MAX: i64 = crate::limits::MAX_ELEMENTS;

    /// A long name is cut, since a message may repeat it thousands of times.
    pub(crate) fn new(id: usize, name: &str) -> Self {
        Self { id, name: name[..name.floor_char_boundary(256)].into() }
    }
}

/// A [`Shape`](crate::Shape) of [`Size`]s from a mix of integers and sizes, which are cloned: `shape![batch, 3, 224]`.
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {
        $crate::Shape::<$crate::Size>::from([$($crate::Size::from(&$size)),*])
    };
}

impl Size {
    /// The size 0.
    pub const ZERO: Self = Self(Repr::Known(0));
    /// The size 1.
    pub const ONE: Self = Self(Repr::Known(1));

    /// The value, if it depends on no symbol.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let n = g.symbol("n");
    /// assert_eq!(n.known(), None);
    /// assert_eq!((&n + 2 - &n).known(), Some(2));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn known(&self) -> Option<i64> {
        match self.0 {
            Repr::Known(value) => Some(value),
            Repr::Sum(_) => None,
        }
    }

    /// The product of `sizes`: the number of elements of a shape.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let batch = g.symbol("batch");
    /// assert_eq!(Size::product(&shape![batch, 3, 4]), batch * 12);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Self {
        sizes.into_iter().fold(Self::ONE, |product, size| product * size)
    }

    /// The value under `bindings`, if they bind every symbol in it.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let n = g.symbol("n");
    /// g.input("x", DType::F32, [&n])?;
    /// let bindings = g.finish().bind(&[Tensor::zeros(DType::F32, [5])?])?;
    /// assert_eq!((n * 2).eval(&bindings), Some(10));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn eval(&self, bindings: &Bindings) -> Option<i64> {
        self.0.eval(&|symbol| bindings.get(symbol))
    }

    /// An estimate of the value, with every symbol taken as 256. Use it for heuristics that affect speed, never
    /// results.
    pub fn estimate(&self) -> i64 {
        self.0.eval(&|_| Some(256)).unwrap_or(0)
    }

    /// The size with each symbol that `value_of` knows replaced.
    pub(crate) fn substitute(&self, value_of: &dyn Fn(&Symbol) -> Option<Size>) -> Self {
        let Repr::Sum(terms) = &self.0 else { return self.clone() };
        let replaced = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => value_of(symbol).unwrap_or_else(|| Self::of_symbol(symbol.clone())),
            Factor::Apply(function, a, b) => {
                Self::apply(*function, &Self(a.clone()).substitute(value_of), &Self(b.clone()).substitute(value_of))
            }
        };
        terms.iter().fold(Self::ZERO, |sum, term| {
            sum + term.factors.iter().fold(Self::from(term.coefficient), |product, factor| product * replaced(factor))
        })
    }

    pub(crate) fn of_symbol(symbol: Symbol) -> Self {
        Self::of_factor(Factor::Symbol(symbol))
    }

    /// The symbol, if the size is nothing else.
    pub(crate) fn as_symbol(&self) -> Option<&Symbol> {
        let Repr::Sum(terms) = &self.0 else { return None };
        match &terms[..] {
            [Term { factors, coefficient: 1 }] => match &factors[..] {
                [Factor::Symbol(symbol)] => Some(symbol),
                _ => None,
            },
            _ => None,
        }
    }

    /// Every occurrence of a symbol.
    pub(crate) fn symbols(&self) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        let mut pending: Vec<_> = self.0.factors().collect();
        while let Some(factor) = pending.pop() {
            match factor {
                Factor::Symbol(symbol) => symbols.push(symbol.clone()),
                Factor::Apply(_, a, b) => pending.extend(a.factors().chain(b.factors())),
            }
        }
        symbols.reverse();
        symbols
    }

    /// The distinct symbols of `sizes`, in order.
    pub(crate) fn symbols_in<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> BTreeSet<Symbol> {
        let distinct: HashSet<&Size> = sizes.into_iter().filter(|size| size.known().is_none()).collect();
        distinct.into_iter().flat_map(Size::symbols).collect()
    }

    /// The number of symbols and operations in the expression, which is 0 for a constant. Of two equal sizes, a graph
    /// keeps the less complex.
    pub fn complexity(&self) -> usize {
        self.0.complexity()
    }

    /// How deep opaque factors are nested.
    pub(crate) fn nesting(&self) -> usize {
        self.0.nesting()
    }

    fn of_factor(factor: Factor) -> Self {
        Self(Repr::Sum([Term { factors: vec![factor], coefficient: 1 }].into()))
    }

    fn terms(&self) -> Vec<Term> {
        match &self.0 {
            Repr::Known(0) => Vec::new(),
            Repr::Known(value) => vec![Term { factors: Vec::new(), coefficient: *value }],
            Repr::Sum(terms) => terms.to_vec(),
        }
    }

    /// The canonical sum of `terms`.
    fn of_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut sum = BTreeMap::<Vec<Factor>, i64>::new();
        for Term { mut factors, coefficient } in terms {
            factors.sort();
            let total = sum.entry(factors).or_default();
            *total = total.saturating_add(coefficient);
        }
        sum.retain(|_, coefficient| *coefficient != 0);
        if sum.keys().all(Vec::is_empty) {
            return Self(Repr::Known(sum.into_values().sum()));
        }
        Self(Repr::Sum(sum.into_iter().map(|(factors, coefficient)| Term { factors, coefficient }).collect()))
    }
}

impl Repr {
    fn factors(&self) -> impl Iterator<Item = &Factor> {
        let terms: &[Term] = if let Self::Sum(terms) = self { terms } else { &[] };
        terms.iter().flat_map(|term| &term.factors)
    }

    fn complexity(&self) -> usize {
        let complexity =
            |factor: &Factor| if let Factor::Apply(_, a, b) = factor { 2 + a.complexity() + b.complexity() } else { 1 };
        self.factors().map(complexity).sum()
    }

    fn nesting(&self) -> usize {
        let nesting =
            |factor: &Factor| if let Factor::Apply(_, a, b) = factor { 1 + a.nesting().max(b.nesting()) } else { 0 };
        self.factors().map(nesting).max().unwrap_or(0)
    }

    fn eval(&self, value_of: &impl Fn(&Symbol) -> Option<i64>) -> Option<i64> {
        let terms = match self {
            Self::Known(value) => return Some(*value),
            Self::Sum(terms) => terms,
        };
        terms.iter().try_fold(0i64, |sum, term| {
            let product = term.factors.iter().try_fold(term.coefficient, |product, factor| {
                Some(product.saturating_mul(match factor {
                    Factor::Symbol(symbol) => value_of(symbol)?,
                    Factor::Apply(function, a, b) => function.eval(a.eval(value_of)?, b.eval(value_of)?),
                }))
            })?;
            Some(sum.saturating_add(product))
        })
    }
}

impl Function {
    fn eval(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Mul => a.saturating_mul(b),
            Self::Div if b == 0 => 0,
            Self::Div => a.saturating_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }
}

impl fmt::Display for Repr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match self {
            Self::Known(value) => return write!(f, "{value}"),
            Self::Sum(terms) => terms,
        };
        // The constant sorts first, and reads best last.
        let (constant, rest) = terms.split_at(usize::from(terms[0].factors.is_empty()));
        for (i, term) in rest.iter().chain(constant).enumerate() {
            let sign = match (i == 0, term.coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let magnitude = term.coefficient.unsigned_abs();
            let mut parts = Vec::new();
            if magnitude != 1 || term.factors.is_empty() {
                parts.push(magnitude.to_string());
            }
            parts.extend(term.factors.iter().map(Factor::to_string));
            write!(f, "{sign}{}", parts.join("·"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => symbol.name.escape_debug().fmt(f),
            Self::Apply(Function::Mul, a, b) => write!(f, "({a})·({b})"),
            Self::Apply(Function::Div, a, b @ Repr::Known(_)) => write!(f, "⌊({a})/{b}⌋"),
            Self::Apply(Function::Div, a, b) => write!(f, "⌊({a})/({b})⌋"),
            Self::Apply(Function::Min, a, b) => write!(f, "min({a}, {b})"),
            Self::Apply(Function::Max, a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests;
