//! Places scratch buffers in one block of memory, so that those which never live at once share it.

use std::ops::Range;

use ferrule_graph::{Bindings, Origin, Tensor};

use super::{Schedule, Storage};
use crate::{Result, graph};

/// The size of each buffer of a schedule for some sizes, and where the scratch buffers lie in one arena.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    ranges: Vec<Range<usize>>,
    arena: usize,
}

impl MemoryPlan {
    /// Plans for kernels that run in the schedule's order. Each buffer starts at a multiple of `alignment` bytes.
    ///
    /// It also checks that every operand lies inside its buffer, so kernels need not.
    pub fn new(schedule: &Schedule, sizes: &Bindings, alignment: usize) -> Result<Self> {
        let mut ranges = vec![0..0; schedule.buffers.len()];
        let mut lives: Vec<Option<Range<usize>>> = vec![None; schedule.buffers.len()];
        for (step, kernel) in schedule.kernels.iter().enumerate() {
            for operand in kernel.reads().chain(&kernel.outputs) {
                let blame = |error: graph::Error| error.at(&kernel.info.origins[0]);
                let layout = operand.bind(sizes)?;
                Tensor::bytes_needed(operand.dtype, layout.shape()).map_err(|error| blame(error.into()))?;
                let len = sizes.size(&schedule.buffers[operand.buffer].len).map_err(blame)?;
                if layout.span().is_none_or(|span| span.end > len) {
                    return Err(blame(graph::Error::Invalid(format!("{operand} lies outside its buffer"))).into());
                }
                let bytes = Tensor::bytes_needed(operand.dtype, &[len].into()).map_err(|error| blame(error.into()))?;
                ranges[operand.buffer] = 0..bytes;
                lives[operand.buffer].get_or_insert(step..step).end = step + 1;
            }
        }
        let scratch = lives.into_iter().enumerate().filter_map(|(buffer, life)| {
            Some((buffer, life.filter(|_| matches!(schedule.buffers[buffer].storage, Storage::Scratch))?))
        });
        let arena = place(scratch.collect(), &mut ranges, schedule.kernels.len(), alignment);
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

/// Moves each buffer, the largest first, to the lowest gap among those that live beside it. Returns the end.
fn place(mut lives: Vec<(usize, Range<usize>)>, ranges: &mut [Range<usize>], steps: usize, alignment: usize) -> usize {
    lives.sort_by_key(|(buffer, _)| std::cmp::Reverse(ranges[*buffer].len()));
    let mut taken_at: Vec<Vec<(usize, usize)>> = vec![Vec::new(); steps];
    let mut arena = 0;
    for (buffer, life) in lives {
        let bytes = ranges[buffer].len();
        let mut taken = taken_at[life.clone()].concat();
        taken.sort_unstable();
        let mut start = 0usize;
        for (from, to) in taken {
            if start.saturating_add(bytes) <= from {
                break;
            }
            start = start.max(to.checked_next_multiple_of(alignment).unwrap_or(usize::MAX));
        }
        let end = start.saturating_add(bytes);
        taken_at[life].iter_mut().for_each(|taken| taken.push((start, end)));
        ranges[buffer] = start..end;
        arena = arena.max(end);
    }
    arena
}
