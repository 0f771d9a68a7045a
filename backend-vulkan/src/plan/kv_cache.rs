//! Reuses a decoder's plan while its KV cache grows.
//!
//! The runtime asks for a plan for each new set of sizes, and a KV cache has a new length in every call. So a plan that
//! has run only once passes its memory and its recordings to the next plan, if only the cache's length differs. If the
//! first plan's sizes come again after all, it is bound anew, and from then on keeps its resources.

use std::sync::{Arc, Weak};

use ferrule_runtime::graph::{Bindings, Op, Size};
use ferrule_runtime::schedule::Schedule;
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Call, Data, Plan, PlanStats};
use parking_lot::Mutex;

use super::RecordedPlan;
use crate::context::Failure;
use crate::executable::CompiledGraph;

/// A plan that must grow gets the capacity for its KV cache to double, and for at least this many more tokens.
const MIN_GROWTH: usize = 256;

type PlanSlot = Mutex<Option<RecordedPlan>>;

pub(crate) struct PlanReuse {
    /// The output sizes of the GEMMs that have weights. A call that leaves them unchanged is taken for a decode step.
    gemm_sizes: Vec<Size>,
    /// The plans that have run once, the latest last.
    offered: Mutex<Vec<Weak<PlanSlot>>>,
}

impl PlanReuse {
    pub(crate) fn new(schedule: &Schedule) -> Arc<Self> {
        let gemms = schedule.kernels.iter().enumerate().filter(|&(position, kernel)| {
            matches!(kernel.op, Some(Op::MatMul | Op::QuantizedMatMul { .. } | Op::Conv { .. }))
                && schedule.duplicate_of(position) == position
                && schedule.buffers[kernel.inputs[1].buffer].is_weight()
        });
        let gemm_sizes = gemms.map(|(_, kernel)| Size::product(&kernel.shape)).collect();
        Arc::new(Self { gemm_sizes, offered: Mutex::default() })
    }

    pub(crate) fn bind(
        self: &Arc<Self>,
        compiled: &CompiledGraph,
        sizes: &Bindings,
        choices: &Choices,
    ) -> Result<Box<dyn Plan>, Failure> {
        let plan = match self.take_predecessor(sizes, choices) {
            Some(plan) => plan.resized(sizes)?,
            None => RecordedPlan::new(compiled, sizes, choices)?,
        };
        Ok(Box::new(PlanHandle {
            stats: plan.stats(),
            slot: Arc::new(Mutex::new(Some(plan))),
            reuse: self.clone(),
            compiled: compiled.clone(),
            sizes: sizes.clone(),
            choices: choices.clone(),
            has_run: false,
        }))
    }

    fn take_predecessor(&self, sizes: &Bindings, choices: &Choices) -> Option<RecordedPlan> {
        let precedes = |plan: &mut RecordedPlan| {
            let is_same_work = self.gemm_sizes.iter().all(|size| size.eval(sizes) == size.eval(&plan.sizes));
            is_same_work && plan.sizes != *sizes && plan.choices == *choices
        };
        let mut offered = self.offered.lock();
        let take = |(at, slot): (usize, &Weak<PlanSlot>)| Some((at, slot.upgrade()?.try_lock()?.take_if(precedes)?));
        let (at, plan) = offered.iter().enumerate().rev().find_map(take)?;
        offered.remove(at);
        Some(plan)
    }

    /// Offers a plan to the next sizes, or withdraws it.
    fn offer(&self, slot: &Arc<PlanSlot>, is_offered: bool) {
        let mut offered = self.offered.lock();
        offered.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(slot));
        if is_offered && !self.gemm_sizes.is_empty() {
            offered.push(Arc::downgrade(slot));
        }
    }
}

/// Sizes to reserve capacity for, largest first, since a model may not allow the largest. They extrapolate from `old`
/// through `new`, so sizes that depend on each other stay consistent.
pub(super) fn larger_sizes(schedule: &Schedule, old: &Bindings, new: &Bindings) -> impl Iterator<Item = Bindings> {
    let declared: Vec<_> = schedule.inputs.iter().flat_map(|(_, shape)| shape.iter().cloned()).collect();
    let axis = |size: &Size| Some((new.size(size).ok()?, new.size(size).ok()?.abs_diff(old.size(size).ok()?)));
    let axes = declared.iter().map(axis).collect::<Option<Vec<_>>>().unwrap_or_default();
    let most = axes.iter().filter_map(|&(size, change)| size.max(MIN_GROWTH).checked_div(change)).min();
    let steps = std::iter::successors(most, |steps| Some(steps / 2)).take_while(|&steps| steps > 0);
    steps.filter_map(move |steps| {
        let mut sizes = Bindings::default();
        let wanted = declared.iter().zip(axes.iter().map(|(size, change)| size + steps * change));
        // One by one, as together they are no tensor's shape. A sum fails until its symbols have been seen.
        for (size, value) in wanted.clone() {
            let _ = sizes.observe(std::slice::from_ref(size), &[value]);
        }
        wanted.into_iter().all(|(size, value)| sizes.size(size).ok() == Some(value)).then_some(sizes)
    })
}

/// What the runtime holds: a plan, or the means to bind it again.
struct PlanHandle {
    slot: Arc<PlanSlot>,
    reuse: Arc<PlanReuse>,
    compiled: CompiledGraph,
    sizes: Bindings,
    choices: Choices,
    stats: PlanStats,
    has_run: bool,
}

impl PlanHandle {
    fn submit(&mut self, call: Call<'_>) -> Result<Vec<Data>, Failure> {
        let mut held = self.slot.lock();
        let plan = match &mut *held {
            Some(plan) => plan,
            None => held.insert(RecordedPlan::new(&self.compiled, &self.sizes, &self.choices)?),
        };
        let outputs = plan.submit(call);
        self.stats = plan.stats();
        self.reuse.offer(&self.slot, !self.has_run);
        self.has_run = true;
        outputs
    }
}

impl Plan for PlanHandle {
    fn run(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        self.submit(call).map_err(|failure| self.compiled.context.report(failure))
    }

    fn stats(&self) -> PlanStats {
        self.stats
    }
}
