use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ferrule_graph::{Builder, DType, Graph, Node, Tensor, shape};
use ferrule_tensor_core::sync::Mutex;

use super::*;
use crate::cache::Cache;
use crate::{Backend, Call, Data, DeviceInfo, Event, EventKind, Executable, KernelInfo, Options, Reference, Session};

/// A candidate's name, its time in milliseconds, and the value with which it fills its result.
type Candidate = (&'static str, u64, f32);

const USUAL: Candidate = ("usual", 9, 1.0);
const GOOD: Candidate = ("good", 2, 1.0);
const WRONG: Candidate = ("wrong", 0, 1.001);

/// A backend whose one kernel does what its candidates say.
#[derive(Clone, Default)]
struct Scripted {
    others: Vec<Candidate>,
    schedule: Schedule,
    /// The candidate of the latest run.
    ran: Arc<Mutex<&'static str>>,
}

struct Bound(Scripted, Candidate, Bindings);

impl Backend for Scripted {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Self { schedule: Schedule::new(graph, options.fuse, |_| true)?, ..self.clone() }))
    }
}

impl Executable for Scripted {
    fn kernels(&self) -> Vec<KernelInfo> {
        Vec::new()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        self.bind_with(sizes, &Choices::default())
    }

    fn tunable(&self) -> Option<&dyn Tunable> {
        Some(self)
    }
}

impl Tunable for Scripted {
    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn bind_with(&self, sizes: &Bindings, choices: &Choices) -> Result<Box<dyn Plan>> {
        let candidate = choices.of(0).pick(USUAL, || self.others.clone(), |candidate| candidate.0.into());
        Ok(Box::new(Bound(self.clone(), candidate, sizes.clone())))
    }

    fn compile(&self, schedule: Schedule) -> Result<Box<dyn Tunable>> {
        Ok(Box::new(Self { schedule, ..self.clone() }))
    }
}

impl Plan for Bound {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let Self(Scripted { schedule, ran, .. }, (name, time, value), sizes) = self;
        let kernel = &schedule.kernels[0];
        let time = Duration::from_millis(*time);
        std::thread::sleep(time);
        *ran.lock() = name;
        if let Some(events) = call.events {
            events.push(Event::new(EventKind::Kernel(kernel.info.clone()), Duration::ZERO, time, kernel.cost(sizes)?));
        }
        let shape = sizes.shape(&schedule.outputs[0].1)?;
        Ok(vec![Tensor::from_fn(DType::F32, shape, |_| f64::from(*value))?.into()])
    }
}

fn tuning(tune: Tune) -> Options {
    Options { tune, cache: Cache::disabled(), ..Options::default() }
}

/// The candidate that a new session ends up with for so many rows, and whether it searched.
fn outcome(others: &[Candidate], rows: usize, options: &Options) -> (&'static str, bool) {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("rows"), 4]).unwrap();
    g.output("y", x.matmul(g.constant(Tensor::zeros(DType::F32, [4, 4]).unwrap())).unwrap()).unwrap();

    let backend = Scripted { others: others.into(), ..Scripted::default() };
    let left = Arc::new(AtomicUsize::new(99));
    let heard = left.clone();
    let progress = Some(Progress::new(move |done, all| heard.store(all - done, Ordering::Relaxed)));
    let session = Session::new(g.finish(), [Arc::new(backend.clone()) as _], Options { progress, ..options.clone() });
    session.unwrap().run([("x", Tensor::zeros(DType::F32, [rows, 4]).unwrap())]).unwrap();
    (*backend.ran.lock(), left.load(Ordering::Relaxed) == 0)
}

#[test]
fn a_wrong_candidate_is_rejected_however_fast_it_is() {
    assert_eq!(outcome(&[WRONG, GOOD], 3, &tuning(Tune::Quick)), ("good", true));
    assert_eq!(outcome(&[WRONG], 3, &tuning(Tune::Quick)), ("usual", true));
    assert_eq!(outcome(&[("not a number", 0, f32::NAN)], 3, &tuning(Tune::Quick)), ("usual", true));
}

#[test]
fn each_level_tries_as_many_as_it_says() {
    let slow = ["a", "b", "c", "d", "e", "f", "g"].map(|name| (name, 12, 1.0));
    let others = [&slow[..], &[GOOD]].concat();
    assert_eq!(outcome(&others, 3, &tuning(Tune::Off)), ("usual", false));
    let quick = tuning(Tune::Quick);
    assert_eq!(outcome(&others, 3, &quick), ("usual", true));
    assert_eq!(outcome(&others, 3, &Options { tune: Tune::Exhaustive, ..quick.clone() }), ("good", true));
    assert_eq!(outcome(&others, 3, &quick), ("good", false), "the more thorough result should serve");
}

#[test]
fn results_serve_near_sizes_and_later_processes() {
    let folder = tempfile::tempdir().unwrap();
    let process = || Options { cache: Cache::at(folder.path()), ..tuning(Tune::Quick) };
    let first = process();
    assert_eq!(outcome(&[GOOD], 100, &first), ("good", true));
    assert_eq!(outcome(&[GOOD], 101, &process()), ("good", false));
    assert_eq!(outcome(&[GOOD], 1000, &process()), ("good", true));

    let stored = Options { tunings: first.tunings, ..tuning(Tune::Off) };
    assert_eq!(outcome(&[GOOD], 100, &stored), ("good", false));
    assert_eq!(outcome(&[], 100, &stored), ("usual", false), "a candidate that is gone should do no harm");
}
