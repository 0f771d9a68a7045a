//! A small model with dynamic shapes: a convolution, an embedding, attention, a matmul and a loop.

use std::sync::Arc;

use ferrule_api::graph::{Builder, Graph, Result, Var, Window, shape};
use ferrule_api::{DType, Tensor};

const VOCABULARY: usize = 4096;
const HIDDEN_SIZE: usize = 16;

pub(crate) type Inputs = [(&'static str, Tensor); 3];

fn noise(shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    Ok(Tensor::from_fn(DType::F32, shape, |_| random.f64() - 0.5)?)
}

/// Cross-attention from the tokens of a text to the pixels of a picture.
pub(crate) fn build() -> Result<Graph> {
    let g = Builder::new();
    let mut random = fastrand::Rng::with_seed(0);
    let mut weights = |shape: &[usize]| noise(shape, &mut random).map(|tensor| g.constant(tensor));
    let picture = g.input("picture", DType::F32, shape![1, 3, g.symbol("height"), g.symbol("width")])?;
    let windows = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
    let features = picture.conv(weights(&[HIDDEN_SIZE, 3, 3, 3])?, &windows, 1)?.relu()?;
    let area = &picture.shape()[2] * &picture.shape()[3];
    let pixels = features.reshape(shape![1, 1, HIDDEN_SIZE, area])?.permute(&[0, 1, 3, 2])?;

    let text = g.input("text", DType::I32, shape![1, 1, g.symbol("length")])?;
    let tokens = weights(&[VOCABULARY, HIDDEN_SIZE])?.gather(0, text)?.layer_norm(-1, 1e-5)?;
    let mixed = (tokens + tokens.attention(pixels, pixels, 0.25, None))?;
    g.output("features", features)?;
    g.output("scores", mixed.matmul(weights(&[HIDDEN_SIZE, 200])?)?.softmax(-1)?)?;
    let pooled = mixed.sum(&[2])?.reshape([HIDDEN_SIZE])?;
    let iterations = g.input("iterations", DType::I64, shape![])?;
    g.output("looped", tanh_loop(pooled, iterations)?)?;
    Ok(g.finish())
}

/// Applies tanh in a loop whose trip count is an input.
fn tanh_loop<'g>(x: Var<'g>, iterations: Var<'g>) -> Result<Var<'g>> {
    let g = x.builder();
    let body = Builder::new();
    body.input("iteration", DType::I64, shape![])?;
    body.output("again", body.input("condition", DType::Bool, shape![])?)?;
    body.output("next", body.input("x", DType::F32, [HIDDEN_SIZE])?.tanh()?)?;
    Ok(g.repeat(iterations, g.scalar(DType::Bool, true)?, Arc::new(body.finish()), &[x], &[])?[0])
}

/// Inputs in one of 36,864 shapes.
pub(crate) fn inputs(seed: u64) -> Result<Inputs> {
    let mut random = fastrand::Rng::with_seed(seed);
    let height = random.usize(1..=24);
    let width = random.usize(1..=24);
    let length = random.usize(1..=64);
    let text = Tensor::from_fn(DType::I32, [1, 1, length], |_| random.i64(0..VOCABULARY as i64))?;
    let picture = noise(&[1, 3, height, width], &mut random)?;
    Ok([("picture", picture), ("text", text), ("iterations", Tensor::scalar(random.i64(0..3)))])
}
