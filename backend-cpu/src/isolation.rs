//! A build for memory checkers, in which every buffer of a run is an allocation of its own, of its exact size.
//!
//! Values that share an arena, and tensors with their padding, would hide each other's overruns.

use ferrule_cpu_kernels::memory::{Address, PageBuffer};
use ferrule_runtime::Result;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Schedule, Storage};

/// Copies of a run's buffers. Outputs are copied back when it is dropped.
pub(crate) struct Isolated(Vec<BufferCopy>);

struct BufferCopy {
    copy: PageBuffer,
    /// The original, if it is an output.
    output: Option<Address>,
}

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
                unsafe { copy.start().0.copy_from_nonoverlapping(address.0, copy.bytes()) };
            }
            let original = std::mem::replace(address, copy.start());
            let output = if matches!(buffer.storage, Storage::Output(_)) { Some(original) } else { None };
            copies.push(BufferCopy { copy, output });
        }
        Ok(Self(copies))
    }
}

impl Drop for Isolated {
    fn drop(&mut self) {
        for BufferCopy { copy, output } in &self.0 {
            if let Some(output) = output {
                // SAFETY: the caller of `new` has promised that the original is still there.
                unsafe { output.0.copy_from_nonoverlapping(copy.start().0, copy.bytes()) };
            }
        }
    }
}
