//! Checks a device before its first use, since drivers claim features that they lack or compute wrongly.
//!
//! Each check is a small graph that is compared with the interpreter. They run on a device that is opened for them, which
//! may be lost without harm. The results are kept for each driver and each build of this crate.

mod cases;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use ferrule_runtime::cache::{Cache, Kind};
use ferrule_runtime::graph::{Tensor, interpret};
use ferrule_runtime::{ErrorKind, Options, Session};
use parking_lot::Mutex;

use self::cases::{CHECKS, Check};
use crate::Vulkan;
use crate::context::Context;
use crate::driver::Adapter;
use crate::error::{Error, Result};
use crate::kernels::gemm_tile::GEMM_TILES;

/// A line of `name: reason` for each check that has failed, by device. It is locked while one is checked.
static FAILURES: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// Turns off, with a warning, each feature of `adapter` that fails its check. It is an error if basic arithmetic does.
pub(crate) fn disable_faulty_features(adapter: &mut Adapter, cache: Option<&Cache>) -> Result<()> {
    for (name, reason) in failures(adapter, cache)?.lines().filter_map(|line| line.split_once(": ")) {
        let Some(check) = CHECKS.iter().find(|check| check.name == name) else { continue };
        let Some(feature) = check.feature else {
            return Err(Error::Faulty { device: adapter.name.clone(), check: check.name, reason: reason.into() });
        };
        log::warn!("{} fails the check of {name}, so it does without them: {reason}", adapter.name);
        feature.disable(&mut adapter.features);
        adapter.failed_checks.push(check.name);
    }
    Ok(())
}

/// Leaves only the results on disk, as a new process finds them.
#[cfg(test)]
pub(crate) fn forget() {
    FAILURES.lock().clear();
}

fn failures(adapter: &Adapter, cache: Option<&Cache>) -> Result<String> {
    let Adapter { name, driver, features, limits, .. } = adapter;
    let key = format!("checks {} of {name} {driver} {features:?} {}", env!("SOURCE_HASH"), limits.subgroup);
    let mut known = FAILURES.lock();
    if let Some(failures) = known.get(&key) {
        return Ok(failures.clone());
    }
    let stored = cache.and_then(|cache| cache.get(Kind::Tuning, key.as_bytes()));
    let failures = match stored.and_then(|bytes| String::from_utf8(bytes).ok()) {
        Some(failures) => failures,
        None => {
            let failures = find_failures(adapter.clone())?;
            if let Some(cache) = cache {
                cache.put(Kind::Tuning, key.as_bytes(), failures.as_bytes());
            }
            failures
        }
    };
    known.insert(key, failures.clone());
    Ok(failures)
}

fn find_failures(mut adapter: Adapter) -> Result<String> {
    adapter.memory_limit = None;
    // Without timestamps, the device's rates are not measured.
    adapter.timestamp_bits = 0;
    let all: Vec<&Check> = CHECKS.iter().collect();
    if first_failure(&adapter, &all)?.is_none() {
        return Ok(String::new());
    }
    // One fault may fail several checks. So each is made alone, without the features that have failed before it.
    let mut failures = String::new();
    for check in CHECKS {
        let Some(reason) = first_failure(&adapter, &[check])? else { continue };
        failures += &format!("{}: {}\n", check.name, reason.replace('\n', " "));
        match check.feature {
            Some(feature) => feature.disable(&mut adapter.features),
            None => break,
        }
    }
    Ok(failures)
}

/// Opens the device, and makes those of the `checks` that apply to it. Each has a thread, which is also free of the
/// caller's budget and deadline.
fn first_failure(adapter: &Adapter, checks: &[&Check]) -> Result<Option<String>> {
    let vulkan = &Vulkan::of(Context::new(adapter.name.clone(), adapter.clone(), GEMM_TILES)?);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |check| thread::Builder::new().spawn_scoped(scope, move || run(check, vulkan));
        let threads: Vec<_> = checks.iter().copied().filter(|check| (check.applies)(adapter)).map(start).collect();
        threads.into_iter().map(|thread| thread.ok()?.join().ok()).collect()
    });
    adapter.instance.check()?;
    let mut failure = None;
    for outcome in outcomes {
        match outcome.ok_or_else(|| Error::Driver("a check of the device has stopped".into()))? {
            Ok(difference) => failure = failure.or(difference),
            // That may pass, so it must not be kept as a result.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(Error::DriverOutOfMemory),
            Err(error) => failure = failure.or(Some(error.to_string())),
        }
    }
    Ok(failure)
}

/// How the device differs from the interpreter, if it does.
fn run(check: &Check, vulkan: &Vulkan) -> ferrule_runtime::Result<Option<String>> {
    let (graph, inputs) = check.graph()?;
    let expected = interpret(&graph, &inputs)?;
    let names: Vec<String> = graph.inputs().map(|(name, _)| name.to_owned()).collect();
    let mut options = Options::default();
    options.precision = check.precision;
    options.cache = Cache::disabled();
    options.dump = None;
    let outputs = Session::new(graph, [Arc::new(vulkan.clone()) as _], options)?.run(names.iter().zip(&inputs))?;
    Ok(outputs.into_vec().iter().zip(&expected).find_map(|(got, expected)| difference(got, expected, check.tolerance)))
}

/// Integers must be equal, and floats within the `tolerance`, as a share of their size or of one.
fn difference(got: &Tensor, expected: &Tensor, tolerance: f64) -> Option<String> {
    let is_float = expected.dtype().is_float();
    let (got, expected) = got.scalars().zip(expected.scalars()).find(|&(got, expected)| {
        let is_near = (got.to_f64() - expected.to_f64()).abs() <= tolerance * expected.to_f64().abs().max(1.0);
        if is_float { !is_near } else { got != expected }
    })?;
    Some(format!("it gives {got} for {expected}"))
}
