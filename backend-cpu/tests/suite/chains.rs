//! Maps in the register interpreter, on blocks whose tiles are horizontal, vertical and overlapping.

use ferrule_runtime::graph::{DType, Scalar, Tensor};

use crate::check;

const SHAPES: [[usize; 2]; 5] = [[1, 129], [3, 200], [8, 16], [13, 37], [19, 150]];

#[test]
fn quantisation_is_exact() {
    let awkward = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.125, 0.375, -0.625, 1e10, -0.1];
    for ([rows, columns], dtype) in SHAPES.into_iter().zip([DType::U8, DType::I8, DType::I16].into_iter().cycle()) {
        check((rows, columns, dtype), |case| {
            let value = |i: usize| awkward.get(i % 23).copied().unwrap_or((i * i % 1201) as f32 / 8.0 - 70.0);
            let x = (case.feed(Tensor::from_fn(DType::F32, [rows, columns], value)?)? / 0.25)?;
            let low = Scalar::lowest(dtype);
            let high = Scalar::highest(dtype);
            let zero = case.input(dtype, &[])?;
            let codes = (x.round()? + zero.cast(DType::F32))?.clamp(low, high)?.cast(dtype)?;
            let residual = (case.input(DType::U8, &[rows, columns])?.cast(DType::I16)? - 131)?;
            let sum = (residual.cast(DType::F32)? + case.input(DType::I8, &[columns])?.cast(DType::F32))?;
            Ok(vec![codes, x.cast(dtype)?, (sum / 3.0)?.round()?.clamp(0, 100)?.cast(DType::U8)?, residual])
        });
    }
}

#[test]
fn narrow_integers_still_wrap() {
    check("sums beyond their type", |case| {
        let a = case.input(DType::U8, &[300])?;
        let b = case.input(DType::I16, &[300])?;
        Ok(vec![(a + 200)?, (b - 30_000)?, (case.input(DType::I8, &[300])?.cast(DType::U8)? - 1)?])
    });
}

#[test]
fn values_are_kept_for_later_steps() {
    for shape @ [rows, columns] in SHAPES {
        check(shape, |case| {
            let x = case.input(DType::F32, &shape)?;
            let by_row = case.input(DType::F32, &[rows, 1])?;
            let y = (x * case.weights(&[columns]))?;
            let leaky = y.less(0)?.select((y * 0.1)?, y)?;
            let gated = ((y * (y + 3)?.clamp(0, 6))? / (x.abs()? + 2))?;
            let chosen = case.input(DType::Bool, &[columns])?.select((leaky - gated)?, y.sigmoid())?;
            let half = (case.input(DType::F16, &shape)?.cast(DType::F32)? - x)?.cast(DType::F16)?;
            Ok(vec![
                leaky,
                (chosen * chosen)?,
                half,
                y.less_or_equal(x)?,
                (by_row - case.input(DType::F32, &shape))?.tanh()?,
            ])
        });
    }
}

#[test]
fn requantisation_rounds_as_a_division_does() {
    for (scale, zero) in [(0.018_658_448f32, 114), (0.209_216_64, 0), (3.0, 255), (2e-7, 7)] {
        check((scale, zero), |case| {
            // Each point halfway between two codes, with its neighbours.
            let near_a_half = |i: usize| {
                let half = ((i / 7) as f32 - 300.5) * scale;
                f32::from_bits(half.to_bits() + i as u32 % 7 - 3)
            };
            let values = (0..7 * 600).map(near_a_half).chain([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0]);
            let codes = ((case.feed(Tensor::vector(values.collect()))? / scale)?.round()? + zero)?;
            Ok(vec![codes.clamp(0, 255)?.cast(DType::U8)?])
        });
    }
}
