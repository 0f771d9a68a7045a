//! Rounding weights to the nearest multiple of a scale.

use ferrule_graph::{DType, Result, Tensor};

use crate::error::ensure;

/// The weights of a `MatMulNBits` that share a scale.
pub(super) const BLOCK: usize = 32;

/// How far rounding has moved a tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deviation {
    /// The tensor's name.
    pub name: String,
    /// The sum of the squares of its elements.
    pub squares: f64,
    /// That of their errors' squares.
    pub squared_errors: f64,
}

impl Deviation {
    /// Of no elements yet.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), squares: 0.0, squared_errors: 0.0 }
    }

    /// Counts an element that has gone from `old` to `new`.
    pub fn add(&mut self, old: f32, new: f32) {
        self.squares += f64::from(old).powi(2);
        self.squared_errors += (f64::from(new) - f64::from(old)).powi(2);
    }
}

fn finite_values(name: &str, tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.cast(DType::F32)?.to_vec::<f32>()?;
    ensure!(values.iter().all(|value| value.is_finite()), "the weight {name:?} is not finite");
    Ok(values)
}

/// The scales as they are stored in `dtype`, and as they then read.
fn stored(scales: Vec<f32>, dtype: DType) -> Result<(Tensor, Vec<f32>)> {
    let stored = Tensor::vector(scales).cast(dtype)?;
    let values = stored.cast(DType::F32)?.to_vec()?;
    Ok((stored, values))
}

fn code(value: f32, scale: f32, lowest: f32, highest: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { (value / scale).round().clamp(lowest, highest) }
}

/// The codes and scales of `MatMulNBits` for a matrix whose outputs lie along `axis`. A block's largest weight gets the lowest code.
pub(super) fn round_blocks(
    name: &str,
    matrix: &Tensor,
    axis: usize,
    bits: usize,
) -> Result<(Tensor, Tensor, Deviation)> {
    let values = finite_values(name, matrix)?;
    let outputs = matrix.shape()[axis];
    let inputs = matrix.shape()[1 - axis];
    let blocks = inputs.div_ceil(BLOCK);
    let half = f32::from(1u8 << (bits - 1));
    let block_values = |block: usize| -> [f32; BLOCK] {
        let output = block / blocks;
        std::array::from_fn(|offset| match block % blocks * BLOCK + offset {
            input if input >= inputs => 0.0,
            input if axis == 0 => values[output * inputs + input],
            input => values[input * outputs + output],
        })
    };
    let largest =
        |block: usize| block_values(block).into_iter().fold(0.0, |a: f32, b| if b.abs() > a.abs() { b } else { a });
    let (scales, steps) = stored((0..outputs * blocks).map(|block| largest(block) / -half).collect(), matrix.dtype())?;

    let mut deviation = Deviation::new(name);
    let mut codes = vec![0u8; outputs * blocks * BLOCK * bits / 8];
    for (block, &scale) in steps.iter().enumerate() {
        for (offset, value) in block_values(block).into_iter().enumerate() {
            let code = code(value, scale, -half, half - 1.0);
            deviation.add(value, code * scale);
            let bit = (block * BLOCK + offset) * bits;
            codes[bit / 8] |= ((code + half) as u8) << (bit % 8);
        }
    }
    Ok((Tensor::new([outputs, blocks, BLOCK * bits / 8], codes)?, scales, deviation))
}

/// `I8` codes, and a scale for each position along `axis`, in a shape that broadcasts to them.
pub(super) fn round_channels(name: &str, tensor: &Tensor, axis: usize) -> Result<(Tensor, Tensor, Deviation)> {
    const HIGHEST: f32 = 127.0;
    let values = finite_values(name, tensor)?;
    let channels = tensor.shape()[axis];
    let inner: usize = tensor.shape()[axis + 1..].iter().product();
    let mut largest = vec![0f32; channels];
    for (index, value) in values.iter().enumerate() {
        let channel = &mut largest[index / inner % channels];
        *channel = channel.max(value.abs());
    }
    let scale = |largest: f32| if (largest / HIGHEST).is_normal() { largest / HIGHEST } else { 1.0 };
    let (scales, steps) = stored(largest.into_iter().map(scale).collect(), tensor.dtype())?;

    let mut deviation = Deviation::new(name);
    let mut codes = Vec::with_capacity(values.len());
    for (index, &value) in values.iter().enumerate() {
        let scale = steps[index / inner % channels];
        let code = code(value, scale, -HIGHEST, HIGHEST);
        deviation.add(value, code * scale);
        codes.push(code as i8);
    }
    let mut shape = vec![1; tensor.shape().rank()];
    shape[axis] = channels;
    Ok((Tensor::new(tensor.shape(), codes)?, scales.reshape(shape)?, deviation))
}
