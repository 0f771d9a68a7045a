use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::{Builder, DType, Error, Example, Graph, Result, Signature, Source, interpret, shape};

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

/// Sums `x` along the axis that another input gives.
struct SumAlong;

impl Source for SumAlong {
    fn signature(&self) -> Signature {
        Signature::default()
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let x = g.input("x", DType::I32, shape![g.symbol("rows"), 2])?;
        let axis = g.input("axis", DType::I64, [0; 0])?.fix_value()?.at(0).to_i64();
        g.output("sum", x.sum(&[axis])?)?;
        Ok(g.finish())
    }
}

#[test]
fn recorded_variants_are_all_that_a_stored_function_has() {
    let x = Tensor::new([2, 2], vec![1, 2, 3, 4]).unwrap();
    let example = |axis: i64| Example::from([("x".into(), x.clone()), ("axis".into(), Tensor::scalar(axis))]);
    let recorder = Recorder::new(Arc::new(SumAlong)).unwrap();
    assert!(matches!(Function::encode(&recorder, &mut Tensors::default()), Err(Error::NeedsExample)));
    for axis in [0, 1, 0] {
        recorder.graph(Some(&example(axis))).unwrap();
    }

    let (stored, tensors) = store(&recorder);
    let source = load(&stored, &tensors).unwrap();
    assert!(source.variants().unwrap().len() == 2 && matches!(source.graph(None), Err(Error::NeedsExample)));
    for (axis, sum) in [(0, [4, 6]), (1, [3, 7])] {
        let outputs = interpret(&source.graph(Some(&example(axis))).unwrap(), &[x.clone(), Tensor::scalar(axis)]);
        assert_eq!(outputs.unwrap()[0].to_vec::<i32>().unwrap(), sum);
    }
    let error = source.graph(Some(&example(-1))).unwrap_err().to_string();
    assert!(error.contains("no variant") && error.contains("input \"axis\" is i64 [] {1}"), "{error}");
}
