//! The threads and the SIMD level of a device.

use ferrule_backend_cpu::{Cpu, CpuOptions, SimdLevel};
use ferrule_runtime::{Backend, Result};

#[test]
fn the_options_set_the_level_and_the_threads() -> Result<()> {
    for level in SimdLevel::available() {
        let cpu = Cpu::with_options(CpuOptions { threads: Some(2), simd: Some(level) })?;
        assert_eq!(cpu.device().features, [&*level.to_string(), "2 threads"]);
        assert_eq!(cpu.at_level(SimdLevel::Portable)?.device().features, ["portable", "2 threads"]);
    }
    Ok(())
}

#[test]
fn impossible_options_are_errors_that_name_the_cause() {
    let foreign = if cfg!(target_arch = "aarch64") { SimdLevel::Avx2 } else { SimdLevel::Neon };
    let message = |options| Cpu::with_options(options).err().unwrap().to_string();
    assert!(message(CpuOptions { threads: Some(1), simd: Some(foreign) }).contains(&foreign.to_string()));
    assert!(message(CpuOptions { threads: Some(0), simd: Some(SimdLevel::Portable) }).contains("threads"));
}
