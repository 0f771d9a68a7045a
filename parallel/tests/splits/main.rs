//! Compares split models with the reference interpreter. Each device is the interpreter too.

mod gpu;
mod links;
mod offload;
mod state;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrule_parallel::{Cluster, Mesh, Parallel, pipeline, plan};
use ferrule_runtime::graph::QuantizedWeights;
use ferrule_runtime::graph::{self, Bindings, Builder, DType, Example, Graph, Node, Op, Tensor, Var, Window, shape};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Call, Data, DeviceInfo, Error, Executable, KernelInfo, Options, Plan, Reference};
use ferrule_runtime::{Precision, Result, Session};

fn noise(shape: &[usize]) -> Tensor {
    let scale = if let [k, _] = shape { (*k as f64).sqrt().recip() } else { 1.0 };
    Tensor::from_fn(DType::F32, shape, |i| scale * ((i * i + 7 * shape[0]) as f64).sin()).unwrap()
}

fn split(strategy: &str, devices: usize) -> Parallel {
    Parallel::new((0..devices).map(|_| vec![Arc::new(Reference) as _]), strategy.parse().unwrap()).unwrap()
}

fn session(graph: &Graph, backend: Parallel) -> Session {
    Session::new(graph.clone(), [Arc::new(backend) as _], Options::default()).unwrap()
}

/// The transfers of a run, and their bytes.
fn traffic(session: &Session, inputs: &[(&str, Tensor)]) -> (usize, usize) {
    let stats = session.profile(inputs.to_vec()).unwrap().1.splits[0].stats;
    (stats.transfers, stats.transfer_bytes)
}

/// A graph of an input `x`, whose first axis is a batch of any size.
fn model(sizes: &[usize], formula: impl for<'g> Fn(Var<'g>) -> graph::Result<Var<'g>>) -> Graph {
    let g = Builder::new();
    let x = g.input("x", DType::F32, [g.symbol("batch")].into_iter().chain(sizes.iter().map(Into::into)));
    g.output("y", formula(x.unwrap()).unwrap()).unwrap();
    g.finish()
}

/// A linear layer whose weights no other layer shares.
fn linear(x: Var<'_>, columns: usize, seed: usize) -> graph::Result<Var<'_>> {
    let weights = x.builder().constant(noise(&[x.size(-1)?.known().unwrap() as usize, columns + seed]));
    x.matmul(x.builder().constant(weights.slice(1, seed, columns, 1)?.fix_value()?))
}

/// Layers with grouped-query attention: nine query heads and three KV heads.
fn transformer(layers: usize) -> Graph {
    model(&[5, 36], |x| {
        (0..layers).try_fold(x, |x, layer| {
            let normed = x.rms_norm(-1, 1e-5)?;
            let heads = |count: usize, seed: usize| linear(normed, 4 * count, 9 * layer + seed)?.split_heads(count);
            let mixed = heads(9, 0)?.attention(heads(3, 1)?, heads(3, 2)?, 0.5, None)?.merge_heads()?;
            let x = (x + linear(mixed, 36, 9 * layer + 3))?;
            let hidden = linear(x.rms_norm(-1, 1e-5)?, 96, 9 * layer + 4)?;
            x + linear((hidden.slice(-1, 0, 48, 1)?.silu()? * hidden.slice(-1, 48, 48, 1))?, 36, 9 * layer + 5)
        })
    })
}

fn convolutions() -> Graph {
    model(&[3, 6, 6], |x| {
        let g = x.builder();
        let same = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
        let wide = (x.conv(g.constant(noise(&[10, 3, 3, 3])), &same, 1)? + g.constant(noise(&[10, 1, 1])))?.relu()?;
        let narrow = wide.conv(g.constant(noise(&[10, 1, 3, 3])), &same, 10)?;
        linear(narrow.conv(g.constant(noise(&[8, 10, 3, 3])), &same, 1)?.mean(&[2, 3])?, 7, 0)
    })
}

#[test]
fn every_mesh_gives_the_interpreters_results() {
    let meshes = [("pipeline", 3), ("tensor", 2), ("tensor", 4), ("data", 3), ("data=2,tensor=2", 4)];
    for (strategy, devices) in meshes.into_iter().chain([("data=2,pipeline=2,tensor=2", 8)]) {
        for (graph, sizes) in [(transformer(2), &[5, 36][..]), (convolutions(), &[3, 6, 6])] {
            let backend = split(strategy, devices).with_micro_batches(NonZeroUsize::new(2).unwrap());
            let calls = [5, 1, 0].map(|batch| vec![noise(&[&[batch], sizes].concat())]);
            let outcome = Suite::new(Arc::new(backend)).requiring(|_| true).check(&graph, &calls);
            outcome.unwrap_or_else(|failure| panic!("{strategy} on {devices}: {failure}"));
        }
    }
}

/// However the rules shard a graph, its result must not change.
mod on_any_graph {
    use super::*;

    mod tensor_parallel {
        use super::*;
        ferrule_runtime::backend_suite!(
            Suite::new(Arc::new(split("tensor", 3))); attention, quantized, fusions, random_graphs, structure, indexing
        );
    }

    mod pipeline_parallel {
        use super::*;
        ferrule_runtime::backend_suite!(
            Suite::new(Arc::new(split("pipeline", 3))); views, indexing, reductions, random_graphs, structure
        );
    }
}

#[test]
fn a_transformer_layer_takes_two_all_reduces() {
    let (transfers, bytes) = traffic(&session(&transformer(3), split("tensor", 2)), &[("x", noise(&[1, 5, 36]))]);
    // In each all-reduce, each of the two ranks sends its partial sum.
    assert_eq!((transfers, bytes), (3 * 2 * 2, 3 * 2 * 2 * 5 * 36 * 4));
}

/// A backend that runs the interpreter, counts the bytes of the weights that it is given, and may fail.
#[derive(Clone, Default)]
struct SpyBackend {
    weights: Arc<AtomicUsize>,
    fails: bool,
}

impl Backend for SpyBackend {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let bytes = |node: Node<'_>| if let Op::Constant(tensor) = node.op() { tensor.bytes().len() } else { 0 };
        self.weights.fetch_add(graph.nodes().map(bytes).sum(), Ordering::Relaxed);
        if self.fails { Ok(Box::new(self.clone())) } else { Reference.compile(graph, options) }
    }
}

