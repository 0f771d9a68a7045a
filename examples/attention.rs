//! Builds self-attention by hand, with a symbolic length, and shows where its time goes at several lengths.
//!
//!     cargo run --release --example attention -- [DEVICE]

use std::num::NonZeroUsize;

use anyhow::Result;
use ferrule_api::graph::{Builder, Graph, shape};
use ferrule_api::{DType, Options, Session, Tensor, backends, inputs, measure};

const WIDTH: usize = 256;

fn attention() -> Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("tokens"), WIDTH])?;
    let project = |frequency: f64| -> Result<_> {
        let weights = Tensor::from_fn(DType::F32, [WIDTH, WIDTH], |i| (frequency * i as f64).sin() / 16.0)?;
        Ok(x.matmul(g.constant(weights))?)
    };
    let queries = project(1.0)?;
    let keys = project(2.0)?;
    let values = project(3.0)?;
    let scores = (queries.matmul(keys.permute(&[1, 0])?)? / (WIDTH as f64).sqrt())?;
    g.output("y", (x + scores.softmax(1)?.matmul(values)?)?)?;
    Ok(g.finish())
}

fn main() -> Result<()> {
    let device = std::env::args().nth(1).unwrap_or("auto".into());
    let graph = attention()?;
    println!("{graph}");

    let session = Session::new(graph.clone(), backends(&device, None)?, Options::default())?;
    for tokens in [16, 128, 1024] {
        let inputs = inputs::random(&graph, &[("x".into(), [tokens, WIDTH].into())], Vec::new())?;
        let timing = measure::time(&session, &inputs, 3, NonZeroUsize::try_from(10)?)?;
        println!("{tokens} tokens: {:.2?}", timing.median);
        for finding in measure::breakdown(&session, &inputs)?.diagnosis.iter() {
            println!("  {finding}");
        }
    }
    Ok(())
}
