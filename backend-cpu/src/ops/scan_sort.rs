//! Scans and sorts, one row at a time.

use ferrule_runtime::Result;
use ferrule_runtime::graph::BinaryOp;

use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::number::{Number, with_number};

pub(crate) fn bind_scan(binder: Binder<'_>, op: BinaryOp) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => each_row(binder, move |input: &Row<T>, output: &mut [T]| {
        let mut total = input.at(0).widen();
        for (i, result) in output.iter_mut().enumerate() {
            if i > 0 {
                total = Number::fold(total, op, input.at(i).widen());
            }
            *result = T::narrow(total);
        }
    })?)
}

pub(crate) fn bind_sort(binder: Binder<'_>, descending: bool) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => each_row(binder, move |input: &Row<T>, indices: &mut [i64]| {
        sort(indices, descending, &|a, b| input.at(a).order(input.at(b)));
    })?)
}

/// Not generic, so that there is one copy of the sorting code.
fn sort(indices: &mut [i64], descending: bool, order: &dyn Fn(usize, usize) -> std::cmp::Ordering) {
    for (slot, index) in indices.iter_mut().zip(0..) {
        *slot = index;
    }
    indices.sort_unstable_by(|&a, &b| {
        let order = order(a as usize, b as usize);
        (if descending { order.reverse() } else { order }).then(a.cmp(&b))
    });
}

/// A row that may not be aligned.
struct Row<T> {
    start: *const T,
    len: usize,
}

impl<T: Number> Row<T> {
    fn at(&self, index: usize) -> T {
        assert!(index < self.len);
        // SAFETY: only `each_row` makes rows, from the input's.
        unsafe { self.start.add(index).read_unaligned() }
    }
}

fn each_row<T, U>(
    binder: Binder<'_>,
    work: impl Fn(&Row<T>, &mut [U]) + Send + Sync + 'static,
) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let (len, count) = binder.rows()?;
    Ok(launch(move |frame| {
        frame.context.split(count, 8 * len, |rows, _| {
            for row in rows {
                // SAFETY: the output is dense and aligned, and each task has rows of its own.
                let results = unsafe { std::slice::from_raw_parts_mut(frame.start(&output).at(row * len), len) };
                work(&Row { start: frame.start(&input).at(row * len), len }, results);
            }
        });
        Ok(())
    }))
}
