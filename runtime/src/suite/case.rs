//! Building one test case with seeded data, and judging its results.

use std::cell::{Cell, RefCell};

use ferrule_graph::{Builder, DType, Graph, Result, Scalar, Shape, Size, Tensor, Var};

use super::Suite;

/// A graph under construction, with data for its inputs.
#[derive(Default)]
pub(super) struct Case {
    pub(super) g: Builder,
    pub(super) random: Random,
    /// The inputs of two calls, which differ only where sizes vary.
    calls: RefCell<[Vec<Tensor>; 2]>,
    /// Each varying size, with its value in each call.
    varying: RefCell<Vec<(Size, [usize; 2])>>,
    outputs: Cell<usize>,
    floor: Cell<Option<f64>>,
    tries_each_candidate: Cell<bool>,
}

/// A graph, and how to judge a backend on it.
#[derive(Clone, Copy)]
pub(super) struct CaseRun<'a> {
    pub(super) graph: &'a Graph,
    pub(super) calls: &'a [Vec<Tensor>],
    pub(super) floor: Option<f64>,
}

impl Case {
    /// An input that is fed `tensor`.
    pub(super) fn feed(&self, tensor: Tensor) -> Result<Var<'_>> {
        self.declare(&tensor.shape().iter().map(|&size| size.into()).collect::<Vec<_>>(), [tensor.clone(), tensor])
    }

    fn declare(&self, shape: &[Size], tensors: [Tensor; 2]) -> Result<Var<'_>> {
        let mut calls = self.calls.borrow_mut();
        let var = self.g.input(&format!("x{}", calls[0].len()), tensors[0].dtype(), shape);
        for (call, tensor) in calls.iter_mut().zip(tensors) {
            call.push(tensor);
        }
        var
    }

    /// A size that has one value in a first call, and another in a second.
    pub(super) fn varying(&self, name: &str, values: [usize; 2]) -> Size {
        let size = self.g.symbol(name);
        self.varying.borrow_mut().push((size.clone(), values));
        size
    }

    fn values(&self, size: &Size) -> Option<[usize; 2]> {
        let varying = || self.varying.borrow().iter().find(|(own, _)| own == size).map(|(_, values)| *values);
        size.known().map(|fixed| [fixed as usize; 2]).or_else(varying)
    }

    /// Whether a size is fixed or [varying](Self::varying), and not made of such.
    pub(super) fn can_draw(&self, size: &Size) -> bool {
        self.values(size).is_some()
    }

    /// A random input of sizes that it [can draw](Self::can_draw).
    pub(super) fn drawn(&self, dtype: DType, shape: &[Size]) -> Result<Var<'_>> {
        let sizes = |call: usize| shape.iter().filter_map(|size| Some(self.values(size)?[call])).collect::<Vec<_>>();
        self.declare(shape, [self.random.tensor(dtype, &sizes(0))?, self.random.tensor(dtype, &sizes(1))?])
    }

    /// A random input.
    pub(super) fn input(&self, dtype: DType, shape: &[usize]) -> Result<Var<'_>> {
        self.feed(self.random.tensor(dtype, shape)?)
    }

    /// A random `F32` input.
    pub(super) fn floats(&self, shape: &[usize]) -> Result<Var<'_>> {
        self.input(DType::F32, shape)
    }

    /// A random `F32` constant.
    pub(super) fn weights(&self, shape: &[usize]) -> Result<Var<'_>> {
        Ok(self.g.constant(self.random.tensor(DType::F32, shape)?))
    }

    pub(super) fn output(&self, var: Result<Var<'_>>) -> Result<()> {
        self.g.output(&self.outputs.replace(self.outputs.get() + 1).to_string(), var?)
    }

    /// Judges each float by its own size, or by `floor` if it is smaller, whatever the other elements are.
    pub(super) fn judge_each_element(&self, floor: f64) {
        self.floor.set(Some(floor));
    }

    pub(super) fn try_each_candidate(&self) {
        self.tries_each_candidate.set(true);
    }

    pub(super) fn check(self, suite: &Suite) -> Result<(), String> {
        let calls = &self.calls.into_inner()[..if self.varying.into_inner().is_empty() { 1 } else { 2 }];
        let trial = CaseRun { graph: &self.g.finish(), calls, floor: self.floor.get() };
        if self.tries_each_candidate.get() { suite.try_candidates(trial).map(drop) } else { suite.run_trial(trial) }
    }
}

/// SplitMix64.
#[derive(Default)]
pub(super) struct Random(Cell<u64>);

impl Random {
    pub(super) fn seed(&self, seed: u64) {
        self.0.set(seed);
    }

    fn bits(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mixed = (self.0.get() ^ self.0.get() >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(super) fn below(&self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Floats in −1..1; integers over their whole range.
    pub(super) fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_fn(dtype, Shape::from(shape), |_| match dtype {
            DType::Bool => Scalar::Bool(self.bits() & 1 == 1),
            _ if dtype.is_float() => Scalar::Float(self.bits() as i64 as f64 / i64::MAX as f64),
            _ => Scalar::Uint(self.bits()),
        })?)
    }
}

/// Integers must be equal. A float may be off by a fraction of its size plus `floor`, by default the tensor's root
/// mean square; the fraction is about a hundred rounding errors in `F32`, and a few in half precision.
pub(super) fn compare(got: &Tensor, expected: &Tensor, floor: Option<f64>) -> Result<(), String> {
    if (got.dtype(), got.shape()) != (expected.dtype(), expected.shape()) {
        return Err(format!("got {got}, expected {expected}"));
    }
    let (share, least) = match got.dtype() {
        DType::F64 => (1e-12, 1e-300),
        DType::F32 => (1e-5, 1e-37),
        DType::F16 => (4e-3, 1e-7),
        DType::BF16 => (3e-2, 1e-37),
        _ => (0.0, 0.0),
    };
    let squares = expected.scalars().map(|value| value.to_f64().powi(2)).filter(|square| square.is_finite());
    let floor = floor.unwrap_or_else(|| (squares.sum::<f64>() / expected.len() as f64).sqrt());
    let agree = |pair: &(Scalar, Scalar)| match *pair {
        (Scalar::Float(a), Scalar::Float(b)) if b.is_finite() => (a - b).abs() <= share * (b.abs() + floor) + least,
        (Scalar::Float(a), Scalar::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
        (a, b) => a == b,
    };
    let mut wrong = got.scalars().zip(expected.scalars()).enumerate().filter(|(_, pair)| !agree(pair));
    let Some((index, (a, b))) = wrong.next() else { return Ok(()) };
    Err(format!("element {index} of {} is {a}, not {b}, and {} more differ", got.shape(), wrong.count()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_found() {
        let floats = |value: f32| Tensor::vector(vec![1.0, value]);
        assert!(compare(&floats(1.000_001), &floats(1.0), None).is_ok());
        assert!(compare(&floats(f32::NAN), &floats(f32::NAN), None).is_ok());
        for (got, expected) in [(1.0001, 1.0), (f32::NAN, 1.0), (1.0, f32::NAN), (f32::MAX, f32::INFINITY)] {
            assert!(compare(&floats(got), &floats(expected), None).is_err(), "{got} passed for {expected}");
        }
        assert!(compare(&Tensor::scalar(1i64 << 60), &Tensor::scalar((1i64 << 60) + 1), None).is_err());
        assert!(compare(&Tensor::scalar(1i64), &Tensor::vector(vec![1i64]), None).is_err());
    }
}
