//! Binds the plans of the next calls while the device runs this one.
//!
//! A decoder's cache grows in every call, so each needs a plan of its own, which takes about as long to make as to run.
//! Once the inputs have twice grown by the same step, threads make the plans for the sizes that would follow, and free
//! the ones that are done with. A wrong guess costs only their time.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use ferrule_runtime::graph::Bindings;
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Budget, Call, Data, Plan, PlanStats};
use parking_lot::Mutex;

use super::Recorded;
use crate::context::Fault;
use crate::executable::Compiled;

/// The plans that are under way at once, each with a thread.
const AHEAD: usize = 3;
/// A plan with more memory than this runs so long that binding it does not matter.
const MOST_SCRATCH_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Foresight(Mutex<State>);

#[derive(Default)]
struct State {
    /// The sizes of all axes of all inputs at the last bind, and how they had changed.
    axes: Vec<usize>,
    step: Vec<isize>,
    /// Each with its axes, the nearest first. One that needs a size which those do not give fails.
    coming: VecDeque<(Vec<usize>, Receiver<Option<Recorded>>)>,
    workers: VecDeque<Arc<Worker>>,
}

impl Foresight {
    /// The plan for `sizes` with the default choices.
    pub(crate) fn bind(&self, compiled: &Compiled, sizes: &Bindings) -> Result<Box<dyn Plan>, Fault> {
        let declared = compiled.schedule.inputs.iter().flat_map(|(_, shape)| shape);
        let axes = declared.map(|size| sizes.size(size)).collect::<Result<Vec<_>, _>>()?;
        let awaited = self.0.lock().coming.pop_front_if(|(own, _)| *own == axes);
        let foreseen = awaited.as_ref().and_then(|(_, plan)| plan.recv().ok()?);
        let plan = foreseen.map_or_else(|| Recorded::new(compiled, sizes, &Choices::default()), Ok)?;

        let mut state = self.0.lock();
        let is_steady = state.note(axes);
        if awaited.is_none() {
            state.coming.clear();
        }
        // A guess must not take memory that a call needs.
        if is_steady && Budget::current().is_none() && plan.stats().scratch_bytes <= MOST_SCRATCH_BYTES {
            while state.coming.len() < AHEAD && state.foresee(compiled).is_some() {}
        }
        Ok(Box::new(Retiring(Some(plan), state.workers.front().map_or_else(Weak::new, Arc::downgrade))))
    }
}

impl State {
    /// Takes the sizes of a bind, and says whether they have changed as those before did.
    fn note(&mut self, axes: Vec<usize>) -> bool {
        let step = Vec::from_iter(axes.iter().zip(&self.axes).map(|(now, then)| now.wrapping_sub(*then) as isize));
        let is_steady = step == self.step && step.iter().any(|&change| change != 0);
        (self.axes, self.step) = (axes, step);
        is_steady
    }

    /// Sets one more plan under way, if its sizes are possible and a thread can be had.
    fn foresee(&mut self, compiled: &Compiled) -> Option<()> {
        let steps = self.coming.len() as isize + 1;
        let axes =
            self.axes.iter().zip(&self.step).map(|(size, step)| size.checked_add_signed(step.checked_mul(steps)?));
        let axes = axes.collect::<Option<Vec<_>>>()?;
        let worker = if self.workers.len() < AHEAD { Arc::new(Worker::start()?) } else { self.workers.pop_front()? };
        let ((sender, plan), compiled, own) = (channel(), compiled.clone(), axes.clone());
        worker.run(move || drop(sender.send(plan_for(&compiled, &own))));
        self.workers.push_back(worker);
        self.coming.push_back((axes, plan));
        Some(())
    }
}

/// The plan for inputs with these `axes`. If there is none, the call that needs it finds out why.
fn plan_for(compiled: &Compiled, axes: &[usize]) -> Option<Recorded> {
    let declared = Vec::from_iter(compiled.schedule.inputs.iter().flat_map(|(_, shape)| shape.iter().cloned()));
    let mut sizes = Bindings::default();
    sizes.observe(&declared, axes).ok()?;
    Recorded::new(compiled, &sizes, &Choices::default()).ok()
}

type Job = Box<dyn FnOnce() + Send>;

/// A thread that runs jobs in order, and has finished them once it is dropped.
struct Worker(Option<(Sender<Job>, JoinHandle<()>)>);

impl Worker {
    fn start() -> Option<Self> {
        let (sender, jobs) = channel::<Job>();
        let thread = std::thread::Builder::new().spawn(move || jobs.into_iter().for_each(|job| job())).ok()?;
        Some(Self(Some((sender, thread))))
    }

    /// If the thread has stopped, the job is dropped.
    fn run(&self, job: impl FnOnce() + Send + 'static) {
        drop(self.0.as_ref().map(|(sender, _)| sender.send(Box::new(job))));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            drop(thread.join());
        }
    }
}

/// A plan that a worker frees, if there is one.
struct Retiring(Option<Recorded>, Weak<Worker>);

impl Plan for Retiring {
    fn run(&mut self, call: Call<'_>) -> ferrule_runtime::Result<Vec<Data>> {
        self.0.as_mut().expect("only dropping takes the plan").run(call)
    }

    fn stats(&self) -> PlanStats {
        self.0.as_ref().map(Recorded::stats).unwrap_or_default()
    }
}

impl Drop for Retiring {
    fn drop(&mut self) {
        let plan = self.0.take();
        self.1.upgrade().into_iter().zip([plan]).for_each(|(worker, plan)| worker.run(move || drop(plan)));
    }
}
