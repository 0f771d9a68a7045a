//! Evaluates sizes, and notes which were asked for.

use std::cell::RefCell;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Bindings, Shape, Size};
use ferrule_runtime::schedule::Operand;
use ferrule_runtime::tensor_core::Layout;

/// Anything computed through this holds for all bindings in which the sizes that it read keep their values.
pub(super) struct Sizes<'a> {
    bindings: &'a Bindings,
    read: RefCell<Vec<(Size, i64)>>,
}

impl<'a> Sizes<'a> {
    pub(super) fn new(bindings: &'a Bindings) -> Self {
        Self { bindings, read: RefCell::default() }
    }

    pub(super) fn value(&self, size: &Size) -> Result<i64> {
        let mut read = self.read.borrow_mut();
        if let Some(value) = size.known() {
            return Ok(value);
        }
        if let Some(&(_, value)) = read.iter().find(|(old, _)| old == size) {
            return Ok(value);
        }
        let value = self.bindings.value(size)?;
        read.push((size.clone(), value));
        Ok(value)
    }

    pub(super) fn size(&self, size: &Size) -> Result<usize> {
        Ok(usize::try_from(self.value(size)?).or_else(|_| self.bindings.size(size))?)
    }

    pub(super) fn shape(&self, shape: &[Size]) -> Result<Shape> {
        shape.iter().map(|size| self.size(size)).collect()
    }

    pub(super) fn layout(&self, operand: &Operand) -> Result<Layout> {
        let sizes = operand.shape.iter().chain(&operand.strides).chain([&operand.offset]);
        for size in sizes {
            self.value(size)?;
        }
        Ok(operand.bind(self.bindings)?)
    }

    pub(super) fn into_read(self) -> Vec<(Size, i64)> {
        self.read.into_inner()
    }
}
