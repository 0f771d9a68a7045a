//! Compares an output with the expected tensor, within the tolerances of a case.

use std::path::Path;
use std::{fs, io};

use ferrule_api::verify::Tolerance;
use ferrule_api::{Error, Result, Tensor};
use serde::{Deserialize, Serialize};

use super::CheckOptions;

/// The content of a case's `data.json`.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct DataJson {
    pub(super) atol: Option<f64>,
    pub(super) rtol: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) l2: Option<f64>,
}

impl DataJson {
    /// A case without the file has the default tolerances.
    pub(super) fn read(path: &Path) -> Result<Self> {
        match fs::read(path) {
            Ok(content) => serde_json::from_slice(&content).map_err(|error| Error::file(path, error)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(Error::file(path, error)),
        }
    }

    pub(super) fn overridden_by(self, options: &CheckOptions) -> Self {
        Self {
            atol: options.tolerance.atol.or(self.atol),
            rtol: options.tolerance.rtol.or(self.rtol),
            l2: options.l2.or(self.l2),
        }
    }

    /// Describes how `got` differs from `expected`, if it does so by more than these tolerances.
    pub(super) fn difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        let mut tolerance = Tolerance::default();
        tolerance.atol = self.atol;
        tolerance.rtol = self.rtol;
        tolerance.difference(got, expected).or_else(|| l2_difference(got, expected, self.l2?))
    }
}

/// Requires `‖got − expected‖ ≤ limit·‖expected‖`, over the elements that are expected to be finite.
fn l2_difference(got: &Tensor, expected: &Tensor, limit: f64) -> Option<String> {
    let mut error = 0.0f64;
    let mut norm = 0.0f64;
    for (got, want) in got.scalars().zip(expected.scalars()) {
        let want = want.to_f64();
        if want.is_finite() {
            error = error.hypot(got.to_f64() - want);
            norm = norm.hypot(want);
        }
    }
    if error > limit * norm {
        return Some(format!("the relative l2 error is {:.2e}, above {limit:e}", error / norm));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_may_differ_only_within_the_tolerance() {
        let nan = f32::NAN;
        let inf = f32::INFINITY;
        let tolerance = DataJson { atol: Some(0.5), rtol: Some(0.1), l2: None };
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
        let tolerance = DataJson { atol: Some(1.0), rtol: None, l2: Some(0.01) };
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
