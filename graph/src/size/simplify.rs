//! Division, minimum and maximum of sizes, and the interval arithmetic that simplifies them.

use std::ops::RangeInclusive;

use super::{Factor, Function, Repr, Size, Symbol, Term};

impl Size {
    /// The smaller of two sizes.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let n = g.symbol("n");
    /// assert_eq!(n.min(&n + 1), n);
    /// assert_eq!(n.min(8).to_string(), "min(8, n)");
    /// # Ok::<(), Error>(())
    /// ```
    pub fn min(&self, other: impl Into<Size>) -> Self {
        Self::apply(Function::Min, self, &other.into())
    }

    /// The larger of two sizes.
    pub fn max(&self, other: impl Into<Size>) -> Self {
        Self::apply(Function::Max, self, &other.into())
    }

    /// The quotient, rounded up.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// assert_eq!(Size::from(7).div_ceil(2), 4);
    /// let n = g.symbol("n");
    /// assert_eq!((&n * 2 + 1).div_ceil(2), n + 1);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn div_ceil(&self, divisor: impl Into<Size>) -> Self {
        let divisor = divisor.into();
        match divisor.known() {
            Some(positive @ 1..) if self.known().is_none() => (self + (positive - 1)) / positive,
            _ => -(-self / divisor),
        }
    }

    /// A range that holds the value, whatever the symbols are.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// assert_eq!((g.symbol("n").min(8) + 1).bounds(), 1..=9);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn bounds(&self) -> RangeInclusive<i64> {
        let (low, high) = self.0.bounds();
        let clamp = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        clamp(low)..=clamp(high)
    }

    pub(super) fn apply(function: Function, a: &Size, b: &Size) -> Self {
        if let (Some(a), Some(b)) = (a.known(), b.known()) {
            return function.eval(a, b).into();
        }
        let simpler = match (function, b.known()) {
            (Function::Mul, _) => Some(a * b),
            (Function::Div, Some(0)) => Some(Self::ZERO),
            (Function::Div, Some(divisor @ 1..)) => Some(a.divide_by_number(divisor)),
            (Function::Div, Some(divisor)) => divisor.checked_neg().map(|divisor| (-a).divide_by_number(divisor)),
            (Function::Div, None) => a.divide_exactly(b),
            (Function::Min, _) => ordered(a, b).map(|(least, _)| least.clone()),
            (Function::Max, _) => ordered(a, b).map(|(_, greatest)| greatest.clone()),
        };
        let flat = || a.flattened(function, b).or_else(|| b.flattened(function, a));
        simpler.or_else(flat).unwrap_or_else(|| Self::opaque(function, a, b))
    }

    /// `max(max(a, b) + k, c) = max(a + k, max(b + k, c))` for numbers `b`, `k` and `c`, and the same for `min`. That
    /// keeps a chain of crops one level deep.
    fn flattened(&self, function: Function, c: &Size) -> Option<Self> {
        let (Repr::Sum(terms), Function::Min | Function::Max) = (&self.0, function) else { return None };
        let (k, factors) = match &terms[..] {
            [Term { factors, coefficient: 1 }] => (0, factors),
            [constant, Term { factors, coefficient: 1 }] if constant.factors.is_empty() => {
                (constant.coefficient, factors)
            }
            _ => return None,
        };
        let [Factor::Apply(inner, Repr::Known(b), a)] = &factors[..] else { return None };
        if *inner != function {
            return None;
        }
        let limit = function.eval(b.checked_add(k)?, c.known()?);
        Some(Self::apply(function, &(Self(a.clone()) + k), &limit.into()))
    }

    pub(super) fn opaque(function: Function, a: &Size, b: &Size) -> Self {
        let (a, b) = if function != Function::Div && b.0 < a.0 { (b, a) } else { (a, b) };
        Self::of_factor(Factor::Apply(function, a.0.clone(), b.0.clone()))
    }

    /// Uses ⌊(d·q + r)/d⌋ = q + ⌊r/d⌋, with a constant in `r` that lies in `0..d`.
    fn divide_by_number(&self, divisor: i64) -> Self {
        let mut whole = Vec::new();
        let mut rest = Vec::new();
        for Term { factors, coefficient } in self.terms() {
            if factors.is_empty() || coefficient % divisor == 0 {
                whole.push(Term { factors: factors.clone(), coefficient: coefficient.div_euclid(divisor) });
                rest.push(Term { factors, coefficient: coefficient.rem_euclid(divisor) });
            } else {
                rest.push(Term { factors, coefficient });
            }
        }
        Self::of_terms(whole) + Self::of_terms(rest).divide_remainder(divisor)
    }

    fn divide_remainder(&self, divisor: i64) -> Self {
        let (low, high) = self.0.bounds();
        if low >= 0 && high < divisor.into() {
            return Self::ZERO;
        }
        let terms = self.terms();
        let common =
            terms.iter().fold(divisor.unsigned_abs(), |g, term| gcd(g, term.coefficient.unsigned_abs())) as i64;
        if common > 1 {
            let reduced = terms.into_iter().map(|term| Term { coefficient: term.coefficient / common, ..term });
            return Self::of_terms(reduced).divide_by_number(divisor / common);
        }
        // ⌊(⌊a/b⌋ + k)/d⌋ = ⌊(a + b·k)/(b·d)⌋ keeps a chain of strided layers one division deep.
        for term in terms.iter().filter(|term| term.coefficient == 1) {
            if let [inner @ Factor::Apply(Function::Div, a, Repr::Known(b @ 1..))] = &term.factors[..]
                && let Some(both) = b.checked_mul(divisor).filter(|&both| both < i32::MAX.into())
            {
                return ((self - Self::of_factor(inner.clone())) * *b + Self(a.clone())).divide_by_number(both);
            }
        }
        Self::of_factor(Factor::Apply(Function::Div, self.0.clone(), Repr::Known(divisor)))
    }

    /// The quotient, where the divisor is one product that every term holds and is never zero.
    fn divide_exactly(&self, divisor: &Size) -> Option<Self> {
        self.div_exact(divisor).filter(|quotient| *quotient == 0 || !divisor.bounds().contains(&0))
    }

    /// The exact quotient, if polynomial long division finds one. Unlike `/`, it cancels a divisor that may be zero.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let n = g.symbol("n");
    /// assert_eq!((&n * 12).div_exact(&(&n * 4)), Some(3.into()));
    /// assert_eq!((&n + 1).div_exact(&n), None);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn div_exact(&self, divisor: &Size) -> Option<Self> {
        let mut rest = self.clone();
        let mut quotient = Self::ZERO;
        let leading =
            |size: &Size| size.terms().into_iter().max_by_key(|term| (term.factors.len(), term.factors.clone()));
        let by = leading(divisor)?;
        // Long division: each step removes the leading term, and an exact quotient is never longer than this.
        for _ in 0..=self.terms().len() {
            let Some(mut term) = leading(&rest) else { return Some(quotient) };
            for factor in &by.factors {
                term.factors.remove(term.factors.iter().position(|own| own == factor)?);
            }
            if term.coefficient.checked_rem(by.coefficient)? != 0 {
                return None;
            }
            let step = Self::of_terms([Term { coefficient: term.coefficient / by.coefficient, ..term }]);
            rest = rest - &step * divisor;
            quotient = quotient + step;
        }
        None
    }
}

