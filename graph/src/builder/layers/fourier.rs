//! Discrete Fourier transforms, as matmuls with the DFT matrix. Long ones are split by Cooley–Tukey steps.

use std::f64::consts::TAU;

use crate::error::ensure;
use crate::{Builder, Error, Result, Size, Tensor, Var, shape};

/// The longest transform that is a single matmul by choice. Its matrix has four times the square of this many elements.
const MAX_DIRECT_LEN: usize = 512;

/// The greatest prime factor of a length, which cannot be split.
const MAX_PRIME_FACTOR: usize = 8192;

/// The longest transform.
const MAX_LEN: i64 = 1 << 26;

/// The cosine of `numerator / denominator` of a turn, exactly 0 at the odd quarters.
fn cosine(numerator: usize, denominator: usize) -> f64 {
    let phase = numerator % denominator;
    if 4 * phase == denominator || 4 * phase == 3 * denominator {
        0.0
    } else {
        (TAU * phase as f64 / denominator as f64).cos()
    }
}

/// A discrete Fourier transform, for [`Var::fourier`].
#[derive(Clone, Copy, Debug)]
pub struct Fourier {
    len: usize,
    inverse: bool,
    onesided: bool,
}

impl Var<'_> {
    /// Transforms `[…, points, 1 or 2]`, where the last axis has the real and the imaginary part. The points are cut
    /// or filled with zeros to the transform's length.
    pub fn fourier(self, transform: Fourier) -> Result<Self> {
        transform.apply(self.builder, self)
    }
}

impl Fourier {
    /// A transform of `len` points. If it is `onesided`, the signal is real, and its spectrum is given by the first
    /// half.
    pub fn new(len: i64, inverse: bool, onesided: bool) -> Result<Self> {
        ensure!(len > 0, "a transform cannot have the length {len}");
        if len > MAX_LEN {
            return Err(Error::Unsupported(format!("a transform of more than {MAX_LEN} points is not supported")));
        }
        Ok(Self { len: len as usize, inverse, onesided })
    }

    fn apply<'g>(self, g: &'g Builder, x: Var<'g>) -> Result<Var<'g>> {
        let half = self.len / 2 + 1;
        let is_real = self.inverse && self.onesided;
        let points = g.fix_size(&x.size(-2)?)? as usize;
        let parts = g.fix_size(&x.size(-1)?)? as usize;
        ensure!(parts == 1 || parts == 2, "the last axis of {} is not a real or complex number", x.shape());
        let points = points.min(if is_real { half } else { self.len });
        if self.len > MAX_DIRECT_LEN {
            match (2..=self.len.isqrt()).rev().find(|&factor| self.len.is_multiple_of(factor)) {
                Some(factor) => return self.cooley_tukey(g, x.slice(-2, 0, points, 1)?, factor),
                None if self.len > MAX_PRIME_FACTOR => {
                    return Err(Error::Unsupported(format!(
                        "a transform whose length has the prime factor {} is not supported",
                        self.len
                    )));
                }
                None => {}
            }
        }
        let results = [if self.onesided && !self.inverse { half } else { self.len }, if is_real { 1 } else { 2 }];
        let columns = results[0] * results[1];
        let entry = |i: usize| {
            let row = i / columns;
            let column = i % columns;
            self.factor([row / parts, row % parts], [column / results[1], column % results[1]])
        };
        let table = g.constant(Tensor::from_fn(x.dtype(), [points * parts, columns], entry)?);
        let outer = &x.shape()[..x.rank() - 2];
        let rows = x.slice(-2, 0, points, 1)?.reshape([Size::product(outer), (points * parts).into()])?;
        rows.matmul(table)?.reshape([outer, &results.map(Size::from)].concat())
    }

    /// One Cooley–Tukey step: view the points as a matrix with `rows` rows, transform the columns, multiply by the
    /// twiddle factors, and transform the rows.
    fn cooley_tukey<'g>(self, g: &'g Builder, mut x: Var<'g>, rows: usize) -> Result<Var<'g>> {
        let columns = self.len / rows;
        let outer = x.shape()[..x.rank() - 2].to_vec();
        let points = x.size(-2)?;
        let parts = x.size(-1)?;
        if self.inverse && self.onesided {
            let index = g.iota(&points)?.unsqueeze(1)?;
            x = index.equal(0)?.or((index * 2)?.equal(self.len as i64))?.select(x, x * 2)?;
        }
        let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
        padding[outer.len()].1 = -points + self.len;
        let matrix = x.pad(&padding, 0)?.reshape(shape![Size::product(&outer), rows, columns, parts])?;
        let stage = |len: usize, x: Var<'g>| Self { len, onesided: false, ..self }.apply(g, x.transpose(1, 2)?);

        let down = stage(rows, matrix)?;
        let twiddle = |to: usize| {
            let entry = |i: usize| self.root_of_unity([i / rows, 0], [i % rows, to]);
            Result::<_>::Ok(g.constant(Tensor::from_fn(x.dtype(), [columns, rows, 1], entry)?))
        };
        let cos = twiddle(0)?;
        let sin = twiddle(1)?;
        let real = down.slice(3, 0, 1, 1)?;
        let imaginary = down.slice(3, 1, 1, 1)?;
        let turned = g.concat(&[((real * cos)? - imaginary * sin)?, ((real * sin)? + imaginary * cos)?], 3)?;
        let all = stage(columns, turned)?.transpose(1, 2)?.reshape([&outer[..], &shape![self.len, 2]].concat())?;
        match (self.onesided, self.inverse) {
            (false, _) => Ok(all),
            (true, false) => all.slice(-2, 0, self.len / 2 + 1, 1),
            (true, true) => all.slice(-1, 0, 1, 1),
        }
    }

    /// An entry of the DFT matrix: the weight of one input's real or imaginary part in one output's.
    fn factor(self, [input, from]: [usize; 2], output: [usize; 2]) -> f64 {
        let root_of_unity = self.root_of_unity([input, from], output);
        let has_mirror_image = self.inverse && self.onesided && input != 0 && 2 * input != self.len;
        root_of_unity * if has_mirror_image { 2.0 } else { 1.0 } / if self.inverse { self.len as f64 } else { 1.0 }
    }

    fn root_of_unity(self, [input, from]: [usize; 2], [output, to]: [usize; 2]) -> f64 {
        let turned = input * output % self.len;
        let turned = if self.inverse { turned } else { self.len - turned };
        // An imaginary input is a quarter of a turn ahead, and an imaginary output sees a quarter less.
        cosine(4 * turned + (from + 3 * to) * self.len, 4 * self.len)
    }
}
