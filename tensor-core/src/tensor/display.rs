//! Tensors as text.

use std::fmt;

use super::Tensor;
use crate::{DType, Scalar};

/// A tensor with more elements shows only the [`EDGE`] first and last positions of each axis.
const MAX_WHOLE: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const DEFAULT_PRECISION: usize = 8;

/// The elements as NumPy prints them. A precision gives the most digits after the point.
///
/// ```
/// # use ferrule_tensor_core::*;
/// let matrix = Tensor::new([2, 2], vec![1.0f32, -2.5, 1.0 / 3.0, 40.0])?;
/// assert_eq!(format!("{matrix:.2}"), "[[ 1.   -2.5 ]\n [ 0.33 40.  ]]");
/// assert_eq!(format!("{:?}", matrix.i(0)?), "f32 [2] {1.0, -2.5}");
/// # Ok::<(), Error>(())
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("[]");
        }
        let precision = f.precision().unwrap_or(DEFAULT_PRECISION);
        if self.shape.rank() == 0 {
            return match (self.at(0), f.precision()) {
                _ if self.dtype == DType::String => f.write_str(self.string_at(0)),
                (Scalar::Float(x), Some(precision)) => write!(f, "{x:.precision$}"),
                (Scalar::Bool(truth), _) => f.write_str(if truth { "True" } else { "False" }),
                (value, _) => write!(f, "{value}"),
            };
        }
        let mut shown = vec![0];
        for &size in &self.shape {
            let positions = self.shown_positions(size);
            shown = shown.iter().flat_map(|row| positions.iter().flatten().map(move |at| row * size + at)).collect();
        }
        if self.dtype == DType::String {
            return self.write_axis(f, 0, &mut shown.into_iter().map(|index| self.word(index)));
        }
        let values: Vec<Scalar> = shown.into_iter().map(|index| self.at(index)).collect();
        let words = if self.dtype.is_float() { floats(&values, self.dtype, precision) } else { exact(&values) };
        let width = words.iter().map(String::len).max().unwrap_or(0);
        let width = if self.dtype == DType::Bool { "False".len() } else { width };
        self.write_axis(f, 0, &mut words.into_iter().map(|word| format!("{word:>width$}")))
    }
}

/// The type, the shape and the first few elements, on one line.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let first: Vec<String> = (0..self.len().min(SHOWN)).map(|index| self.word(index)).collect();
        let more = if self.len() > SHOWN { ", …" } else { "" };
        write!(f, "{} {} {{{}{more}}}", self.dtype, self.shape, first.join(", "))
    }
}

impl Tensor {
    fn word(&self, index: usize) -> String {
        if self.dtype == DType::String { format!("{:?}", self.string_at(index)) } else { self.at(index).to_string() }
    }

    /// The positions of an axis that are printed, with `None` for those that are left out.
    fn shown_positions(&self, size: usize) -> Vec<Option<usize>> {
        if self.len() <= MAX_WHOLE || size <= 2 * EDGE {
            return (0..size).map(Some).collect();
        }
        (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect()
    }

    fn write_axis(
        &self,
        f: &mut fmt::Formatter<'_>,
        axis: usize,
        words: &mut dyn Iterator<Item = String>,
    ) -> fmt::Result {
        let rank = self.shape.rank();
        let indent = " ".repeat(axis + 1);
        let mut column = rank;
        f.write_str("[")?;
        for (number, position) in self.shown_positions(self.shape[axis]).into_iter().enumerate() {
            if axis + 1 < rank {
                if number > 0 {
                    write!(f, "{}{indent}", "\n".repeat(rank - axis - 1))?;
                }
                match position {
                    Some(_) => self.write_axis(f, axis + 1, words)?,
                    None => f.write_str("...")?,
                }
                continue;
            }
            let word = position.and_then(|_| words.next()).unwrap_or("...".into());
            if number > 0 && column + 1 + word.len() + rank > LINE_WIDTH {
                write!(f, "\n{indent}")?;
                column = rank;
            } else if number > 0 {
                f.write_str(" ")?;
                column += 1;
            }
            f.write_str(&word)?;
            column += word.len();
        }
        f.write_str("]")
    }
}

fn exact(values: &[Scalar]) -> Vec<String> {
    let word = |value: &Scalar| match value {
        Scalar::Bool(true) => "True".into(),
        Scalar::Bool(false) => "False".into(),
        number => number.to_string(),
    };
    values.iter().map(word).collect()
}

/// Floats with their points below each other. All have exponents if their magnitudes are extreme or far apart.
fn floats(values: &[Scalar], dtype: DType, precision: usize) -> Vec<String> {
    let values: Vec<f64> = values.iter().map(|value| value.to_f64()).collect();
    let magnitudes = || values.iter().map(|x| x.abs()).filter(|x| x.is_finite() && *x > 0.0);
    let greatest = magnitudes().fold(0.0, f64::max);
    let least = magnitudes().fold(f64::INFINITY, f64::min);
    let has_exponents = greatest >= 1e8 || least < 1e-4 || greatest / least > 1e3;
    let written =
        |x: f64, digits: usize| if has_exponents { format!("{x:.digits$e}") } else { format!("{x:.digits$}") };
    // The fewest digits that tell a number from the others of its type.
    let digits = |x: f64| {
        let suffice = |&digits: &usize| {
            let rounded: f64 = written(x, digits).parse().unwrap_or(x);
            Scalar::Float(rounded).cast(dtype).to_f64() == x || Ok(rounded) == written(x, precision).parse()
        };
        (0..precision).find(suffice).unwrap_or(precision)
    };
    let most = values.iter().filter(|x| x.is_finite()).map(|&x| digits(x)).max().unwrap_or(0);
    let word = |&x: &f64| {
        if !x.is_finite() {
            return x.to_string().to_lowercase();
        }
        let own = if has_exponents { most } else { digits(x) };
        let text = written(x, own);
        let point = if own == 0 { "." } else { "" };
        match text.split_once('e') {
            Some((mantissa, exponent)) => format!("{mantissa}{point}e{:+03}", exponent.parse::<i32>().unwrap_or(0)),
            None => format!("{text}{point}{}", " ".repeat(most - own)),
        }
    };
    values.iter().map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_print_as_numpy_s_arrays_do() {
        let counting = |shape: &[usize]| Tensor::from_fn(DType::I32, shape, |i| i as i64).unwrap();
        let cases = [
            (Tensor::vector(vec![0.1f32, 2.0, -3.25]), "[ 0.1   2.   -3.25]"),
            (Tensor::vector(vec![1.5e-5, 2.0]), "[1.5e-05 2.0e+00]"),
            (Tensor::vector(vec![1.0f32, 10_000.0]), "[1.e+00 1.e+04]"),
            (Tensor::vector(vec![f64::NAN, 1.5, f64::NEG_INFINITY]), "[ nan  1.5 -inf]"),
            (Tensor::vector(vec![true, false]), "[ True False]"),
            (Tensor::scalar(2.0f32), "2.0"),
            (counting(&[0, 3]), "[]"),
            (counting(&[2, 2, 3]), "[[[ 0  1  2]\n  [ 3  4  5]]\n\n [[ 6  7  8]\n  [ 9 10 11]]]"),
            (counting(&[2000]), "[   0    1    2 ... 1997 1998 1999]"),
            (counting(&[26]), "[ 0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n 24 25]"),
            (counting(&[1001, 1]), "[[   0]\n [   1]\n [   2]\n ...\n [ 998]\n [ 999]\n [1000]]"),
        ];
        for (tensor, text) in cases {
            assert_eq!(tensor.to_string(), text);
        }
    }
}