impl Executable for SpyBackend {
    fn kernels(&self) -> Vec<KernelInfo> {
        Vec::new()
    }

    fn bind(&self, _: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(self.clone()))
    }
}

impl Plan for SpyBackend {
    fn run(&mut self, _: Call<'_>) -> Result<Vec<Data>> {
        Err(Error::device("reference", "it is lost"))
    }
}

fn split_over(devices: &[SpyBackend], strategy: &str) -> Parallel {
    Parallel::new(devices.iter().map(|device| vec![Arc::new(device.clone()) as _]), strategy.parse().unwrap()).unwrap()
}

#[test]
fn stages_are_even_hold_their_own_weights_and_send_once() {
    let graph = transformer(4);
    let devices = [SpyBackend::default(), SpyBackend::default()];
    let staged = session(&graph, split_over(&devices, "pipeline").with_micro_batches(NonZeroUsize::new(3).unwrap()));
    assert_eq!(traffic(&staged, &[("x", noise(&[6, 5, 36]))]), (3, 6 * 5 * 36 * 4));
    let two_layers = 2 * 4 * (36 * (36 + 12 + 12 + 36 + 96) + 48 * 36);
    for device in devices {
        assert!(device.weights.load(Ordering::Relaxed).abs_diff(two_layers) < 100);
    }
}

/// The bytes of weights that each device is given.
fn held_weights(graph: &Graph, strategy: &str, speeds: &[f64], x: Tensor) -> Vec<usize> {
    let devices: Vec<_> = speeds.iter().map(|_| SpyBackend::default()).collect();
    let backend = split_over(&devices, strategy).with_speeds(speeds).unwrap();
    session(graph, backend).run([("x", &x)]).unwrap();
    let backend = split(strategy, speeds.len()).with_speeds(speeds).unwrap();
    Suite::new(Arc::new(backend)).requiring(|_| true).check(graph, &[vec![x]]).unwrap();
    devices.iter().map(|device| device.weights.load(Ordering::Relaxed)).collect()
}

