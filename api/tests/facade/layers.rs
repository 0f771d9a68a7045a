//! The layers of `nn` against PyTorch's, forwards and backwards. `xtask/scripts/layers.py` wrote the fixture.

use ferrule_api::graph::{self, Builder, shape};
use ferrule_api::nn::{self, Array, Attention, Conv, Lora, Recurrence, Recurrent, Rope, Scope, Weights};
use ferrule_api::train::{Recipe, Training};
use ferrule_api::{DType, Model, Options, Result, Session, Stream, Tensor, backends};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pytorch-layers.safetensors");

type Layer = for<'g> fn(Array<'g>, Scope<'g>) -> Array<'g>;

fn integers<'g>(beside: Array<'g>, shape: &[usize], values: &[i64]) -> Array<'g> {
    beside.builder().constant(Tensor::new(shape, values.to_vec()).unwrap()).array()
}

fn joined<'g>(results: Recurrence<'g>, states: usize) -> Array<'g> {
    let states = &[results.hidden.reshape([-1]), results.cell.reshape([-1])][..states];
    results.outputs.reshape([-1]).concat(states, 0)
}

fn causal<'g>() -> Attention<'g> {
    Attention::new(4).causal().rope(Rope::new(100.0))
}

const LAYERS: [(&str, Layer); 19] = [
    ("linear", |x, w| nn::linear(x, w)),
    ("lora", |x, w| nn::linear(x, w.with_lora(&Lora::new(2, 3.0, &["lora"])))),
    ("embedding", |x, w| nn::embedding(integers(x, &[2, 2], &[5, 0, 5, 2]), w) * x),
    ("conv1d", |x, w| nn::conv(x, w, &Conv::new(3).dilation(2).groups(2))),
    ("conv2d", |x, w| nn::conv(x, w, &Conv::new([3, 2]).stride(2).padding([1, 0]))),
    ("conv3d", |x, w| nn::conv(x, w, &Conv::new(2))),
    ("conv_transpose", |x, w| nn::conv_transpose(x, w, &Conv::new(3).stride(2).padding(1).output_padding(1).groups(2))),
    ("layer_norm", |x, w| nn::layer_norm(x, w, 1e-5)),
    ("rms_norm", |x, w| nn::rms_norm(x, w, 1e-5)),
    ("group_norm", |x, w| nn::group_norm(x, w, 2, 1e-5)),
    ("batch_norm", |x, w| nn::batch_norm(x, w, 1e-5)),
    ("frozen_batch_norm", |x, w| nn::batch_norm(x, w.frozen(), 1e-5)),
    ("gated_mlp", |x, w| w.clone().recomputed(x, |x| nn::gated_mlp(x, w, Array::silu))),
    ("causal_attention", |x, w| nn::attention(x, w, &causal())),
    ("window_attention", |x, w| nn::attention(x, w, &causal().window(3).qk_norm(1e-6))),
    ("cross_attention", |x, w| {
        let mask = integers(x, &[2, 5], &[1, 1, 1, 1, 1, 1, 1, 1, 0, 0]);
        nn::attention(x.i((.., ..2)), w, &Attention::new(2).over(x).padding_mask(mask))
    }),
    ("lstm", |x, w| joined(nn::lstm(x, w, &Recurrent::new().lengths(integers(x, &[2], &[40, 17]))), 2)),
    ("projected_lstm", |x, w| joined(nn::lstm(x, w, &Recurrent::new()), 2)),
    ("gru", |x, w| joined(nn::gru(x, w, &Recurrent::new().hidden(x.i((.., 0)).unsqueeze(0))), 1)),
];

#[track_caller]
fn assert_close(name: &str, got: impl IntoIterator<Item = f64>, expected: &Tensor) {
    let got: Vec<f64> = got.into_iter().collect();
    assert_eq!(got.len(), expected.len(), "{name}");
    for (got, expected) in got.into_iter().zip(numbers(expected)) {
        assert!((got - expected).abs() <= 1e-4 * (1.0 + expected.abs()), "{name} has {got}, not {expected}");
    }
}

fn numbers(tensor: &Tensor) -> impl Iterator<Item = f64> {
    tensor.scalars().map(|number| number.to_f64())
}

