//! The values of symbols in one call.

use super::{Size, Symbol};
use crate::error::ensure;
use crate::{Error, Result, Scalar, Shape, Tensor, limits};

/// A value for each symbol of a graph, as [`Graph::bind`](crate::Graph::bind) reads them off the inputs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bindings {
    /// The id of each bound symbol with its value, sorted.
    values: Vec<(usize, i64)>,
}

impl Bindings {
    /// The value of `size`, which may be negative.
    pub fn value(&self, size: &Size) -> Result<i64> {
        size.eval(self).ok_or_else(|| Error::Invalid(format!("no input gives the size {size}")))
    }

    /// The value of `size` as a count or a position.
    pub fn size(&self, size: &Size) -> Result<usize> {
        let value = self.value(size)?;
        if value < 0 {
            return Err(Error::Invalid(format!("the size {size} is negative: {value}")));
        }
        usize::try_from(value).map_err(|_| limits::exceeded(format_args!("a size of {value}"), usize::MAX, "elements"))
    }

    /// The value of each size of `shape`, which must be within [`limits::MAX_ELEMENTS`].
    pub fn shape(&self, shape: &[Size]) -> Result<Shape> {
        let shape = shape.iter().map(|size| self.size(size)).collect::<Result<Shape>>()?;
        limits::check_elements(shape.iter().map(|&size| size as i64), format_args!("the shape {shape}"))?;
        Ok(shape)
    }

    /// Binds the new symbols in the `declared` shape of a [`TupleElement`](crate::Op::TupleElement) node to the
    /// `actual` shape of its value. It is an error if the two disagree.
    pub fn observe(&mut self, declared: &[Size], actual: &[usize]) -> Result<()> {
        let fits = self.unify(declared, actual);
        ensure!(fits, "a result has the sizes {actual:?}, where {declared:?} were expected");
        Ok(())
    }

    /// The shape that a result of a loop without passes takes in place of its `actual` one, which lacks the sizes that
    /// only a pass would have shown.
    pub fn empty_shape(&self, declared: &[Size], actual: &[usize]) -> Option<Shape> {
        if actual.first() != Some(&0) || declared.len() != actual.len() {
            return None;
        }
        let item = declared.iter().zip(actual).skip(1).map(|(size, &given)| self.size(size).unwrap_or(given));
        Some([0].into_iter().chain(item).collect())
    }

    /// Binds the symbol of a [`BindDim`](crate::Op::BindDim) node to the value of its input.
    pub fn bind_dim(&mut self, symbol: &Size, value: &Tensor) -> Result<()> {
        let value = value.scalars().next().map_or(0, Scalar::to_i64);
        ensure!((0..=Symbol::MAX).contains(&value), "{value} cannot be a size");
        self.observe(std::slice::from_ref(symbol), &[value as usize])
    }

    /// Only the bindings of these symbols, which must be in the order of [`Graph::symbols`](crate::Graph::symbols). Use
    /// it as the key of a plan that depends on no others.
    pub fn restricted_to(&self, symbols: &[Size]) -> Self {
        let value = |size: &Size| size.as_symbol().and_then(|symbol| Some((symbol.id, self.get(symbol)?)));
        Self { values: symbols.iter().filter_map(value).collect() }
    }

    /// Sizes to reserve memory for: each symbol that has changed since `earlier` is doubled, and grows by at least
    /// `min_growth`. They need not satisfy any guard.
    pub fn doubled_since(&self, earlier: &Self, min_growth: usize) -> Self {
        let grown = |&(id, value): &(usize, i64)| {
            let is_unchanged = earlier.values.binary_search(&(id, value)).is_ok();
            (id, if is_unchanged { value } else { (value + value.max(min_growth as i64)).min(Symbol::MAX) })
        };
        Self { values: self.values.iter().map(grown).collect() }
    }

    /// Takes the values of the still unbound symbols in `declared` from `actual`, and says if the two then agree.
    pub(crate) fn unify(&mut self, declared: &[Size], actual: &[usize]) -> bool {
        for (size, &value) in declared.iter().zip(actual) {
            if let Some(symbol) = size.as_symbol()
                && value <= Symbol::MAX as usize
                && let Err(place) = self.position(symbol)
            {
                self.values.insert(place, (symbol.id, value as i64));
            }
        }
        self.shape(declared).is_ok_and(|shape| *shape == *actual)
    }

    pub(super) fn get(&self, symbol: &Symbol) -> Option<i64> {
        Some(self.values[self.position(symbol).ok()?].1)
    }

    fn position(&self, symbol: &Symbol) -> Result<usize, usize> {
        match self.values.get(symbol.id) {
            Some(&(id, _)) if id == symbol.id => Ok(id),
            _ => self.values.binary_search_by_key(&symbol.id, |&(id, _)| id),
        }
    }
}
