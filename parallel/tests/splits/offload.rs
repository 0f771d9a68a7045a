//! Weights that do not fit a GPU go to its spares, and then to the CPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_runtime::compiler::cost::weight_bytes;
use ferrule_runtime::graph::{DType, Graph, QuantizedWeights, Tensor, interpret};
use ferrule_runtime::{Backend, ErrorKind, Options, Reference, Session};

use crate::gpu::{MockGpu, take_copied};
use crate::state::{assert_close, decoder, inputs, stream};
use crate::{linear, model, noise, transformer};

fn size_of(graph: &Graph) -> usize {
    graph.nodes().map(weight_bytes).sum::<f64>() as usize
}

fn gpus(memories: &[usize]) -> Vec<MockGpu> {
    let mut gpus = MockGpu::several(memories.len());
    for (gpu, &bytes) in gpus.iter_mut().zip(memories) {
        gpu.memory = Some((bytes as u64, bytes));
    }
    gpus[0].spares = gpus[1..].to_vec();
    gpus
}

fn with_cpu(gpu: &MockGpu) -> Vec<Arc<dyn Backend>> {
    vec![Arc::new(gpu.clone()), Arc::new(Reference)]
}

/// A session whose result has been checked.
fn checked(graph: &Graph, gpu: &MockGpu, x: Tensor) -> Session {
    let session = Session::new(graph.clone(), with_cpu(gpu), Options::default()).unwrap();
    assert_close(&session.run([("x", &x)]).unwrap()[0], &interpret(graph, &[x]).unwrap()[0]);
    session
}

fn devices(session: &Session) -> Vec<String> {
    session.report().unwrap().splits.into_iter().map(|partition| partition.device.id).collect()
}

#[test]
fn other_gpus_come_before_the_cpu() {
    let graph = transformer(8);
    let size = size_of(&graph);
    let cases = [
        (vec![2 * size, size], &["gpu:0"][..]),
        (vec![size / 2], &["reference", "gpu:0"]),
        (vec![size / 2, size], &["gpu:1", "gpu:0"]),
        (vec![size / 3, size / 3], &["reference", "gpu:1", "gpu:0"]),
        (vec![10], &["reference"]),
    ];
    for (memories, expected) in cases {
        let gpus = gpus(&memories);
        let session = checked(&graph, &gpus[0], noise(&[2, 5, 36]));
        let used: Vec<_> = devices(&session);
        assert_eq!(used[..expected.len()], *expected, "{memories:?}");
        let held = gpus[0].counts.weights.load(Relaxed);
        assert!(held <= memories[0] && held + size / 8 > memories[0].min(size) * 8 / 10, "{held} of {memories:?}");
    }
}

#[test]
fn a_gpu_that_runs_out_of_memory_gets_less_unless_that_is_forbidden() {
    let graph = transformer(8);
    let mut gpu = gpus(&[0]).remove(0);
    gpu.memory = Some((u64::MAX, size_of(&graph) / 2));
    let session = checked(&graph, &gpu, noise(&[2, 5, 36]));
    assert_eq!(devices(&session), ["reference", "gpu:0"]);
    drop(session);

    let mut strict = Options::default();
    strict.strict = true;
    assert_eq!(Session::new(graph, with_cpu(&gpu), strict).err().unwrap().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn experts_leave_first() {
    let graph = model(&[2, 32], |x| {
        (0..4).try_fold(x, |x, layer| {
            let g = x.builder();
            let experts = |shape: &[usize]| QuantizedWeights::floats(g.constant(noise(shape)));
            let hidden = 64 + 32 * layer;
            let x = linear(x, 32, layer)?.tanh()?;
            let choices = (x.slice(-1, 0, 1, 1)?.squeeze(&[-1])?.abs()? * 3.9)?.cast(DType::I32)?;
            let up = x.matmul_experts(&experts(&[4 * hidden, 32])?, 4, choices)?.relu()?;
            x + up.matmul_experts(&experts(&[4 * 32, hidden])?, 4, choices)
        })
    });
    let gpus = gpus(&[size_of(&graph) * 3 / 4]);
    let session = checked(&graph, &gpus[0], noise(&[3, 2, 32]));
    // The first dense layer is on the GPU, and so are the experts of the last layers.
    assert_eq!(devices(&session)[..3], ["gpu:0", "reference", "gpu:0"]);
    assert!([2, 4].contains(&gpus[0].counts.expert_layers.load(Relaxed)));
}

#[test]
fn each_cache_stays_with_its_layer() {
    let size = size_of(&decoder().unwrap());
    for tenths in 2..10 {
        let gpus = gpus(&[size * tenths / 10]);
        let mut streams = [stream(with_cpu(&gpus[0])), stream(vec![Arc::new(Reference)])];
        for past in [300, 301] {
            take_copied(&gpus);
            let [got, expected] =
                streams.each_mut().map(|stream| stream.run(inputs(1, past)).unwrap()["y"].to_host().unwrap());
            assert_close(&got, &expected);
        }
        // One cache has 19 kB, and the mask 1.2.
        let (uploaded, downloaded) = take_copied(&gpus);
        assert!(uploaded < 3000 && downloaded == 4 * 32, "{uploaded} and {downloaded} with {tenths} tenths");
    }
}
