//! The backend suite, and cases for the CPU's own kernels, at each SIMD level that this processor has.

mod bf16;
mod chains;
mod convolution_kernels;
mod gemm;
mod group_norms;
mod integers;
mod options;
mod outputs;
mod subnormals;

use std::cell::RefCell;
use std::sync::Arc;

use ferrule_backend_cpu::{Cpu, CpuOptions, SimdLevel};
use ferrule_runtime::graph::{Builder, DType, Graph, Result, Scalar, Tensor, Var};
use ferrule_runtime::suite::Suite;

/// Every level, or the one that `FERRULE_SIMD` names, with several numbers of threads.
fn levels_and_threads() -> impl Iterator<Item = (SimdLevel, usize)> {
    let wanted = std::env::var("FERRULE_SIMD").ok();
    let mut levels = SimdLevel::available();
    levels.retain(|level| wanted.as_ref().is_none_or(|name| *name == level.to_string()));
    assert!(!levels.is_empty(), "this processor lacks the level {wanted:?}");
    levels.into_iter().rev().zip([3, 1, 2].into_iter().cycle())
}

/// Runs a test at each of those.
fn at_every_level(test: impl Fn(Suite) -> Result<(), String>) -> Result<(), String> {
    for (level, threads) in levels_and_threads() {
        let cpu = Cpu::with_options(CpuOptions { threads: Some(threads), simd: Some(level) }).unwrap();
        test(Suite::new(Arc::new(cpu)).requiring(|_| true)).map_err(|failures| format!("{level}:\n{failures}"))?;
    }
    Ok(())
}

struct EveryLevel;

impl EveryLevel {
    fn run(&self, family: &str) -> Result<(), String> {
        at_every_level(|suite| suite.run(family))
    }
}

ferrule_runtime::backend_suite!(EveryLevel);

#[test]
fn functions_of_f64_are_within_a_few_ulps() {
    at_every_level(|suite| suite.check_double_precision()).unwrap();
}

/// A graph under construction, with seeded data.
struct Case {
    g: Builder,
    random: RefCell<fastrand::Rng>,
    inputs: RefCell<Vec<Tensor>>,
}

impl Case {
    /// The graph whose outputs `build` gives, and its inputs.
    fn build(build: impl for<'g> FnOnce(&'g Self) -> Result<Vec<Var<'g>>>) -> (Graph, Vec<Tensor>) {
        let case = Self { g: Builder::new(), random: fastrand::Rng::with_seed(1).into(), inputs: RefCell::default() };
        for (position, output) in build(&case).unwrap().into_iter().enumerate() {
            case.g.output(&position.to_string(), output).unwrap();
        }
        (case.g.finish(), case.inputs.into_inner())
    }

    /// Floats in −1..1; integers over their whole range.
    fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let random = &mut *self.random.borrow_mut();
        Ok(Tensor::from_fn(dtype, shape, |_| match dtype {
            DType::Bool => Scalar::Bool(random.bool()),
            _ if dtype.is_float() => Scalar::Float(2.0 * random.f64() - 1.0),
            _ => Scalar::Uint(random.u64(..)),
        })?)
    }

    fn feed(&self, tensor: Tensor) -> Result<Var<'_>> {
        let input = self.g.input(&format!("x{}", self.inputs.borrow().len()), tensor.dtype(), tensor.shape());
        self.inputs.borrow_mut().push(tensor);
        input
    }

    fn input(&self, dtype: DType, shape: &[usize]) -> Result<Var<'_>> {
        self.feed(self.tensor(dtype, shape)?)
    }

    fn weights(&self, shape: &[usize]) -> Result<Var<'_>> {
        Ok(self.g.constant(self.tensor(DType::F32, shape)?))
    }
}

/// Compares every level with the reference interpreter, on the outputs that `build` gives.
#[track_caller]
fn check(name: impl std::fmt::Debug, build: impl for<'g> FnOnce(&'g Case) -> Result<Vec<Var<'g>>>) {
    let (graph, inputs) = Case::build(build);
    let calls = [inputs];
    if let Err(failure) = at_every_level(|suite| suite.check(&graph, &calls)) {
        panic!("{name:?} at {failure}");
    }
}
