//! Timeouts, deadlines and cancelling.

use std::time::Duration;

use ferrule_api::graph::{Example, Port, Signature, Source};
use ferrule_api::{ErrorKind::*, Interrupt};

use super::*;

const SOON: Duration = Duration::from_millis(50);

fn an_endless_loop_stops_for_its_own_call_only(device: &str) -> Result<()> {
    let session = session(device, counter(false)?, |_| ())?;
    let other = Interrupt::new();
    std::thread::scope(|scope| {
        let endless = scope.spawn(|| kind(other.watch(|| session.run(passes(i64::MAX)))));
        let own = kind(Interrupt::after(SOON).watch(|| session.run(passes(i64::MAX))));
        let is_running = !endless.is_finished();
        other.cancel();
        assert_eq!((own, is_running, endless.join().unwrap()), (Some(DeadlinePassed), true, Some(Cancelled)));
    });
    assert_eq!(session.run(passes(3))?[0], Tensor::scalar(3.0f32));
    Ok(())
}

#[test]
fn options_limit_every_call() -> Result<()> {
    let shutdown = Interrupt::new();
    let session = session("cpu", counter(false)?, |options| {
        options.timeout = Some(Duration::from_secs(1));
        options.interrupt = Some(shutdown.clone());
    })?;
    assert_eq!(kind(session.run(passes(i64::MAX))), Some(DeadlinePassed));
    assert_eq!(session.run(passes(3))?[0], Tensor::scalar(3.0f32));
    shutdown.cancel();
    assert_eq!(kind(session.run(passes(3))), Some(Cancelled));
    Ok(())
}

/// A model whose graph depends on the result of a loop, which is therefore interpreted as a variant is built.
struct ShapeFromLoop;

impl Source for ShapeFromLoop {
    fn signature(&self) -> Signature {
        Signature::new(vec![Port::new("passes", None, None)], vec![Port::new("y", None, None)])
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let len = count(g.input("passes", DType::I64, shape![])?, false)?[0].cast(DType::I64)?.to_size()?;
        let pair = g.constant(Tensor::vector(vec![1i64, 2]));
        g.output("y", (g.iota(len)? + pair)?)?;
        Ok(g.finish())
    }
}

#[test]
fn a_loop_stops_while_a_variant_is_built() -> Result<()> {
    let example = Example::from_iter(passes(i64::MAX).map(|(name, tensor)| (name.into(), tensor)));
    assert_eq!(kind(Interrupt::after(SOON).watch(|| ShapeFromLoop.graph(Some(&example)))), Some(DeadlinePassed));
    Ok(())
}

/// Single kernels whose work grows far faster than their operands.
fn long_kernels() -> Result<Vec<(&'static str, Graph)>> {
    fn broadcast<'g>(x: Var<'g>, axes: usize) -> graph::Result<Var<'g>> {
        x.slice(0, 0, 1, 1)?.broadcast_to(vec![x.shape()[0].clone(); axes])
    }
    Ok(vec![
        ("a sum", function(|x| broadcast(x, 2)?.sum(&[0, 1]))?),
        ("a maximum", function(|x| broadcast(x, 2)?.max(&[0]))?),
        ("the sum of a map", function(|x| (x.unsqueeze(0)? - x.unsqueeze(1)?)?.sin()?.sum(&[0, 1]))?),
        (
            "a formula",
            function(|x| x.builder().formula(|f| f.sum(f.table(x).len(), |i| f.table(x).at(i) * f.each(x))))?,
        ),
        (
            "attention",
            function(|x| {
                let rows = x.reshape(shape![1, 1, x.shape()[0].clone(), 1])?;
                rows.attention(rows, rows, 1.0, None)
            })?,
        ),
        (
            "a convolution",
            function(|x| {
                let line = x.reshape(shape![1, 1, x.shape()[0].clone()])?;
                let taps = x.builder().constant(Tensor::new([1, 1, 1 << 12], vec![0.5f32; 1 << 12])?);
                line.conv(taps, &[Window::new(1 << 12).padded(1 << 12, 1 << 12)], 1)
            })?,
        ),
    ])
}

#[test]
fn one_long_kernel_stops_midway() -> Result<()> {
    for (name, graph) in long_kernels()? {
        for threads in [1, 2] {
            let session = Session::new(graph.clone(), backends("cpu", NonZero::new(threads))?, Options::default())?;
            let inputs = ones(1 << 16);
            let started = std::time::Instant::now();
            // It fires only when it is polled from inside the kernel: the polls before that are ignored.
            let polls = AtomicUsize::new(0);
            let outcome = Interrupt::when(move || polls.fetch_add(1, Relaxed) > 4).watch(|| session.run(inputs));
            assert_eq!(kind(outcome), Some(Cancelled), "{name}");
            println!("{name}, {threads} threads: stopped after {:.0?}", started.elapsed());
        }
    }
    Ok(())
}

on_devices!(an_endless_loop_stops_for_its_own_call_only: on_reference on_cpu on_vulkan);
