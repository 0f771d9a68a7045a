//! `MatMul` of the types that have no GEMM kernel: `f64`, and integers that are not widened. It is the naive i-k-j
//! loop, without packing or tiles: each row of the result is a sum of scaled rows of the right-hand matrix.

use std::marker::PhantomData;

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::memory::{Address, Plane};
use ferrule_cpu_kernels::simd::{Simd, SimdKernel};
use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::Layout;

use super::matmul::with_contiguous_rows;
use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::number::{Number, with_number};
use crate::view::View;

/// One row of the result.
struct RowArgs {
    /// One row.
    left: Plane,
    /// With contiguous rows.
    right: Plane,
    output: Address,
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
        frame.context.split(count, k * columns / 4, |rows, _| {
            for row in rows {
                let left = Plane { start: start(&left_rows, row), row_stride: 0, column_stride: left_stride };
                let right =
                    Plane { start: start(&right_matrices, row / height), row_stride: right_stride, column_stride: 1 };
                // SAFETY: all three lie in checked operands, and each task has rows of its own.
                unsafe { multiply(&RowArgs { left, right, output: start(&output_rows, row), k, columns }) };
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
    unsafe fn run<S: Simd>(row: &RowArgs) {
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
