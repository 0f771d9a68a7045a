//! The layout of a plan's arena.
//!
//! The schedule's memory plan places the intermediate values in one buffer. If that would be larger than a
//! [block](super::blocks), they are placed again, by first fit. The temporaries of each step, such as the partial sums of
//! split-K, go into the gaps that those values leave during that step.

use std::collections::BTreeMap;
use std::ops::Range;

use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{MemoryPlan, Storage};

use super::blocks::cover;
use super::templates::{StepTemplate, StepTemplates, is_port};
use crate::context::Failure;
use crate::driver::Buffer;
use crate::executable::CompiledGraph;

/// A cache line on every GPU.
const ALIGNMENT: usize = 256;

/// Temporaries that only gain speed may add a quarter to the memory that a plan's values need.
const SLACK_DIVISOR: usize = 4;

/// The offsets of the schedule's buffers. They hold for some sizes, and for all sizes that need no larger buffers.
pub(super) struct ArenaLayout {
    ranges: Vec<Range<usize>>,
    block_bytes: usize,
    /// The bytes of each block that values take. There is at least one.
    blocks: Vec<usize>,
    /// The steps in which each buffer is first and last touched.
    lifetimes: Vec<[usize; 2]>,
}

impl ArenaLayout {
    pub(super) fn new(compiled: &CompiledGraph, sizes: &Bindings) -> Result<Self, Failure> {
        Self::with_capacity(compiled, sizes, sizes)
    }

    /// A layout in which each buffer also has the room that it needs for the sizes `capacity`.
    pub(super) fn with_capacity(
        compiled: &CompiledGraph,
        sizes: &Bindings,
        capacity: &Bindings,
    ) -> Result<Self, Failure> {
        let mut lifetimes = vec![[usize::MAX, 0]; compiled.schedule.buffers.len()];
        for (number, step) in compiled.steps.iter().enumerate() {
            for &buffer in &step.buffers {
                lifetimes[buffer] = [lifetimes[buffer][0].min(number), number];
            }
        }
        let plan = MemoryPlan::with_capacity(&compiled.schedule, sizes, capacity, ALIGNMENT)?;
        let device = &compiled.context.device;
        let ranges = (0..lifetimes.len()).map(|buffer| plan.range(buffer)).collect();
        let block_bytes = Buffer::max_len(device);
        let mut layout = Self { ranges, block_bytes, blocks: vec![plan.arena_bytes()], lifetimes };
        if plan.arena_bytes() > block_bytes {
            Buffer::check_total(device, plan.arena_bytes())?;
            layout.place_in_blocks(compiled)?;
        }
        Ok(layout)
    }

    fn place_in_blocks(&mut self, compiled: &CompiledGraph) -> Result<(), Failure> {
        self.blocks = vec![0];
        let mut taken = BTreeMap::new();
        for (number, step) in compiled.steps.iter().enumerate() {
            let scratch: Vec<usize> =
                step.buffers.iter().copied().filter(|&own| self.is_placed(compiled, own)).collect();
            for &buffer in scratch.iter().filter(|&&buffer| self.lifetimes[buffer][0] == number) {
                let bytes = self.ranges[buffer].len();
                Buffer::check_len(&compiled.context.device, bytes)?;
                self.ranges[buffer] = take_lowest_gap(&mut taken, bytes, self.block_bytes);
                cover(&mut self.blocks, &self.ranges[buffer], self.block_bytes);
            }
            for &buffer in scratch.iter().filter(|&&buffer| self.lifetimes[buffer][1] == number) {
                taken.remove(&self.ranges[buffer].start);
            }
        }
        Ok(())
    }

    /// Whether a buffer takes any of the arena.
    fn is_placed(&self, compiled: &CompiledGraph, buffer: usize) -> bool {
        matches!(compiled.schedule.buffers[buffer].storage, Storage::Scratch) && !self.ranges[buffer].is_empty()
    }

    /// The range of the arena that a scratch buffer takes. For any other buffer, `0..capacity`.
    pub(super) fn range(&self, buffer: usize) -> Range<usize> {
        self.ranges[buffer].clone()
    }

    pub(super) fn fits(&self, compiled: &CompiledGraph, templates: &StepTemplates) -> bool {
        templates.0.iter().all(|StepTemplate { step, buffers, .. }| {
            compiled.steps[*step].buffers.iter().zip(buffers).all(|(&buffer, &len)| len <= self.range(buffer).len())
        })
    }