/// One step of SGD at the rate 1 takes the gradient off each weight.
fn layers_follow_pytorch(device: &str) -> Result<()> {
    let fixture = Weights::open(FIXTURE)?;
    for (case, layer) in LAYERS {
        let training = Training::new(&Recipe::sgd(1.0), |net| {
            let weights = net.scope(&fixture);
            let output = layer(weights.at(case).get("x"), weights.at(case));
            net.output("output", output)?;
            (output * weights.at("seed").frozen().get(case)).reshape([-1]).sum(&[0]).var()
        })?;
        let mut trainer = training.start(backends(device, None)?, Options::default())?;
        let output = trainer.step(Vec::<(&str, Tensor)>::new())?.outputs["output"].clone();
        assert_close(case, numbers(&output), &fixture.get(&format!("output.{case}")).unwrap());

        let trained: Weights = trainer.weights()?.into_iter().collect();
        for name in fixture.names().into_iter().filter(|name| name.starts_with(&format!("{case}."))) {
            let before = fixture.get(&name).unwrap();
            let after = trained.get(&name).unwrap_or_else(|| panic!("{name} is not used"));
            match fixture.get(&format!("gradient.{name}")) {
                Some(gradient) => {
                    assert_close(&name, numbers(&before).zip(numbers(&after)).map(|(a, b)| a - b), &gradient)
                }
                None => assert_close(&name, numbers(&after), &fixture.get(&format!("next.{name}")).unwrap_or(before)),
            }
        }
    }
    Ok(())
}

#[test]
fn layers_follow_pytorch_on_the_cpu() -> Result<()> {
    layers_follow_pytorch("cpu")
}

#[cfg(feature = "vulkan")]
#[test]
fn layers_follow_pytorch_on_vulkan() -> Result<()> {
    layers_follow_pytorch("vulkan")
}

#[test]
fn layers_give_the_same_in_inference_as_a_module_and_as_onnx() -> Result<()> {
    let fixture = Weights::open(FIXTURE)?;
    let folder = tempfile::tempdir().unwrap();
    for (case, layer) in LAYERS.into_iter().filter(|(case, _)| *case != "batch_norm") {
        let x = fixture.get(&format!("{case}.x")).unwrap();
        let g = Builder::new();
        let shape = [g.symbol("batch")].into_iter().chain(x.shape()[1..].iter().map(Into::into));
        g.output("y", layer(g.input("x", DType::F32, shape)?.array(), fixture.scope(&g).at(case)))?;
        let model = Model::from_graph(g.finish())?;
        let path = folder.path().join(format!("{case}.onnx"));
        model.export_onnx(&path)?;
        for model in [Model::from_bytes(model.to_bytes()?)?, Model::load(path)?, model] {
            let outputs = model.session("cpu")?.run([("x", x.clone())])?;
            assert_close(case, numbers(&outputs["y"]), &fixture.get(&format!("output.{case}")).unwrap());
        }
    }
    Ok(())
}

#[test]
fn decoding_with_a_cache_gives_what_the_whole_sequence_does() -> Result<()> {
    let fixture = Weights::open(FIXTURE)?;
    for (case, layer) in LAYERS.into_iter().filter(|(case, _)| ["causal_attention", "window_attention"].contains(case))
    {
        let g = Builder::new();
        let input = g.input("x", DType::F32, shape![g.symbol("batch"), g.symbol("positions"), 8])?;
        g.output("y", layer(input.array(), fixture.scope(&g).with_cache(DType::F32).at(case)))?;
        let session = Session::new(g.finish(), backends("cpu", None)?, Options::default())?;
        let mut stream = Stream::new(&session, nn::CACHE_TIES)?;

        let x = fixture.get(&format!("{case}.x")).unwrap();
        let mut parts = Vec::new();
        for range in [0..2, 2..3, 3..4, 4..100] {
            let inputs = nn::empty_caches(session.signature(), x.shape()[0])?
                .into_iter()
                .chain([("x".into(), x.slice(1, range)?)]);
            parts.push(stream.run(inputs)?["y"].to_host()?);
        }
        assert_close(case, numbers(&Tensor::concat(&parts, 1)?), &fixture.get(&format!("output.{case}")).unwrap());
    }
    Ok(())
}

#[test]
fn profiles_name_the_scopes() -> graph::Result<()> {
    let g = Builder::new();
    let scope = Weights::seeded(0).scope(&g).at("layers").at(3);
    g.output("y", nn::attention(g.input("x", DType::F32, [1, 3, 8])?, scope, &Attention::new(2)))?;
    let session = Session::new(g.finish(), backends("cpu", None).unwrap(), Options::default()).unwrap();
    let (_, profile) = session.profile([("x", Tensor::zeros(DType::F32, [1, 3, 8])?)]).unwrap();
    assert!(format!("{profile:?}").contains("layers.3.o_proj"), "{profile:?}");
    Ok(())
}
