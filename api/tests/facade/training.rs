//! Training on real backends: against the interpreter, on several devices, and from an ONNX file and back.

use ferrule_api::graph::{self, Builder, PoolOp, Var, Window, shape};
use ferrule_api::runtime::compiler::passes::canonicalize;
use ferrule_api::train::{
    BatchNorm, IGNORED_LABEL, Mode, Net, Network, Optimizer, Recipe, Replicas, Trainer, Training,
};
use ferrule_api::{Budget, DType, Error, ErrorKind, Interrupt, Model, Options, Result, Tensor, backends};

const UPSCALER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx");

fn noise(shape: &[usize], seed: usize) -> Tensor {
    let mut random = fastrand::Rng::with_seed((seed + shape.iter().product::<usize>()) as u64);
    let scale = (shape.iter().skip(1).product::<usize>() as f64).sqrt().recip();
    Tensor::from_fn(DType::F32, shape, |_| scale * (2.0 * random.f64() - 1.0)).unwrap()
}

/// Self-attention over 16 features as a network, in which it is recognised.
fn attention() -> graph::Result<Network> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("rows"), 9, 16])?.layer_norm(-1, 1e-5)?;
    let weights: Vec<_> =
        (0..).zip(["q", "k", "v"]).map(|(seed, name)| (name.to_owned(), noise(&[16, 16], seed))).collect();
    let heads = weights.iter().map(|(name, _)| x.matmul(g.input(name, DType::F32, [16, 16])?)?.split_heads(2));
    let heads = heads.collect::<graph::Result<Vec<_>>>()?;
    g.output("y", (heads[0].attention(heads[1], heads[2], 0.35, None)?.merge_heads()?.gelu()? + x)?)?;
    Ok(Network::new(canonicalize(&g.finish())?, weights))
}

/// A classifier with every kind of layer that has a rule of its own.
fn classifier<'g>(net: &Net<'g>) -> graph::Result<Var<'g>> {
    let rows = net.builder().symbol("rows");
    let parameter = |name: &str, shape: &[usize]| net.parameter(name, noise(shape, name.len()));
    let same = [(); 2].map(|()| Window::new(3).padded(1, 1));
    let halving = [(); 2].map(|()| Window::new(3).strided(2).padded(1, 1));
    let x =
        net.input("image", DType::F32, shape![rows, 3, 12, 12])?.conv(parameter("first", &[16, 3, 3, 3])?, &same, 1)?;
    let x = net
        .batch_norm(x, parameter("scale", &[16])?, parameter("offset", &[16])?, &BatchNorm::new("norm", 16)?)?
        .tanh()?;
    let x = x.conv(parameter("winograd", &[16, 16, 3, 3])?, &same, 1)?.pool(PoolOp::Max, &halving)?;
    let x = x.conv(parameter("depthwise", &[16, 1, 3, 3])?, &same, 16)?.conv(
        parameter("strided", &[16, 8, 3, 3])?,
        &halving,
        2,
    )?;
    let words =
        parameter("words", &[7, 16])?.gather(0, net.input("words of each row", DType::I64, shape![rows, 9])?)?;
    let tokens = (x.reshape(shape![rows, 16, 9])?.transpose(1, 2)? + words)?;
    let mixed = net.dropout(net.embed(&attention()?, &[("x", tokens)])?[0], 0.2)?;
    net.cross_entropy(
        mixed.mean(&[1])?.matmul(parameter("head", &[16, 4])?)?,
        net.input("labels", DType::I64, shape![rows])?,
    )
}

fn batch(number: usize) -> [(&'static str, Tensor); 3] {
    let rows = 5 - number % 2;
    let labels =
        Tensor::from_fn(DType::I64, [rows], |row| if row == 1 { IGNORED_LABEL } else { (row + number) as i64 % 4 });
    let words = Tensor::from_fn(DType::I64, [rows, 9], |i| (i * i + number) as i64 % 7);
    [("image", noise(&[rows, 3, 12, 12], number)), ("words of each row", words.unwrap()), ("labels", labels.unwrap())]
}

/// Momentum, unlike Adam, does not magnify the rounding of a gradient that is nearly zero.
fn recipe() -> Recipe {
    let mut recipe = Recipe::sgd(0.05);
    recipe.optimizer = Optimizer::Sgd { momentum: 0.9 };
    recipe.clip_norm = Some(1.0);
    recipe
}

fn trainer(device: &str, recipe: &Recipe) -> Result<Trainer> {
    let mut options = Options::default();
    options.strict = true;
    Training::new(recipe, classifier)?.start(backends(device, None)?, options)
}

#[track_caller]
fn assert_close(got: &Trainer, expected: &Trainer) {
    for ((name, got), (_, expected)) in got.weights().unwrap().iter().zip(expected.weights().unwrap()) {
        let max_error =
            got.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64() - b.to_f64()).abs()).fold(0.0, f64::max);
        assert!(max_error < 2e-5, "{name} is off by {max_error}");
    }
}

fn follows_the_interpreter(device: &str) -> Result<()> {
    let mut own = trainer(device, &recipe())?;
    let mut reference = trainer("reference", &recipe())?;
    for number in 0..3 {
        let [image, words, labels] = batch(number);
        let wrong = Tensor::from_fn(DType::I64, labels.1.shape(), |_| 4)?;
        assert!(
            own.step([image.clone(), words.clone(), ("labels", wrong)])
                .unwrap_err()
                .to_string()
                .contains("out of range")
        );
        let poison = Tensor::from_fn(DType::F32, image.1.shape(), |_| f64::INFINITY)?;
        assert!(matches!(own.step([("image", poison), words, labels]), Err(Error::NotFinite { .. })));
        assert!((own.step(batch(number))?.loss - reference.step(batch(number))?.loss).abs() < 2e-5);
    }
    assert_close(&own, &reference);
    Ok(())
}

