//! Timeouts, deadlines and cancelling. Work that is not stopped here would take hours.

use std::time::Duration;

use ferrule_api::graph::{Example, Port, Signature, Source};
use ferrule_api::{ErrorKind::*, Interrupt};

use super::*;

const SOON: Duration = Duration::from_millis(50);

#[test]
fn an_endless_loop_stops_for_its_own_call_only() -> Result<()> {
    for device in DEVICES {
        let (session, other) = (session(device, counter(false)?, |_| ())?, Interrupt::new());
        std::thread::scope(|scope| {
            let endless = scope.spawn(|| kind(other.watch(|| session.run(passes(i64::MAX)))));
            let own = kind(Interrupt::after(SOON).watch(|| session.run(passes(i64::MAX))));
            let is_running = !endless.is_finished();
            other.cancel();
            assert_eq!((own, is_running, endless.join().unwrap()), (Some(DeadlinePassed), true, Some(Cancelled)));
        });
        assert_eq!(session.run(passes(3))?[0], Tensor::scalar(3.0f32), "{device}");
    }
    Ok(())
}

#[test]
fn options_limit_every_call() -> Result<()> {
    let shutdown = Interrupt::new();
    let session = session("cpu", counter(false)?, |options| {
        (options.timeout, options.interrupt) = (Some(Duration::from_secs(1)), Some(shutdown.clone()));
    })?;
    assert_eq!(kind(session.run(passes(i64::MAX))), Some(DeadlinePassed));
    assert_eq!(session.run(passes(3))?[0], Tensor::scalar(3.0f32));
    shutdown.cancel();
    assert_eq!(kind(session.run(passes(3))), Some(Cancelled));
    Ok(())
}

/// A model whose form depends on the result of a loop, which is therefore interpreted as a variant is built.
struct Shaped;

impl Source for Shaped {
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
    assert_eq!(kind(Interrupt::after(SOON).watch(|| Shaped.graph(Some(&example)))), Some(DeadlinePassed));
    Ok(())
}
