//! Sessions that run out of time or memory, or whose kernels panic, fail clearly and serve the next call.

/// Makes a test of a function for each of the named devices.
macro_rules! on_devices {
    ($test:ident: $($device:ident)*) => {
        mod $test {$(
            #[test]
            fn $device() -> ferrule_api::Result<()> {
                super::$test(stringify!($device).trim_start_matches("on_"))
            }
        )*}
    };
}

mod empty_tensors;
mod failing_allocator;
mod faults;
mod memory;
mod time;

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_api::graph::{self, Builder, Graph, Operator, Var, Window, shape};
use ferrule_api::{DType, Error, ErrorKind, Options, Result, Session, Tensor, backends};

fn session(device: &str, graph: Graph, choose: impl FnOnce(&mut Options)) -> Result<Session> {
    let mut options = Options::default();
    choose(&mut options);
    Session::new(graph, backends(device, NonZero::new(2))?, options)
}

fn kind<T>(result: Result<T, impl Into<Error>>) -> Option<ErrorKind> {
    result.err().map(|error| error.into().kind())
}

/// A graph from the vector `x` to `y`.
fn function(body: impl for<'g> FnOnce(Var<'g>) -> graph::Result<Var<'g>>) -> Result<Graph> {
    let g = Builder::new();
    g.output("y", body(g.input("x", DType::F32, shape![g.symbol("n")])?)?)?;
    Ok(g.finish())
}

fn ones(len: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::vector(vec![1.0f32; len]))]
}

/// A loop that counts its `passes`, and also stacks 64 KB in each if it `collects`.
fn count<'g>(passes: Var<'g>, collects: bool) -> graph::Result<Vec<Var<'g>>> {
    let g = passes.builder();
    let body = Builder::new();
    body.input("pass", DType::I64, shape![])?;
    body.output("again", body.input("condition", DType::Bool, shape![])?)?;
    let total = (body.input("total", DType::F32, shape![])? + 1.0)?;
    body.output("total", total)?;
    if collects {
        body.output("row", total.broadcast_to([16384])?)?;
    }
    g.repeat(passes, g.scalar(DType::Bool, true)?, Arc::new(body.finish()), &[g.scalar(DType::F32, 0.0)?], &[])
}

fn counter(collects: bool) -> Result<Graph> {
    let g = Builder::new();
    for (position, result) in count(g.input("passes", DType::I64, shape![])?, collects)?.into_iter().enumerate() {
        g.output(&position.to_string(), result)?;
    }
    Ok(g.finish())
}

fn passes(count: i64) -> [(&'static str, Tensor); 1] {
    [("passes", Tensor::scalar(count))]
}
