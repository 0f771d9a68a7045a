//! Comparing a result with the expected tensor.

use ferrule_api::{DType, Tensor};

/// How far floats may stray. Shapes, types, integers and booleans must be equal.
///
/// A figure that is left out is taken from the case's `data.json`, or else has its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize)]
#[non_exhaustive]
pub struct Tolerance {
    /// Each element must satisfy `|got − expected| ≤ atol + rtol·|expected|`. The default is 1e-7.
    pub atol: Option<f64>,
    /// See `atol`. The default is 1e-3.
    pub rtol: Option<f64>,
    /// The whole tensor must satisfy `‖got − expected‖ ≤ l2·‖expected‖`. By default it need not.
    pub l2: Option<f64>,
}

impl Tolerance {
    /// These figures, and `other`'s where these have none.
    pub(super) fn or(self, other: Self) -> Self {
        Self { atol: self.atol.or(other.atol), rtol: self.rtol.or(other.rtol), l2: self.l2.or(other.l2) }
    }

    /// How `got` differs from `expected`, if it does by more than this. NaN equals NaN.
    pub fn difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        let dtype = expected.dtype();
        let shape = expected.shape();
        if got.dtype() != dtype || got.shape() != shape {
            return Some(format!("got {} {}, expected {dtype} {shape}", got.dtype(), got.shape()));
        }
        if got == expected {
            None
        } else if dtype.is_float() {
            self.float_difference(got, expected)
        } else {
            let unequal = (0..got.len()).filter(|&index| got.at(index) != expected.at(index));
            describe(got, expected, unequal.map(|index| (index, 0.0)))
        }
    }

    fn float_difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        let atol = self.atol.unwrap_or(1e-7);
        let rtol = self.rtol.unwrap_or(1e-3);
        let pairs = got.scalars().zip(expected.scalars()).map(|(got, want)| (got.to_f64(), want.to_f64()));
        let strays = pairs.clone().enumerate().filter_map(|(index, (got, want))| {
            let same = got == want || got.is_nan() && want.is_nan();
            let error = (got - want).abs();
            let close = error.is_finite() && error <= atol + rtol * want.abs();
            (!same && !close).then_some((index, error))
        });
        describe(got, expected, strays).or_else(|| {
            let limit = self.l2?;
            let finite = pairs.filter(|(_, want)| want.is_finite());
            let [error, norm] = finite.fold([0.0f64; 2], |[e, n], (got, want)| [e.hypot(got - want), n.hypot(want)]);
            (error > limit * norm).then(|| format!("the relative l2 error is {:.2e}, above {limit:e}", error / norm))
        })
    }
}

/// Counts the elements that differ, given as their index and their error, and shows the worst.
fn describe(got: &Tensor, expected: &Tensor, strays: impl Iterator<Item = (usize, f64)>) -> Option<String> {
    let mut count = 0;
    let worse = |worst: (usize, f64), next: (usize, f64)| if next.1.total_cmp(&worst.1).is_gt() { next } else { worst };
    let (index, _) = strays.inspect(|_| count += 1).reduce(worse)?;
    let shape = got.shape();
    let place: Vec<usize> =
        (0..shape.rank()).map(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect();
    let show = |tensor: &Tensor| match tensor.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => format!("{:?}", tensor.at(index).to_f64() as f32),
        _ => tensor.at(index).to_string(),
    };
    Some(format!(
        "{count} of {} elements differ; at {place:?} got {}, expected {}",
        got.len(),
        show(got),
        show(expected)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_may_stray_only_so_far() {
        let nan = f32::NAN;
        let inf = f32::INFINITY;
        let tolerance = Tolerance { atol: Some(0.5), rtol: Some(0.1), l2: None };
        let cases = [
            (11.25, 10.0, true),
            (11.75, 10.0, false),
            (0.5, 0.0, true),
            (-nan, nan, true),
            (nan, 1.0, false),
            (1.0, nan, false),
            (inf, inf, true),
            (-inf, inf, false),
            (1.0, inf, false),
        ];
        for (got, expected, close) in cases {
            let difference =
                tolerance.difference(&Tensor::vector(vec![got, 0.25]), &Tensor::vector(vec![expected, 0.0]));
            assert_eq!(difference.is_none(), close, "{got} against {expected}");
        }
    }

    #[test]
    fn differences_are_described() {
        let tolerance = Tolerance { atol: Some(1.0), rtol: None, l2: Some(0.01) };
        let floats = |values: [f32; 4]| Tensor::new([2, 2], values.to_vec()).unwrap();
        let cases = [
            (floats([3.0, 0.0, 9.0, 0.0]), floats([0.0; 4]), "2 of 4 elements differ; at [1, 0] got 9.0, expected 0.0"),
            (floats([2.5, f32::NAN, 0.0, 0.0]), floats([2.0, f32::NAN, 0.0, 0.0]), "l2 error is 2.50e-1"),
            (Tensor::scalar(1i64 << 60), Tensor::scalar((1i64 << 60) + 1), "1 of 1 elements differ"),
            (Tensor::scalar(1i32), Tensor::scalar(1i64), "got i32 [], expected i64 []"),
            (Tensor::scalar(1u8), Tensor::vector(vec![1u8]), "got u8 [], expected u8 [1]"),
        ];
        for (got, expected, words) in cases {
            let difference = tolerance.difference(&got, &expected).unwrap();
            assert!(difference.contains(words), "{difference}");
        }
    }
}
