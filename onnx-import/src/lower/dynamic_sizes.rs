//! Reads an input as sizes. Those that depend on data become symbols that are bound at run time.

use ferrule_graph::limits::MAX_ELEMENTS;
use ferrule_graph::{DType, Result, Size, Var};

use super::{Call, Sizes, Value};

impl<'g> Call<'_, 'g> {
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
        let signed = |pair: &[Size]| if self.g.assume_equal(&pair[1], 0) { pair[0].clone() } else { -&pair[1] };
        let sizes: Vec<Size> = symbols.chunks(2).map(signed).collect();
        cache.borrow_mut().insert(list.index(), sizes.clone());
        Ok(sizes)
    }
}
