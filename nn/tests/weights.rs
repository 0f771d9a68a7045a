//! Finding, making and refusing weights.

use std::fs;

use ferrule_graph::{Builder, DType, Result, Tensor};
use ferrule_nn::{self as nn, Init, Lora, Scope, Weights};
use ferrule_tensor_core::files;

fn zeros(name: &str, shape: &[usize]) -> (String, Tensor) {
    (name.into(), Tensor::zeros(DType::F32, shape).unwrap())
}

/// The error of a linear layer on four features, in the scope that `choose` picks.
fn refusal(weights: &Weights, choose: impl for<'g> Fn(Scope<'g>) -> Scope<'g>) -> String {
    let g = Builder::new();
    let x = g.input("x", DType::F32, [4]).unwrap();
    g.output("y", (nn::linear(x, choose(weights.scope(&g))) + 1.0).relu()).unwrap_err().to_string()
}

#[test]
fn an_error_names_the_weight_and_its_near_matches() {
    let weights: Weights =
        [zeros("model.layers.3.q_proj.weight", &[2, 4]), zeros("model.layers.3.k_proj.weight", &[2, 5])]
            .into_iter()
            .collect();
    let q_proj = "\"model.layers.3.q_proj.weight\"";
    let cases = [
        (
            refusal(&weights, |root| root.at("model.layers").at(3).at("qproj")),
            format!("qproj.weight\"; the nearest are {q_proj}"),
        ),
        (refusal(&weights, |root| root.at("q_proj")), format!("no weight \"q_proj.weight\"; the nearest are {q_proj}")),
        (
            refusal(&weights, |root| root.at("model.layers.3.k_proj")),
            format!("is [2, 5], not [any, 4]; of that shape, the nearest are {q_proj}"),
        ),
        (
            refusal(&weights, |root| root.at("model.layers.3.q_proj").features(3)),
            "node \"model.layers.3.q_proj\" (Linear)".into(),
        ),
        (
            refusal(&weights, |root| root.at("model.layers.3.q_proj").bias(true)),
            "no weight \"model.layers.3.q_proj.bias\"".into(),
        ),
        (
            refusal(&weights, |root| root.at("model.layers.3.q_proj").with_lora(&Lora::new(2, 2.0, &["q_proj"]))),
            "lora_A.weight".into(),
        ),
        (refusal(&weights, |root| root.at("head").or_new(0)), "give its scope `features`".into()),
    ];
    for (error, phrase) in cases {
        assert!(error.contains(&phrase), "no {phrase} in {error}");
    }
}

#[test]
fn new_weights_follow_their_initialisers_and_depend_on_their_names_alone() -> Result<()> {
    let draw = |names: &[&str], seed: u64| -> Result<Weights> {
        let weights = Weights::seeded(seed);
        let g = Builder::new();
        for name in names {
            nn::linear(g.full(DType::F32, [100], 0)?, weights.scope(&g).at(name).features(50)).var()?;
        }
        weights.scope(&g).weight("table", &[5000], Init::Normal(2.0)).var()?;
        Ok(weights)
    };
    let weights = draw(&["a", "b"], 1)?;
    assert_eq!(weights.get("b.weight"), draw(&["b"], 1)?.get("b.weight"));
    assert_ne!(weights.get("b.weight"), weights.get("a.weight"));
    assert_ne!(weights.get("b.weight"), draw(&["b"], 2)?.get("b.weight"));
    for (name, deviation) in [("a.weight", 0.1 / 3f32.sqrt()), ("table", 2.0)] {
        let values = weights.get(name).unwrap().into_vec::<f32>()?;
        let mean = values.iter().sum::<f32>() / 5000.0;
        let measured = (values.iter().map(|x| x * x).sum::<f32>() / 5000.0).sqrt();
        assert!(
            mean.abs() < 0.05 * deviation && (measured / deviation - 1.0).abs() < 0.05,
            "{name}: {mean}, {measured}"
        );
    }
    Ok(())
}

#[test]
fn shards_are_found_through_their_index() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let error = || Weights::open(folder.path()).unwrap_err().to_string();
    let index = |map: &str| {
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            format!(r#"{{"metadata": {{}}, "weight_map": {{{map}}}}}"#),
        )
        .unwrap()
    };
    assert!(error().contains("has neither model.safetensors"));
    files::write(folder.path().join("1.safetensors"), &[zeros("a", &[1]), zeros("b", &[9])])?;
    files::write(folder.path().join("2.safetensors"), &[zeros("b", &[2])])?;

    index(r#""a": "1.safetensors", "b": "2.safetensors""#);
    assert_eq!(Weights::open(folder.path())?.to_vec(), [zeros("a", &[1]), zeros("b", &[2])]);
    let broken = [
        ("3.safetensors", "3.safetensors"),
        ("2.safetensors", "lacks \"a\""),
        ("../1.safetensors", "beside its index"),
    ];
    for (shard, phrase) in broken {
        index(&format!(r#""a": "{shard}""#));
        assert!(error().contains(phrase), "{}", error());
    }
    Ok(())
}
