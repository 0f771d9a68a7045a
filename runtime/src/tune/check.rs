//! Checks a candidate against the backend's first choice, on a kernel by itself.
//!
//! In the model, a wrong kernel may hide behind a saturated activation, and a right one may tip a rounding. Alone, on
//! small multiples of 1/16, sums of products are exact in any order, so that little but a fault makes a difference.

use ferrule_graph::{Bindings, DType, Scalar, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use super::{Choices, Tunable};
use crate::{Call, Data, Result};

pub(super) struct Checker<'a> {
    isolated: Box<dyn Tunable>,
    sizes: &'a Bindings,
    inputs: Vec<Data>,
    expected: Vec<Tensor>,
}

impl<'a> Checker<'a> {
    pub(super) fn new(model: &dyn Tunable, kernel: usize, sizes: &'a Bindings) -> Result<Self> {
        let mut drawn = 0u64;
        let fill = |dtype: DType, len: usize| {
            Ok(Tensor::from_fn(dtype, [len], |_| {
                drawn += 1;
                let small = (xxh3_64(&drawn.to_le_bytes()) % 16) as i64 - 7;
                if dtype.is_float() { Scalar::Float(small as f64 / 16.0) } else { Scalar::Int(small) }
            })?)
        };
        let (schedule, inputs) = model.schedule().isolate(kernel, sizes, fill)?;
        let inputs = inputs.into_iter().map(Data::from).collect();
        let mut checker = Self { isolated: model.compile(schedule)?, sizes, inputs, expected: Vec::new() };
        checker.expected = checker.results(&Choices::default())?;
        Ok(checker)
    }

    /// Those of a plan's second run, which shows what the first left behind.
    fn results(&self, choices: &Choices) -> Result<Vec<Tensor>> {
        let mut plan = self.isolated.bind_with(self.sizes, choices)?;
        plan.run(Call::new(&self.inputs))?;
        plan.run(Call::new(&self.inputs))?.iter().map(Data::to_host).collect()
    }

    pub(super) fn passes(&self, candidate: &str) -> bool {
        let results = self.results(&Choices::requesting(vec![Some(candidate.into())]));
        results.is_ok_and(|results| results.iter().zip(&self.expected).all(|(got, expected)| agree(got, expected)))
    }
}

fn agree(got: &Tensor, expected: &Tensor) -> bool {
    let tolerance = match got.dtype() {
        _ if got == expected => return true,
        DType::F32 | DType::F64 => 1e-5,
        DType::F16 | DType::BF16 => 1e-2,
        _ => return false,
    };
    let sizes = || expected.scalars().map(|value| value.to_f64().abs()).filter(|size| size.is_finite());
    let typical = sizes().sum::<f64>() / sizes().count().max(1) as f64;
    let pairs = got.scalars().map(Scalar::to_f64).zip(expected.scalars().map(Scalar::to_f64));
    pairs.into_iter().all(|(a, b)| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + typical))
    })
}