/// Four experts of two layers, of which each row of the input takes two.
fn experts() -> Graph {
    model(&[2, 32], |x| {
        let g = x.builder();
        let choices = (x.slice(-1, 0, 1, 1)?.squeeze(&[-1])?.abs()? * 3.9)?.cast(DType::I32)?;
        let up = QuantizedWeights::floats(g.constant(noise(&[4 * 64, 32])))?;
        let down = QuantizedWeights::floats(g.constant(noise(&[4 * 32, 64])))?;
        x.matmul_experts(&up, 4, choices)?.relu()?.matmul_experts(&down, 4, choices)
    })
}

#[test]
fn experts_are_sharded_by_speed_and_take_one_all_reduce() {
    let x = noise(&[3, 2, 32]);
    let all = 2 * 4 * 64 * 32 * 4;
    for (speeds, quarters) in [([1.0, 1.0], [2, 2]), ([1.0, 3.0], [1, 3])] {
        for (held, quarters) in held_weights(&experts(), "tensor", &speeds, x.clone()).into_iter().zip(quarters) {
            assert!(held.abs_diff(all * quarters / 4) < 100, "{held} of {all}");
        }
    }
    assert_eq!(traffic(&session(&experts(), split("tensor", 2)), &[("x", x.clone())]).0, 2);
    assert!(held_weights(&experts(), "data", &[1.0, 1.0], x).iter().all(|&held| held >= all));
}

#[test]
fn a_large_embedding_table_is_sharded() {
    let graph = model(&[5], |x| {
        let tokens = (x.abs()? * 400.0)?.cast(DType::I64)?;
        x.builder().constant(noise(&[1000, 48])).gather(0, tokens)
    });
    for held in held_weights(&graph, "tensor", &[1.0; 3], noise(&[2, 5])) {
        assert!(held.abs_diff(1000 * 16 * 4) < 100, "{held}");
    }
}

#[test]
fn uneven_shares_give_the_interpreters_results() {
    for strategy in ["tensor", "data", "pipeline", "data=2,tensor=2", "pipeline=2,tensor=2"] {
        for speeds in [[1.0, 5.0, 2.0, 0.7], [0.001, 1.0, 300.0, 1.0]] {
            for (graph, sizes) in [(transformer(2), &[5, 36][..]), (convolutions(), &[3, 6, 6])] {
                let backend = split(strategy, 4).with_speeds(&speeds).unwrap();
                let calls = [9, 2].map(|batch| vec![noise(&[&[batch], sizes].concat())]);
                let outcome = Suite::new(Arc::new(backend)).requiring(|_| true).check(&graph, &calls);
                outcome.unwrap_or_else(|failure| panic!("{strategy} at {speeds:?}: {failure}"));
            }
        }
    }
    for bad in [&[1.0][..], &[1.0, 0.0], &[1.0, f64::NAN]] {
        assert!(split("data", 2).with_speeds(bad).err().unwrap().to_string().contains("positive speeds"));
    }
}

#[test]
fn half_precision_crosses_in_its_type_and_partial_sums_do_not() {
    let g = Builder::new();
    let weights = |shape: &[usize]| g.constant(noise(shape).cast(DType::F16).unwrap());
    let x = g.input("x", DType::F16, [1, 64]).unwrap();
    let hidden = x.matmul(weights(&[64, 128])).unwrap();
    g.output("y", hidden.matmul(weights(&[128, 64])).unwrap()).unwrap();
    let graph = g.finish();
    let x = noise(&[1, 64]).cast(DType::F16).unwrap();
    assert_eq!(held_weights(&graph, "pipeline", &[1.0, 1.0], x.clone()), [64 * 128 * 2; 2]);
    assert_eq!(traffic(&session(&graph, split("pipeline", 2)), &[("x", x.clone())]), (1, 128 * 2));
    held_weights(&graph, "tensor", &[1.0, 1.0], x.clone());
    assert_eq!(traffic(&session(&graph, split("tensor", 2)), &[("x", x)]), (2, 2 * 64 * 4));
}

#[test]
fn a_plan_gives_a_faster_device_more() {
    let text = "devices_per_node = 2\ninside = { gbps = 10, latency_us = 1 }\n\
                device = { gflops = 0.01, gbps = 10, memory_gib = 1 }";
    let mut cluster: Cluster = text.parse().unwrap();
    cluster.devices[1].name = "faster".into();
    cluster.devices[1].gflops *= 3.0;
    let inputs = Example::from([("x".into(), noise(&[16, 5, 36]))]);
    let estimates = plan(&transformer(2), &inputs, &cluster, None, Precision::Auto).unwrap().estimates;
    let speedup = |mesh: Mesh| {
        let split = estimates.iter().find(|estimate| estimate.mesh == mesh).unwrap();
        estimates[0].latency.div_duration_f64(split.latency)
    };
    // Equal shares would give 2 at most.
    assert!((3.5..4.1).contains(&speedup(Mesh::new(2, 1, 1))));
    assert!((2.3..4.1).contains(&speedup(Mesh::new(1, 1, 2))));
}