    /// The bytes of the arena that each temporary of each step takes, and the size of each block.
    pub(super) fn temporaries(
        &self,
        compiled: &CompiledGraph,
        templates: &StepTemplates,
    ) -> (Vec<Vec<Range<usize>>>, Vec<usize>) {
        let mut templates = templates.of_steps(compiled);
        let mut all = Vec::new();
        self.for_each_step(compiled, |taken| {
            let wanted = templates.next().into_iter().flat_map(|template| &template.temporaries);
            let own: Vec<_> = wanted.map(|&bytes| take_lowest_gap(taken, bytes.max(1), self.block_bytes)).collect();
            for range in &own {
                taken.remove(&range.start);
            }
            all.push(own);
        });
        let mut blocks = self.blocks.clone();
        for range in all.iter().flatten() {
            cover(&mut blocks, range, self.block_bytes);
        }
        (all, blocks)
    }

    /// For each template, the most bytes that a temporary may have in all of its steps.
    pub(super) fn workspace_limits(&self, compiled: &CompiledGraph) -> Vec<usize> {
        let ports = (0..self.lifetimes.len()).filter(|&buffer| is_port(&compiled.schedule, buffer));
        let live = self.live_bytes(compiled);
        let allowed = ports
            .fold(live.saturating_add(live / SLACK_DIVISOR), |left, port| left.saturating_sub(self.range(port).len()));
        let last = self.blocks.len() - 1;
        let end = allowed.max(last * self.block_bytes + self.blocks[last]);
        // The gap at the end of a block has no memory yet.
        let most = if last == 0 { self.block_bytes } else { self.block_bytes.min(live / SLACK_DIVISOR) };
        let mut steps = compiled.steps.iter();
        let mut workspace_limits = Vec::<usize>::new();
        self.for_each_step(compiled, |taken| {
            let gaps = [&0].into_iter().chain(taken.values()).zip(taken.keys().chain([&end]));
            let largest_gap =
                gaps.map(|(from, to)| (to - from).saturating_sub(from.wrapping_neg() % ALIGNMENT)).max().unwrap_or(0);
            let largest_gap = largest_gap.min(most);
            match steps.next().and_then(|step| workspace_limits.get_mut(step.template)) {
                Some(least) => *least = largest_gap.min(*least),
                None => workspace_limits.push(largest_gap),
            }
        });
        workspace_limits
    }

    /// Calls `visit` for each step, with the start and the end of each value that is live in the arena.
    fn for_each_step(&self, compiled: &CompiledGraph, mut visit: impl FnMut(&mut BTreeMap<usize, usize>)) {
        let is_scratch = |&&buffer: &&usize| self.is_placed(compiled, buffer);
        let mut taken = BTreeMap::new();
        for (number, step) in compiled.steps.iter().enumerate() {
            let scratch = || step.buffers.iter().filter(is_scratch);
            taken.extend(scratch().map(|&buffer| (self.range(buffer).start, self.range(buffer).end)));
            visit(&mut taken);
            for &buffer in scratch().filter(|&&buffer| self.lifetimes[buffer][1] == number) {
                taken.remove(&self.range(buffer).start);
            }
        }
    }

    /// The most bytes of values that are needed at once: no way to place them takes less. An input is its
    /// caller's for the whole run, and an output is needed from when it is first written.
    pub(super) fn live_bytes(&self, compiled: &CompiledGraph) -> usize {
        let mut changes = vec![0i128; compiled.steps.len() + 1];
        for (buffer, &[first, last]) in self.lifetimes.iter().enumerate().filter(|(_, [first, last])| first <= last) {
            let (start, end) = match compiled.schedule.buffers[buffer].storage {
                Storage::Input(_) => (0, compiled.steps.len()),
                Storage::Output(_) => (first, compiled.steps.len()),
                Storage::Scratch => (first, last + 1),
                Storage::Constant(_) | Storage::Derived(_) => continue,
            };
            changes[start] += self.range(buffer).len() as i128;
            changes[end] -= self.range(buffer).len() as i128;
        }
        let mut live = 0;
        let mut peak = 0;
        for change in changes {
            live += change;
            peak = peak.max(live);
        }
        usize::try_from(peak).unwrap_or(usize::MAX)
    }
}

/// `taken` has the start and the end of ranges that do not overlap. The new one lies within a block, or else starts one.
fn take_lowest_gap(taken: &mut BTreeMap<usize, usize>, bytes: usize, block_bytes: usize) -> Range<usize> {
    let mut start = 0usize;
    for (&from, &to) in &*taken {
        if start.saturating_add(bytes) <= from {
            break;
        }
        start = start.max(to.next_multiple_of(ALIGNMENT));
        if bytes > block_bytes - start % block_bytes {
            start = start.next_multiple_of(block_bytes);
        }
    }
    taken.insert(start, start.saturating_add(bytes));
    start..start.saturating_add(bytes)
}
