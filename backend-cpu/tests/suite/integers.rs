//! Integer GEMMs and convolutions, which must be exact whether the level multiplies them as int8 or as int16.

use ferrule_runtime::graph::{DType, Result, Tensor, Var, Window};

use crate::{Case, check};

/// Weights in `-limit..=limit`, with runs at both ends of that range.
fn weights<'g>(case: &'g Case, shape: &[usize], limit: i64) -> Result<Var<'g>> {
    let random = &mut *case.random.borrow_mut();
    let weight = |i: usize| [limit, -limit].get(i / 97 % 5).copied().unwrap_or_else(|| random.i64(-limit..=limit));
    Ok(case.g.constant(Tensor::from_fn(DType::I16, shape, weight)?))
}

/// Codes minus a zero point, which is an input if none is given.
fn centered<'g>(case: &'g Case, dtype: DType, shape: &[usize], zero: Option<i64>) -> Result<Var<'g>> {
    let codes = case.input(dtype, shape)?.cast(DType::I16)?;
    match zero {
        Some(0) => Ok(codes),
        Some(zero) => codes - zero,
        None => codes - case.input(dtype, &[])?.cast(DType::I16),
    }
}

const FORMS: [(DType, Option<i64>, i64); 6] = [
    (DType::U8, Some(0), 64),
    (DType::U8, Some(114), 64),
    (DType::I8, Some(-3), 64),
    (DType::I8, None, 64),
    (DType::U8, None, 127),
    (DType::U8, Some(0), 65),
];

#[test]
fn matrices() {
    for form @ (dtype, zero, limit) in FORMS {
        for [m, k, n] in [[1, 64, 300], [3, 30, 130], [26, 7, 70], [7, 2200, 17]] {
            check((form, m, k, n), |case| {
                let x = centered(case, dtype, &[1, m, k], zero)?;
                let sums = x.matmul_integer(weights(case, &[n, k], limit)?.transpose(0, 1)?)?;
                Ok(vec![
                    sums,
                    (x.matmul_integer(weights(case, &[k, n], limit)?)?.cast(DType::F32)? * case.weights(&[n]))?,
                ])
            });
        }
    }
}

#[test]
fn convolutions() {
    for form @ (dtype, zero, limit) in FORMS {
        for (channels, out_channels, size) in [(3, 20, 5), (16, 33, 3), (22, 70, 1)] {
            check((form, channels, out_channels, size), |case| {
                let windows = [Window::new(size).padded(size / 2, 1), Window::new(size).strided(2).padded(size / 2, 0)];
                let weights = weights(case, &[out_channels, channels, size, size], limit)?;
                let sums = centered(case, dtype, &[2, channels, 6, 11], zero)?.conv_integer(weights, &windows, 1)?;
                Ok(vec![(sums.cast(DType::F32)? / 1000.0)?.round()?.clamp(0, 255)?.cast(DType::U8)?, sums])
            });
        }
    }
}

#[test]
fn winograd() {
    for form @ (dtype, zero, limit) in [FORMS[0], FORMS[1], (DType::U8, Some(255), 255)] {
        check(form, |case| {
            let windows = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 2)];
            let x = centered(case, dtype, &[1, 32, 13, 14], zero)?;
            Ok(vec![x.conv_integer(weights(case, &[19, 32, 3, 3], limit)?, &windows, 1)?])
        });
    }
}
