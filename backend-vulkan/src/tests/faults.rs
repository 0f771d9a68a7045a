//! Each call of the driver fails in turn, while a model is compiled and first run.

use std::sync::Arc;

use ash::vk;
use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Backend, ErrorKind, Options, Result, Session};

use super::{configured, graph_of};
use crate::Vulkan;
use crate::driver::faulty::{FAULTS, FaultInjector};
use crate::kernels::gemm_tile::GEMM_TILES;

/// Enough that the output borrows its staging buffer.
const LEN: usize = 10_000;

fn ramp(step: f32) -> Tensor {
    Tensor::vector((0..LEN).map(|i| step * i as f32).collect())
}

/// A software driver is not polled, which makes the number of calls the same each time.
fn open(faults: &FaultInjector) -> Vulkan {
    faults.open(|| configured(GEMM_TILES, |adapter| adapter.limits.software = true))
}

/// Compiles the model unless that has been done, and runs it.
fn serve(vulkan: &Vulkan, cache: &Cache, session: &mut Option<Session>) -> Result<()> {
    let mut options = Options::default();
    options.cache = cache.clone();
    let graph = graph_of(&[ramp(0.0)], |[x]| x + x.builder().constant(ramp(2.0)));
    let compile = || Session::new(graph, [Arc::new(vulkan.clone()) as _], options);
    let compiled = session.take().map_or_else(compile, Ok)?;
    assert!(session.insert(compiled).run([("0", ramp(1.0))])?[0] == ramp(3.0));
    Ok(())
}

#[test]
fn a_session_survives_running_out_of_memory_at_any_call() {
    let faults = FAULTS.lock();
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    let codes = [vk::Result::ERROR_OUT_OF_DEVICE_MEMORY, vk::Result::ERROR_OUT_OF_HOST_MEMORY];
    for first in 0.. {
        let vulkan = open(&faults);
        let mut session = None;
        // Nothing is free from then on, since a single failure would only be tried again.
        let (outcome, has_failed) =
            faults.during(codes[first % 2], first..usize::MAX, || serve(&vulkan, &cache, &mut session));
        if !has_failed {
            return assert!(outcome.is_ok() && first > 20, "{outcome:?} after {first} calls");
        }
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "call {first}: {error}");
        serve(&vulkan, &cache, &mut session).unwrap_or_else(|error| panic!("after call {first}: {error}"));
        drop(session);
        assert_eq!(vulkan.memory().used, Some(0), "after call {first}");
    }
}

#[test]
fn a_lost_device_stays_lost_and_can_be_opened_again() {
    let faults = FAULTS.lock();
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    for call in 0.. {
        let vulkan = open(&faults);
        let mut session = None;
        let (outcome, has_failed) =
            faults.during(vk::Result::ERROR_DEVICE_LOST, call..call + 1, || serve(&vulkan, &cache, &mut session));
        if !has_failed {
            return assert!(outcome.is_ok() && call > 3, "{outcome:?} after {call} calls");
        }
        for outcome in [outcome, serve(&vulkan, &cache, &mut session)] {
            assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::DeviceLost), "call {call}");
        }
        serve(&open(&faults), &cache, &mut None).unwrap();
    }
}
