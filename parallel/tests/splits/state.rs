//! KV caches stay on the devices that use them.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_parallel::plan;
use ferrule_runtime::graph::{Builder, DType, Example, Graph, Result, Tensor, shape};
use ferrule_runtime::{Backend, Options, Precision, Reference, Session, Stream};

use crate::gpu::{self, MockGpu, Wire, take_copied};
use crate::{linear, noise, split};

const LAYERS: usize = 4;
const WIDTH: usize = 32;
const KV_HEADS: usize = 4;

/// A decoder as exporters write it: its caches are joined to the new keys, and every layer adds a mask as long as they are.
pub(crate) fn decoder() -> Result<Graph> {
    let g = Builder::new();
    let batch = g.symbol("batch");
    let past = g.symbol("past");
    let mut x = g.input("x", DType::F32, shape![batch, 1, WIDTH])?;
    let mask = g.input("mask", DType::I64, shape![batch, &past + 1])?;
    let bias = ((mask.cast(DType::F32)? - 1.0)? * 1e4)?.reshape(shape![batch, 1, 1, &past + 1])?;
    for layer in 0..LAYERS {
        let normed = x.rms_norm(-1, 1e-5)?;
        let cached = |kind: &str, seed: usize| {
            let old = g.input(&format!("past.{layer}.{kind}"), DType::F32, shape![batch, KV_HEADS, past, 4])?;
            let all = g.concat(&[old, linear(normed, 4 * KV_HEADS, 9 * layer + seed)?.split_heads(KV_HEADS)?], 2)?;
            g.output(&format!("present.{layer}.{kind}"), all).map(|()| all)
        };
        let queries = linear(normed, WIDTH, 9 * layer)?.split_heads(8)?;
        let mixed = queries.attention(cached("key", 1)?, cached("value", 2)?, 0.5, Some(bias))?.merge_heads()?;
        x = (x + linear(mixed, WIDTH, 9 * layer + 3))?;
        x = (x + linear(linear(x.rms_norm(-1, 1e-5)?, 64, 9 * layer + 4)?.silu()?, WIDTH, 9 * layer + 5))?;
    }
    g.output("y", x)?;
    Ok(g.finish())
}

pub(crate) fn inputs(batch: usize, past: usize) -> Vec<(String, Tensor)> {
    let mask = Tensor::from_fn(DType::I64, [batch, past + 1], |i| i64::from(i % (past + 1) != 1)).unwrap();
    let mut inputs = vec![("x".to_owned(), noise(&[batch, 1, WIDTH])), ("mask".into(), mask)];
    for layer in 0..LAYERS {
        inputs
            .extend(["key", "value"].map(|kind| (format!("past.{layer}.{kind}"), noise(&[batch, KV_HEADS, past, 4]))));
    }
    inputs
}

pub(crate) fn stream(backends: Vec<Arc<dyn Backend>>) -> Stream {
    let session = Session::new(decoder().unwrap(), backends, Options::default()).unwrap();
    Stream::new(&session, &[("present.*", "past.*")]).unwrap()
}

#[track_caller]
pub(crate) fn assert_close(got: &Tensor, expected: &Tensor) {
    assert_eq!(got.shape(), expected.shape());
    assert!(got.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-4));
}

#[test]
fn a_stream_gives_the_results_and_the_caches_of_one_device() {
    for (strategy, devices) in [("pipeline", 3), ("tensor", 2), ("tensor", 3), ("data=2,pipeline=2,tensor=2", 8)] {
        let backend = split(strategy, devices).with_micro_batches(NonZeroUsize::new(2).unwrap());
        let mut streams = [stream(vec![Arc::new(backend)]), stream(vec![Arc::new(Reference)])];
        // The last step follows a rewind.
        for past in [3, 4, 5, 4] {
            let [got, expected] = streams.each_mut().map(|stream| {
                let len = stream.state().next().unwrap().1.map_or(past, |cache| cache.shape()[2]);
                stream.rewind(len - past).unwrap();
                stream.run(inputs(5, past)).unwrap().to_host().unwrap().into_vec()
            });
            got.iter().zip(&expected).for_each(|(got, expected)| assert_close(got, expected));
        }
    }
}

#[test]
fn only_activations_leave_the_devices_in_a_step() {
    let row = 4 * WIDTH;
    for (strategy, crossings, readers_of_x) in [("pipeline", 1, 1), ("tensor", 2 * 2 * LAYERS, 2)] {
        for wire in [Wire::Absent, Wire::Sound] {
            for past in [2, 200] {
                let mut gpus = MockGpu::several(2);
                gpus.iter_mut().for_each(|gpu| gpu.wire = wire);
                let mut stream = stream(vec![Arc::new(gpu::split(&gpus, strategy))]);
                stream.run(inputs(1, past)).unwrap();
                stream.run(inputs(1, past + 1)).unwrap();
                stream.rewind(1).unwrap();
                let (_, downloaded_so_far) = take_copied(&gpus);
                let (_, profile) = stream.profile(inputs(1, past + 1)).unwrap();
                assert_eq!(profile.splits[0].stats.transfer_bytes, crossings * row, "{strategy} after {past}");

                let (uploaded, downloaded) = take_copied(&gpus);
                let through_host = if wire == Wire::Sound { 0 } else { crossings * row };
                assert_eq!(downloaded, through_host + row, "{strategy} after {past}");
                if wire == Wire::Absent {
                    assert_eq!(downloaded_so_far, 2 * downloaded);
                } else {
                    // Each rank reads the mask. In a tensor split, so do the first two segments of a rank read `x`.
                    let given = 2 * 8 * (past + 2) + readers_of_x * readers_of_x * row;
                    assert_eq!(uploaded, given, "{strategy} after {past}");
                }
            }
        }
    }
}

#[test]
fn a_cache_of_one_split_serves_another() {
    let mut first = stream(vec![Arc::new(split("tensor", 2))]);
    let mut second = stream(vec![Arc::new(split("pipeline", 2))]);
    first.run(inputs(2, 3)).unwrap();
    for (name, cache) in first.state() {
        second.replace(name, cache.cloned()).unwrap();
    }
    let [expected, got] = [first, second].map(|mut stream| stream.run(inputs(2, 4)).unwrap()["y"].to_host().unwrap());
    assert_close(&got, &expected);
}

#[test]
fn a_plan_divides_the_caches_and_sends_none() {
    let text = "devices_per_node = 2\ninside = { gbps = 10, latency_us = 1 }\n\
                device = { gflops = 100, gbps = 100, memory_gib = 1, host_gbps = 1 }";
    let estimates = |past: usize| {
        let example: Example = inputs(1, past).into_iter().collect();
        plan(&decoder().unwrap(), &example, &text.parse().unwrap(), None, Precision::Auto).unwrap().estimates
    };
    let caches = (2 * LAYERS * KV_HEADS * 4 * 4 * 10_000) as f64;
    for (short, long) in estimates(1).iter().zip(estimates(10_001)).filter(|(short, _)| short.mesh.data == 1) {
        assert_eq!(short.traffic_bytes, long.traffic_bytes);
        let added = (long.memory_bytes[0] - short.memory_bytes[0]) as f64 * long.mesh.devices() as f64;
        assert!((1.0..1.2).contains(&(added / caches)), "{}: {added}", long.mesh);
        // Reading them takes a hundredth of what a copy to the host would.
        assert!((long.latency - short.latency).as_secs_f64() < 0.1 * caches / 1e9, "{}", long.mesh);
    }
}
