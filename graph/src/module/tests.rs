use std::sync::Arc;

use serde_json::{Value, json};

use super::form::Function;
use super::*;
use crate::{Builder, DType, Error, Graph, Op, Result, Source, Tensor, interpret, shape};

fn store(source: &dyn Source) -> (Value, Vec<Tensor>) {
    let mut tensors = Tensors::default();
    let function = Function::encode(source, &mut tensors).unwrap();
    (serde_json::to_value(function).unwrap(), tensors.all().into())
}

fn load(stored: &Value, tensors: &[Tensor]) -> Result<Arc<dyn Source>> {
    let function: Function =
        serde_json::from_value(stored.clone()).map_err(|error| Error::Invalid(error.to_string()))?;
    function.decode(tensors)
}

fn layers() -> Result<Graph> {
    let g = Builder::new();
    let n = g.symbol("n");
    let x = g.input("x", DType::F32, shape![n, 2])?;
    let weights = || Ok::<_, Error>(g.constant(Tensor::new([2, 2], vec![1.0f32, -1.0, 2.0, 0.5])?));
    let y = (x.matmul(weights()?)? + f64::NEG_INFINITY)?.relu()?.reshape(shape![&n * 2])?;
    g.output("y", y.gather(0, g.constant(Tensor::vector(vec![0i64, -1])))?)?;
    g.output("sum", x.transpose(0, 1)?.sum(&[1])?)?;
    Ok(g.finish())
}

/// The places of all numbers, as JSON pointers.
fn numbers(value: &Value, place: String) -> Vec<String> {
    match value {
        Value::Number(_) => vec![place],
        Value::Array(items) => (0..).zip(items).flat_map(|(i, item)| numbers(item, format!("{place}/{i}"))).collect(),
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, item)| numbers(item, format!("{place}/{key}"))).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn a_graph_with_any_number_changed_is_refused_or_sound() {
    let graph = layers().unwrap();
    let (stored, tensors) = store(&graph);
    assert_eq!(load(&stored, &tensors).unwrap().graph(None).unwrap().to_string(), graph.to_string());

    let input = [Tensor::zeros(DType::F32, [3, 2]).unwrap()];
    let mut refused = 0;
    for place in numbers(&stored, String::new()) {
        for number in [json!(-1), json!(0), json!(1), json!(2), json!(5), json!(i64::MAX), json!(u64::MAX)] {
            let mut changed = stored.clone();
            *changed.pointer_mut(&place).unwrap() = number;
            let Ok(graph) = load(&changed, &tensors).and_then(|source| source.graph(None)) else {
                refused += 1;
                continue;
            };
            let Ok(outputs) = interpret(&graph, &input) else { continue };
            let sizes = graph.bind(&input).unwrap();
            for ((_, node), output) in graph.outputs().zip(outputs) {
                assert_eq!(sizes.shape(node.shape()).unwrap(), *output.shape(), "{place}");
            }
        }
    }
    assert!(refused > 200, "{refused}");
}

#[test]
fn a_size_cannot_fill_the_memory() {
    let (mut stored, tensors) = store(&layers().unwrap());
    let sizes = stored["variants"][0]["sizes"].as_array_mut().unwrap();
    for _ in 0..64 {
        sizes.push(json!({"symbol": 0}));
    }
    let first = sizes.len() - 1;
    sizes.extend((first..first + 64).map(|last| json!({"sum": [[1, [last, last]], [1, []]]})));
    let error = load(&stored, &tensors).err().unwrap();
    assert!(error.to_string().contains("the limit is 65536 symbols"), "{error}");
}

const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/version-1.ferrule");

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| i as f64).unwrap()
}

#[test]
fn weights_are_aligned_safetensors_and_stored_once() {
    let function = || {
        let g = Builder::new();
        g.output("odd", g.constant(Tensor::vector(vec![1u8, 2, 3]))).unwrap();
        g.output("large", g.constant(ramp(&[64, 80]))).unwrap();
        g.output("double", g.constant(Tensor::scalar(1f64))).unwrap();
        g.finish()
    };
    let mut module = Module::default();
    for name in ["a", "b"] {
        module.insert(name, function());
    }
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    module.save(&path).unwrap();

    let (_, weights) = container::read(&std::fs::read(&path).unwrap().into(), None).unwrap();
    let stored = safetensors::SafeTensors::deserialize(&weights).unwrap();
    assert!(stored.len() == 3 && stored.tensor("1").unwrap().data() == ramp(&[64, 80]).bytes());
    for node in Module::open(&path).unwrap().function("b").unwrap().graph(None).unwrap().nodes() {
        let Op::Constant(tensor) = node.op() else { panic!("{node}") };
        let alignment = if tensor.len() > 3 { 64 } else { tensor.dtype().bytes() };
        assert_eq!(tensor.bytes().as_ptr().addr() % alignment, 0, "{tensor:?}");
    }
}

fn refusal(bytes: &[u8]) -> String {
    Module::from_bytes(bytes.to_vec()).unwrap_err().to_string()
}

#[test]
fn damage_anywhere_is_an_error_that_says_so() {
    for at in 0..VERSION_1.len() {
        let mut flipped = VERSION_1.to_vec();
        flipped[at] ^= 0x10;
        let expected = match at {
            0..8 => "not a ferrule module",
            8..16 => "newer format version",
            _ => "damaged",
        };
        assert!(refusal(&flipped).contains(expected), "byte {at}: {}", refusal(&flipped));
        assert!(refusal(&VERSION_1[..at]).contains(if at == 0 { "empty" } else { "cut short" }), "{at} bytes");
    }
    assert!(refusal(&[VERSION_1, b"more"].concat()).contains("damaged"));
}

#[test]
fn a_right_checksum_does_not_make_a_module_trusted() {
    let (manifest, weights) = container::read(&VERSION_1.into(), None).unwrap();
    let manifest = str::from_utf8(&manifest).unwrap();
    let sealed = |manifest: String, weights: &[u8]| {
        let mut bytes = Vec::new();
        container::write(&mut bytes, manifest.into_bytes(), weights, &[]).unwrap();
        refusal(&bytes)
    };
    let cases = [
        (r#""groups":1"#, r#""groups":2"#, r#"function "layers" is not valid"#),
        (r#""tanh""#, r#""tan""#, r#""tan" is unknown"#),
        (r#""softmax""#, r#""hardmax""#, "manifest is not valid"),
        (r#""carried":1"#, r#""carried":9"#, r#"function "counting" is not valid"#),
        (r#""shape":[2,2,3,1]"#, r#""shape":[2,2,3,9]"#, "weights are not valid"),
        (r#""shape":[2,2,3,1]"#, r#""shape":[2,2,1,3]"#, "weights are not valid"),
    ];
    for (old, new, expected) in cases {
        let error = sealed(manifest.replacen(old, new, 1), &weights);
        assert!(error.contains(expected), "{new}: {error}");
    }
    assert!(sealed(manifest.into(), &weights[..weights.len() - 1]).contains("weights are not valid"));
    assert!(sealed("[".repeat(100_000), &weights).contains("manifest is not valid"));
}
