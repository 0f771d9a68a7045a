//! Products of integers and `f64`: each row of the result is a sum of scaled rows of the right-hand matrix.

use std::marker::PhantomData;

use ferrule_runtime::Result;

use super::launch;
use crate::gemm::matmul::with_adjacent_columns;
use crate::launch::{Binder, Launch, Workspace};
use crate::memory::{Address, Plane};
use crate::number::{Number, with_number};
use crate::simd::{Simd, SimdKernel};

/// One row of the result.
struct Row {
    /// One row.
    left: Plane,
    /// With adjacent columns.
    right: Plane,
    output: Address,
    k: usize,
    columns: usize,
}

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let left = binder.input(0)?;
    let output = binder.output()?;
    let (right, gather_right) = with_adjacent_columns(binder.input(1)?, workspace);
    let shape = right.layout.shape().clone();
    let (columns, count) = binder.rows()?;
    let last = shape.rank() - 1;
    let k = shape[last - 1];
    let height = output.layout.shape()[last - 1];
    let width = output.dtype.bytes();
    let steps = (left.layout.strides()[last], right.layout.strides()[last - 1]);
    let starts = [(left, last), (right, last - 1), (output.clone(), last)]
        .map(|(view, axes)| view.with_layout(view.layout.permute(&(0..axes).collect::<Vec<_>>())));
    let multiply = with_number!(output.dtype, T => binder.engine.level.dispatch::<Multiply<T>>())?;

    Ok(launch(move |frame| {
        gather_right.iter().for_each(|copy| copy.apply(frame));
        let start = |view: usize, index: usize| {
            frame.base(starts[view].place).plus(starts[view].layout.position(index) * width)
        };
        frame.split(count, k * columns / 4, |rows, _| {
            for row in rows {
                let left = Plane { start: start(0, row), row_stride: 0, column_stride: steps.0 };
                let right = Plane { start: start(1, row / height), row_stride: steps.1, column_stride: 1 };
                // SAFETY: all three lie in checked operands, and each task has rows of its own.
                unsafe { multiply(&Row { left, right, output: start(2, row), k, columns }) };
            }
        });
        Ok(())
    }))
}

struct Multiply<T>(PhantomData<T>);

impl<T: Number> SimdKernel for Multiply<T> {
    type Args = Row;

    /// The compiler vectorises it with the instructions of `S`.
    #[inline(always)]
    unsafe fn run<S: Simd>(row: &Row) {
        // SAFETY: by the caller's contract; outputs are aligned.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(row.output.at::<T>(0), row.columns);
            sums.fill(T::ZERO);
            for step in 0..row.k {
                let left = row.left.at::<T>(0, step).read_unaligned();
                let right = row.right.at::<T>(step, 0);
                for (column, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.plus(left.times(right.add(column).read_unaligned()));
                }
            }
        }
    }
}
