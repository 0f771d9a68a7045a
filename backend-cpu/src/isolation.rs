//! A build for memory checkers, in which every buffer of a run is an allocation of its own, of its exact size.
//!
//! Values that share an arena, and tensors with their padding, would hide each other's overruns.

use ferrule_runtime::Result;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Schedule, Storage};

use crate::memory::{Address, PageBuffer};

/// Whether this is such a build.
pub(crate) const IS_ISOLATED: bool = option_env!("FERRULE_ISOLATE_BUFFERS").is_some();

/// Copies of a run's buffers, with the address of each original that is an output.
pub(crate) struct Isolated(Vec<(PageBuffer, Option<Address>)>);

impl Isolated {
    /// Replaces each of `buffers` by a copy.
    ///
    /// # Safety
    /// They are the schedule's, dense and of the bound sizes, and outlive the result.
    pub(crate) unsafe fn new(schedule: &Schedule, sizes: &Bindings, buffers: &mut [Address]) -> Result<Self> {
        let mut copies = Vec::new();
        for (buffer, address) in schedule.buffers.iter().zip(buffers) {
            let copy = PageBuffer::new(match &buffer.storage {
                Storage::Constant(tensor) => tensor.bytes().len(),
                _ => sizes.size(&buffer.len)? * buffer.dtype.bytes(),
            })?;
            if !matches!(buffer.storage, Storage::Scratch) {
                // SAFETY: the caller upholds this function's contract.
                unsafe { copy.start().0.copy_from_nonoverlapping(address.0, copy.len()) };
            }
            let original = std::mem::replace(address, copy.start());
            copies.push((copy, matches!(buffer.storage, Storage::Output(_)).then_some(original)));
        }
        Ok(Self(copies))
    }
}

impl Drop for Isolated {
    fn drop(&mut self) {
        for (copy, output) in self.0.iter().filter_map(|(copy, output)| Some((copy, (*output)?))) {
            // SAFETY: as `new` was promised.
            unsafe { output.0.copy_from_nonoverlapping(copy.start().0, copy.len()) };
        }
    }
}
