//! Decoding with a KV cache: runs whose sizes and device tensors change from call to call.

use std::sync::Arc;

use ferrule_runtime::graph::{Builder, DType, Graph, QuantizedWeights, ReduceOp, Result, Tensor, UnaryOp, Var, shape};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Data, Options, Reference, Session, Stream, eval};

use super::{VULKAN, check, configured, graph_of, noise};
use crate::driver::faulty::FAULTS;
use crate::kernels::gemm_tile::GEMM_TILES;

/// Enough that the sizes of all caches together are beyond the limit on one tensor, as in any real decoder.
const LAYERS: usize = 6;

/// Equal layers, each of which attends to a KV cache and adds a row to it.
fn decoder() -> Result<Graph> {
    let g = Builder::new();
    let past = g.symbol("past");
    let tokens = g.symbol("tokens");
    let mut x = g.input("x", DType::F32, shape![1, tokens.clone(), 16])?;
    for layer in 0..LAYERS {
        let weights = noise(&[LAYERS, 16, 16]);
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
fn a_kv_cache_grows_steadily_and_by_jumps() {
    let decode = |backend: Arc<dyn Backend>| {
        let session = Session::new(decoder().unwrap(), [backend], Options::default()).unwrap();
        let mut stream = Stream::new(&session, &[("present.*", "past.*")]).unwrap();
        let step = |tokens: usize| {
            let past = (0..LAYERS).map(|layer| (format!("past.{layer}"), noise(&[1, 2, 16])));
            stream.run(past.chain([("x".into(), noise(&[1, tokens, 16]))])).unwrap()["y"].to_host().unwrap()
        };
        [1; 22].into_iter().chain([2, 1, 1, 1, 1, 1]).map(step).collect::<Vec<_>>()
    };
    for (got, expected) in decode(Arc::new(VULKAN.clone())).iter().zip(decode(Arc::new(Reference))) {
        let mut pairs = got.scalars().zip(expected.scalars());
        assert!(got.shape() == expected.shape() && pairs.all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
    }
}

/// Runs one step of [`decoder`] after a cache of some length.
fn step(session: &Session, past: usize) -> Tensor {
    let caches = (0..LAYERS).map(|layer| (format!("past.{layer}"), noise(&[1, past, 16])));
    session.run(caches.chain([("x".into(), noise(&[1, 1, 16]))])).unwrap().into_vec().remove(LAYERS)
}

#[test]
fn a_growing_kv_cache_is_neither_recorded_nor_compiled_for_again() {
    let _no_faults = FAULTS.lock();
    let vulkan = configured(GEMM_TILES, |_| {});
    let session = Session::new(decoder().unwrap(), [Arc::new(vulkan.clone()) as _], Options::default()).unwrap();
    let work_after = |lengths: std::ops::Range<usize>| {
        for past in lengths {
            step(&session, past);
        }
        (vulkan.context.recordings.lock().len(), vulkan.context.pipelines.len())
    };
    assert_eq!(work_after(2..10), work_after(10..200));
}

#[test]
fn a_result_does_not_depend_on_the_lengths_before() {
    let session = || Session::new(decoder().unwrap(), [Arc::new(VULKAN.clone()) as _], Options::default()).unwrap();
    let shared = session();
    for past in [5, 6, 300, 0, 7, 5, 2500, 6, 5, 2501] {
        assert!(step(&shared, past) == step(&session(), past), "after {past}");
    }
}

fn normalised(x: Var<'_>, is_centered: bool) -> Result<Var<'_>> {
    let x = if is_centered { (x - x.reduce(ReduceOp::Mean, &[1])?)? } else { x };
    let scaled = (x / ((x * x)?.reduce(ReduceOp::Mean, &[1])? + 1e-5)?.sqrt()?)?;
    scaled * x.builder().constant(noise(&[x.size(1)?.known().unwrap() as usize]))
}

#[test]
fn a_gemv_fuses_the_norm_or_the_gate_before_it() {
    let vulkan = configured(GEMM_TILES, |adapter| adapter.limits.cores = 16);
    let suite = Suite::new(Arc::new(vulkan.clone())).requiring(|_| true);
    for (is_centered, qk_dim) in [(false, 96), (true, 1101)] {
        let x = [noise(&[1, qk_dim])];
        let graph = graph_of(&x, |[x]| {
            let hidden = normalised(x, is_centered)?.matmul(x.builder().constant(noise(&[qk_dim, 64])))?;
            let halves = hidden.reshape([2, 32])?;
            let gate = halves.slice(0, 0, 1, 1)?;
            let up = halves.slice(0, 1, 1, 1)?;
            ((gate.unary(UnaryOp::Sigmoid)? * gate)? * up)?.matmul(x.builder().constant(noise(&[32, 8])))
        });
        suite.check(&graph, &[x.to_vec()]).unwrap();
        assert_eq!(super::stats(&vulkan, &graph).dispatches, Some(2));
    }
    let x = [noise(&[1, 96])];
    let codes = Tensor::from_fn(DType::U8, [12, 6, 8], |i| (i * 37 % 256) as i64).unwrap();
    let graph = graph_of(&x, |[x]| {
        let g = x.builder();
        let weights = QuantizedWeights::planar(g.constant(codes), 4, g.constant(noise(&[12, 6])), None)?;
        normalised(x, false)?.matmul_quantized(&weights)
    });
    suite.check(&graph, &[x.into()]).unwrap();
    assert_eq!(super::stats(&vulkan, &graph).dispatches, Some(1));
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
    let three = run(two.clone(), &[]);
    let again = run(one.clone(), &[]);
    let ten = run(all(9.0).into(), &[]);
    assert_eq!([one, two, three, again, ten].map(|y| y.to_host().unwrap()), [1.0, 2.0, 3.0, 2.0, 10.0].map(all));
}

#[test]
fn inputs_arrive_whole_whether_they_are_mapped_or_staged() {
    let staging = configured(GEMM_TILES, |adapter| adapter.features.mapping = false);
    for (vulkan, len) in [(&*VULKAN, 1_500_001), (&staging, 1_500_001), (&staging, 5)] {
        let negated = eval(vulkan, [&Tensor::vector((0..len).collect::<Vec<i32>>())], |[x]| -x).unwrap();
        assert!(negated.values::<i32>().unwrap().iter().copied().eq((0..len).map(|i| -i)));
    }
}

#[test]
fn few_queries_attend_to_caches_of_any_length() {
    let vulkan = configured(GEMM_TILES, |adapter| adapter.limits.cores = 64);
    for (len, qk_dim, v_dim) in [(1, 64, 64), (257, 64, 64), (300, 8, 80), (700, 128, 4), (1100, 64, 64)] {
        let inputs = [[2, 3, qk_dim], [2, len, qk_dim], [2, len, v_dim], [1, 1, len]].map(|shape| noise(&shape));
        check(&vulkan, inputs, |[queries, keys, values, bias]| {
            (queries.matmul(keys.transpose(1, 2)?)? + bias)?.softmax(-1)?.matmul(values)
        });
    }
}
