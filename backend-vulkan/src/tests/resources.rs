//! Memory, pipelines, missing features and lifetimes.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::{Builder, DType, Graph, Tensor, shape};
use ferrule_runtime::{Backend, ErrorKind, Options, Session, eval};

use super::{VULKAN, check, configured, graph_of, noise, options};
use crate::driver::Limits;
use crate::driver::faulty::FAULTS;
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::rates::Rates;
use crate::{Error, Feature, Vulkan};

fn session(vulkan: &Vulkan, graph: Graph) -> Session {
    session_with(vulkan, graph, Cache::disabled())
}

fn session_with(vulkan: &Vulkan, graph: Graph, cache: Cache) -> Session {
    let mut options = Options::default();
    options.cache = cache;
    Session::new(graph, [Arc::new(vulkan.clone()) as _], options).unwrap()
}

#[test]
fn devices_open_and_close_side_by_side() {
    let serve = |value: f32| {
        let negated =
            eval(&Vulkan::open_with(None, &options()).unwrap(), [&Tensor::vector(vec![value])], |[x]| -x).unwrap();
        assert_eq!(negated, Tensor::vector(vec![-value]));
    };
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| [1.0, 2.0, 3.0].map(serve));
        }
    });
}

#[test]
fn options_disable_features() {
    let mut options = options();
    options.disabled_features = vec![Feature::F64, Feature::I16];
    assert!(Vulkan::devices_with(&options).unwrap().iter().all(|(device, _)| !device.f64 && !device.f16));
    let vulkan = Vulkan::open_with(None, &options).unwrap();
    assert!(eval(&vulkan, [&noise(&[4])], |[x]| x.cast(DType::F64)).unwrap_err().is_unsupported());
}

#[test]
fn a_device_that_does_not_exist_is_an_error() {
    let count = Vulkan::devices().unwrap().len();
    assert!(matches!(Vulkan::open(count), Err(Error::NoSuchDevice { .. })));
}

#[test]
fn what_is_too_large_is_an_error_that_the_device_survives() {
    let one = Tensor::scalar(1.0f32);
    let huge = eval(&*VULKAN, [&one], |[x]| x.broadcast_to([1usize << 20, 1 << 20])? + 1.0);
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::OutOfMemory);
    let long = eval(&*VULKAN, [&one], |[x]| x.broadcast_to([1usize << 31])?.sum(&[0]));
    assert!(long.unwrap_err().to_string().contains("too many"));
    check(&VULKAN, [one], |[x]| x + 1.0);
}

#[test]
fn outputs_that_are_held_stay_as_they_were_and_pin_bounded_memory() {
    let _no_faults = FAULTS.lock();
    let vulkan = configured(GEMM_TILES, |_| {});
    let len = 100_000;
    let session = session(&vulkan, graph_of(&[noise(&[len])], |[x]| x + 1.0));
    let run = |i: usize| session.run([("0", Tensor::vector(vec![i as f32; len]))]).unwrap().into_vec().remove(0);
    let mut held: Vec<Tensor> = (0..5).map(run).collect();
    let used = vulkan.memory().used;
    held.extend((5..10).map(run));
    assert_eq!(vulkan.memory().used, used);

    drop(session);
    for (i, output) in held.into_iter().enumerate() {
        assert!(output == Tensor::vector(vec![i as f32 + 1.0; len]));
    }
    assert_eq!(vulkan.memory().used, Some(0));
}

#[test]
fn split_k_partial_sums_stay_within_what_values_need() {
    let vulkan = configured(&GEMM_TILES[GEMM_TILES.len() - 3..], |adapter| adapter.limits.cores = 132);
    let x = [noise(&[128, 384])];
    let graph = graph_of(&x, |[x]| {
        let weights = |shape| x.builder().constant(noise(shape));
        x.matmul(weights(&[384, 1536]))?.relu()?.matmul(weights(&[1536, 384]))? + x
    });
    let stats = session(&vulkan, graph).profile([("0", &x[0])]).unwrap().1.splits[0].stats;
    assert_eq!(stats.live_bytes, Some(4 * 128 * (384 + 1536 + 384)));
    assert!(10 * stats.scratch_bytes <= 13 * stats.live_bytes.unwrap(), "{stats:?}");
}

#[test]
fn a_tensor_of_another_device_is_copied() {
    let x = noise(&[3, 5]);
    let elsewhere = configured(GEMM_TILES, |_| {}).upload(&x).unwrap();
    let outputs = session(&VULKAN, graph_of(std::array::from_ref(&x), |[x]| x.transpose(0, 1)?.transpose(0, 1)))
        .run([("0", elsewhere)]);
    assert_eq!(outputs.unwrap()[0], x);
}

#[test]
fn a_new_size_of_the_same_kind_compiles_nothing() {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("rows"), 32]).unwrap();
    g.output("y", x.matmul(g.constant(noise(&[32, 64]))).and_then(|y| y.softmax(-1)).unwrap()).unwrap();
    let vulkan = configured(&GEMM_TILES[GEMM_TILES.len() - 1..], |_| {});
    let session = session(&vulkan, g.finish());
    let compiled = [2, 3, 50, 101].map(|rows| {
        session.run([("x", noise(&[rows, 32]))]).unwrap();
        vulkan.context.pipelines.len()
    });
    assert_eq!(compiled, [2; 4]);
}

#[test]
fn kernels_from_the_disk_cache_give_the_same_results() {
    let folder = tempfile::tempdir().unwrap();
    let x = [noise(&[9, 12])];
    let cache = Cache::at(folder.path());
    let process = || {
        let graph = graph_of(&x, |[x]| x.matmul(x.transpose(0, 1)?)?.softmax(-1));
        let outputs = session_with(&configured(GEMM_TILES, |_| {}), graph, cache.clone()).run([("0", &x[0])]).unwrap();
        (outputs.into_vec(), cache.usage())
    };
    let cold = process();
    let warm = process();
    assert!(cold.1.iter().any(|usage| usage.entries > 0));
    assert_eq!(cold, warm);
}

#[test]
fn without_optional_features_floats_run_and_other_types_are_refused() {
    let vulkan = configured(GEMM_TILES, |adapter| {
        adapter.features = Default::default();
        adapter.limits.push_constant_bytes = 4;
    });
    check(&vulkan, [noise(&[5, 8]), noise(&[8, 3])], |[a, b]| a.matmul(b)?.relu()?.softmax(-1));
    assert!(Rates::of(&vulkan.context.device, &Options::default()).unwrap().cores > 0.0);
    for dtype in [DType::F64, DType::F16, DType::I64, DType::U8] {
        let refused = eval(&vulkan, [&noise(&[4])], |[x]| x.cast(dtype)).unwrap_err();
        assert!(refused.is_unsupported(), "{refused}");
    }
}

#[test]
fn rates_are_measured_once_and_then_come_from_the_cache() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    options.cache = ferrule_runtime::cache::Cache::at(folder.path());
    let device = &VULKAN.context.device;
    let rates = Rates::of(device, &options).unwrap();
    assert!(rates.cores > 0.0 && rates.coopmat_speedup > 0.0, "{rates:?}");
    assert_eq!(Rates::of(device, &options).unwrap(), rates);

    let guessed = Limits { knows_cores: false, coopmat_speedup: 11.0, ..device.adapter.limits };
    let measured = Rates { cores: 29.0, coopmat_speedup: 2.5 }.applied_to(guessed);
    assert_eq!((measured.cores, measured.coopmat_speedup), (32, 2.75));
    assert_eq!(rates.applied_to(Limits { cores: 7, knows_cores: true, ..guessed }).cores, 7);
}
