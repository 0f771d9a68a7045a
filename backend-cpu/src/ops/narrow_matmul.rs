//! `MatMul` of `f32` with so few columns that a GEMM would waste most of its lanes: a dot product for each result.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::rows;
use ferrule_cpu_kernels::simd::{Simd, SimdKernel};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Size};
use ferrule_runtime::tensor_core::Layout;

use super::matmul::with_contiguous_rows;
use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::prologue::ProgramPrologue;
use crate::view::View;

const MAX_COLUMNS: i64 = 4;
/// The least K, for each column, that pays for adding up the lanes.
const MIN_K: i64 = 64;

/// Whether a `MatMul` whose right operand has this type and shape runs here.
pub(crate) fn is_narrow(dtype: DType, right: &[Size]) -> bool {
    let [.., k, columns] = right else { return false };
    let columns = columns.known().filter(|&columns| columns <= MAX_COLUMNS);
    dtype == DType::F32 && columns.is_some_and(|columns| k.known().is_none_or(|k| k >= MIN_K * columns))
}

pub(super) fn bind(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Box<dyn Launch>> {
    let output = binder.output()?;
    let shape = output.layout.shape().clone();
    let last = shape.rank() - 1;
    let mut order: Vec<usize> = (0..=last).collect();
    order.swap(last - 1, last);
    let right = binder.input(1)?;
    let (left, copy_left) = with_contiguous_rows(binder.input(0)?, workspace);
    let (right, copy_right) = with_contiguous_rows(right.with_layout(right.layout.permute(&order)), workspace);
    let k = left.layout.shape()[last];
    // Where the two vectors of each result start.
    let starts = |view: &View, repeated: usize| {
        let mut axes: Vec<_> = view.layout.axes().take(last).collect();
        axes.insert(repeated, (shape[repeated], 0));
        Layout::new(axes, view.layout.offset())
    };
    let mut layouts = [starts(&left, last), starts(&right, last - 1), output.layout.clone()];
    Layout::coalesce(&mut layouts);
    let prologue = ProgramPrologue::bind(binder, None, workspace)?;
    let dot = binder.engine.level().dispatch::<Dot>();
    Ok(launch(move |frame| {
        prologue.begin(frame);
        for copy in [&copy_left, &copy_right].into_iter().flatten() {
            copy.apply(frame);
        }
        let [left, right, output] = [&left, &right, &output].map(|view| frame.base(view.place));
        frame.context.split(shape.elements(), k / 4 + 8, |results, _| {
            let [rows, columns, places] = layouts.each_ref().map(|layout| layout.positions_from(results.start));
            for ((row, column), place) in rows.zip(columns).zip(places).take(results.len()) {
                // SAFETY: both vectors are contiguous parts of the operands, and each task has results of its own.
                unsafe { dot(&Dot { left: left.at(row), right: right.at(column), k, result: output.at(place) }) };
            }
        });
        Ok(())
    }))
}

struct Dot {
    left: *const f32,
    right: *const f32,
    k: usize,
    result: *mut f32,
}

impl SimdKernel for Dot {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { left, right, k, result }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let sum = rows::sum::<S>(
                left,
                k,
                0.0,
                #[inline(always)]
                |x, at| x * S::load_up_to(right.add(at), k - at),
            );
            result.write(sum as f32);
        }
    }
}