#[test]
fn a_plan_prices_half_precision_and_waiting() {
    let estimates = |extra: &str, precision: Precision| {
        let text = format!(
            "devices_per_node = 4\ninside = {{ gbps = 1000, latency_us = 0 }}\n\
             device = {{ gflops = 0.01, gbps = 1000, memory_gib = 1, host_gbps = 1000, {extra} }}"
        );
        let graph = model(&[64], |x| linear(linear(x, 256, 0)?.relu()?, 64, 1));
        let inputs = Example::from([("x".into(), noise(&[16, 64]))]);
        plan(&graph, &inputs, &text.parse().unwrap(), None, precision).unwrap().estimates
    };
    let exact = estimates("half_gflops = 0.04, jitter = 0", Precision::Auto);
    let half = estimates("half_gflops = 0.04, jitter = 0", Precision::F16);
    assert!((3.8..4.01).contains(&exact[0].latency.div_duration_f64(half[0].latency)));
    assert_eq!(exact[0].memory_bytes[0] - half[0].memory_bytes[0], 2 * 64 * 256 * 2);

    let uneven = estimates("jitter = 0.2", Precision::Auto);
    assert_eq!(uneven[0].latency, exact[0].latency);
    assert!((1.15..1.25).contains(&uneven.last().unwrap().latency.div_duration_f64(exact.last().unwrap().latency)));
}

#[test]
fn a_plan_hides_all_reduces_behind_a_second_micro_batch() {
    let tensor_parallel = |micro_batches: Option<NonZeroUsize>| {
        let text = "devices_per_node = 2\ninside = { gbps = 0.00005, latency_us = 0 }\n\
                    device = { gflops = 0.001, gbps = 10, memory_gib = 1 }";
        let inputs = Example::from([("x".into(), noise(&[16, 5, 36]))]);
        let splits = plan(&transformer(2), &inputs, &text.parse().unwrap(), micro_batches, Precision::Auto);
        splits.unwrap().estimates.pop().unwrap()
    };
    let overlapped = tensor_parallel(None);
    assert_eq!(overlapped.micro_batches, 2);
    let gain = tensor_parallel(NonZeroUsize::new(1)).latency.div_duration_f64(overlapped.latency);
    assert!((1.5..2.01).contains(&gain), "{gain}");
}

#[test]
fn calls_start_no_threads() {
    let gpus = gpu::MockGpu::several(3);
    let session = session(&transformer(2), gpu::split(&gpus, "tensor"));
    for _ in 0..5 {
        session.run([("x", noise(&[1, 5, 36]))]).unwrap();
    }
    assert!(gpus.iter().all(|gpu| gpu.threads() == 1));
}

#[test]
fn calls_at_the_same_time_do_not_mix() {
    let graph = transformer(2);
    let session = session(&graph, split("pipeline=2,tensor=2", 4));
    std::thread::scope(|scope| {
        for batch in 1..4 {
            let session = &session;
            scope.spawn(move || {
                let x = noise(&[batch, 5, 36]);
                let first = session.run([("x", &x)]).unwrap().into_vec();
                assert!((0..3).all(|_| session.run([("x", &x)]).unwrap().into_vec() == first));
            });
        }
    });
}

#[test]
fn a_device_that_fails_ends_the_call_and_is_named() {
    for strategy in ["pipeline", "tensor", "data"] {
        for failing in 0..3 {
            let devices = [0, 1, 2].map(|rank| SpyBackend { fails: rank == failing, ..SpyBackend::default() });
            let backend = split_over(&devices, strategy).with_micro_batches(NonZeroUsize::new(3 - failing).unwrap());
            let error = session(&transformer(3), backend).run([("x", noise(&[3, 5, 36]))]);
            assert_eq!(error.unwrap_err().to_string(), format!("reference (rank {failing}): it is lost"));
        }
    }
}

