//! Writes the module that `train.c` trains from: one step of gradient descent on a linear model.
//!
//!     cargo run --release -p ferrule-c --example linear_step -- step.ferrule

use anyhow::{Context, Result};
use ferrule_api::graph::{Builder, shape};
use ferrule_api::train::gradients;
use ferrule_api::{DType, Module};

const RATE: f64 = 0.05;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("usage: linear_step FILE.ferrule")?;

    let g = Builder::new();
    let w = g.input("w", DType::F32, shape![3])?;
    let b = g.input("b", DType::F32, shape![])?;
    let x = g.input("X", DType::F32, shape![1, 3])?;
    let y = g.input("y", DType::F32, shape![1])?;
    let error = ((x.matmul(w)? + b)? - y)?;
    let loss = (error * error)?.mean(&[0])?;
    let slopes = gradients(loss, None, &[w, b])?;
    g.output("new_w", (w - slopes[0] * RATE)?)?;
    g.output("new_b", (b - slopes[1] * RATE)?)?;
    g.output("loss", loss)?;

    let mut module = Module::default();
    module.insert("train_step", g.finish());
    Ok(module.save(path)?)
}
