//! Checks the optimisers against their formulas, and a trainer's guarantees about its state.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ferrule_runtime::graph::module::Module;
use ferrule_runtime::graph::{self, DType, Tensor, Var, interpret, shape};
use ferrule_runtime::{Options, Reference, Session, State};
use ferrule_tensor_core::files;
use ferrule_train::{
    BatchNorm, Error, Group, IGNORED_LABEL, Net, Optimizer, Recipe, Result, Schedule, Trainer, Training, inference,
};

const NO_INPUTS: [(&str, Tensor); 0] = [];

fn start(training: Result<Training>) -> Trainer {
    training.unwrap().start([Arc::new(Reference) as _], Options::default()).unwrap()
}

/// The loss `(w − target)²`, from `w = 1`.
fn parabola(recipe: &Recipe) -> Result<Training> {
    Training::new(recipe, |net| {
        let w = net.parameter("w", Tensor::vector(vec![1.0f64]))?;
        net.mean_squared_error(w, net.input("target", DType::F64, [1])?)
    })
}

fn target(value: f64) -> [(&'static str, Tensor); 1] {
    [("target", Tensor::vector(vec![value]))]
}

fn changed(mut recipe: Recipe, change: impl FnOnce(&mut Recipe)) -> Recipe {
    change(&mut recipe);
    recipe
}

#[test]
fn updates_follow_their_formulas() {
    let with_all_options = |recipe| {
        changed(recipe, |recipe| {
            recipe.weight_decay = 0.1;
            recipe.clip_norm = Some(3.0);
            recipe.accumulation = 2;
        })
    };
    let momentum = changed(Recipe::sgd(0.1), |recipe| recipe.optimizer = Optimizer::Sgd { momentum: 0.8 });
    for recipe in [Recipe::sgd(0.1), momentum, Recipe::adam(0.1), Recipe::adamw(0.1)]
        .into_iter()
        .flat_map(|recipe| [recipe.clone(), with_all_options(recipe)])
    {
        let mut trainer = start(parabola(&recipe));
        let mut w = 1.0f64;
        let mut mean = 0.0;
        let mut square = 0.0;
        for (number, targets) in (1..).zip([4.0, -2.0, 7.0, 5.0, 0.5, 1.5].chunks(recipe.accumulation)) {
            let mut gradient = 0.0;
            for &value in targets {
                assert!((trainer.step(target(value)).unwrap().loss - (w - value).powi(2)).abs() < 1e-12, "{recipe:?}");
                gradient += 2.0 * (w - value) / targets.len() as f64;
            }
            gradient *= recipe.clip_norm.map_or(1.0, |max_norm| (max_norm / (gradient.abs() + 1e-6)).min(1.0));
            match recipe.optimizer {
                Optimizer::AdamW { .. } => w *= 1.0 - 0.1 * recipe.weight_decay,
                _ => gradient += recipe.weight_decay * w,
            }
            if let Optimizer::Sgd { momentum } = recipe.optimizer {
                mean = momentum * mean + gradient;
                w -= 0.1 * mean;
            } else {
                mean = 0.9 * mean + 0.1 * gradient;
                square = 0.999 * square + 0.001 * gradient * gradient;
                w -=
                    0.1 * mean / (1.0 - 0.9f64.powi(number)) / ((square / (1.0 - 0.999f64.powi(number))).sqrt() + 1e-8);
            }
            assert!((trainer.weights().unwrap()[0].1.at(0).to_f64() - w).abs() < 1e-12, "{recipe:?}");
        }
    }
}

#[test]
fn schedules_give_their_rates() {
    let cases = [
        (Schedule::Constant, [0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
        (Schedule::Linear { end: 6 }, [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]),
        (Schedule::Cosine { end: 5 }, [0.5, 1.0, 1.0, 0.75, 0.25, 0.0, 0.0]),
        (Schedule::Steps { every: 3, factor: 0.1 }, [0.5, 1.0, 1.0, 0.1, 0.1, 0.1, 0.01]),
    ];
    for (schedule, rates) in cases {
        let mut trainer = start(parabola(&changed(Recipe::sgd(0.25), |recipe| {
            recipe.warmup = 2;
            recipe.schedule = schedule;
        })));
        for rate in rates {
            assert!((trainer.step(target(0.0)).unwrap().learning_rate - 0.25 * rate).abs() < 1e-12, "{schedule:?}");
        }
    }
}

fn hidden<'g>(net: &Net<'g>) -> graph::Result<Var<'g>> {
    let ramp = |shape: &[usize]| Tensor::from_fn(DType::F32, shape, |i| (i as f64 * 0.7 + 0.3).sin());
    let x = net
        .input("x", DType::F32, shape![net.builder().symbol("rows"), 3])?
        .matmul(net.parameter("first.w", ramp(&[3, 4])?)?)?;
    let scale = net.parameter("norm.scale", ramp(&[4])?)?;
    let bias = net.parameter("norm.bias", ramp(&[4])?)?;
    net.dropout(net.batch_norm(x, scale, bias, &BatchNorm::new("norm", 4)?)?, 0.25)
}

fn classifier(recipe: &Recipe) -> Result<Training> {
    Training::new(recipe, |net| {
        let logits = hidden(net)?;
        net.output("logits", logits)?;
        net.cross_entropy(logits, net.input("labels", DType::I64, [logits.size(0)?])?)
    })
}

fn batch(number: usize) -> [(&'static str, Tensor); 2] {
    let x = Tensor::from_fn(DType::F32, [5, 3], |i| ((i * i + 3 * number) as f64).cos()).unwrap();
    [("x", x), ("labels", Tensor::vector(vec![0, 3, IGNORED_LABEL, 1, number as i64 % 4]))]
}

fn resumable() -> Recipe {
    changed(Recipe::adamw(0.05), |recipe| {
        recipe.accumulation = 2;
        recipe.warmup = 3;
        recipe.seed = 7;
    })
}

#[test]
fn a_resumed_run_continues_bit_for_bit() {
    let folder = tempfile::tempdir().unwrap();
    let mut first = start(classifier(&resumable()));
    let mut second = start(classifier(&resumable()));
    let path = folder.path().join("run.safetensors");
    for number in 0..3 {
        first.step(batch(number)).unwrap();
    }
    first.save(&path).unwrap();
    second.resume(&path).unwrap();
    assert_eq!(second.batches().unwrap(), 3);
    for number in 3..8 {
        assert_eq!(first.step(batch(number)).unwrap().loss, second.step(batch(number)).unwrap().loss);
    }
    assert_eq!(first.weights().unwrap(), second.weights().unwrap());

    let error = start(classifier(&Recipe::sgd(0.1))).resume(&path).unwrap_err().to_string();
    assert!(error.contains("run.safetensors") && error.contains("does not change"), "{error}");
    assert!(start(parabola(&resumable())).resume(&path).unwrap_err().to_string().contains("lacks"));
}

/// Each was written after three batches, and never changes.
const VERSION_1_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/version-1.safetensors");
const VERSION_2_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/version-2.safetensors");

fn tensors(path: impl AsRef<Path>) -> BTreeMap<String, Tensor> {
    files::read(path).unwrap().into_iter().collect()
}

/// The tensors of a checkpoint that training changes.
fn state(path: impl AsRef<Path>) -> BTreeMap<String, Tensor> {
    let mut state = tensors(path);
    state.retain(|name, _| !["ferrule.checkpoint_version", "ferrule.checksum"].contains(&name.as_str()));
    state
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    resumes(VERSION_1_FIXTURE);
}

#[test]
fn a_checkpoint_of_version_2_resumes() {
    resumes(VERSION_2_FIXTURE);
}

fn resumes(fixture: &str) {
    let mut resumed = start(classifier(&resumable()));
    let mut fresh = start(classifier(&resumable()));
    for number in 0..3 {
        fresh.step(batch(number)).unwrap();
    }
    resumed.resume(fixture).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let saved = |trainer: &Trainer| {
        let path = folder.path().join("run.safetensors");
        trainer.save(&path).unwrap();
        state(&path)
    };
    let stored = state(fixture);
    let anew = saved(&fresh);
    assert_eq!(saved(&resumed), stored);
    assert!(anew.keys().eq(stored.keys()));
    for (name, tensor) in &stored {
        let mut pairs = tensor.scalars().zip(anew[name].scalars());
        assert!(pairs.all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5), "{name}");
    }
    for number in 3..6 {
        assert!((resumed.step(batch(number)).unwrap().loss - fresh.step(batch(number)).unwrap().loss).abs() < 1e-5);
    }
}

#[test]
fn damaged_foreign_and_newer_checkpoints_are_refused_and_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = start(classifier(&resumable()));
    let path = folder.path().join("odd.safetensors");
    let before = trainer.weights().unwrap();
    let mut resume_error = || trainer.resume(&path).unwrap_err().to_string();
    let cases = [
        ("ferrule.checkpoint_version", Some(Tensor::scalar(3)), "version 3, and the newest known is 2"),
        ("ferrule.checkpoint_version", Some(Tensor::scalar(1)), "it has \"ferrule.checksum\""),
        ("ferrule.checksum", None, "it is damaged"),
        ("norm.bias", Some(Tensor::vector(vec![0.0f32; 4])), "its checksum does not match"),
        ("ferrule.checkpoint_version", Some(Tensor::scalar(1.5f32)), "it is damaged"),
        ("ferrule.checkpoint_version", None, "it is no checkpoint"),
        ("ferrule.batches", Some(Tensor::scalar(-1)), "it is damaged"),
        ("ferrule.mean.first.w", None, "it lacks \"ferrule.mean.first.w\""),
        ("norm.bias", Some(Tensor::vector(vec![0.0f32; 5])), "is f32 [5], not f32 [4]"),
        ("\u{1b}[2J", Some(Tensor::scalar(0)), "it has \"\\u{1b}[2J\""),
    ];
    for (name, tensor, reason) in cases {
        let mut edited: Vec<_> = tensors(VERSION_2_FIXTURE).into_iter().filter(|(key, _)| key != name).collect();
        if let Some(tensor) = tensor {
            edited.push((name.into(), tensor));
        }
        files::write(&path, &edited).unwrap();
        assert!(resume_error().contains(reason), "{}", resume_error());
    }
    let whole = std::fs::read(VERSION_2_FIXTURE).unwrap();
    for content in [&[][..], &whole[..100], &whole[..whole.len() - 1], b"PK\x03\x04 and the rest of an archive"] {
        std::fs::write(&path, content).unwrap();
        assert!(resume_error().contains("odd.safetensors"), "{}", resume_error());
    }
    assert_eq!((trainer.weights().unwrap(), trainer.batches().unwrap()), (before, 0));
}

