//! Discrete Fourier transforms, as matmuls with the DFT matrix. Long ones are split by Cooley–Tukey steps,
//! and those of a long prime length become a convolution by Bluestein's algorithm.

use std::f64::consts::TAU;

use ferrule_tensor_core::limits::{check, reserve};

use crate::error::ensure;
use crate::{Builder, Error, Result, Size, Tensor, Var, shape};

/// The longest transform that is a single matmul by choice. Its matrix has four times the square of this many elements.
const MAX_DIRECT_LEN: usize = 512;

/// The same for the stages of a longer one.
const MAX_STAGE_LEN: usize = 128;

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
        transform.apply(self.builder, self, MAX_DIRECT_LEN)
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

    fn apply<'g>(self, g: &'g Builder, x: Var<'g>, max_direct_len: usize) -> Result<Var<'g>> {
        let half = self.len / 2 + 1;
        let is_real = self.inverse && self.onesided;
        let points = g.fix_size(&x.size(-2)?)? as usize;
        let parts = g.fix_size(&x.size(-1)?)? as usize;
        ensure!(parts == 1 || parts == 2, "the last axis of {} is not a real or complex number", x.shape());
        let points = points.min(if is_real { half } else { self.len });
        let factor = (2..=self.len.isqrt()).rev().find(|&factor| self.len.is_multiple_of(factor));
        if self.len > if factor.is_some() { max_direct_len } else { MAX_DIRECT_LEN } {
            return self.fast(g, x.slice(-2, 0, points, 1)?, factor);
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

    /// A transform of a length that has this `factor`, or that is prime.
    fn fast<'g>(self, g: &'g Builder, mut x: Var<'g>, factor: Option<usize>) -> Result<Var<'g>> {
        if self.inverse && self.onesided {
            let index = g.iota(x.size(-2)?)?.unsqueeze(1)?;
            x = index.equal(0)?.or((index * 2)?.equal(self.len as i64))?.select(x, x * 2)?;
        }
        let x = extended(x, self.len)?;
        let all = match factor {
            Some(rows) => self.cooley_tukey(g, x, rows)?,
            None => self.bluestein(g, x)?,
        };
        match (self.onesided, self.inverse) {
            (false, _) => Ok(all),
            (true, false) => all.slice(-2, 0, self.len / 2 + 1, 1),
            (true, true) => all.slice(-1, 0, 1, 1),
        }
    }

    /// One Cooley–Tukey step: view the points as a matrix with `rows` rows, transform the columns, multiply by the
    /// twiddle factors, and transform the rows.
    fn cooley_tukey<'g>(self, g: &'g Builder, x: Var<'g>, rows: usize) -> Result<Var<'g>> {
        let columns = self.len / rows;
        let outer = x.shape()[..x.rank() - 2].to_vec();
        let matrix = x.reshape(shape![Size::product(&outer), rows, columns, x.size(-1)?])?;
        let stage =
            |len: usize, x: Var<'g>| Self { len, onesided: false, ..self }.apply(g, x.transpose(1, 2)?, MAX_STAGE_LEN);
        let twiddle = |i: usize| [0, 1].map(|to| self.root_of_unity([i / rows, 0], [i % rows, to]));
        let turned = times(stage(rows, matrix)?, &[columns, rows], twiddle)?;
        stage(columns, turned)?.transpose(1, 2)?.reshape([&outer[..], &shape![self.len, 2]].concat())
    }

    /// Bluestein's chirp z-transform (1970): since `2jk = j² + k² − (k − j)²`, the transform is a convolution with a
    /// chirp, between two products with its conjugate. The convolution is done by transforms of a power of two.
    fn bluestein<'g>(self, g: &'g Builder, x: Var<'g>) -> Result<Var<'g>> {
        let len = (2 * self.len - 1).next_power_of_two();
        let doubled = Self { len: 2 * self.len, ..self };
        let chirp = |i: usize| [0, 1].map(|to| doubled.root_of_unity([i, 0], [i, to]));
        let (mut filter, _charge) = reserve::<Complex>(len)?;
        let scale = if self.inverse { self.len as f64 } else { 1.0 }.recip();
        for distance in (0..len).map(|i| i.min(len - i)) {
            let [real, imaginary] = if distance < self.len { chirp(distance) } else { [0.0; 2] };
            filter.push([real * scale, -imaginary * scale]);
        }
        fft(&mut filter)?;
        let transform = |inverse: bool, x: Var<'g>| Self { len, inverse, onesided: false }.apply(g, x, MAX_STAGE_LEN);
        let spectrum = transform(false, times(x, &[self.len], chirp)?)?;
        let convolved = transform(true, times(spectrum, &[len], |i| filter[i])?)?;
        times(convolved.slice(-2, 0, self.len, 1)?, &[self.len], chirp)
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

/// A real and an imaginary part.
type Complex = [f64; 2];

/// `[…, points, parts]`, filled with zeros to `len` points.
fn extended(x: Var<'_>, len: usize) -> Result<Var<'_>> {
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    padding[x.rank() - 2].1 = -x.size(-2)? + len;
    x.pad(&padding, 0)
}

/// Real or complex numbers times a complex constant of this `shape`, which has the given elements.
fn times<'g>(x: Var<'g>, shape: &[usize], element: impl Fn(usize) -> Complex) -> Result<Var<'g>> {
    let g = x.builder();
    let shape = [shape, &[1]].concat();
    let part = |part: usize| Tensor::from_fn(x.dtype(), &shape[..], |i| element(i)[part]);
    let cos = g.constant(part(0)?);
    let sin = g.constant(part(1)?);
    if x.size(-1)? == 1 {
        return g.concat(&[(x * cos)?, (x * sin)?], -1);
    }
    let [real, imaginary] = x.chunk(-1)?;
    g.concat(&[((real * cos)? - imaginary * sin)?, ((real * sin)? + imaginary * cos)?], -1)
}

/// The forward transform of a constant whose length is a power of two, in place, by radix-2 butterflies.
fn fft(values: &mut [Complex]) -> Result<()> {
    let bits = values.len().ilog2();
    for i in 0..values.len() {
        let reversed = i.reverse_bits() >> (usize::BITS - bits);
        if i < reversed {
            values.swap(i, reversed);
        }
    }
    for half in (0..bits).map(|bit| 1usize << bit) {
        check()?;
        let roots: Vec<(f64, f64)> = (0..half).map(|i| (-TAU * i as f64 / (2 * half) as f64).sin_cos()).collect();
        for block in values.chunks_exact_mut(2 * half) {
            let (front, back) = block.split_at_mut(half);
            for ((a, b), (sin, cos)) in front.iter_mut().zip(back).zip(&roots) {
                let turned = [b[0] * cos - b[1] * sin, b[0] * sin + b[1] * cos];
                *b = [a[0] - turned[0], a[1] - turned[1]];
                *a = [a[0] + turned[0], a[1] + turned[1]];
            }
        }
    }
    Ok(())
}
