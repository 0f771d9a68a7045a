//! The safe interface against naive loops in `f64`, on seeded data, at each SIMD level that this processor has.

mod attention;
mod conv;
mod errors;
mod gemm;

use ferrule_cpu_kernels::{Engine, EngineOptions, SimdLevel};

/// An engine for every level, or for the one that `FERRULE_SIMD` names, with several numbers of threads.
fn engines() -> Vec<Engine> {
    let wanted = std::env::var("FERRULE_SIMD").ok();
    let mut levels = SimdLevel::available();
    levels.retain(|level| wanted.as_ref().is_none_or(|name| *name == level.to_string()));
    assert!(!levels.is_empty(), "this processor lacks the level {wanted:?}");
    let engine = |(level, threads)| {
        Engine::new(EngineOptions { threads: Some(threads), simd: Some(level), cores: None }).unwrap()
    };
    levels.into_iter().rev().zip([3, 1, 2].into_iter().cycle()).map(engine).collect()
}

/// Numbers in −1..1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// Checks that each result is within `tolerance` of the expected one, relative to the larger of that and 1.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len(), "{case:?}");
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= tolerance * expected.abs().max(1.0), "{case:?}: element {index} is {actual}, not {expected}");
    }
}