/// The old file is never written to, so no failure can spoil it.
#[test]
fn saving_replaces_a_checkpoint_in_one_step() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let link = folder.path().join("link");
    std::fs::copy(VERSION_2_FIXTURE, &path).unwrap();
    std::fs::hard_link(&path, &link).unwrap();
    start(classifier(&resumable())).save(&path).unwrap();
    assert_eq!(std::fs::read(link).unwrap(), std::fs::read(VERSION_2_FIXTURE).unwrap());
    assert_eq!(tensors(path)["ferrule.batches"], Tensor::scalar(0));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_bad_batch_changes_nothing() {
    let mut troubled = start(classifier(&resumable()));
    let mut calm = start(classifier(&resumable()));
    for number in 0..4 {
        let [x, labels] = batch(number);
        let poison = ("x", Tensor::from_fn(DType::F32, [5, 3], |_| f64::NAN).unwrap());
        assert!(
            matches!(troubled.step([poison, labels]), Err(Error::NotFinite { updates, .. }) if updates == number / 2)
        );
        for label in [4i64, -1] {
            let error = troubled.step([x.clone(), ("labels", Tensor::vector(vec![label; 5]))]).unwrap_err().to_string();
            assert!(error.contains("out of range"), "{error}");
        }
        assert_eq!(troubled.step(batch(number)).unwrap().loss, calm.step(batch(number)).unwrap().loss);
    }
    assert_eq!(troubled.weights().unwrap(), calm.weights().unwrap());

    let root = Training::new(&Recipe::sgd(0.1), |net| net.parameter("w", Tensor::scalar(0.0f32))?.sqrt());
    assert!(matches!(start(root).step(NO_INPUTS), Err(Error::NotFinite { loss: 0.0, .. })));
}

