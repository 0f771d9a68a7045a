//! The graphs by which a device is checked. Each takes one or two kernels.

use ferrule_runtime::Precision;
use ferrule_runtime::graph::{BlockFormat, Builder, DType, Graph, QuantizedWeights, Result, Tensor, Var};

use crate::driver::Adapter;
use crate::options::Feature;

/// Far above the rounding errors of `f32`, and below those of half precision.
const TOLERANCE: f64 = 1e-4;

pub(super) struct Check {
    pub(super) name: &'static str,
    /// What a device that fails does without. With none, it cannot be used.
    pub(super) feature: Option<Feature>,
    pub(super) applies: fn(&Adapter) -> bool,
    pub(super) precision: Precision,
    pub(super) tolerance: f64,
    build: for<'g> fn(&mut Inputs<'g>) -> Result<Vec<Var<'g>>>,
}

/// Each relies only on features that come before it.
pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "arithmetic",
        feature: None,
        applies: |_| true,
        precision: Precision::Auto,
        tolerance: TOLERANCE,
        build: arithmetic,
    },
    check("64-bit integers", Feature::I64, |adapter| adapter.features.int64, |inputs| quotients(inputs, DType::I64)),
    Check { tolerance: 1e-12, ..check("64-bit floats", Feature::F64, |adapter| adapter.features.float64, doubles) },
    Check { tolerance: 0.0, ..check("f16 conversions", Feature::F16, |adapter| adapter.features.float16, ties) },
    check("subgroup sums", Feature::Subgroups, |adapter| adapter.features.subgroups, norm),
    check("integer dot products", Feature::IntegerDot, has_dot_products, quantized_gemv),
    Check {
        precision: Precision::F16,
        ..check("tensor cores", Feature::CooperativeMatrix, |adapter| adapter.fragment().is_some(), matmul)
    },
    check("int8 sums on tensor cores", Feature::ExactInt8, has_int8, int8_matmul),
    Check {
        precision: Precision::Bf16,
        ..check("bf16 tensor cores", Feature::Bf16, |adapter| adapter.fragment_of(DType::BF16).is_some(), matmul)
    },
];

const fn check(
    name: &'static str,
    feature: Feature,
    applies: fn(&Adapter) -> bool,
    build: for<'g> fn(&mut Inputs<'g>) -> Result<Vec<Var<'g>>>,
) -> Check {
    Check { name, feature: Some(feature), applies, precision: Precision::Auto, tolerance: TOLERANCE, build }
}

impl Check {
    /// The graph, and its inputs.
    pub(super) fn graph(&self) -> Result<(Graph, Vec<Tensor>)> {
        let builder = Builder::new();
        let mut inputs = Inputs { builder: &builder, values: Vec::new() };
        for (number, output) in (self.build)(&mut inputs)?.into_iter().enumerate() {
            builder.output(&format!("output {number}"), output)?;
        }
        let values = inputs.values;
        Ok((builder.finish(), values))
    }
}

/// A graph's inputs. Constants would be folded.
struct Inputs<'g> {
    builder: &'g Builder,
    values: Vec<Tensor>,
}

impl<'g> Inputs<'g> {
    fn add(&mut self, value: Tensor) -> Result<Var<'g>> {
        let input = self.builder.input(&self.values.len().to_string(), value.dtype(), value.shape());
        self.values.push(value);
        input
    }
}

/// Multiples of 1/8 in −1..=1, which every half-precision type holds exactly.
fn eighths(dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_fn(dtype, shape, |i| ((i * i + i / 7) % 17) as f64 / 8.0 - 1.0)?)
}

/// Division of floats and of integers, the division by which a transposition finds its elements, and a sum through shared memory.
fn arithmetic<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    let x = inputs.add(eighths(DType::F32, &[37, 37])?)?;
    let ratios = (x / (x.transpose(0, 1)? + 1.3)?)?;
    let mut outputs = quotients(inputs, DType::I32)?;
    outputs.extend([ratios, x.sum(&[1])?]);
    Ok(outputs)
}

/// Of both signs, and larger than a float of the same width holds exactly.
fn quotients<'g>(inputs: &mut Inputs<'g>, dtype: DType) -> Result<Vec<Var<'g>>> {
    let large = (1i64 << (dtype.bits() - 2)) - 1;
    let signed = |value: i64, is_negative: bool| if is_negative { -value } else { value };
    let dividends = inputs.add(Tensor::from_fn(dtype, [63], |i| signed(large - 977 * i as i64, i % 2 == 0))?)?;
    let divisors = inputs.add(Tensor::from_fn(dtype, [63], |i| signed(1 + (i * i) as i64, i % 3 == 0))?)?;
    Ok(vec![(dividends / divisors)?])
}

fn doubles<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    let x = inputs.add(eighths(DType::F64, &[63])?)?;
    Ok(vec![(x.exp()? / (x + 1.3)?)?])
}

/// Values that are exact in `f16`, halfway between two, and nearer to either.
fn ties<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    let x = inputs.add(Tensor::from_fn(DType::F32, [63], |i| 1.0 + i as f64 / 4096.0)?)?;
    Ok(vec![x.cast(DType::F16)?])
}

/// Short rows for subgroups of up to 16 threads, and long ones for larger subgroups.
fn norm<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    [96, 256].into_iter().map(|len| inputs.add(eighths(DType::F32, &[19, len])?)?.layer_norm(-1, 1e-5)).collect()
}

fn has_dot_products(adapter: &Adapter) -> bool {
    let features = adapter.features;
    features.integer_dot && features.subgroups && features.int8 && features.int16
}

fn quantized_gemv<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    // Rounding to 8 bits does not change these.
    let code = |i: usize| if i.is_multiple_of(16) { 127.0 } else { (i * i % 251) as f64 - 125.0 };
    let x = inputs.add(Tensor::from_fn(DType::F32, [1, 256], |i| code(i) / 128.0)?)?;
    let blocks = inputs.builder.constant(BlockFormat::Q4_0.encode(&eighths(DType::F32, &[40, 256])?)?);
    Ok(vec![x.matmul_quantized(&QuantizedWeights::blocks(blocks, BlockFormat::Q4_0)?.rounding_input())?])
}

/// Its sums are too large for half precision to hold exactly.
fn matmul<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    let x = inputs.add(Tensor::from_fn(DType::F32, [35, 64], |i| (i * i % 61) as f64)?)?;
    Ok(vec![x.matmul(inputs.builder.constant(eighths(DType::F32, &[64, 40])?))?])
}

fn has_int8(adapter: &Adapter) -> bool {
    adapter.fragment().is_some() && adapter.features.exact_int8 && adapter.features.int8
}

/// Terms near 255 × 255, whose sums need every bit of an `f32`.
fn int8_matmul<'g>(inputs: &mut Inputs<'g>) -> Result<Vec<Var<'g>>> {
    let large = |dtype, shape: [usize; 2]| Tensor::from_fn(dtype, shape, |i| 255 - (i * i % 7) as i64);
    let x = inputs.add(large(DType::U8, [17, 2048])?)?;
    Ok(vec![x.cast(DType::I16)?.matmul_integer(inputs.builder.constant(large(DType::I16, [2048, 16])?))?])
}
