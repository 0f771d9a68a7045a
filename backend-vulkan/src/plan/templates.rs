//! Lowers identical steps once.
//!
//! A model's layers repeat, and the launches of a repeated step are those of its first occurrence at other addresses.
//! So such steps share a template. A template also remembers the sizes that it was lowered for, so new sizes leave most
//! templates unchanged.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferrule_runtime::graph::{Bindings, DType, Size};
use ferrule_runtime::schedule::{Kernel, Schedule, Storage};
use ferrule_runtime::tune::Choices;

use super::arena::ArenaLayout;
use super::bind::Binder;
use crate::context::Failure;
use crate::driver::Pipeline;
use crate::executable::CompiledGraph;
use crate::lower::Slot;
use crate::shader::Launch;
use crate::weights::Weights;

/// A step of the schedule.
pub(crate) struct StepInfo {
    /// Templates are numbered in the order of their first steps.
    pub(super) template: usize,
    /// The schedule's buffer in each [`Slot::Buffer`].
    pub(super) buffers: Vec<usize>,
    pub(super) emulates_subnormals: bool,
}

impl StepInfo {
    /// `emulating` says which kernels must keep subnormal numbers by [emulation](crate::subnormals).
    pub(crate) fn all(schedule: &Schedule, weights: &Weights, emulating: &[bool]) -> Vec<Self> {
        let mut templates = HashMap::new();
        let mut steps = Vec::new();
        for positions in schedule.steps() {
            let mut buffers = Vec::new();
            let mut operands = Vec::new();
            for operand in schedule.kernels[positions.clone()].iter().flat_map(Kernel::touches) {
                let slot = buffers.iter().position(|&buffer| buffer == operand.buffer).unwrap_or(buffers.len());
                if slot == buffers.len() {
                    buffers.push(operand.buffer);
                }
                operands.push((slot, operand.dtype, is_port(schedule, operand.buffer)));
            }
            let duplicates: Vec<_> = positions.clone().map(|position| schedule.duplicate_of(position)).collect();
            let packed = weights.stored(positions.start);
            let count = templates.len();
            let emulates_subnormals = emulating[positions.clone()].contains(&true);
            let template = *templates.entry((duplicates, operands, packed, emulates_subnormals)).or_insert(count);
            steps.push(Self { template, buffers, emulates_subnormals });
        }
        steps
    }
}

pub(super) fn is_port(schedule: &Schedule, buffer: usize) -> bool {
    matches!(schedule.buffers[buffer].storage, Storage::Input(_) | Storage::Output(_))
}

/// The launches of identical steps, with [`Slot`]s in place of addresses.
#[derive(Default)]
pub(super) struct StepTemplate {
    /// The first such step.
    pub(super) step: usize,
    pub(super) launches: Vec<Launch>,
    /// One for each launch.
    pub(super) pipelines: Vec<Arc<Pipeline>>,
    /// The bytes of each buffer that it reaches by its slot, and of each temporary.
    pub(super) buffers: Vec<usize>,
    pub(super) temporaries: Vec<usize>,
    /// Its flops and bytes.
    pub(super) cost: (u64, u64),
    /// If it takes indices, their type and the size of their axis.
    pub(super) lookup: Option<(DType, usize)>,
    /// Each size that it depends on, with its value.
    pub(super) sizes: Vec<(Size, i64)>,
    /// If the workspace limit affected its launches, the range of limits that lead to these launches.
    pub(super) valid_limits: Option<RangeInclusive<usize>>,
    /// Whether its sizes change from run to run. Then its arguments are in a buffer, and its grids are padded.
    pub(super) varies: bool,
}

/// The templates of a schedule.
#[derive(Default)]
pub(super) struct StepTemplates(pub(super) Vec<StepTemplate>);

impl StepTemplates {
    /// Lowers each template for `sizes`, which are those of `layout`.
    pub(super) fn new(
        compiled: &CompiledGraph,
        sizes: &Bindings,
        choices: &Choices,
        layout: &ArenaLayout,
    ) -> Result<Self, Failure> {
        let mut templates = Self(Vec::new());
        let limits = layout.workspace_limits(compiled);
        for (number, step) in compiled.steps.iter().enumerate() {
            if step.template == templates.0.len() {
                let template = Binder::lower(compiled, number, sizes, choices, limits[step.template])?;
                templates.0.push(template.finished(compiled, false));
            }
        }
        templates.compiled(compiled)
    }

    /// Lowers again the templates that do not hold for `sizes`.
    pub(super) fn resized(
        mut self,
        compiled: &CompiledGraph,
        sizes: &Bindings,
        choices: &Choices,
    ) -> Result<Self, Failure> {
        // The workspace limits take longer to compute than all else here, and a decoder seldom needs them.
        let mut limits = Vec::new();
        for (number, template) in self.0.iter_mut().enumerate() {
            let step = template.step;
            if template.sizes.iter().any(|(size, value)| size.eval(sizes) != Some(*value)) {
                *template = Binder::lower(compiled, step, sizes, choices, usize::MAX)?.finished(compiled, true);
            }
            let Some(valid_limits) = &template.valid_limits else { continue };
            if limits.is_empty() {
                limits = ArenaLayout::new(compiled, sizes)?.workspace_limits(compiled);
            }
            if !valid_limits.contains(&limits[number]) {
                *template = Binder::lower(compiled, step, sizes, choices, limits[number])?.finished(compiled, true);
            }
        }
        self.compiled(compiled)
    }

    fn compiled(mut self, compiled: &CompiledGraph) -> Result<Self, Failure> {
        let new: Vec<_> = self.0.iter_mut().filter(|template| template.pipelines.is_empty()).collect();
        let launches: Vec<_> = new.iter().flat_map(|template| &template.launches).collect();
        let mut pipelines = compiled.context.pipelines.get(&launches, &compiled.options)?.into_iter();
        for template in new {
            template.pipelines.extend(pipelines.by_ref().take(template.launches.len()));
        }
        Ok(self)
    }

    /// The template of each step.
    pub(super) fn of_steps<'a>(&'a self, compiled: &'a CompiledGraph) -> impl Iterator<Item = &'a StepTemplate> {
        compiled.steps.iter().map(|step| &self.0[step.template])
    }
}

impl StepTemplate {
    fn finished(self, compiled: &CompiledGraph, varies: bool) -> Self {
        let step = self.step;
        let mut template = Self { varies, ..self };
        let is_port =
            |slot| matches!(slot, Slot::Buffer(i) if is_port(&compiled.schedule, compiled.steps[step].buffers[i]));
        for launch in &mut template.launches {
            launch.is_adjustable = varies || launch.regions().map(Slot::of).any(is_port);
        }
        if varies {
            for launch in &mut template.launches {
                launch.pad_grid();
            }
            for bytes in &mut template.temporaries {
                *bytes = bytes.next_power_of_two();
            }
        }
        template
    }
}
