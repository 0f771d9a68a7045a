//! Long chains pass through every stage on a small stack: no stage recurses along a graph.

use ferrule_api::graph::{self, Builder, Graph, Var, interpret, shape};
use ferrule_api::parallel::Strategy;
use ferrule_api::train::{Recipe, Training, gradients};
use ferrule_api::{DType, Model, Options, Result, Session, Tensor, backends, split};

/// A recursion along the chain would overflow the stack, even with frames of only 180 bytes.
const LAYERS: usize = 3000;
const STACK_BYTES: usize = 512 << 10;

type Chain = for<'g> fn(Var<'g>) -> graph::Result<Var<'g>>;

fn repeated<'g>(x: Var<'g>, layer: impl Fn(Var<'g>) -> graph::Result<Var<'g>>) -> graph::Result<Var<'g>> {
    (0..LAYERS).try_fold(x, |x, _| layer(x))
}

fn noise(shape: [usize; 2]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| (i as f64).sin()).unwrap()
}

/// The chain on an input of `[n, 8]`, with its gradient.
fn graph_of(chain: Chain) -> graph::Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("n"), 8])?;
    let y = chain(x)?;
    g.output("y", y)?;
    g.output("slope", gradients(y, None, &[x])?[0])?;
    Ok(g.finish())
}

fn pass_through(chain: Chain) -> Result<()> {
    let graph = graph_of(chain)?;
    let x = noise([2, 8]);
    assert!(format!("{graph:#}").lines().count() > LAYERS);
    let expected = interpret(&graph, std::slice::from_ref(&x))?;
    let stored = Model::from_bytes(Model::from_graph(graph.clone())?.to_bytes()?)?;
    let split_over_cpus =
        |strategy| Ok::<_, ferrule_api::Error>(vec![std::sync::Arc::new(split("cpu,cpu", None, strategy)?) as _]);
    let sessions = [
        Session::new(stored, backends("cpu", None)?, Options::default())?,
        Session::new(graph.clone(), split_over_cpus(Strategy::Pipeline)?, Options::default())?,
        Session::new(graph, split_over_cpus(Strategy::Tensor)?, Options::default())?,
    ];
    for session in sessions {
        for (got, expected) in session.run([("x", &x)])?.into_vec().iter().zip(&expected) {
            let mut pairs = got.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
            assert!(got.shape() == expected.shape() && pairs.all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs().max(1.0)));
        }
    }
    Ok(())
}

fn on_a_small_stack(work: impl FnOnce() -> Result<()> + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || work().unwrap());
    thread.unwrap().join().unwrap();
}

fn check(chain: Chain) {
    on_a_small_stack(move || pass_through(chain));
}

#[test]
fn maps() {
    check(|x| repeated(x, |x| -x));
}

#[test]
fn views_into_a_concat() {
    check(|x| {
        let transposed = repeated(x.tanh()?.reshape([-1, 2, 4])?, |x| x.transpose(1, 2)?.reshape([-1, 2, 4]))?;
        x.builder().concat(&[transposed.reshape([-1, 8])?, x], 1)
    });
}

#[test]
fn nested_paddings() {
    check(|x| repeated(x.sum(&[1])?.unsqueeze(1)?, |x| x.pad(&[(0.into(), 0.into()), (1.into(), 0.into())], 0)));
}

#[test]
fn views_of_a_weight() {
    check(|x| x.matmul(repeated(x.builder().constant(noise([8, 520])), |weights| weights.flip(0))?));
}

#[test]
fn views_before_attention() {
    check(|x| {
        let queries = repeated(x.reshape([-1, 2, 4])?.tanh()?, |x| x.flip(2))?;
        let keys = x.reshape([-1, 2, 4])?;
        queries.matmul(keys.transpose(1, 2)?)?.softmax(-1)?.matmul(keys)
    });
}

#[test]
fn training_many_parameters() {
    on_a_small_stack(|| {
        let training = Training::new(&Recipe::sgd(0.25), |net| {
            let zero = net.input("x", DType::F32, [0; 0])?;
            (0..LAYERS).try_fold(zero, |sum, layer| sum + net.parameter(&layer.to_string(), Tensor::scalar(1.0f32)))
        })?;
        let mut trainer = training.start(backends("cpu", None)?, Options::default())?;
        for each in [1.0, 0.75] {
            assert_eq!(trainer.step([("x", Tensor::scalar(0.0f32))])?.loss, each * LAYERS as f64);
        }
        Ok(())
    });
}