#[test]
fn frozen_parameters_stay() {
    let mut trainer = start(classifier(&changed(Recipe::adamw(0.1), |recipe| {
        recipe.frozen = vec!["f*.w".into(), "*running*".into()]
    })));
    let before = trainer.weights().unwrap();
    trainer.step(batch(0)).unwrap();
    let moved =
        before.iter().zip(trainer.weights().unwrap()).filter(|(old, new)| **old != *new).map(|(old, _)| &*old.0);
    assert_eq!(moved.collect::<Vec<_>>(), ["norm.scale", "norm.bias"]);
}

#[test]
fn recipes_that_cannot_work_are_refused() {
    type Mistake = fn(&mut Recipe);
    let cases: [(Mistake, &str); 5] = [
        (|recipe| recipe.frozen = vec!["frist.*".into()], "\"frist.*\""),
        (|recipe| recipe.frozen = vec!["*".into()], "no parameter"),
        (|recipe| recipe.rate = f64::NAN, "learning rate"),
        (|recipe| recipe.accumulation = 0, "0 batches"),
        (|recipe| recipe.schedule = Schedule::Linear { end: 0 }, "warm-up"),
    ];
    for (change, reason) in cases {
        let error = classifier(&changed(Recipe::adam(0.1), change)).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn dropout_draws_anew_and_keeps_the_mean() {
    let mut trainer = start(Training::new(&Recipe::sgd(0.0), |net| {
        let dropped = net.dropout(net.parameter("ones", Tensor::from_fn(DType::F32, [40, 100], |_| 1.0)?)?, 0.25)?;
        net.output("dropped", dropped)?;
        dropped.mean(&[0, 1])
    }));
    let first = trainer.step(NO_INPUTS).unwrap();
    let second = trainer.step(NO_INPUTS).unwrap();
    assert!((first.loss - 1.0).abs() < 0.04 && first.outputs["dropped"] != second.outputs["dropped"]);
    assert!(first.outputs["dropped"].to_vec::<f32>().unwrap().iter().all(|&x| x == 0.0 || x == 4.0 / 3.0));
}

#[test]
fn inference_uses_the_running_statistics() {
    fn normalised<'g>(net: &Net<'g>) -> graph::Result<Var<'g>> {
        let scale = net.parameter("scale", Tensor::vector(vec![2.0f32]))?;
        let bias = net.parameter("bias", Tensor::vector(vec![1.0f32]))?;
        net.batch_norm(net.input("x", DType::F32, [2, 1])?, scale, bias, &BatchNorm::new("norm", 1)?)
    }
    let mut trainer = start(Training::new(&Recipe::sgd(0.0), |net| normalised(net)?.pow(2)?.mean(&[0, 1])));
    let x = Tensor::new([2, 1], vec![1.0f32, 5.0]).unwrap();
    assert!((trainer.step([("x", &x)]).unwrap().loss - 5.0).abs() < 1e-4);
    let graph =
        inference(&trainer.weights().unwrap(), |net| net.output("y", net.dropout(normalised(net)?, 0.5)?)).unwrap();
    let mean = 0.3;
    let variance = 0.9 + 0.1 * 8.0f64;
    let y = interpret(&graph, &[x]).unwrap()[0].at(1).to_f64();
    assert!((y - ((5.0 - mean) / variance.sqrt() * 2.0 + 1.0)).abs() < 1e-4, "{y}");
}