#[test]
fn rows_that_interact_are_never_split() {
    let graph = model(&[8], |x| {
        let hidden = linear(x, 8, 0)?;
        x.builder().set_origin(graph::Origin::new("centre", "ReduceMean"));
        let centre = hidden.mean(&[0])?;
        x.builder().set_origins(&[]);
        linear((hidden - centre)?, 8, 1)
    });
    let data_parallel = session(&graph, split("data", 2));
    let error = data_parallel.run([("x", noise(&[4, 8]))]).unwrap_err();
    assert!(error.is_unsupported() && error.to_string().contains("interact in node \"centre\""), "{error}");
    assert!(data_parallel.run([("x", noise(&[1, 8]))]).is_ok());
    Suite::new(Arc::new(split("pipeline", 2))).check(&graph, &[vec![noise(&[4, 8])]]).unwrap();
}

#[test]
fn cheap_work_across_rows_is_repeated_and_stays_right() {
    let graph = model(&[8], |x| {
        let row = x.builder().iota(x.size(0)?)?.cast(DType::F32)?.unsqueeze(1)?;
        linear((((x - x.mean(&[0]))? + x.flip(0))? + row)?, 8, 0)
    });
    Suite::new(Arc::new(split("data", 3))).check(&graph, &[vec![noise(&[7, 8])]]).unwrap();
}

fn stage(input: &str, output: &str, seed: usize) -> (Arc<dyn Backend>, Graph) {
    let g = Builder::new();
    let x = g.input(input, DType::F32, shape![g.symbol("rows"), 8]).unwrap();
    g.output(output, linear(x, 8, seed).and_then(Var::tanh).unwrap()).unwrap();
    (Arc::new(Reference), g.finish())
}

#[test]
fn manual_stages_are_joined_by_name() {
    let stages = || [stage("x", "a", 0), stage("a", "b", 1), stage("a", "c", 2)];
    let session = pipeline(stages(), Options::default()).unwrap();
    let x = noise(&[3, 8]);
    let run_stage = |stage: usize, inputs: &[Tensor]| graph::interpret(&stages()[stage].1, inputs).unwrap();
    let a = run_stage(0, std::slice::from_ref(&x));
    assert_eq!(session.run([("x", &x)]).unwrap().into_vec(), [run_stage(1, &a), run_stage(2, &a)].concat());
    assert_eq!(session.report().unwrap().splits.len(), 3);
    assert_eq!(traffic(&session, &[("x", x)]).0, 2);

    let wide = (Arc::new(Reference) as _, model(&[9], |x| x.relu()));
    let error = pipeline([stage("in", "x", 0), wide], Options::default()).err().unwrap().to_string();
    assert!(error.contains("stage 1/x must be f32"), "{error}");
}

#[test]
fn a_plan_follows_the_link_and_the_memory() {
    let estimates = |batch: usize, memory_gib: f64, latency_us: f64| {
        let text = format!(
            "devices_per_node = 2\ninside = {{ gbps = 10, latency_us = {latency_us} }}\n\
             device = {{ gflops = 0.01, gbps = 10, memory_gib = {memory_gib} }}"
        );
        let inputs = Example::from([("x".into(), noise(&[batch, 5, 36]))]);
        plan(&transformer(4), &inputs, &text.parse().unwrap(), None, Precision::Auto).unwrap()
    };
    assert_eq!(estimates(8, 1.0, 1.0).best().mesh, Mesh::new(2, 1, 1));
    assert_eq!(estimates(1, 1.0, 1.0).best().mesh, Mesh::new(1, 1, 2));
    assert_eq!(estimates(1, 1.0, 1e5).best().mesh, Mesh::SINGLE);
    assert_eq!(estimates(1, 1e-4, 1e5).best().mesh, Mesh::new(1, 2, 1));

    let tensor_parallel = estimates(1, 1.0, 1.0).estimates.pop().unwrap();
    let counted = traffic(&session(&transformer(4), split("tensor", 2)), &[("x", noise(&[1, 5, 36]))]);
    assert_eq!(tensor_parallel.traffic_bytes, counted.1 as u64);
    for bad in ["", "devices_per_node = 0", "nodes = 'many'"] {
        assert!(bad.parse::<Cluster>().unwrap_err().to_string().contains("the cluster is not valid"));
    }
}
