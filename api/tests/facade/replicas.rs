//! Replicas that overlap their all-reduces with the backward pass, and that shard the optimiser's state.

use std::sync::Mutex;
use std::sync::mpsc;
use std::time::Duration;

use ferrule_api::graph::{self, Operator, Var, shape};
use ferrule_api::train::{Net, Recipe, Replica, Replicas, Training};
use ferrule_api::{DType, Options, Result, Tensor, backends};

/// Each layer's gradient fills a bucket.
const WIDTH: usize = 512;

fn waves(shape: [usize; 2], seed: usize) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| ((i * i + seed) as f64).sin() / (shape[1] as f64).sqrt()).unwrap()
}

/// Four layers, with `between` after the first.
fn layers<'g>(net: &Net<'g>, between: impl Fn(Var<'g>) -> graph::Result<Var<'g>>) -> graph::Result<Var<'g>> {
    let mut x = net.input("x", DType::F32, shape![net.builder().symbol("rows"), WIDTH])?;
    for layer in 0..4 {
        x = x.matmul(net.parameter(&format!("w{layer}"), waves([WIDTH, WIDTH], layer))?)?.tanh()?;
        x = if layer == 0 { between(x)? } else { x };
    }
    (x - 0.5)?.pow(2)?.mean(&[0, 1])
}

fn network<'g>(net: &Net<'g>) -> graph::Result<Var<'g>> {
    layers(net, Ok)
}

/// The first all-reduce of gradients, and the backward pass through the first layer, each wait for the other to have begun.
#[test]
fn gradients_are_summed_while_the_backward_pass_goes_on() -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(60);
    let (sum_has_begun, sum_begins) = mpsc::channel();
    let (pass_is_there, pass_arrives) = mpsc::channel();
    let pass_arrives = Mutex::new(Some(pass_arrives));
    let replica = Replica::new(0, 1, move |tensor| {
        if let Some(pass_arrives) = pass_arrives.lock().unwrap().take_if(|_| tensor.len() >= WIDTH * WIDTH) {
            sum_has_begun.send(()).unwrap();
            pass_arrives.recv_timeout(PATIENCE).unwrap();
        }
        Ok(tensor.clone())
    });
    let sum_begins = Mutex::new(sum_begins);
    let meeting = Operator::new("Meet", |inputs| Ok(inputs[0].clone())).with_function(move |inputs| {
        sum_begins.lock().unwrap().recv_timeout(PATIENCE).unwrap();
        pass_is_there.send(()).unwrap();
        Ok(inputs[0].clone())
    });
    let marker = Operator::new("Marker", |inputs| Ok(inputs[0].clone()))
        .with_function(|inputs| Ok(inputs[0].clone()))
        .with_gradient(move |_, gradient| Ok(vec![Some(gradient.builder().apply(&meeting, &[gradient])?)]));
    let training =
        Training::for_replica(&Recipe::sgd(0.1), replica, |net| layers(net, |x| x.builder().apply(&marker, &[x])))?;
    let mut trainer = training.start(backends("cpu", None)?, Options::default())?;
    assert_eq!(trainer.step([("x", waves([3, WIDTH], 9))])?.updates, 1);
    Ok(())
}

#[test]
fn a_sharded_optimizer_learns_and_saves_what_a_whole_one_does() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [whole_file, sharded_file] = ["whole.safetensors", "sharded.safetensors"].map(|name| folder.path().join(name));
    let recipe = |shard_optimizer: bool| {
        let mut recipe = Recipe::adamw(0.01);
        recipe.shard_optimizer = shard_optimizer;
        recipe
    };
    let batch = |number: usize| [("x", waves([7, WIDTH], number))];
    let mut whole = Replicas::new("cpu,cpu,cpu", None, &recipe(false), network)?;
    let mut sharded = Replicas::new("cpu,cpu,cpu", None, &recipe(true), network)?;
    for number in 0..2 {
        assert_eq!(sharded.step(&batch(number))?.loss, whole.step(&batch(number))?.loss);
    }
    // The two moments of two of the four layers.
    assert_eq!(sharded.trainer().optimizer_shard()?.len(), 2 * 2);
    assert!(sharded.trainer().save(&sharded_file).unwrap_err().to_string().contains("only a shard"));
    whole.save(&whole_file)?;
    sharded.save(&sharded_file)?;
    assert!(std::fs::read(&whole_file).unwrap() == std::fs::read(&sharded_file).unwrap());

    let mut resumed = Replicas::new("cpu,cpu,cpu", None, &recipe(true), network)?;
    resumed.resume(&whole_file)?;
    for replicas in [&mut whole, &mut resumed] {
        replicas.step(&batch(2))?;
    }
    assert!(resumed.trainer().weights()? == whole.trainer().weights()?);
    Ok(())
}
