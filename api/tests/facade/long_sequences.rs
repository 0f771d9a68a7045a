//! Training on long sequences: the memory that it takes, and the loops of imported models.

use ferrule_api::graph::{self, Size, shape};
use ferrule_api::nn::{self, Array, Attention, Recurrent, Scope, Weights};
use ferrule_api::train::{Mode, Net, Recipe, StepResult, Training};
use ferrule_api::{Budget, DType, Model, Options, Result, Tensor, backends};

type Layers = for<'g> fn(Array<'g>, Scope<'g>) -> Array<'g>;

const FEATURES: usize = 16;

fn wave(len: usize) -> Tensor {
    Tensor::from_fn(DType::F32, [1, len, FEATURES], |i| (i as f64 * 0.37).sin()).unwrap()
}

fn mean_square(x: Array<'_>) -> graph::Result<graph::Var<'_>> {
    (x * x).reshape([-1]).mean(&[0]).var()
}

/// A step on `len` positions, within so many MiB.
fn step(device: &str, layers: Layers, len: usize, is_symbolic: bool, mib: usize) -> Result<StepResult> {
    let training = Training::new(&Recipe::sgd(0.1), |net| {
        let size = if is_symbolic { net.builder().symbol("len") } else { Size::from(len) };
        let x = net.input("x", DType::F32, shape![1, size, FEATURES])?;
        mean_square(layers(x.array(), net.scope(&Weights::seeded(1))))
    })?;
    let mut options = Options::default();
    options.budget = Some(Budget::new(mib << 20));
    training.start(backends(device, None)?, options)?.step([("x", wave(len))])
}

#[track_caller]
fn assert_alike(got: &StepResult, expected: &StepResult) {
    assert!((got.loss / expected.loss - 1.0).abs() < 1e-4, "{got:?} against {expected:?}");
    assert!((got.gradient_norm / expected.gradient_norm - 1.0).abs() < 1e-3, "{got:?} against {expected:?}");
}

const CAUSAL: Layers = |x, w| nn::attention(x, w, &Attention::new(2).causal());

/// The same by primitives, whose backward pass has all scores at once.
const SPELLED_OUT: Layers = |x, w| {
    let heads = |name: &str| nn::linear(x, w.at(name).features(FEATURES).bias(false)).split_heads(2);
    let positions = x.then(|x| x.builder().iota(x.size(1)?));
    let scores = heads("q_proj").matmul(heads("k_proj").transpose(2, 3)) / 8f64.sqrt();
    let weights = positions.less_or_equal(positions.unsqueeze(1)).select(scores, f64::NEG_INFINITY).softmax(-1);
    nn::linear(weights.matmul(heads("v_proj")).merge_heads(), w.at("o_proj").features(FEATURES).bias(false))
};

fn chunks_of_attention_add_up(device: &str) -> Result<()> {
    let expected = step("cpu", SPELLED_OUT, 601, false, 1000)?;
    for is_symbolic in [false, true] {
        assert_alike(&step(device, CAUSAL, 601, is_symbolic, 1000)?, &expected);
    }
    Ok(())
}

#[test]
fn chunks_of_attention_add_up_on_the_cpu() -> Result<()> {
    chunks_of_attention_add_up("cpu")
}

#[cfg(feature = "vulkan")]
#[test]
fn chunks_of_attention_add_up_on_vulkan() -> Result<()> {
    chunks_of_attention_add_up("vulkan")
}

/// All scores of 4,096 positions would take 128 MiB, and the backward pass needs several such tensors.
#[test]
fn attention_trains_in_less_memory_than_its_scores_take() -> Result<()> {
    assert!(step("cpu", SPELLED_OUT, 4096, false, 100).is_err());
    assert_alike(&step("cpu", CAUSAL, 4096, false, 100)?, &step("cpu", CAUSAL, 4096, true, 100)?);
    Ok(())
}

#[test]
fn recomputed_blocks_take_less_memory() -> Result<()> {
    fn block<'g>(x: Array<'g>, w: Scope<'g>) -> Array<'g> {
        x + nn::gated_mlp(x, w.features(512), Array::silu)
    }
    let kept: Layers = |x, w| w.each(12).fold(x, block);
    let recomputed: Layers = |x, w| w.each(12).fold(x, |x, w| w.clone().recomputed(x, |x| block(x, w)));
    assert!(step("cpu", kept, 1024, false, 32).is_err());
    assert_alike(&step("cpu", recomputed, 1024, false, 32)?, &step("cpu", kept, 1024, false, 1000)?);
    Ok(())
}

const RECURRENT: Layers = |x, w| nn::lstm(x, w.features(FEATURES), &Recurrent::new().bidirectional()).outputs;

/// An export has its LSTM as a `Loop`.
#[test]
fn an_imported_loop_trains_as_the_layer_that_it_came_from() -> Result<()> {
    let g = graph::Builder::new();
    let x = g.input("x", DType::F32, shape![1, g.symbol("len"), FEATURES])?;
    let weights = Weights::seeded(1);
    g.output("y", RECURRENT(x.array(), weights.scope(&g)))?;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lstm.onnx");
    Model::from_graph(g.finish())?.export_onnx(&path)?;
    let network = Model::load(path)?.network(Mode::Training, None)?;

    let input_gradient =
        |apply: &dyn for<'g> Fn(&Net<'g>, graph::Var<'g>) -> graph::Result<Array<'g>>| -> Result<Tensor> {
            let training =
                Training::new(&Recipe::sgd(100.0), |net| mean_square(apply(net, net.parameter("x", wave(50))?)?))?;
            let mut trainer = training.start(backends("cpu", None)?, Options::default())?;
            trainer.step(Vec::<(&str, Tensor)>::new())?;
            Ok(trainer.weights()?.swap_remove(0).1)
        };
    let imported = input_gradient(&|net, x| Ok(net.embed(&network, &[("x", x)])?[0].array()))?;
    let own = input_gradient(&|net, x| Ok(RECURRENT(x.array(), net.scope(&weights))))?;
    assert_ne!(own, wave(50));
    assert!(imported.scalars().zip(own.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
    Ok(())
}
