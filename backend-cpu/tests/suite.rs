//! The backend suite, at each SIMD level that this processor has.

use std::sync::Arc;

use ferrule_backend_cpu::{Cpu, SimdLevel};
use ferrule_runtime::suite::Suite;

struct EveryLevel;

impl EveryLevel {
    fn run(&self, family: &str) -> Result<(), String> {
        let best_first = SimdLevel::available().into_iter().rev();
        best_first.zip([3, 1, 2]).try_for_each(|(level, threads)| {
            let cpu = Cpu::with_threads(threads).unwrap().at_level(level).unwrap();
            Suite::new(Arc::new(cpu))
                .requiring(|_| true)
                .run(family)
                .map_err(|failures| format!("{level}:\n{failures}"))
        })
    }
}

ferrule_runtime::backend_suite!(EveryLevel);