fn resumes_bit_for_bit(device: &str) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let recipe = Recipe::adamw(0.01);
    let mut first = trainer(device, &recipe)?;
    let mut second = trainer(device, &recipe)?;
    let path = folder.path().join("a.safetensors");
    first.step(batch(0))?;
    first.save(&path)?;
    second.step(batch(2))?;
    second.resume(&path)?;
    for number in [2, 4] {
        assert_eq!(first.step(batch(number))?.loss, second.step(batch(number))?.loss);
    }
    assert_eq!(first.weights()?, second.weights()?);
    Ok(())
}

#[test]
fn training_on_the_cpu() -> Result<()> {
    follows_the_interpreter("cpu").and_then(|()| resumes_bit_for_bit("cpu"))
}

#[test]
fn training_on_vulkan() -> Result<()> {
    follows_the_interpreter("vulkan").and_then(|()| resumes_bit_for_bit("vulkan"))
}

fn replicas_equal_one_device(devices: &str) -> Result<()> {
    let mut replicas = Replicas::new(devices, None, &recipe(), classifier)?;
    let mut alone = trainer("cpu", &recipe())?;
    for number in 0..3 {
        let [image, words, labels] = batch(number);
        let last_is_wrong =
            Tensor::from_fn(DType::I64, labels.1.shape(), |row| row as i64 + 5 - labels.1.len() as i64)?;
        let error = replicas.step(&[image.clone(), words.clone(), ("labels", last_is_wrong)]).unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
        let poison = Tensor::from_fn(DType::F32, image.1.shape(), |i| if i == 0 { f64::NAN } else { 1.0 })?;
        assert!(matches!(replicas.step(&[("image", poison), words, labels]), Err(Error::NotFinite { .. })));
        assert!((replicas.step(&batch(number))?.loss - alone.step(batch(number))?.loss).abs() < 2e-5);
    }
    assert_close(replicas.trainer(), &alone);
    Ok(())
}

#[test]
fn replicas_on_cpus() -> Result<()> {
    replicas_equal_one_device("cpu,cpu,cpu")
}

#[test]
fn replicas_keep_to_the_limits_of_their_caller() -> Result<()> {
    let mut replicas = Replicas::new("cpu,cpu", None, &recipe(), classifier)?;
    let cancelled = Interrupt::default();
    cancelled.cancel();
    assert_eq!(cancelled.watch(|| replicas.step(&batch(0))).unwrap_err().kind(), ErrorKind::Cancelled);
    let rows = batch(0);
    assert_eq!(Budget::new(100).cover(|| replicas.step(&rows)).unwrap_err().kind(), ErrorKind::OverBudget);
    assert_eq!((replicas.step(&rows)?.updates, replicas.trainer().batches()?), (1, 1));
    Ok(())
}

#[test]
fn replicas_must_start_alike() {
    let seed = std::cell::Cell::new(0);
    let replicas = Replicas::new("cpu,cpu", None, &recipe(), |net| {
        let x = net.input("x", DType::F32, shape![net.builder().symbol("rows"), 2])?;
        (x * net.parameter("w", noise(&[2], seed.replace(1)))?)?.mean(&[0, 1])
    });
    assert!(replicas.err().unwrap().to_string().contains("other weights"));
}

#[test]
fn replicas_on_vulkan() -> Result<()> {
    replicas_equal_one_device("vulkan,vulkan")
}

#[test]
fn trained_weights_go_back_into_onnx_and_modules() -> Result<()> {
    let mut model = Model::load(UPSCALER)?;
    let folder = tempfile::tempdir().unwrap();
    let network = model.network(Mode::Training, None)?;
    let training = Training::new(&Recipe::adam(1e-3), |net| {
        let upscaled = net.embed(&network, &[])?[0];
        net.output("upscaled", upscaled)?;
        upscaled.pow(2)?.mean(&[0, 1, 2, 3])
    })?;
    let mut trainer = training.start(backends("cpu", None)?, Options::default())?;
    let image = Tensor::from_fn(DType::F32, [1, 3, 6, 5], |i| i as f64 / 90.0)?;
    let first = trainer.step([("image", &image)])?;
    model.set_weights(&trainer.weights()?)?;
    let second = trainer.step([("image", &image)])?;
    assert!(second.loss < first.loss);

    let onnx = folder.path().join("trained.onnx");
    let module = folder.path().join("trained.ferrule");
    model.save_onnx(&onnx).and_then(|()| model.save(&module))?;
    assert_eq!(Model::load(&onnx)?.summary(), Model::load(UPSCALER)?.summary());
    for path in [onnx, module] {
        let got = Model::load(path)?.session("cpu")?.run([("image", &image)])?;
        assert!(
            got[0]
                .scalars()
                .zip(second.outputs["upscaled"].scalars())
                .all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5)
        );
    }
    let error = model.set_weights(&[(network.weights[0].0.clone(), image)]).unwrap_err().to_string();
    assert!(error.contains("[32, 3, 3, 3]") && error.contains("[1, 3, 6, 5]"), "{error}");
    Ok(())
}
