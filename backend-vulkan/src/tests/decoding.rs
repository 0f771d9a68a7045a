//! Runs whose sizes and device tensors change from call to call.

use std::sync::Arc;

use ferrule_runtime::graph::{Builder, DType, Graph, Result, Tensor, shape};
use ferrule_runtime::{Backend, Data, Options, Reference, Session, Stream, eval};

use super::{VULKAN, check, disguised, noise};
use crate::kernels::tile::TILES;

/// Three equal layers, each of which attends to a cache and adds a row to it.
fn decoder() -> Result<Graph> {
    let g = Builder::new();
    let (past, tokens) = (g.symbol("past"), g.symbol("tokens"));
    let mut x = g.input("x", DType::F32, shape![1, tokens.clone(), 16])?;
    for layer in 0..3 {
        let weights = noise(&[3, 16, 16]);
        let weights = g.constant(Tensor::from_fn(DType::F32, [16, 16], |i| weights.at(256 * layer + i))?);
        let before = g.input(&format!("past.{layer}"), DType::F32, shape![1, past.clone(), 16])?;
        let cache = g.concat(&[before, x.matmul(weights)?.tanh()?], 1)?;
        g.output(&format!("present.{layer}"), cache)?;
        x = x.matmul(cache.transpose(1, 2)?)?.softmax(-1)?.matmul(cache)?;
    }
    g.output("y", x)?;
    Ok(g.finish())
}

#[test]
fn a_cache_grows_steadily_and_by_jumps() {
    let decode = |backend: Arc<dyn Backend>| {
        let session = Session::new(decoder().unwrap(), [backend], Options::default()).unwrap();
        let mut stream = Stream::new(&session, &[("present.*", "past.*")]).unwrap();
        let step = |tokens: usize| {
            let past = (0..3).map(|layer| (format!("past.{layer}"), noise(&[1, 2, 16])));
            stream.run(past.chain([("x".into(), noise(&[1, tokens, 16]))])).unwrap()["y"].to_host().unwrap()
        };
        Vec::from_iter([1; 22].into_iter().chain([2, 1, 1, 1, 1, 1]).map(step))
    };
    for (got, expected) in decode(Arc::new(VULKAN.clone())).iter().zip(decode(Arc::new(Reference))) {
        let mut pairs = got.scalars().zip(expected.scalars());
        assert!(got.shape() == expected.shape() && pairs.all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
    }
}

#[test]
fn one_plan_takes_tensors_from_anywhere() {
    let g = Builder::new();
    g.output("y", (g.input("x", DType::F32, [5]).unwrap() + 1.0).unwrap()).unwrap();
    let session = Session::new(g.finish(), [Arc::new(VULKAN.clone()) as _], Options::default()).unwrap();
    let all = |value: f32| Tensor::vector(vec![value; 5]);
    let run = |x: Data, keep: &[&str]| session.run_keeping([("x", x)], keep).unwrap()["y"].clone();
    let one = run(all(0.0).into(), &["y"]);
    let two = run(one.clone(), &["y"]);
    let (three, again, ten) = (run(two.clone(), &[]), run(one.clone(), &[]), run(all(9.0).into(), &[]));
    assert_eq!([one, two, three, again, ten].map(|y| y.to_host().unwrap()), [1.0, 2.0, 3.0, 2.0, 10.0].map(all));
}

#[test]
fn an_input_of_several_pieces_arrives_whole() {
    let x = Tensor::vector((0..1_500_001).collect::<Vec<i32>>());
    let negated = eval(&*VULKAN, [&x], |[x]| -x).unwrap();
    assert!(negated.values::<i32>().unwrap().iter().copied().eq((0..1_500_001).map(|i| -i)));
}

#[test]
fn few_queries_attend_to_caches_of_any_length() {
    let vulkan = disguised(TILES, |adapter| adapter.limits.cores = 64);
    for (len, depth, width) in [(1, 64, 64), (257, 64, 64), (300, 8, 80), (700, 128, 4), (1100, 64, 64)] {
        let inputs = [[2, 3, depth], [2, len, depth], [2, len, width], [1, 1, len]].map(|shape| noise(&shape));
        check(&vulkan, inputs, |[queries, keys, values, bias]| {
            (queries.matmul(keys.transpose(1, 2)?)? + bias)?.softmax(-1)?.matmul(values)
        });
    }
}
