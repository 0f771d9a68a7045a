//! Places scratch buffers in one block of memory, so that those which never live at once share it.

use std::ops::Range;

use ferrule_graph::{Bindings, Origin, Size, Tensor};
use ferrule_graph::{Error, Result};

use super::placement::{LiveRange, place};
use super::{Operand, Schedule, Storage};

/// On a GPU, each reuse of memory is one more reason for a barrier, and those are most of the time of a small loop's pass.
/// So up to this total, the buffers of a schedule with updates share none.
const MAX_UNSHARED_BYTES: usize = 256 << 10;

/// The size of each buffer of a schedule for some sizes, and where the scratch buffers lie in one arena.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    ranges: Vec<Range<usize>>,
    arena: usize,
}

impl MemoryPlan {
    /// Plans for [steps](Schedule::steps) that run in order. Each buffer starts at a multiple of `alignment` bytes.
    ///
    /// It also checks that every operand lies inside its buffer, so kernels need not.
    pub fn new(schedule: &Schedule, sizes: &Bindings, alignment: usize) -> Result<Self> {
        Self::with_capacity(schedule, sizes, sizes, alignment)
    }

    /// Like [`new`](Self::new), but each buffer also has the room that it needs for the sizes `capacity`. The plan then
    /// serves a KV cache until that has grown so far.
    pub fn with_capacity(schedule: &Schedule, sizes: &Bindings, capacity: &Bindings, alignment: usize) -> Result<Self> {
        let mut ranges = vec![0..0; schedule.buffers.len()];
        let mut live_ranges: Vec<Option<Range<usize>>> = vec![None; schedule.buffers.len()];
        let steps = schedule.steps().iter().enumerate();
        for (step, position) in steps.flat_map(|(step, kernels)| kernels.clone().map(move |position| (step, position)))
        {
            let kernel = &schedule.kernels[position];
            let blame = |error: Error| error.at(&kernel.info.origins[0]);
            for operand in kernel.touches() {
                let len = &schedule.buffers[operand.buffer].len;
                if schedule.duplicate_of(position) == position {
                    check(operand, len, sizes).map_err(blame)?;
                }
                match &mut live_ranges[operand.buffer] {
                    Some(live) => live.end = step + 1,
                    first_use => {
                        *first_use = Some(step..step + 1);
                        let spare = capacity.size(len).unwrap_or(0);
                        ranges[operand.buffer] = 0..sizes.size(len)?.max(spare).saturating_mul(operand.dtype.bytes());
                    }
                }
            }
        }
        let mut scratch = Vec::new();
        for (buffer, live) in live_ranges.into_iter().enumerate() {
            if let (Storage::Scratch, Some(steps)) = (&schedule.buffers[buffer].storage, live) {
                scratch.push(LiveRange { buffer, steps });
            }
        }
        let total = scratch.iter().map(|live| ranges[live.buffer].len()).fold(0, usize::saturating_add);
        if !schedule.updates.is_empty() && total <= MAX_UNSHARED_BYTES {
            for live in &mut scratch {
                live.steps = 0..schedule.steps().len();
            }
        }
        let arena = place(scratch, &mut ranges, alignment);
        Ok(Self { ranges, arena })
    }

    /// The bytes that hold all scratch buffers.
    pub fn arena_bytes(&self) -> usize {
        self.arena
    }

    /// The bytes of the arena that a scratch buffer takes. For another buffer that a kernel uses, `0..` its size.
    pub fn range(&self, buffer: usize) -> Range<usize> {
        self.ranges[buffer].clone()
    }

    /// The node that writes the largest buffer: the one to name when memory runs out.
    pub fn largest<'s>(&self, schedule: &'s Schedule) -> Option<&'s Origin> {
        let kernel = schedule.kernels.iter().min_by_key(|kernel| {
            std::cmp::Reverse(kernel.outputs.iter().map(|output| self.ranges[output.buffer].len()).max())
        });
        kernel?.info.origins.first()
    }
}

/// Checks that an operand, and its buffer of `len` elements, can be addressed, and that it lies in the buffer.
fn check(operand: &Operand, len: &Size, sizes: &Bindings) -> Result<()> {
    let layout = operand.bind(sizes)?;
    let len = sizes.size(len)?;
    Tensor::bytes_needed(operand.dtype, layout.shape())?;
    Tensor::bytes_needed(operand.dtype, &[len].into())?;
    let span = layout.span().filter(|span| span.end <= len);
    span.map(drop).ok_or_else(|| Error::Invalid(format!("{operand} lies outside its buffer")))
}
