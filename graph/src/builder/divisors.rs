//! Checks that run with the graph, such as the one that makes a division of integers by zero an error.
//!
//! No backend reports that by itself, but every one reports a gather index that is out of range. So the check is a
//! gather from a table of one element, with index 1 where the divisor is zero. The gather's origin holds the error
//! message.

use super::Var;
use crate::error::ensure;
use crate::{DType, Instr, Op, Origin, Result, Size, Tensor};

const DIVISION_BY_ZERO: &str = "integer division by zero";

impl Var<'_> {
    /// The same integers, with a check that none is zero. `quotient` is the result's shape: an empty one needs no
    /// check.
    pub(super) fn checked_divisor(self, quotient: &[Size]) -> Result<Self> {
        let elements = Size::product(quotient);
        if elements == 0 || self.is_known_to_lack_zero()? {
            return Ok(self);
        }
        ensure!(!self.is_constant() || elements.known().is_none(), "{DIVISION_BY_ZERO}");
        self.failing_where(self.equal(0)?.and(self.builder.size(elements)?.greater(0))?)
    }

    /// The same value, but a call fails if any of `divides_by_zero`, which has its shape, is true.
    pub(super) fn failing_where(self, divides_by_zero: Self) -> Result<Self> {
        self.asserting_not(divides_by_zero, DIVISION_BY_ZERO)
    }

    /// The same value, but a call that needs it fails with `message` if any of `is_wrong` is true. The two broadcast.
    #[doc(alias = "assert")]
    pub fn asserting_not(self, is_wrong: Self, message: &str) -> Result<Self> {
        let g = self.builder;
        let table = g.constant(Tensor::vector(vec![true]));
        let axes: Vec<i64> = (0..is_wrong.rank() as i64).collect();
        let index = is_wrong.max(&axes)?.cast(DType::I32)?;
        let origins = g.0.borrow().origins.clone();
        let origin = origins.first().cloned().unwrap_or_else(|| Origin::new(format!("%{}", self.index()), "Div"));
        g.set_origin(origin.asserting(message));
        let has_passed = table.gather(0, index);
        g.set_origins(&origins);
        has_passed?.broadcast_to(is_wrong.shape())?.select(self, self)
    }

    fn is_known_to_lack_zero(self) -> Result<bool> {
        if let Some(value) = self.uniform_value() {
            return Ok(value.to_i64() != 0);
        }
        if self.is_constant() {
            return Ok(self.fix_value()?.scalars().all(|value| value.to_i64() != 0));
        }
        let Op::Map(program) = self.op() else { return Ok(false) };
        Ok(matches!(program.instr(program.outputs()[0]), Instr::Size(size) if *size.bounds().start() > 0))
    }
}