/// The two sizes in ascending order, if that is the same for all values of their symbols.
fn ordered<'a>(a: &'a Size, b: &'a Size) -> Option<(&'a Size, &'a Size)> {
    let (low, high) = (a - b).0.bounds();
    if high <= 0 { Some((a, b)) } else { (low >= 0).then_some((b, a)) }
}

/// The greatest common divisor.
pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

type Interval = (i128, i128);

impl Repr {
    fn bounds(&self) -> Interval {
        let terms = match self {
            Self::Known(value) => return ((*value).into(), (*value).into()),
            Self::Sum(terms) => terms,
        };
        terms.iter().fold((0, 0), |(low, high), term| {
            let coefficient = i128::from(term.coefficient);
            let product = term.factors.iter().map(Factor::bounds).fold((coefficient, coefficient), multiply);
            (low.saturating_add(product.0), high.saturating_add(product.1))
        })
    }
}

/// Clamped, so that a sum of terms cannot saturate and then come back.
fn multiply(a: Interval, b: Interval) -> Interval {
    const FAR: i128 = 1 << 100;
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)].map(|(x, y)| x.saturating_mul(y).clamp(-FAR, FAR));
    (corners.into_iter().fold(FAR, i128::min), corners.into_iter().fold(-FAR, i128::max))
}

impl Factor {
    fn bounds(&self) -> Interval {
        let Self::Apply(function, a, b) = self else { return (0, Symbol::MAX.into()) };
        let a = a.bounds();
        let b = b.bounds();
        match function {
            Function::Mul => multiply(a, b),
            Function::Min => (a.0.min(b.0), a.1.min(b.1)),
            Function::Max => (a.0.max(b.0), a.1.max(b.1)),
            Function::Div if b.0 == b.1 && b.0 > 0 => (a.0.div_euclid(b.0), a.1.div_euclid(b.0)),
            Function::Div if b.0 >= 0 => (a.0.min(0), a.1.max(0)),
            Function::Div => multiply(a, (-1, 1)),
        }
    }
}
