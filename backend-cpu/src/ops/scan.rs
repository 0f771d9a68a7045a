//! Prefix scans along any axis: sequential along it, and vectorised across the axes after it.

use ferrule_runtime::Result;
use ferrule_runtime::graph::BinaryOp;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Number, with_number};

pub(super) fn bind(binder: Binder<'_>, op: BinaryOp, axis: usize) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => bind_as::<T>(binder, op, axis)?)
}

fn bind_as<T: Number>(binder: Binder<'_>, op: BinaryOp, axis: usize) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let [_, size, inner] = input.around(axis);
    let len = size * inner;
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        frame.fill(&output, len, 2 * len, |first, results: &mut [T]| {
            if inner == 1 {
                match op {
                    BinaryOp::Add => scan_rows(&values[first * len..], results, len, Number::plus),
                    _ => scan_rows(&values[first * len..], results, len, |total, value| total.fold(op, value)),
                }
                return Ok(());
            }
            let (mut totals, _charge) = limits::reserve(inner)?;
            for (values, results) in values[first * len..].chunks(len).zip(results.chunks_mut(len)) {
                totals.clear();
                totals.extend(values[..inner].iter().map(|value| value.widen()));
                results[..inner].copy_from_slice(&values[..inner]);
                let rest = (&values[inner..], &mut results[inner..]);
                match op {
                    BinaryOp::Add => scan(frame, rest, &mut totals, Number::plus),
                    _ => scan(frame, rest, &mut totals, |total, value| total.fold(op, value)),
                }
            }
            Ok(())
        })
    }))
}

/// Scans contiguous rows of `len` elements, which may be only a few.
fn scan_rows<T: Number>(values: &[T], results: &mut [T], len: usize, combine: impl Fn(T::Wide, T::Wide) -> T::Wide) {
    for (values, results) in values.chunks_exact(len).zip(results.chunks_exact_mut(len)) {
        let mut total = values[0].widen();
        results[0] = values[0];
        for (result, value) in results[1..].iter_mut().zip(&values[1..]) {
            total = combine(total, value.widen());
            *result = T::narrow(total);
        }
    }
}

/// Goes on from the `totals` of one row.
fn scan<T: Number>(
    frame: &Frame<'_>,
    (values, results): (&[T], &mut [T]),
    totals: &mut [T::Wide],
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    let inner = totals.len();
    for (row, (values, results)) in values.chunks(inner).zip(results.chunks_mut(inner)).enumerate() {
        if frame.should_stop(row, inner) {
            return;
        }
        for ((result, value), total) in results.iter_mut().zip(values).zip(&mut *totals) {
            *total = combine(*total, value.widen());
            *result = T::narrow(*total);
        }
    }
}