#[test]
fn a_channel_without_variance_is_normalised_to_its_bias() {
    let mut trainer = start(Training::new(&Recipe::sgd(0.0), |net| {
        let scale = net.parameter("scale", Tensor::vector(vec![1.0f32]))?;
        let bias = net.parameter("bias", Tensor::vector(vec![0.0f32]))?;
        let x = net.input("x", DType::F32, [777, 1])?;
        net.batch_norm(x, scale, bias, &BatchNorm::new("norm", 1)?)?.pow(2)?.mean(&[0, 1])
    }));
    for value in [0.1f32, 1234.567, 7e5 / 3.0] {
        let x = Tensor::new([777, 1], vec![value; 777]).unwrap();
        assert_eq!(trainer.step([("x", &x)]).unwrap().loss, 0.0, "{value}");
    }
}

#[test]
fn a_module_trains_without_a_trainer() -> Result<()> {
    let module = Module::from_bytes(classifier(&resumable())?.module()?.to_bytes()?)?;
    let session = |name: &str| Session::new(module.function(name)?, [Arc::new(Reference) as _], Options::default());
    let mut state = State::default();
    let step = session("step")?;
    let mut trainer = start(classifier(&resumable()));
    for (name, value) in session("start")?.run(NO_INPUTS)?.iter() {
        state.insert(name, Some(&format!("next.{name}")), value.clone());
    }
    for number in 0..5 {
        assert_eq!(step.step(&mut state, batch(number))?["loss"].at(0).to_f64(), trainer.step(batch(number))?.loss);
    }
    Ok(())
}

/// The loss `(a + b.bias − target)²`, from ones.
fn sum_of_two(recipe: &Recipe) -> Result<Training> {
    Training::new(recipe, |net| {
        let [a, b] = ["a", "b.bias"].map(|name| net.parameter(name, Tensor::vector(vec![1.0f64])));
        net.mean_squared_error((a? + b)?, net.input("target", DType::F64, [1])?)
    })
}

fn values(trainer: &Trainer) -> Vec<f64> {
    trainer.weights().unwrap().iter().map(|(_, tensor)| tensor.at(0).to_f64()).collect()
}

