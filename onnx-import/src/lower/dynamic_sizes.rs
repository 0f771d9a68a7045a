//! Reads an input as sizes. Those that depend on data become symbols that are bound at run time.

use ferrule_graph::limits::MAX_ELEMENTS;
use ferrule_graph::{DType, ReduceOp, Result, Size, Var};

use super::{Call, Sizes, Value};
use crate::error::ensure;

/// The greatest denominator of a fraction that is found at run time.
const MAX_DENOMINATOR: i64 = 1 << 14;

impl<'g> Call<'_, 'g> {
    /// Floats that only a call knows, each as the numerator and the positive denominator of the simplest fraction that
    /// is nearest to it.
    pub(crate) fn fractions(&self, value: &Value<'g>) -> Result<Vec<(Size, Size)>> {
        if let Value::Sizes(sizes) = value {
            return Ok(sizes.elements.iter().map(|size| (self.g.simplify(size), sizes.denominator.into())).collect());
        }
        let floats = value.var(self.g)?;
        let len = self.g.fix_size(&Size::product(&floats.shape()))?;
        ensure!(len <= Sizes::MAX_ELEMENTS as i64, "{len} numbers are more than any tensor has axes");
        if len == 0 {
            return Ok(Vec::new());
        }
        let floats = floats.cast(DType::F32)?.reshape([len, 1])?;
        let candidates = (self.g.iota(MAX_DENOMINATOR)? + 1)?.cast(DType::F32)?;
        let errors = (((floats * candidates)?.round()? / candidates)? - floats)?.abs()?;
        let denominators = (errors.reduce(ReduceOp::ArgMin, &[1])? + 1)?;
        let numerators = (floats * denominators.cast(DType::F32))?.round()?.cast(DType::I64)?;
        let both = self.g.concat(&[numerators, (denominators - 1)?], 1)?.reshape([2 * len])?;
        Ok(self.bind_sizes(both, 2 * len)?.chunks(2).map(|pair| (pair[0].clone(), pair[1].max(0) + 1)).collect())
    }

    pub(super) fn sizes_in(&self, value: &Value<'g>) -> Result<Vec<Size>> {
        match value {
            Value::Sizes(sizes) => Ok(sizes.elements.iter().map(|n| self.g.simplify(n) / sizes.denominator).collect()),
            Value::Joined(_, parts) => {
                Ok(parts.iter().map(|part| self.sizes_in(part)).collect::<Result<Vec<_>>>()?.concat())
            }
            _ => {
                let list = value.var(self.g)?;
                match self.g.fix_size(&Size::product(&list.shape()))? {
                    len if len <= Sizes::MAX_ELEMENTS as i64 && !list.is_constant() => {
                        self.bind_sizes(list.reshape([len])?, len)
                    }
                    _ => Ok(self.fixed(list)?.scalars().map(|value| value.to_i64().into()).collect()),
                }
            }
        }
    }

    /// A symbol is never negative, so each element becomes two, its positive and its negative part. One of them is
    /// assumed to be zero.
    fn bind_sizes(&self, list: Var<'g>, len: i64) -> Result<Vec<Size>> {
        let cache = &self.scope.context.dynamic_sizes;
        if let Some(sizes) = cache.borrow().get(&list.index()) {
            return Ok(sizes.iter().map(|size| self.g.simplify(size)).collect());
        }
        // Compute all elements before binding any, so that the host waits for the device only once.
        let whole = list.cast(DType::I64)?.clamp(-MAX_ELEMENTS, MAX_ELEMENTS)?;
        let signed_parts = [whole.relu()?, (-whole)?.relu()?];
        let element = |i: i64| signed_parts[i as usize % 2].slice(0, i / 2, 1, 1)?.reshape([0; 0]);
        let elements = (0..2 * len).map(element).collect::<Result<Vec<_>>>()?;
        let symbols = elements.into_iter().map(Var::to_size).collect::<Result<Vec<_>>>()?;
        let signed = |pair: &[Size]| {
            if !self.g.speculates() {
                &pair[0] - &pair[1]
            } else if self.g.assume_equal(&pair[1], 0) {
                pair[0].clone()
            } else {
                -&pair[1]
            }
        };
        let sizes: Vec<Size> = symbols.chunks(2).map(signed).collect();
        cache.borrow_mut().insert(list.index(), sizes.clone());
        Ok(sizes)
    }
}
