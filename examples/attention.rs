//! Builds self-attention by hand, with a symbolic sequence length, and profiles it at several lengths.
//!
//!     cargo run --release --example attention -- [DEVICE]

use std::num::NonZeroUsize;

use anyhow::Result;
use ferrule_api::graph::{Builder, Graph, shape};
use ferrule_api::{DType, Options, Session, Tensor, backends, inputs, measure};

const HIDDEN_SIZE: usize = 256;
const WARMUP_RUNS: usize = 3;
const TIMED_RUNS: NonZeroUsize = NonZeroUsize::new(10).unwrap();

/// One head of scaled dot-product attention, with a residual connection.
fn attention() -> Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("tokens"), HIDDEN_SIZE])?;
    // A linear projection with made-up weights.
    let project = |frequency: f64| -> Result<_> {
        let weights = Tensor::from_fn(DType::F32, [HIDDEN_SIZE, HIDDEN_SIZE], |i| (frequency * i as f64).sin() / 16.0)?;
        Ok(x.matmul(g.constant(weights))?)
    };
    let queries = project(1.0)?;
    let keys = project(2.0)?;
    let values = project(3.0)?;
    let scores = (queries.matmul(keys.permute(&[1, 0])?)? / (HIDDEN_SIZE as f64).sqrt())?;
    let attended = scores.softmax(1)?.matmul(values)?;
    g.output("y", (x + attended)?)?;
    Ok(g.finish())
}

fn main() -> Result<()> {
    let device = std::env::args().nth(1).unwrap_or("auto".into());
    let graph = attention()?;
    println!("{graph}");

    let session = Session::new(graph.clone(), backends(&device, None)?, Options::default())?;
    for tokens in [16, 128, 1024] {
        let inputs = inputs::random(&graph, &[("x".into(), [tokens, HIDDEN_SIZE].into())], Vec::new())?;
        let timing = measure::time(&session, &inputs, WARMUP_RUNS, TIMED_RUNS)?;
        println!("{tokens} tokens: {:.2?}", timing.median);
        for finding in measure::breakdown(&session, &inputs)?.diagnosis {
            println!("  {finding}");
        }
    }
    Ok(())
}