#[test]
fn groups_have_their_own_rates_and_decays() {
    let mut recipe = Recipe::sgd(0.5);
    recipe.weight_decay = 1.0;
    recipe.warmup = 2;
    recipe.groups = vec![Group::new("*.bias").weight_decay(0.0), Group::new("b*").rate(0.25).weight_decay(9.0)];
    let mut trainer = start(sum_of_two(&recipe));
    trainer.step(target(1.0)).unwrap();
    assert_eq!(values(&trainer), [1.0 - 0.25 * 3.0, 1.0 - 0.125 * 2.0]);
    recipe.groups.push(Group::new("c"));
    assert!(sum_of_two(&recipe).unwrap_err().to_string().contains("no parameter is in the group \"c\""));
}

#[test]
fn a_custom_optimiser_is_accumulated_and_resumed_like_any_other() {
    let own = Recipe::custom(0.1, |update| {
        update.parameter - update.rate * update.state("velocity", |old| old * 0.8 + update.gradient)
    });
    let builtin = changed(Recipe::sgd(0.1), |recipe| recipe.optimizer = Optimizer::Sgd { momentum: 0.8 });
    let [own, builtin] = [own, builtin].map(|recipe| changed(recipe, |recipe| recipe.accumulation = 2));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let mut expected = start(sum_of_two(&builtin));
    start(sum_of_two(&own)).save(&path).unwrap();
    for value in [4.0, -2.0, 7.0, 5.0, 0.5, 1.5] {
        let mut trainer = start(sum_of_two(&own));
        trainer.resume(&path).unwrap();
        trainer.step(target(value)).unwrap();
        trainer.save(&path).unwrap();
        expected.step(target(value)).unwrap();
        assert_eq!(values(&trainer), values(&expected));
    }
    let wrong = Recipe::custom(0.1, |update| update.parameter.sum(&[0]));
    assert!(sum_of_two(&wrong).unwrap_err().to_string().contains("turns \"a\" into f64 []"));
}

/// The gradient passes through `F16`, in which it is `factor` times the loss scale.
#[test]
fn the_loss_scale_saves_small_gradients_and_backs_off_from_large_ones() {
    let trainer = |mixed_precision: bool, accumulation: usize| {
        let mut recipe = Recipe::sgd(1.0);
        recipe.mixed_precision = mixed_precision;
        recipe.accumulation = accumulation;
        start(Training::new(&recipe, |net| {
            let w = net.parameter("w", Tensor::scalar(0.0f32))?.cast(DType::F16)?;
            w.cast(DType::F32)? * net.input("factor", DType::F32, shape![])?
        }))
    };
    let factor = |value: f32| [("factor", Tensor::scalar(value))];
    let tiny = 2f32.powi(-30);
    assert_eq!(trainer(false, 1).step(factor(tiny)).unwrap().gradient_norm, 0.0);
    for accumulation in [1, 2] {
        for value in [tiny, 1024.0] {
            let mut mixed = trainer(true, accumulation);
            for _ in 0..accumulation {
                mixed.step(factor(value)).unwrap();
            }
            assert_eq!((values(&mixed), mixed.batches().unwrap()), (vec![f64::from(-value)], accumulation));
        }
    }
    let mut mixed = trainer(true, 1);
    let before = mixed.fingerprint().unwrap();
    assert!(matches!(mixed.step(factor(1e6)), Err(Error::NotFinite { .. })));
    assert_eq!(mixed.fingerprint().unwrap(), before);
}

#[test]
fn evaluation_gives_what_inference_does_and_changes_nothing() {
    fn describe<'g>(net: &Net<'g>) -> graph::Result<Var<'g>> {
        let x = net.input("x", DType::F32, shape![net.builder().symbol("rows"), 2])?;
        let [scale, bias] = ["scale", "bias"].map(|name| net.parameter(name, Tensor::vector(vec![0.5f32; 2])));
        let normalised = net.batch_norm(net.dropout(x, 0.5)?, scale?, bias?, &BatchNorm::new("norm", 2)?)?;
        net.dropout(normalised, 0.25)?.tap("y").pow(2)?.mean(&[0, 1])
    }
    let x = |rows: usize| Tensor::from_fn(DType::F32, [rows, 2], |i| (i * i) as f64).unwrap();
    let mut trainer = start(Training::new(&Recipe::sgd(0.1), describe));
    for _ in 0..2 {
        trainer.step([("x", x(8))]).unwrap();
        let before = trainer.fingerprint().unwrap();
        let evaluation = trainer.evaluate([("x", x(3))]).unwrap();
        assert_eq!(trainer.fingerprint().unwrap(), before);
        let graph = inference(&trainer.weights().unwrap(), |net| net.output("loss", describe(net)?)).unwrap();
        let expected = interpret(&graph, &[x(3)]).unwrap();
        assert_eq!((evaluation.loss, &evaluation.outputs["y"]), (expected[0].at(0).to_f64(), &expected[1]));
    }
}
