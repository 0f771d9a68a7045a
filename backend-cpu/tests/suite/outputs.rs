//! Outputs whose memory is not fresh: KV caches that grow in place, and the buffer pool.

use std::sync::Arc;

use ferrule_backend_cpu::Cpu;
use ferrule_runtime::graph::{Builder, DType, Graph, Tensor, interpret, shape};
use ferrule_runtime::{Data, Options, Result, Session, Stream};

fn session(graph: &Graph) -> Result<Session> {
    Session::new(graph.clone(), [Arc::new(Cpu::with_threads(2)?) as _], Options::default())
}

/// Appends tokens to a KV cache of three heads, and attends to it. With `reads_flattened` it also reads across the
/// heads.
fn decoder(reads_flattened: bool) -> Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![2, 3, g.symbol("new"), 8])?;
    let cache = g.concat(&[g.input("past", DType::F32, shape![2, 3, g.symbol("old"), 8])?, (x * 2)?], 2)?;
    g.output("present", cache)?;
    g.output("y", x.matmul(cache.transpose(2, 3)?)?.softmax(-1)?.matmul(cache)?)?;
    if reads_flattened {
        g.output("flat", (cache.reshape([-1])? + 1)?)?;
    }
    Ok(g.finish())
}

/// Runs a decoding step and compares it with the interpreter's. Returns the cache as the stream keeps it and as it
/// should be.
fn step(stream: &mut Stream, graph: &Graph, past: &Tensor, tokens: usize, seed: usize) -> Result<(Data, Tensor)> {
    let x = Tensor::from_fn(DType::F32, [2, 3, tokens, 8], |i| ((i * i + seed) as f64).sin())?;
    let outputs = stream.run([("x", &x), ("past", past)])?;
    let expected = interpret(graph, &[x, past.clone()])?;
    for ((name, _), expected) in graph.outputs().zip(&expected) {
        let got = outputs[name].to_host()?;
        let is_close = got.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5);
        assert!(is_close && got.shape() == expected.shape(), "{name} after {}", past.shape());
    }
    Ok((outputs["present"].clone(), expected[0].clone()))
}

#[test]
fn a_cache_grows_in_place_and_its_earlier_values_stay() -> Result<()> {
    for reads_flattened in [false, true] {
        let graph = decoder(reads_flattened)?;
        let session = session(&graph)?;
        let mut stream = Stream::new(&session, &[("present", "past")])?;
        let mut past = Tensor::zeros(DType::F32, [2, 3, 0, 8])?;
        let mut history = Vec::new();
        for (seed, tokens) in [1, 7, 1, 22, 1, 1, 40, 1].into_iter().enumerate() {
            let mut fork = stream.clone();
            let (kept, expected) = step(&mut stream, &graph, &past, tokens, seed)?;
            history.push(step(&mut fork, &graph, &past, 1, 100 + seed)?);
            assert!(reads_flattened || matches!(kept, Data::Device(_)));
            past = expected.clone();
            history.push((kept, expected));
        }
        for (kept, expected) in history {
            assert_eq!(kept.to_host()?, expected);
        }
    }
    Ok(())
}

#[test]
fn only_dropped_outputs_are_written_again() -> Result<()> {
    let g = Builder::new();
    g.output("y", g.input("x", DType::F32, [1])?.broadcast_to([1 << 16])?)?;
    let session = session(&g.finish())?;
    let run = |value: f32| Result::<Tensor>::Ok(session.run([("x", Tensor::vector(vec![value]))])?["y"].clone());
    let kept = run(1.0)?;
    let dropped = run(2.0)?.bytes().as_ptr();
    let next = run(3.0)?;
    assert_eq!(next.bytes().as_ptr(), dropped);
    assert_eq!([kept.to_vec::<f32>()?, next.to_vec::<f32>()?], [[1.0; 1 << 16], [3.0; 1 << 16]]);
    Ok(())
}
