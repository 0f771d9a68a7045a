//! `MatMul` of the types that have no GEMM kernel: `f64`, and integers that are not widened. Nothing is packed. Tiles of
//! floats stay in registers. Otherwise a row of the result is a sum of scaled rows of the right-hand matrix.

use std::marker::PhantomData;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::memory::Plane;
use ferrule_cpu_kernels::simd::{Simd, SimdKernel};
use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::Layout;

use super::matmul::with_contiguous_rows;
use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::number::{Number, with_number};
use crate::view::View;

/// The rows and the columns of a tile.
const ROWS: usize = 4;
const COLUMNS: usize = 16;

/// Up to [`ROWS`] rows of the result.
struct RowArgs {
    rows: usize,
    left: Plane,
    /// With contiguous rows.
    right: Plane,
    /// Likewise.
    output: Plane,
    k: usize,
    columns: usize,
}

pub(crate) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let left = binder.input(0)?;
    let output = binder.output()?;
    let (right, copy_right) = with_contiguous_rows(binder.input(1)?, workspace);
    let shape = right.layout.shape().clone();
    let (columns, count) = binder.rows()?;
    let last = shape.rank() - 1;
    let k = shape[last - 1];
    let height = output.layout.shape()[last - 1];
    let width = output.dtype.bytes();
    let left_stride = left.layout.strides()[last];
    let left_pitch = left.layout.strides()[last - 1];
    let output_pitch = output.layout.strides()[last - 1];
    let right_stride = right.layout.strides()[last - 1];
    let leading =
        |view: &View, axes: usize| view.with_layout(Layout::new(view.layout.axes().take(axes), view.layout.offset()));
    let left_rows = leading(&left, last);
    let right_matrices = leading(&right, last - 1);
    let output_rows = leading(&output, last);
    let multiply = with_number!(output.dtype, T => binder.engine.level().dispatch::<Multiply<T>>())?;

    Ok(launch(move |frame| {
        if let Some(copy) = &copy_right {
            copy.apply(frame);
        }
        let start = |view: &View, index: usize| frame.base(view.place).plus(view.layout.position(index) * width);
        let bands = height.div_ceil(ROWS);
        frame.context.split(count / height * bands, k * columns, |tasks, _| {
            for (matrix, first) in tasks.map(|task| (task / bands, task % bands * ROWS)) {
                let row = matrix * height + first;
                let arguments = RowArgs {
                    rows: ROWS.min(height - first),
                    left: Plane { start: start(&left_rows, row), row_stride: left_pitch, column_stride: left_stride },
                    right: Plane { start: start(&right_matrices, matrix), row_stride: right_stride, column_stride: 1 },
                    output: Plane { start: start(&output_rows, row), row_stride: output_pitch, column_stride: 1 },
                    k,
                    columns,
                };
                // SAFETY: all three lie in checked operands, and each task has rows of its own.
                unsafe { multiply(&arguments) };
            }
        });
        Ok(())
    }))
}

struct Multiply<T>(PhantomData<T>);

impl<T: Number> SimdKernel for Multiply<T> {
    type Args = RowArgs;

    /// The compiler vectorises it with the instructions of `S`.
    #[inline(always)]
    unsafe fn run<S: Simd>(&RowArgs { rows, left, right, output, k, columns }: &RowArgs) {
        let tiled = if T::IS_FLOAT && rows == ROWS { columns - columns % COLUMNS } else { 0 };
        // SAFETY: by the caller's contract; outputs are aligned.
        unsafe {
            for first in (0..tiled).step_by(COLUMNS) {
                let mut sums = [[T::ZERO; COLUMNS]; ROWS];
                for step in 0..k {
                    let factors = right.at::<T>(step, first).cast::<[T; COLUMNS]>().read_unaligned();
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let left = left.at::<T>(row, step).read_unaligned();
                        *sums = std::array::from_fn(|column| sums[column].plus(left.times(factors[column])));
                    }
                }
                for (row, sums) in sums.into_iter().enumerate() {
                    output.at::<T>(row, first).cast::<[T; COLUMNS]>().write(sums);
                }
            }
            for row in (0..rows).filter(|_| tiled < columns) {
                let sums = std::slice::from_raw_parts_mut(output.at::<T>(row, tiled), columns - tiled);
                sums.fill(T::ZERO);
                for step in 0..k {
                    let left = left.at::<T>(row, step).read_unaligned();
                    let right = right.at::<T>(step, tiled);
                    for (column, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.plus(left.times(right.add(column).read_unaligned()));
                    }
                }
            }
        }
    }
}
