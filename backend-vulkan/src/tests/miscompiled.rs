//! Drivers that compile some instruction wrongly, or nothing at all. Results must still be right.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::{Builder, DType, Graph, Tensor, interpret, shape};
use ferrule_runtime::{Backend, ErrorKind, Options, Reference, Session};

use super::halves::{eighths, error};
use super::{VULKAN, best_adapter, check, configured, graph_of, noise, options};
use crate::driver::Adapter;
use crate::driver::faulty::{FAULTS, Miscompile};
use crate::error::{Error, Result};
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::{Feature, Vulkan};

const SIGNED_DIVISION: u32 = 135;
const UNSIGNED_DIVISION: u32 = 134;
const SUBGROUP_SUM: u32 = 350;
const SUBGROUP_MAXIMUM: u32 = 358;
const MATRIX_MULTIPLY_ADD: u32 = 4459;

/// Edits each instruction with this opcode.
fn edit(code: &mut [u32], opcode: u32, change: impl Fn(&mut [u32])) {
    let mut at = 5;
    while at < code.len() {
        let len = (code[at] >> 16) as usize;
        if code[at] & 0xffff == opcode {
            change(&mut code[at..at + len]);
        }
        at += len;
    }
}

fn replace(code: &mut [u32], from: u32, to: u32) -> Result<()> {
    edit(code, from, |instruction| instruction[0] = instruction[0] - from + to);
    Ok(())
}

/// The driver has a `name` of its own, by which the results of its checks are kept.
fn faulty(name: &str, miscompile: Miscompile) -> Adapter {
    let mut adapter = best_adapter(&options());
    adapter.driver = name.into();
    adapter.miscompile = Some(miscompile);
    adapter
}

fn open(adapter: Adapter, cache: Option<Cache>) -> Result<Vulkan> {
    let mut options = options();
    options.skip_checks = false;
    options.cache = cache;
    Vulkan::open_adapter("vulkan".into(), adapter, &options)
}

#[test]
fn a_sound_device_keeps_all_its_features() {
    let adapter = &VULKAN.context.device.adapter;
    assert_eq!((adapter.features, &adapter.failed_checks), (best_adapter(&options()).features, &Vec::new()));
}

#[test]
fn wrong_subgroup_sums_are_done_without() {
    let mut adapter = faulty("wrong sums", |code| replace(code, SUBGROUP_SUM, SUBGROUP_MAXIMUM));
    Feature::CooperativeMatrix.disable(&mut adapter.features);
    let vulkan = open(adapter.clone(), None).unwrap();
    assert!(vulkan.device().features.contains(&"failed the check of subgroup sums".into()));
    let x = [noise(&[9, 128])];
    check(&vulkan, x.clone(), |[x]| x.layer_norm(-1, 1e-5));

    let trusted = configured(GEMM_TILES, |own| *own = adapter);
    assert!(error(&trusted, x, |[x]| x.layer_norm(-1, 1e-5)) > 0.01, "the fault has no effect");
}

#[test]
fn tensor_cores_that_do_not_compile_are_done_without() {
    let adapter = faulty("no tensor cores", |code| {
        let has_product = std::cell::Cell::new(false);
        edit(code, MATRIX_MULTIPLY_ADD, |_| has_product.set(true));
        if has_product.get() { Err(Error::Driver("it knows no such instruction".into())) } else { Ok(()) }
    });
    let expected: &[&str] = if adapter.fragment().is_some() { &["tensor cores"] } else { &[] };
    let vulkan = open(adapter, None).unwrap();
    assert_eq!(vulkan.context.device.adapter.failed_checks, expected);
    assert_eq!(error(&vulkan, [eighths(&[20, 64]), eighths(&[64, 24])], |[a, b]| a.matmul(b)), 0.0);
}

#[test]
fn a_device_that_divides_wrongly_is_refused_and_checked_only_once() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    let mut adapter = faulty("wrong division", |code| replace(code, SIGNED_DIVISION, UNSIGNED_DIVISION));
    Feature::Subgroups.disable(&mut adapter.features);
    let is_refused =
        |adapter| matches!(open(adapter, Some(cache.clone())), Err(Error::Faulty { check: "arithmetic", .. }));
    assert!(is_refused(adapter.clone()));
    crate::checks::forget();
    adapter.miscompile = None;
    assert!(is_refused(adapter), "the result should come from the disk cache");
}

fn session(vulkan: &Vulkan, graph: &Graph, strict: bool) -> ferrule_runtime::Result<Session> {
    let mut options = Options::default();
    options.cache = Cache::disabled();
    options.strict = strict;
    Session::new(graph.clone(), [Arc::new(vulkan.clone()) as Arc<dyn Backend>, Arc::new(Reference)], options)
}

fn last_device(session: &Session) -> String {
    session.report().unwrap().splits[0].device.id.clone()
}

#[test]
fn an_optional_device_that_cannot_compile_gives_way() {
    let refusing = faulty("no compiler", |_| Err(Error::Driver("it has no compiler".into())));
    let vulkan = configured(GEMM_TILES, |adapter| *adapter = refusing);
    let x = [noise(&[5, 8])];
    let graph = graph_of(&x, |[x]| x.matmul(x.builder().constant(noise(&[8, 3])))?.relu());
    let optional = session(&vulkan.optional(true), &graph, false).unwrap();
    for _ in 0..2 {
        assert_eq!(optional.run([("0", &x[0])]).unwrap().into_vec(), interpret(&graph, &x).unwrap());
        assert_eq!(last_device(&optional), Reference.device().id);
    }
    assert_eq!(vulkan.memory().used, Some(0));
    for (vulkan, strict) in [(vulkan.optional(true), true), (vulkan, false)] {
        let error = session(&vulkan, &graph, strict).and_then(|own| own.run([("0", &x[0])])).unwrap_err();
        assert!(error.to_string().contains("it has no compiler"), "{error}");
    }
}

#[test]
fn an_optional_device_without_f64_gives_way() {
    let vulkan = configured(GEMM_TILES, |adapter| adapter.features.float64 = false);
    let x = [noise(&[7]).cast(DType::F64).unwrap()];
    let graph = graph_of(&x, |[x]| x.exp());
    let optional = session(&vulkan.optional(true), &graph, false).unwrap();
    assert_eq!(optional.run([("0", &x[0])]).unwrap().into_vec(), interpret(&graph, &x).unwrap());
    assert!(session(&vulkan, &graph, false).is_err_and(|error| error.is_unsupported()));
}

#[test]
fn an_optional_device_gives_way_only_for_calls_that_do_not_fit() {
    let _frees_idle_plans = FAULTS.lock();
    let vulkan = configured(GEMM_TILES, |adapter| adapter.memory_limit = Some(1 << 20));
    let g = Builder::new();
    g.output("y", (g.input("x", DType::F32, shape![g.symbol("len")]).unwrap() + 1.0).unwrap()).unwrap();
    let graph = g.finish();
    let filled = |value: f32, len| Tensor::vector(vec![value; len]);
    let optional = session(&vulkan.optional(true), &graph, false).unwrap();
    for (len, device) in [(100, "vulkan"), (1 << 19, &*Reference.device().id), (200, "vulkan")] {
        assert!(optional.run([("x", filled(1.0, len))]).unwrap()[0] == filled(2.0, len));
        assert_eq!(last_device(&optional), device);
    }
    let named = session(&vulkan, &graph, false).unwrap().run([("x", filled(1.0, 1 << 19))]);
    assert_eq!(named.unwrap_err().kind(), ErrorKind::OutOfMemory);
}
