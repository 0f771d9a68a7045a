//! How far a value may be from the interpreter's.

use ferrule_graph::{DType, Graph, Node, Scalar, Tensor};

use crate::Precision;

/// How far a float may be from the expected one. Shapes, types, integers and booleans must be equal.
///
/// [`verify`](super::verify) requires `|got − expected| ≤ atol + rtol·(|expected| + rms)`, where `rms` is the root mean
/// square of the tensor, since a sum's error goes with the size of its terms. [`difference`](Self::difference) applies
/// the plain rule of ONNX's test cases. Each has its own defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tolerance {
    /// The absolute tolerance. The default of `verify` is 0, apart from denormal floats.
    pub atol: Option<f64>,
    /// The relative tolerance. The default of `verify` follows the narrowest float that a value is computed from: 1e-9
    /// for `f64`, 2e-4 for `f32`, 2e-2 for `f16` and 1e-1 for `bf16`.
    pub rtol: Option<f64>,
}

impl Tolerance {
    /// Describes how `got` differs, unless each float satisfies `|got − expected| ≤ atol + rtol·|expected|`.
    ///
    /// The defaults are 1e-7 for `atol` and 1e-3 for `rtol`. NaN equals NaN.
    pub fn difference(&self, got: &Tensor, expected: &Tensor) -> Option<String> {
        if let Some(mismatch) = type_mismatch(got, expected) {
            return Some(mismatch);
        }
        if got == expected {
            return None;
        }
        let atol = self.atol.unwrap_or(1e-7);
        let rtol = self.rtol.unwrap_or(1e-3);
        let is_float = expected.dtype().is_float();
        let mut count = 0;
        let mut worst = (0, -1.0);
        for (index, (got, want)) in got.scalars().zip(expected.scalars()).enumerate() {
            let (is_close, error) = if is_float {
                let got = got.to_f64();
                let want = want.to_f64();
                let error = (got - want).abs();
                let is_same = got == want || got.is_nan() && want.is_nan();
                (is_same || error.is_finite() && error <= atol + rtol * want.abs(), error)
            } else {
                (got == want, 0.0)
            };
            if !is_close {
                count += 1;
                if error.total_cmp(&worst.1).is_gt() {
                    worst = (index, error);
                }
            }
        }
        describe(got, expected, count, worst.0)
    }
}

fn type_mismatch(got: &Tensor, expected: &Tensor) -> Option<String> {
    if got.dtype() == expected.dtype() && got.shape() == expected.shape() {
        return None;
    }
    Some(format!("got {} {}, expected {} {}", got.dtype(), got.shape(), expected.dtype(), expected.shape()))
}

/// Says that `count` elements differ, if any do, and shows the one at the flat index `worst`.
fn describe(got: &Tensor, expected: &Tensor, count: usize, worst: usize) -> Option<String> {
    if count == 0 {
        return None;
    }
    let shape = expected.shape();
    let coordinate = |axis: usize| worst / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    let place: Vec<usize> = (0..shape.rank()).map(coordinate).collect();
    let show = |tensor: &Tensor| match tensor.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => format!("{:?}", tensor.at(worst).to_f64() as f32),
        DType::String => format!("{:?}", tensor.string_at(worst)),
        _ => tensor.at(worst).to_string(),
    };
    Some(format!(
        "{count} of {} elements differ; at {place:?} got {}, expected {}",
        got.len(),
        show(got),
        show(expected)
    ))
}

/// A device's value beside the interpreter's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The greatest `|got − expected| / (|expected| + rms)`.
    pub error: f64,
    /// How they differ, if by more than the tolerance.
    pub difference: Option<String>,
}

/// The tolerance of each node of a graph.
pub(super) struct Limits {
    atol: f64,
    rtol: Vec<f64>,
}

/// The tolerance of one value.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) atol: f64,
    pub(super) rtol: f64,
    rms: f64,
}

fn default_rtol(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-9,
        DType::F32 => 2e-4,
        DType::F16 => 2e-2,
        DType::BF16 => 1e-1,
        _ => 0.0,
    }
}

impl Limits {
    pub(super) fn new(graph: &Graph, tolerance: Tolerance, precision: Precision) -> Self {
        let least = match precision {
            Precision::Auto | Precision::F32 => 0.0,
            Precision::F16 => default_rtol(DType::F16),
            Precision::Bf16 => default_rtol(DType::BF16),
        };
        let mut rtol: Vec<f64> = Vec::with_capacity(graph.len());
        for node in graph.nodes() {
            let all = node.inputs().map(|input| rtol[input.index()]).chain(node.dtypes().map(default_rtol));
            rtol.push(tolerance.rtol.unwrap_or(all.fold(least, f64::max)));
        }
        Self { atol: tolerance.atol.unwrap_or(0.0), rtol }
    }

    pub(super) fn of(&self, node: Node<'_>, expected: &Tensor) -> Limit {
        let finite = expected.scalars().map(Scalar::to_f64).filter(|value| value.is_finite());
        let rms = finite.fold(0.0, f64::hypot) / (expected.len().max(1) as f64).sqrt();
        let rtol = self.rtol[node.index()];
        let denormal = match expected.dtype() {
            DType::F64 => f64::MIN_POSITIVE,
            DType::F16 => 2f64.powi(-14),
            _ => f32::MIN_POSITIVE.into(),
        };
        Limit { atol: self.atol + rtol * rms + denormal, rtol, rms }
    }
}

impl Limit {
    pub(super) fn around(&self, expected: f64) -> f64 {
        self.atol + self.rtol * expected.abs()
    }

    /// With a `band`, an element may also be anywhere between `expected` and those two.
    pub(super) fn compare(&self, got: &Tensor, expected: &Tensor, band: Option<&[Tensor; 2]>) -> Comparison {
        let dtype = expected.dtype();
        if let Some(difference) = type_mismatch(got, expected) {
            return Comparison { error: f64::INFINITY, difference: Some(difference) };
        }
        let mut greatest = 0.0f64;
        let mut strays = 0;
        let mut worst = (0, -1.0);
        for (index, (got, want)) in got.scalars().zip(expected.scalars()).enumerate().filter(|(_, (a, b))| a != b) {
            let got = got.to_f64();
            let want = want.to_f64();
            if dtype.is_float() && (got == want || got.is_nan() && want.is_nan()) {
                continue;
            }
            let error = Some((got - want).abs() / (want.abs() + self.rms)).filter(|error| !error.is_nan());
            let error = error.unwrap_or(f64::INFINITY);
            let ends = band.into_iter().flatten().map(|end| end.at(index).to_f64());
            let (low, high) = ends.fold((want, want), |(low, high), end| (low.min(end), high.max(end)));
            let is_close = if dtype.is_float() {
                want.is_finite() && (low - self.around(low)..=high + self.around(high)).contains(&got)
            } else {
                low < high && (low..=high).contains(&got)
            };
            greatest = greatest.max(error);
            if !is_close {
                strays += 1;
                worst = if error > worst.1 { (index, error) } else { worst };
            }
        }
        Comparison { error: greatest, difference: describe(got, expected, strays, worst.0) }
    }
}
