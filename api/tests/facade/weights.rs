//! The weight store: what several executables hold together.

use std::sync::Arc;

use ferrule_api::graph::{Builder, Graph, Source, shape};
use ferrule_api::{Budget, DType, Options, Session, Tensor, backends};

const WEIGHT_BYTES: usize = 1 << 20;

fn layer(weights: &Tensor, factor: f64) -> Graph {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![1, 512]).unwrap();
    let y = x.matmul(g.constant(weights.clone()).transpose(0, 1).unwrap()).unwrap();
    g.output("y", (y.tanh().unwrap() * factor).unwrap()).unwrap();
    g.finish()
}

/// A model whose two branches multiply by the same weights.
fn branches(weights: &Tensor) -> Graph {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![1, 512]).unwrap();
    let bodies = [2.0, 3.0].map(|factor| Arc::new(layer(weights, factor)) as Arc<dyn Source>);
    let y = g.branch(g.input("first", DType::Bool, shape![]).unwrap(), bodies, &[x]).unwrap()[0];
    g.output("y", y).unwrap();
    g.finish()
}

fn branches_and_sessions_share_weights(device: &str) {
    let weights = |seed: f64| Tensor::from_fn(DType::F32, [512, 512], |i| (i as f64 + seed).sin() / 512.0).unwrap();
    let budget = Budget::new(usize::MAX);
    let session = |seed: f64| {
        let mut options = Options::default();
        options.budget = Some(budget.clone());
        Session::new(branches(&weights(seed)), backends(device, None).unwrap(), options).unwrap()
    };
    let held = || (budget.used() + WEIGHT_BYTES / 2) / WEIGHT_BYTES;
    let run = |session: &Session| {
        let x = Tensor::from_fn(DType::F32, [1, 512], |i| (i as f64).cos()).unwrap();
        session.run([("x", x), ("first", Tensor::scalar(true))]).unwrap()[0].to_vec::<f32>().unwrap()
    };
    let first = session(0.0);
    let second = session(0.0);
    assert_eq!(held(), 1);
    let other = session(1.0);
    assert_eq!(held(), 2);
    let expected = run(&first);
    assert_ne!(run(&other), expected);

    drop((first, other));
    assert_eq!(run(&second), expected);
    drop(second);
    assert_eq!(held(), 0);
}

#[test]
fn branches_and_sessions_share_weights_on_the_cpu() {
    branches_and_sessions_share_weights("cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn branches_and_sessions_share_weights_on_vulkan() {
    branches_and_sessions_share_weights("vulkan");
}
