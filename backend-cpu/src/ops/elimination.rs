//! Determinants and inverses, by Gaussian elimination with partial pivoting and back substitution, in `f64` (Golub and
//! Van Loan, *Matrix Computations*, section 3.4).

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Float, with_float};

pub(super) fn bind(binder: Binder<'_>, inverts: bool) -> Result<Box<dyn Launch>> {
    with_float!(binder.kernel.inputs[0].dtype, T => bind_as::<T>(binder, inverts)?)
}

fn bind_as<T: Float>(binder: Binder<'_>, inverts: bool) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let size = input.layout.shape().last().copied().unwrap_or(0);
    // An inverse is what becomes of the identity beside the matrix.
    let (width, result_len) = if inverts { (2 * size, size * size) } else { (size, 1) };
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        frame.fill(&output, result_len, (size * width).saturating_mul(size + 8), |first, results: &mut [T]| {
            let (mut matrix, _charge) = limits::reserve::<f64>(size * width)?;
            for (number, result) in (first..).zip(results.chunks_mut(result_len)) {
                matrix.clear();
                for row in 0..size {
                    matrix.extend(values[(number * size + row) * size..][..size].iter().map(|value| value.widen()));
                    matrix.extend((0..width - size).map(|column| f64::from(column == row)));
                }
                let determinant = solve(frame, &mut matrix, size, width);
                if !inverts {
                    result[0] = T::narrow(determinant);
                    continue;
                }
                for (to, from) in result.chunks_mut(size).zip(matrix.chunks(width)) {
                    for (to, &from) in to.iter_mut().zip(&from[size..]) {
                        *to = T::narrow(from);
                    }
                }
            }
            Ok(())
        })
    }))
}

/// Replaces the columns from `size` on by their product with the inverse of those before. Returns the determinant.
fn solve(frame: &Frame<'_>, matrix: &mut [f64], size: usize, width: usize) -> f64 {
    let mut determinant = 1.0;
    frame.vectorized::<f32, _>(
        #[inline(always)]
        || {
            for column in (0..size).take_while(|&column| !frame.should_stop(column, size * width)) {
                let magnitude = |row: &usize| matrix[row * width + column].abs();
                let best = (column..size).rev().max_by(|a, b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(column);
                let (top, below) = matrix[column * width..].split_at_mut(width);
                if best != column {
                    top.swap_with_slice(&mut below[(best - column - 1) * width..][..width]);
                }
                let pivot = top[column];
                // After a pivot of zero, the matrix is not finite.
                if determinant != 0.0 {
                    determinant *= if best == column { pivot } else { -pivot };
                }
                for value in &mut top[column + 1..] {
                    *value /= pivot;
                }
                eliminate(below, top, column, column + 1);
            }
            for column in (0..size).rev().take_while(|&column| width > size && !frame.should_stop(column, size * size))
            {
                let (above, rest) = matrix.split_at_mut(column * width);
                eliminate(above, &rest[..width], column, size);
            }
        },
    );
    determinant
}

/// Subtracts from each row its element in `column` times the `pivot_row`, from the column `first` on.
#[inline(always)]
fn eliminate(rows: &mut [f64], pivot_row: &[f64], column: usize, first: usize) {
    for row in rows.chunks_exact_mut(pivot_row.len()) {
        let factor = row[column];
        for (value, pivot) in row[first..].iter_mut().zip(&pivot_row[first..]) {
            *value -= factor * pivot;
        }
    }
}
