//! Checks of lengths and parameters.

use crate::error::{Error, Result};

/// The most elements in a shape. It leaves room for padding and for counting bytes, so that no kernel's sizes overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 64;

/// The number of elements in a shape. An axis of size 0 does not excuse the others from the limit.
pub(super) fn elements(shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().map(|&size| size.max(1)).fold(1, usize::saturating_mul);
    if bound > MAX_ELEMENTS {
        return Err(Error::TooLarge { shape: shape.to_vec() });
    }
    Ok(shape.iter().product())
}

/// Checks that a slice of length `actual` is a dense tensor of `shape`.
pub(super) fn length(operand: &'static str, actual: usize, shape: &[usize]) -> Result<()> {
    let expected = elements(shape)?;
    if actual != expected {
        return Err(Error::Length { operand, expected, actual });
    }
    Ok(())
}

/// Checks that a parameter is in `min..=65535`.
pub(super) fn small(name: &'static str, value: usize, min: usize) -> Result<()> {
    if !(min..=u16::MAX.into()).contains(&value) {
        return Err(Error::Parameter { name, value, expected: format!("from {min} to {}", u16::MAX) });
    }
    Ok(())
}
