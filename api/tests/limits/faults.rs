//! Kernels that panic, devices that fail, and state that must stay whole.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ferrule_api::graph::{Bindings, Node};
use ferrule_api::parallel::Parallel;
use ferrule_api::runtime::{Call, Data, DeviceInfo, Executable, KernelInfo, Plan, Reference, State};
use ferrule_api::{Backend, Budget, Interrupt, Shape};
use parking_lot::Mutex;

use super::*;

fn a_panic_in_a_users_kernel_reaches_its_caller_only(device: &str) -> Result<()> {
    let panicking = Operator::new("Panicking", |inputs| Ok(inputs[0].clone())).with_function(|inputs| {
        assert_ne!(*inputs[0].shape(), Shape::from([13]), "on purpose");
        Ok(inputs[0].clone())
    });
    let session = session(device, function(|x| x.builder().apply(&panicking, &[(x + x)?])? + x)?, |_| ())?;
    let calls = || {
        for _ in 0..3 {
            assert!(catch_unwind(AssertUnwindSafe(|| session.run(ones(13)))).is_err());
            assert_eq!(session.run(ones(50_000)).unwrap()[0], Tensor::vector(vec![3.0f32; 50_000]));
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(calls), scope.spawn(calls)]));
    Ok(())
}

/// The interrupt fires at its first poll, then at its second, and so on.
fn an_interrupted_step_updates_all_state_or_none(device: &str) -> Result<()> {
    let g = Builder::new();
    let mut state = State::default();
    for (name, len) in [("a", 3), ("b", 5)] {
        g.output(&format!("next {name}"), (g.input(name, DType::F32, [len])? + 1.0)?)?;
        state.insert(name, Some(&format!("next {name}")), Tensor::vector(vec![0.0f32; len]));
    }
    let session = session(device, g.finish(), |_| ())?;
    let mut steps = 0;
    for ignored_polls in (0..8).chain(0..8) {
        let polls = AtomicUsize::new(0);
        let interrupt = Interrupt::when(move || polls.fetch_add(1, Relaxed) >= ignored_polls);
        steps += i64::from(interrupt.watch(|| session.step(&mut state, None::<(&str, Tensor)>)).is_ok());
        assert_eq!([state.get("a")?, state.get("b")?].map(|value| value.at(0).to_i64()), [steps; 2]);
    }
    assert!((1..16).contains(&steps));
    Ok(())
}

/// Wraps the interpreter's backend, executable or plan. Its next run fails with the pending error.
struct Failing<T>(T, Arc<Mutex<Option<Error>>>);

impl Backend for Failing<Reference> {
    fn device(&self) -> DeviceInfo {
        self.0.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Failing(self.0.compile(graph, options)?, self.1.clone())))
    }
}

impl Executable for Failing<Box<dyn Executable>> {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.0.kernels()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Failing(self.0.bind(sizes)?, self.1.clone())))
    }
}

impl Plan for Failing<Box<dyn Plan>> {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let fault = self.1.lock().take();
        fault.map_or_else(|| self.0.run(call), Err)
    }
}

#[test]
fn a_devices_fault_keeps_its_kind_also_in_a_split() -> Result<()> {
    let next = Arc::new(Mutex::new(None));
    let failing: Arc<dyn Backend> = Arc::new(Failing(Reference, next.clone()));
    let split = Parallel::new([vec![Arc::new(Reference) as _], vec![failing.clone()]], "data".parse().unwrap())?;
    for backend in [failing, Arc::new(split)] {
        let session = Session::new(function(|x| x + x)?, [backend], Options::default())?;
        let faults = [
            (Error::OutOfMemory { device: "reference".into(), bytes: None }, ErrorKind::OutOfMemory),
            (Error::DeviceLost { device: "reference".into() }, ErrorKind::DeviceLost),
        ];
        for (fault, expected) in faults {
            assert_eq!(session.run(ones(4))?[0].to_vec::<f32>()?, [2.0; 4]);
            *next.lock() = Some(fault);
            assert_eq!(kind(session.run(ones(4))), Some(expected));
        }
    }
    Ok(())
}

#[test]
fn limits_reach_every_device_of_a_split() -> Result<()> {
    let budget = Budget::new(1 << 20);
    let mut options = Options::default();
    options.budget = Some(budget.clone());
    let devices = ferrule_api::split("cpu,cpu", NonZero::new(1), "data".parse().unwrap())?;
    let graph = function(|x| x.unsqueeze(1)?.broadcast_to(shape![x.shape()[0].clone(), 1024]))?;
    let session = Session::new(graph, [Arc::new(devices) as _], options)?;
    // The whole result fits, but not beside both its halves.
    assert_eq!(kind(session.run(ones(144))), Some(ErrorKind::OverBudget));
    assert_eq!(kind(Interrupt::after(Duration::ZERO).watch(|| session.run(ones(2)))), Some(ErrorKind::DeadlinePassed));
    assert_eq!(*session.run(ones(2))?[0].shape(), [2, 1024]);
    Ok(())
}

on_devices!(a_panic_in_a_users_kernel_reaches_its_caller_only: on_reference on_cpu);
on_devices!(an_interrupted_step_updates_all_state_or_none: on_cpu on_vulkan);
