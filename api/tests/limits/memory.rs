//! Budgets, and memory that runs out.

use std::sync::RwLock;

use ferrule_api::{Budget, ErrorKind::*};

use super::*;

const MB: usize = 1 << 20;

/// An allocation that fails frees the idle memory of the whole process. Tests that make one fail take the read
/// lock, and a test that relies on its idle memory takes the write lock.
static IDLE: RwLock<()> = RwLock::new(());

fn a_call_over_the_budget_is_refused_and_all_memory_comes_back(device: &str) -> Result<()> {
    let budget = Budget::new(16 * MB);
    let outer = function(|x| x.unsqueeze(0)? * x.unsqueeze(1)?)?;
    let session = session(device, outer, |options| options.budget = Some(budget.clone()))?;
    assert_eq!(kind(session.run(ones(2100))), Some(OverBudget), "{device}");
    let outputs = session.run(ones(200))?;
    assert_eq!(outputs[0], Tensor::new([200, 200], vec![1.0f32; 200 * 200])?);
    drop(session);
    assert!(budget.used() >= 200 * 200 * 4, "{device} does not count its outputs");
    drop(outputs);
    assert_eq!(budget.used(), 0);
    Ok(())
}

fn an_endless_loop_cannot_collect_more_than_the_budget(device: &str) -> Result<()> {
    let session = session(device, counter(true)?, |options| options.budget = Some(Budget::new(16 * MB)))?;
    assert_eq!(kind(session.run(passes(i64::MAX))), Some(OverBudget), "{device}");
    assert_eq!(*session.run(passes(3))?[1].shape(), [3, 16384]);
    Ok(())
}

fn weights<'g>(x: Var<'g>, shape: &[usize]) -> graph::Result<Var<'g>> {
    Ok(x.builder().constant(Tensor::from_fn(DType::F32, shape, |i| (i % 7) as f64 / 3.0)?))
}

#[test]
fn weights_count_once_however_many_threads_call() -> Result<()> {
    let layer = function(|x| x.reshape([1, 1024])?.matmul(weights(x, &[1024, 1024])?))?;
    let within = |bytes: usize| session("cpu", layer.clone(), |options| options.budget = Some(Budget::new(bytes)));
    assert_eq!(kind(within(3 * MB)), Some(OverBudget));
    let session = within(6 * MB)?;
    let calls = || (0..4).try_for_each(|_| session.run(ones(1024)).map(drop));
    std::thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(calls));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn idle_memory_is_freed_before_a_call_is_refused(device: &str) -> Result<()> {
    let _alone = IDLE.write();
    // Each of them needs 16 MB for its outer product, and keeps it for its next call.
    let graph = function(|x| (x.unsqueeze(0)? * x.unsqueeze(1)?)?.softmax(1)?.sum(&[0]))?;
    let budget = Budget::new(48 * MB);
    let open = || session(device, graph.clone(), |options| options.budget = Some(budget.clone()));
    let sessions = [open()?, open()?, open()?];
    for (session, len) in sessions.iter().zip(2000..) {
        session.run(ones(len))?;
        assert!(budget.used() > 15 * MB);
    }
    Ok(())
}

#[test]
fn memory_that_no_machine_has_is_an_error() -> Result<()> {
    let _freeing = IDLE.read();
    for device in ["reference", "cpu"] {
        let session = session(device, function(|x| x.broadcast_to(vec![x.shape()[0].clone(); 3]))?, |_| ())?;
        assert_eq!(kind(session.run(ones(1 << 15))), Some(OutOfMemory), "{device}");
        assert_eq!(session.run(ones(1))?[0].to_vec::<f32>()?, [1.0]);
    }
    Ok(())
}

/// Models whose values, weights and staging areas are all large allocations, for `x` of 16,384 elements.
fn layers() -> Result<Vec<Graph>> {
    let matrix = Tensor::from_fn(DType::F32, [16384, 2], |i| (i % 4) as f64)?;
    let reverse = Operator::new("Reverse", |inputs| Ok(inputs[0].clone()))
        .with_function(|inputs| Ok(Tensor::from_fn(DType::F32, inputs[0].shape(), |i| inputs[0].at(16383 - i))?));
    Ok(vec![
        function(|x| x.reshape([1, 16384])?.matmul(x.builder().constant(matrix)))?,
        function(|x| x.reshape([2, 8192])?.matmul(x.reshape([8192, 2])?))?,
        function(|x| {
            x.reshape([1, 4, 64, 64])?.conv(weights(x, &[4, 4, 1, 2])?, &[Window::new(1), Window::new(2)], 1)
        })?,
        function(|x| {
            let line = x.reshape([1, 1, 16384])?;
            line.conv(line.slice(2, 0, 8192, 1)?, &[Window::new(8192).dilated(2)], 1)
        })?,
        function(|x| x.scatter(0, x.argsort(0, true)?, x.softmax(0)?, None)?.gather(0, x.cast(DType::I32)?))?,
        function(|x| (x * weights(x, &[16384])?.exp()?)?.cast(DType::F8E4M3FN)?.cast(DType::F16))?,
        function(|x| x.builder().apply(&reverse, &[x])? + count((x.sum(&[0])? / 8192.0)?, true)?[1])?,
    ])
}

/// Compiles and runs each model with ever more of its allocations granted, until it has all that it needs.
fn every_allocation_may_fail(device: &str) -> Result<()> {
    let _freeing = IDLE.read();
    for graph in layers()? {
        let backends = backends(device, NonZero::new(1))?;
        let inputs = ones(16384);
        let compile = || Session::new(graph.clone(), backends.clone(), Options::default());
        let expected = compile()?.run(inputs.clone())?.into_vec();
        for granted in 0.. {
            let mut compiled = None;
            let outcome = failing_allocator::granting(granted, || compiled.insert(compile()?).run(inputs.clone()));
            let Some(kind) = kind(outcome) else { break };
            assert_eq!(kind, OutOfMemory, "after {granted} allocations in {graph}");
            assert_eq!(compiled.map_or_else(compile, Ok)?.run(inputs.clone())?.into_vec(), expected);
        }
    }
    Ok(())
}

on_devices!(a_call_over_the_budget_is_refused_and_all_memory_comes_back: on_reference on_cpu on_vulkan);
on_devices!(an_endless_loop_cannot_collect_more_than_the_budget: on_reference on_cpu on_vulkan);
on_devices!(idle_memory_is_freed_before_a_call_is_refused: on_cpu on_vulkan);
on_devices!(every_allocation_may_fail: on_reference on_cpu);
