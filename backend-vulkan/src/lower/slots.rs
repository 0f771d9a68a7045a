//! The memory of a step, before it has addresses.
//!
//! Launches are made with numbered placeholders, so that one lowering serves all identical layers of a model.

use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::Lowering;
use crate::access::{View, check_size};
use crate::driver::Region;
use crate::error::Result;

/// What a placeholder stands for. Each will start at an address that is aligned for every vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// The packed form of the second input.
    PackedWeights,
    /// Where an index that is out of range is reported.
    IndexFault,
    /// Where a loop that the driver ended early is reported.
    LoopLimit,
    /// Where a value that was too large for `f16` is reported.
    Overflow,
    /// One of the schedule's buffers that the step touches.
    Buffer(usize),
    /// Memory that lives only from one launch of the step to another.
    Temporary(usize),
}

impl Slot {
    pub(crate) fn region(self, len: usize) -> Region {
        let number = match self {
            Self::PackedWeights => 0,
            Self::IndexFault => 1,
            Self::LoopLimit => 2,
            Self::Overflow => 3,
            Self::Buffer(i) => 4 + 2 * i,
            Self::Temporary(i) => 5 + 2 * i,
        };
        Region::placeholder(number, len)
    }

    pub(crate) fn of(region: Region) -> Self {
        match region.placeholder_index().expect("a lowering knows no addresses") {
            0 => Self::PackedWeights,
            1 => Self::IndexFault,
            2 => Self::LoopLimit,
            3 => Self::Overflow,
            number if number % 2 == 0 => Self::Buffer(number / 2 - 2),
            number => Self::Temporary(number / 2 - 2),
        }
    }
}

impl Lowering<'_> {
    /// A dense tensor with arbitrary contents.
    pub(super) fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let elements = shape.iter().fold(1, |elements: usize, &size| elements.saturating_mul(size));
        check_size(elements)?;
        let region = Slot::Temporary(self.temporaries.len()).region(dtype.bytes() * elements);
        self.temporaries.push(region.len);
        Ok(View { region, dtype, layout: Layout::dense(shape) })
    }
}
